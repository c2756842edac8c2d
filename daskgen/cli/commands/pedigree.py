"""The `daskgen pedigree` commands."""

from typing import TYPE_CHECKING, Any

import click

from daskgen.cli import options, outputs
from daskgen.cli import pedigree_options as shared
from daskgen.cli.group import Section, SectionedGroup, main
from daskgen.log import logger

if TYPE_CHECKING:
    import xarray as xr

    from daskgen.io.outputs import OutputLocation
    from daskgen.pedigree import Pedigree

group = SectionedGroup(
    "pedigree",
    help="Kinship, genotype checks, linkage, genetic risk and gene dropping in families.",
    short_help="Analyze families: kinship, linkage and risk.",
)
main.register(group, Section.RELATIVES)


@group.declare_command(
    "read",
    section=Section.RELATIONSHIPS,
    summary="Validate a pedigree and print a summary.",
    writes=None,
)
@shared.with_pedigree
def run_read(pedigree: Pedigree) -> None:
    """Validate a pedigree and print a summary."""
    click.echo(pedigree)


@group.declare_command(
    "kinship",
    section=Section.RELATIONSHIPS,
    summary="Compute kinship and inbreeding.",
    writes=outputs.Files(".kinship.tsv", ".inbreeding.tsv", *outputs.GRM_SUFFIXES),
)
@click.option("--x-linked", is_flag=True, help="Compute X-linked kinship.")
@click.option(
    "--delta7", is_flag=True, help="Also compute the probability of sharing two alleles IBD."
)
@options.prefix
@options.with_workers
@shared.with_pedigree
def run_kinship(
    pedigree: Pedigree, prefix: OutputLocation, storage_options: Any, **arguments: Any
) -> None:
    """Compute kinship and inbreeding. Writes PREFIX.kinship.tsv and .inbreeding.tsv.

    PREFIX.grm.sp and .grm.id hold twice the kinship, for use with --grm.
    """
    import pandas as pd

    from daskgen.dataset.output import write_grm
    from daskgen.pedigree.coefficients import kinship
    from daskgen.pedigree.tables import build_pair_table

    result = kinship(pedigree, sparse=True, **arguments)
    shared.write_table(build_pair_table(result), prefix, ".kinship.tsv")
    inbreeding = {"sample": pedigree.ids, "inbreeding": result["sample_inbreeding"].values}
    shared.write_table(pd.DataFrame(inbreeding), prefix, ".inbreeding.tsv")
    write_grm(result.assign(stat_genomic_relationship=2 * result["stat_kinship"]), prefix)


@group.declare_command(
    "jacquard",
    section=Section.RELATIONSHIPS,
    summary="Estimate the nine identity coefficients.",
    writes=outputs.Files(".jacquard.tsv"),
)
@click.option("--drops", "n_drops", default=10_000, metavar="N", help="Gene drops to average over.")
@options.seed
@options.prefix
@options.with_workers
@shared.with_pedigree
def run_jacquard(prefix: OutputLocation, storage_options: Any, **arguments: Any) -> None:
    """Estimate Jacquard's nine identity coefficients. Writes PREFIX.jacquard.tsv."""
    from daskgen.pedigree.identity import jacquard
    from daskgen.pedigree.tables import build_pair_table

    shared.write_table(build_pair_table(jacquard(**arguments)), prefix, ".jacquard.tsv")


def _with_pedigree_and_store(command: options.CommandFunction) -> options.CommandFunction:
    """Add the arguments PEDIGREE and STORE, in that order."""
    wrapped: Any = options.with_genotypes(shared.with_pedigree(command))
    wrapped.__click_params__.sort(key=lambda parameter: parameter.name == "pedigree")
    return options.prefix(wrapped)


@group.declare_command(
    "compare",
    section=Section.PEDIGREE_CHECKS,
    summary="Compare pedigree and genomic kinship.",
    writes=outputs.Files(outputs.OptionalFile(".comparison.png"), ".comparison.tsv"),
)
@click.option(
    "--method",
    type=click.Choice(["king", "standard", "robust", "mom"]),
    default="king",
    help="Estimator of genomic kinship.",
)
@click.option(
    "--top", default=1000, metavar="N", help="Pairs to report in addition to close relatives."
)
@options.min_maf
@options.make_plot_option(".comparison.png")
@_with_pedigree_and_store
def run_compare(prefix: OutputLocation, plot: bool, storage_options: Any, **arguments: Any) -> None:
    """Rank pairs by genomic versus pedigree kinship. Writes PREFIX.comparison.tsv and .png."""
    from daskgen.pedigree.comparison import compare
    from daskgen.pedigree.tables import build_comparison_table

    result = compare(**arguments)
    shared.write_table(build_comparison_table(result), prefix, ".comparison.tsv")
    if plot:
        from daskgen.plot.pedigree import kinship_comparison

        shared.save_plot(kinship_comparison, result, prefix, ".comparison.png")


