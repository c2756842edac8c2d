"""Commands for variant and sample statistics and quality control."""

from typing import TYPE_CHECKING, Any

import click

from daskgen.cli import options, outputs
from daskgen.cli.group import Section, main
from daskgen.log import logger

if TYPE_CHECKING:
    import xarray as xr

    from daskgen.io.outputs import OutputLocation

_sex_option = click.option(
    "--sex",
    metavar="FILE",
    help="A table with a column SEX: 1/2, M/F or male/female.  [default: the store's]",
)


_STATS_FILES = outputs.Files(
    outputs.OptionalFile(".variants.tsv", lambda p: p["only"] != "samples", can_be_stale=False),
    outputs.OptionalFile(".samples.tsv", lambda p: p["only"] != "variants", can_be_stale=False),
)


@main.declare_command(
    "stats",
    section=Section.QUALITY,
    summary="Compute call rates and allele frequencies.",
    writes=_STATS_FILES,
)
@click.option("--only", type=click.Choice(["variants", "samples"]), help="Write only that table.")
@_sex_option
@options.prefix
@options.with_genotypes
def run_stats(
    ds: xr.Dataset, only: str | None, sex: str | None, prefix: OutputLocation, storage_options: Any
) -> None:
    """Compute variant and sample statistics. Writes PREFIX.variants.tsv and .samples.tsv."""
    from daskgen.cli.phenotypes import read_sex
    from daskgen.dataset.contigs import classify_variants
    from daskgen.quality.output import write_sample_table, write_variant_table
    from daskgen.quality.stats import sample_stats, variant_stats

    kinds = classify_variants(ds)
    if only != "samples":
        table = variant_stats(ds, sex=read_sex(sex), lazy=True)
        write_variant_table(table, prefix.with_suffix(".variants.tsv"))
    has_autosomes = kinds is None or not kinds.all()
    if only == "samples" or (only is None and has_autosomes):
        write_sample_table(sample_stats(ds), prefix.with_suffix(".samples.tsv"))
        logger.info(f"Wrote {prefix}.samples.tsv.")


@main.declare_command(
    "sex-check",
    section=Section.QUALITY,
    summary="Infer sex from X and Y.",
    writes=outputs.Files(".sex.tsv"),
)
@_sex_option
@options.prefix
@options.with_genotypes
def run_sex_check(
    ds: xr.Dataset, sex: str | None, prefix: OutputLocation, storage_options: Any
) -> None:
    """Infer sex from X and Y. Writes PREFIX.sex.tsv."""
    from daskgen.cli.phenotypes import read_sex
    from daskgen.quality.output import write_sample_table
    from daskgen.quality.stats import sex_check

    write_sample_table(sex_check(ds, sex=read_sex(sex)), prefix.with_suffix(".sex.tsv"))
    logger.info(f"Wrote {prefix}.sex.tsv.")


@main.declare_command(
    "qc",
    section=Section.QUALITY,
    summary="List the samples and variants that pass QC.",
    writes=outputs.Files(".exclusions.tsv", ".variants.id", ".samples.id"),
)
@click.option("--cases", metavar="FILE", help="A list of the cases; all others are controls.")
@_sex_option
@click.option(
    "--min-sample-call-rate", default=0.95, metavar="X", help="Minimum call rate of a sample."
)
@click.option(
    "--heterozygosity-sd",
    default=5.0,
    metavar="X",
    help="Heterozygosity outlier threshold, in standard deviations.",
)
@click.option(
    "--check-sex/--no-check-sex",
    default=True,
    help="Drop samples whose inferred and reported sex differ.",
)
@click.option(
    "--min-variant-call-rate", default=0.95, metavar="X", help="Minimum call rate of a variant."
)
@click.option("--min-maf", default=0.0, metavar="X", help="Minimum minor allele frequency (MAF).")
@click.option("--min-mac", default=0.0, metavar="N", help="Minimum minor allele count (MAC).")
@click.option(
    "--hwe-p",
    default=1e-6,
    metavar="P",
    help="Hardy-Weinberg p-value threshold; divided by 10 for every 1,000 samples.",
)
@click.option(
    "--missingness-p",
    default=1e-5,
    metavar="P",
    help="P-value threshold for differential missingness between cases and controls.",
)
@click.option("--min-r2", default=0.3, metavar="X", help="Minimum imputation quality (r2).")
@click.option("--pass-only/--any-filter", default=True, help="Drop variants that failed a FILTER.")
@click.option("--min-dp", default=10.0, metavar="N", help="Calls with lower depth become missing.")
@click.option(
    "--min-gq", default=20.0, metavar="N", help="Calls with lower genotype quality become missing."
)
@options.prefix
@options.with_genotypes
def run_qc(
    ds: xr.Dataset,
    cases: str | None,
    sex: str | None,
    prefix: OutputLocation,
    storage_options: Any,
    **thresholds: Any,
) -> None:
    """List the samples and variants that pass quality control. 0 turns a filter off.

    PREFIX.samples.id is for --keep, and PREFIX.variants.id for --extract.
    PREFIX.exclusions.tsv lists the excluded samples and variants, with reasons.
    """
    import pandas as pd

    from daskgen.cli.phenotypes import read_sex
    from daskgen.dataset.labels import get_sample_ids
    from daskgen.dataset.select import build_mask
    from daskgen.io.tables.samples import read_ids
    from daskgen.quality.output import write_qc
    from daskgen.quality.qc import qc

    ids, status = get_sample_ids(ds), None
    if cases is not None:
        status = pd.Series(build_mask(ds, "samples", read_ids(cases, ids)), ids)
    write_qc(qc(ds, cases=status, sex=read_sex(sex), **thresholds), prefix)
