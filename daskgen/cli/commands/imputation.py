"""Commands for imputation and its accuracy."""

from typing import TYPE_CHECKING, Any

import click

from daskgen.cli import options, outputs
from daskgen.cli.group import Section, main
from daskgen.log import logger

if TYPE_CHECKING:
    import xarray as xr

    from daskgen.io.outputs import OutputLocation


def _add_imputation_options(command: options.CommandFunction) -> options.CommandFunction:
    decorators = [
        click.option("--reference", metavar="STORE", help="Reference panel, preferably phased."),
        click.option(
            "--method",
            type=click.Choice(["auto", "haplotypes", "regression", "als"]),
            default="auto",
            help="auto uses haplotypes with a phased panel, else regression. Without a panel, "
            "haplotypes is more accurate but much slower.",
        ),
        click.option(
            "--window-kb",
            default=500.0,
            metavar="KB",
            help="A variant with no typed variant within KB gets the panel's allele frequency.",
        ),
        click.option(
            "--strand",
            type=click.Choice(["auto", "same", "unknown"]),
            default="auto",
            help="unknown drops A/T and C/G variants; auto keeps them if LD or frequency agrees.",
        ),
        options.seed,
    ]
    return options.apply_options(command, decorators)


@main.declare_command(
    "impute",
    section=Section.QUALITY,
    order=1,
    summary="Impute missing calls and untyped variants.",
    writes=outputs.Store(),
)
@_add_imputation_options
@click.option("-o", "--out", required=True, metavar="STORE", help="The store to write.")
@options.with_genotypes
def run_impute(ds: xr.Dataset, out: str, **arguments: Any) -> None:
    """Fill missing calls and, with a panel, impute untyped variants.

    The filters apply to STORE, not to the panel.
    """
    from daskgen.imputation.impute import impute

    impute(ds, out, **arguments)


@main.declare_command(
    "imputation-accuracy",
    section=Section.QUALITY,
    order=1,
    summary="Measure imputation accuracy on masked calls.",
    writes=outputs.Files(outputs.OptionalFile(".accuracy.png"), ".accuracy.tsv"),
)
@_add_imputation_options
@click.option(
    "--fraction",
    default=0.05,
    metavar="X",
    help="Fraction to mask: of variants with a panel, otherwise of calls.",
)
@options.make_plot_option(".accuracy.png")
@options.prefix
@options.with_genotypes
def run_imputation_accuracy(
    ds: xr.Dataset, prefix: OutputLocation, plot: bool, **arguments: Any
) -> None:
    """Mask calls and impute them. Writes PREFIX.accuracy.tsv and .accuracy.png."""
    import pandas as pd

    from daskgen.dataset.output import write_spreadsheet_table
    from daskgen.imputation.accuracy import imputation_accuracy

    result = imputation_accuracy(ds, **arguments)
    bins = {
        str(name)[4:]: variable.values
        for name, variable in result.items()
        if variable.dims == ("bins",)
    }
    write_spreadsheet_table(pd.DataFrame(bins), prefix.with_suffix(".accuracy.tsv"))
    if plot:
        from daskgen.plot.imputation import accuracy_by_frequency
        from daskgen.plot.style import open_png_figure

        with open_png_figure(prefix.with_suffix(".accuracy.png"), (5, 3.5)) as figure:
            accuracy_by_frequency(result, ax=figure.subplots())
    logger.info(f"Wrote {prefix}.accuracy.tsv{' and .png' * plot}.")