@group.declare_command(
    "mendel-errors",
    section=Section.PEDIGREE_CHECKS,
    summary="Count Mendel errors.",
    writes=outputs.Files(".mendel.trios.tsv", ".mendel.variants.tsv"),
)
@_with_pedigree_and_store
def run_mendel_errors(pedigree: Pedigree, ds: xr.Dataset, prefix: OutputLocation, **_: Any) -> None:
    """Count Mendel errors. Writes PREFIX.mendel.trios.tsv and PREFIX.mendel.variants.tsv."""
    from daskgen.pedigree.mendel import mendel_errors
    from daskgen.pedigree.tables import build_marker_table, build_trio_table

    result = mendel_errors(pedigree, ds)
    shared.write_table(build_trio_table(result), prefix, ".mendel.trios.tsv")
    shared.write_table(build_marker_table(result), prefix, ".mendel.variants.tsv")


@group.declare_command(
    "grm-variance",
    section=Section.PEDIGREE_CHECKS,
    summary="Estimate the sampling error of a GRM.",
    writes=outputs.Files(".variance.tsv"),
)
@options.min_maf
@click.option("--window", default=256, metavar="N", help="Variants over which LD is summed.")
@_with_pedigree_and_store
def run_grm_variance(prefix: OutputLocation, storage_options: Any, **arguments: Any) -> None:
    """Estimate the sampling error of a GRM around pedigree kinship. Writes PREFIX.variance.tsv."""
    import pandas as pd

    from daskgen.pedigree.sampling_error import grm_variance

    columns = {name: [variable.item()] for name, variable in grm_variance(**arguments).items()}
    shared.write_table(pd.DataFrame(columns), prefix, ".variance.tsv")


@group.declare_command(
    "two-point",
    section=Section.LINKAGE,
    summary="Compute LOD scores against each marker.",
    writes=outputs.Files(".lod.tsv"),
)
@click.option(
    "--thetas",
    callback=options.parse_numbers,
    metavar="A,B",
    help="Recombination fractions.  [default: nine, from 0.5 to 0.001]",
)
@click.option("--maximize", is_flag=True, help="Also estimate the recombination fraction.")
@click.option("--by-sex", is_flag=True, help="Estimate sex-specific recombination fractions.")
@options.prefix
@shared.with_markers
@shared.with_trait
@shared.with_pedigree
def run_two_point(pedigree: Pedigree, trait: Any, prefix: OutputLocation, **arguments: Any) -> None:
    """Compute LOD scores of a trait against each marker. Writes PREFIX.lod.tsv."""
    from daskgen.pedigree.lod_scores import THETAS, two_point
    from daskgen.pedigree.tables import build_marker_table

    arguments["thetas"] = arguments["thetas"] or THETAS
    result = two_point(pedigree, shared.require_trait(trait, pedigree), **arguments)
    shared.write_table(build_marker_table(result), prefix, ".lod.tsv")


@group.declare_command(
    "location-scores",
    section=Section.LINKAGE,
    summary="Compute multipoint LOD scores along the map.",
    writes=outputs.Files(outputs.OptionalFile(".location.png"), ".location.tsv"),
)
@click.option("--flanking", default=1, metavar="N", help="Markers to use on each side.")
@click.option("--points", default=10, metavar="N", help="Positions to evaluate in each interval.")
@click.option(
    "--beyond-cm", default=50.0, metavar="CM", help="Distance to scan beyond the end markers."
)
@options.make_plot_option(".location.png")
@options.prefix
@shared.with_markers
@shared.with_trait
@shared.with_pedigree
def run_location_scores(
    pedigree: Pedigree, trait: Any, prefix: OutputLocation, plot: bool, **arguments: Any
) -> None:
    """Compute multipoint LOD scores along the map. Writes PREFIX.location.tsv and .png."""
    from daskgen.pedigree.multipoint import location_scores

    result = location_scores(pedigree, shared.require_trait(trait, pedigree), **arguments)
    names = ["chromosome", "left_marker", "right_marker", "cm", "cm_male", "cm_female", "lod"]
    shared.write_table(result[names].to_dataframe(), prefix, ".location.tsv")
    if plot:
        from daskgen.plot.pedigree import location_scores as figure

        shared.save_plot(figure, result, prefix, ".location.png")


@group.declare_command(
    "allele-frequencies",
    section=Section.LINKAGE,
    summary="Estimate the founders' allele frequencies.",
    writes=outputs.Files(".frequencies.tsv"),
)
@options.prefix
@shared.with_markers
@shared.with_pedigree
def run_allele_frequencies(prefix: OutputLocation, **arguments: Any) -> None:
    """Estimate the founders' allele frequencies. Writes PREFIX.frequencies.tsv."""
    from daskgen.pedigree.marker_fits import allele_frequencies
    from daskgen.pedigree.tables import build_marker_table

    shared.write_table(
        build_marker_table(allele_frequencies(**arguments)), prefix, ".frequencies.tsv"
    )


