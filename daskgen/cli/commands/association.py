"""Commands for GWAS, clumping and summary statistics."""

from typing import TYPE_CHECKING, Any

import click

from daskgen.cli import options, outputs
from daskgen.cli.group import Section, main
from daskgen.cli.mixed_options import add_mixed_model_options, pop_grm
from daskgen.models.glm import FAMILIES, LINKS

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from daskgen.io.outputs import OutputLocation

# Genotypes that take about ten seconds to scan. A larger job checkpoints its steps.
_SCAN_CHECKPOINT_COST = 2e10


def _get_gwas_suffixes(traits: pd.DataFrame, family: str) -> list[str]:
    """Return a file suffix for each trait, or for each category of a multinomial trait."""
    from daskgen.dataset.output import escape_file_name
    from daskgen.models.design import get_trait_names

    names = get_trait_names(traits)
    if FAMILIES[family].values == "category":
        names = [
            f"{name}.{value:g}" if isinstance(value, float) else f"{name}.{value}"
            for name in names
            for value in traits[name].dropna().unique()
        ]
    return [f".{escape_file_name(name)}.tsv" for name in names]


@main.declare_command(
    "gwas",
    section=Section.ASSOCIATION,
    summary="Test each variant against each trait.",
    writes=outputs.Files(),
)
@options.add_phenotype_options
@click.option(
    "--family", type=click.Choice(list(FAMILIES)), required=True, help="Model family of the trait."
)
@add_mixed_model_options
@click.option("--wald", is_flag=True, help="With --grm: refit the variance components per variant.")
@click.option("--seed", default=0, metavar="N", help="Random seed of the implicit method.")
@click.option(
    "--link",
    type=click.Choice(LINKS),
    help="Link function of the ordinal family.  [default: logit]",
)
@click.option(
    "--event", multiple=True, metavar="E,F", help="Cox: event column (1 = event, 0 = censored)."
)
@click.option("--entry", multiple=True, metavar="E,F", help="Cox: column of delayed entry times.")
@click.option(
    "--offset", multiple=True, metavar="O,P", help="Offset column, such as the log of an exposure."
)
@click.option(
    "--model",
    "--coding",
    "model",
    type=click.Choice(["additive", "dominant", "recessive"]),
    default="additive",
    help="Genotype coding.",
)
@click.option("--condition", multiple=True, metavar="ID,ID", help="Variants to fit as covariates.")
@click.option(
    "--interaction", metavar="C", help="Also test each variant's interaction with this covariate."
)
@click.option(
    "--robust/--no-robust",
    default=True,
    help="Interaction: use corrected tests, not textbook ones.",
)
@click.option("--pedigree", metavar="FILE", help="A .fam or a table of parents, for --maternal.")
@click.option(
    "--maternal",
    is_flag=True,
    help="Also test the maternal genotype and its interaction with the child's.",
)
@click.option(
    "--inverse-normal", is_flag=True, help="Linear: apply the rank-based inverse normal transform."
)
@options.sex
@click.option(
    "--min-mac", default=5, metavar="N", help="Minimum minor allele count (MAC) to test a variant."
)
@click.option(
    "--saddlepoint/--no-saddlepoint",
    default=True,
    help="Use the saddlepoint approximation in score tests and for non-normal linear traits.",
)
@click.option(
    "--variance-weights/--no-variance-weights",
    default=True,
    help="Linear: weight samples if the residual variance depends on the covariates.",
)
@click.option(
    "--refit-below",
    default=1e-4,
    metavar="P",
    help="Score tests: refit the full model below this p-value; 0 refits no effect.",
)
@options.field
@options.prefix
@options.zarr
@options.with_genotypes
def run_gwas(
    ds: xr.Dataset, prefix: OutputLocation, zarr: str | None, overwrite: bool, **arguments: Any
) -> None:
    """Test each variant against each trait. Writes PREFIX.TRAIT.tsv."""
    from daskgen.association.gwas import gwas
    from daskgen.cli.phenotypes import make_column_reader, pop_phenotypes, read_sex
    from daskgen.dataset.output import escape_file_name, write_associations
    from daskgen.engine.resources import get_current_workers

    read_columns = make_column_reader(arguments)
    traits, covariates = pop_phenotypes(arguments)
    suffixes = _get_gwas_suffixes(traits, arguments["family"])
    prefix.declare_suffixes(suffixes)
    arguments["sex"] = read_sex(arguments["sex"], read_columns)
    for argument_name in ("event", "entry", "offset"):
        columns = options.split_names(arguments[argument_name])
        arguments[argument_name] = read_columns(columns) if columns else None
    arguments["condition"] = options.split_names(arguments["condition"])
    arguments["grm"] = pop_grm(arguments)
    n_tests = ds.sizes.get("variants", 0) * traits.shape[1]
    # Each additional linear trait adds one vector to the pass; other families add a full scan.
    n_scans = 1 + (traits.shape[1] - 1) / (10 if arguments["family"] == "linear" else 1)
    is_large = (
        n_scans * ds.sizes.get("variants", 0) * ds.sizes.get("samples", 0) > _SCAN_CHECKPOINT_COST
        or 400 * n_tests > get_current_workers().client_memory
    )
    with outputs.open_result_store(
        prefix.with_suffix(min(suffixes, default="")), zarr, is_large, overwrite
    ) as output_options:
        result = gwas(ds, traits, covariates, lazy=True, **output_options, **arguments)
        prefix.declare_suffixes(
            f".{escape_file_name(name)}.tsv" for name in result["traits"].values
        )
        write_associations(result, prefix)