@group.declare_command(
    "gamete-competition",
    section=Section.LINKAGE,
    summary="Test transmission to affected children.",
    writes=outputs.Files(".gametes.tsv"),
)
@click.option(
    "--trait", "status", required=True, metavar="NAME", help="Column of affection status."
)
@options.prefix
@shared.with_markers
@shared.with_pedigree
def run_gamete_competition(prefix: OutputLocation, **arguments: Any) -> None:
    """Test transmission to affected children. Writes PREFIX.gametes.tsv."""
    from daskgen.pedigree.marker_fits import gamete_competition
    from daskgen.pedigree.tables import build_marker_table

    shared.write_table(build_marker_table(gamete_competition(**arguments)), prefix, ".gametes.tsv")


@group.declare_command(
    "risk",
    section=Section.LINKAGE,
    summary="Compute a person's genetic risk.",
    writes=outputs.Files(".risk.tsv"),
)
@click.option(
    "--person",
    metavar="ID",
    help="The consultand. If omitted, PEDIGREE must hold two copies of a family.",
)
@click.option(
    "--mutation",
    callback=options.parse_numbers,
    default="0,0",
    metavar="MALE,FEMALE",
    help="Mutation rates at the trait locus.",
)
@shared.markers
@options.prefix
@options.with_workers
@shared.with_trait
@shared.with_pedigree
def run_risk(
    prefix: OutputLocation, markers: tuple[str, ...], storage_options: Any, **arguments: Any
) -> None:
    """Compute a person's genotype and phenotype probabilities. Writes PREFIX.risk.tsv."""
    from daskgen.pedigree.risks import risk

    risks = risk(markers=options.split_names(markers) or None, **arguments)["risk"].to_series()
    logger.info(
        "\n".join(f"{outcome}: {probability:.5g}" for outcome, probability in risks.items())
    )
    shared.write_table(risks.rename_axis("outcome").reset_index(), prefix, ".risk.tsv")


@group.declare_command(
    "likelihood",
    section=Section.LINKAGE,
    summary="Compute each family's log-likelihood.",
    writes=outputs.Files(".likelihood.tsv"),
)
@shared.markers
@options.prefix
@options.with_workers
@shared.with_trait
@shared.with_pedigree
def run_likelihood(
    pedigree: Pedigree, trait: Any, markers: tuple[str, ...], prefix: OutputLocation, **_: Any
) -> None:
    """Compute each family's log-likelihood at the named loci. Writes PREFIX.likelihood.tsv."""
    from daskgen.pedigree.risks import likelihood

    loci = dict.fromkeys([trait] * (trait is not None) + options.split_names(markers))
    result = likelihood(pedigree, list(loci) or None)[["family_id", "log_likelihood"]]
    shared.write_table(result.to_dataframe(), prefix, ".likelihood.tsv")


@group.declare_command(
    "drop-genes",
    section=Section.SIMULATION,
    summary="Simulate the pedigree's loci.",
    writes=outputs.Files(".pedigree.tsv"),
)
@click.option("--replicates", default=1, metavar="N", help="Number of replicates.")
@click.option("--keep-founders", is_flag=True, help="Keep the founders' observed genotypes.")
@click.option(
    "--missing-rate", default=0.0, metavar="X", help="Fraction of calls to set to missing."
)
@click.option(
    "--form",
    type=click.Choice(["unordered", "ordered", "founder-genes", "populations"]),
    default="unordered",
    help="Genotype format. All but unordered list the paternal allele first.",
)
@options.seed
@options.prefix
@options.with_workers
@shared.with_pedigree
def run_drop_genes(
    pedigree: Pedigree, form: str, prefix: OutputLocation, storage_options: Any, **arguments: Any
) -> None:
    """Simulate the pedigree's loci. Writes PREFIX.pedigree.tsv."""
    from daskgen.dataset.output import format_table
    from daskgen.pedigree.gene_drop import drop_genes
    from daskgen.pedigree.tables import dropped_table

    table = dropped_table(pedigree, drop_genes(pedigree, **arguments), form)
    # This file is program input, so alleles such as + are not formula-escaped.
    prefix.with_suffix(".pedigree.tsv").write(format_table(table, "NA"))
    logger.info(f"Wrote {prefix}.pedigree.tsv.")


@group.declare_command(
    "drop-into-store",
    section=Section.SIMULATION,
    summary="Simulate genotypes with crossovers.",
    writes=outputs.Store(),
)
@click.option(
    "--variants", type=int, metavar="N", help="Number of synthetic SNPs, instead of --store."
)
@click.option(
    "--missing-rate", default=0.0, metavar="X", help="Fraction of calls to set to missing."
)
@options.seed
@click.option("-o", "--out", required=True, metavar="STORE", help="The store to write.")
@shared.with_optional_store
@shared.with_pedigree
def run_drop_into_store(
    pedigree: Pedigree, ds: Any, variants: int | None, out: str, **arguments: Any
) -> None:
    """Simulate genotypes with crossovers: at synthetic SNPs, those of --store, or --loci."""
    from daskgen.pedigree.gene_drop import drop_into_store

    n_sources = (ds is not None) + (variants is not None)
    if n_sources > 1 or not (n_sources or pedigree.loci):
        raise click.UsageError("Give one of --variants, --store and --loci.")
    drop_into_store(pedigree, ds if variants is None else variants, out, **arguments)