@main.declare_command(
    "clump",
    section=Section.ASSOCIATION,
    summary="Clump GWAS results into loci by LD.",
    writes=outputs.Files(".clumps.tsv"),
)
@click.option("--hits", "table", required=True, metavar="FILE", help="A results table from gwas.")
@click.option("--p1", default=1e-4, metavar="P", help="Maximum p-value of a lead variant.")
@click.option("--p2", default=0.01, metavar="P", help="Maximum p-value of a clump member.")
@click.option("--r2", default=0.5, metavar="X", help="Minimum r2 with the lead variant.")
@click.option("--window-kb", default=250.0, metavar="KB", help="LD window, in kilobases.")
@options.prefix
@options.with_genotypes
def run_clump(
    ds: xr.Dataset, table: str, prefix: OutputLocation, storage_options: Any, **arguments: Any
) -> None:
    """Clump GWAS results into loci by LD. Writes PREFIX.clumps.tsv."""
    from daskgen.association.clumping import clump
    from daskgen.dataset.output import write_clumps
    from daskgen.dataset.sumstats import read_associations

    hits = read_associations(table, max(arguments["p1"], arguments["p2"]))
    write_clumps(clump(ds, hits, **arguments), prefix)


def _get_ssf_paths(parameters: dict[str, Any]) -> list[str]:
    from daskgen.dataset.gwas_ssf import get_ssf_suffixes

    return [parameters["prefix"] + suffix for suffix in get_ssf_suffixes([parameters["trait"]])]


@main.declare_command(
    "ssf",
    section=Section.ASSOCIATION,
    summary="Write GWAS results as GWAS-SSF.",
    writes=outputs.Delegated(get_paths=_get_ssf_paths),
)
@click.option("--hits", "table", required=True, metavar="FILE", help="A results table from gwas.")
@click.option("--trait", required=True, metavar="NAME", help="The trait's name.")
@options.build
@options.species
@options.metadata
@options.prefix
@options.memory
def run_ssf(table: str, trait: str, memory: str | None, **arguments: Any) -> None:
    """Convert GWAS results to GWAS-SSF. Writes PREFIX.TRAIT.ssf.tsv and its metadata file."""
    from daskgen.dataset.gwas_ssf import write_ssf
    from daskgen.dataset.sumstats import read_association_batches
    from daskgen.engine.resources import use_scheduler

    with use_scheduler("threads", None, memory):
        batches = (hits.assign_coords(traits=[trait]) for hits in read_association_batches(table))
        write_ssf(batches, **arguments)
