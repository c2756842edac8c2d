"""Options and helpers shared by the `daskgen pedigree` commands."""

from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from daskgen.cli import options
from daskgen.cli.options import CommandFunction
from daskgen.errors import DaskgenError
from daskgen.log import logger

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from daskgen.io.outputs import OutputLocation
    from daskgen.pedigree import Pedigree


def with_pedigree(command: CommandFunction) -> CommandFunction:
    """Add PEDIGREE, --loci and --phenotypes. `command` receives the parsed `pedigree`."""

    @wraps(command)
    def run_command(
        pedigree: str, loci: str | None, phenotypes: str | None, **arguments: Any
    ) -> None:
        from daskgen.pedigree.model import read

        command(pedigree=read(pedigree, loci=loci, phenotypes=phenotypes), **arguments)

    for option in (
        click.option(
            "--phenotypes", metavar="FILE", help="Table of the genotypes of each phenotype."
        ),
        click.option(
            "--loci", metavar="FILE", help="Table of alleles, frequencies and map positions."
        ),
        click.argument("pedigree"),
    ):
        run_command = option(run_command)
    return run_command


def with_optional_store(command: CommandFunction) -> CommandFunction:
    """Add --store and the filter options. `command` receives `ds`: None without --store."""

    @wraps(command)
    def run_command(store: str | None, **arguments: Any) -> None:
        filters = options.FilterOptions.pop_from(arguments)
        if store is None:
            if filters:
                raise DaskgenError(
                    "--region, --keep, --remove, --extract and --exclude need --store."
                )
            return command(ds=None, **arguments)
        return command(ds=filters.open_filtered(store, arguments["storage_options"]), **arguments)

    store = click.option("--store", metavar="STORE", help="Take the markers from these genotypes.")
    return options.with_workers(store(options.add_filter_options(run_command)))


def with_markers(command: CommandFunction) -> CommandFunction:
    """Add --markers and --store. `command` receives `markers`: a Dataset, names or None (all)."""

    @wraps(command)
    def run_command(ds: xr.Dataset | None, markers: tuple[str, ...], **arguments: Any) -> None:
        del arguments["storage_options"]
        if ds is not None and markers:
            raise DaskgenError("--markers cannot be used with --store. Use --extract instead.")
        command(markers=(options.split_names(markers) or None) if ds is None else ds, **arguments)

    return with_optional_store(markers(run_command))


def with_trait(command: CommandFunction) -> CommandFunction:
    """Add the trait options.

    `command` receives `trait`: a locus name or, with --penetrances, a `Disease`.
    """

    @wraps(command)
    def run_command(
        trait: str | None,
        penetrances: list[float] | None,
        frequency: float | None,
        x_linked: bool,
        **arguments: Any,
    ) -> None:
        from daskgen.pedigree.evidence import Disease

        if penetrances is None or trait is None:
            if penetrances or frequency is not None or x_linked:
                raise DaskgenError("A disease model needs both --trait and --penetrances.")
            return command(trait=trait, **arguments)
        allele_frequency = Disease.frequency if frequency is None else frequency
        return command(trait=Disease(trait, penetrances, allele_frequency, x_linked), **arguments)

    for option in (
        click.option("--x-linked", is_flag=True, help="The disease locus is on X."),
        click.option(
            "--frequency",
            type=float,
            metavar="X",
            help="Frequency of the disease allele.  [default: 0.001]",
        ),
        click.option(
            "--penetrances",
            callback=options.parse_numbers,
            metavar="F0,F1,F2",
            help="Penetrances for 0, 1 and 2 disease alleles.",
        ),
        click.option(
            "--trait",
            metavar="NAME",
            help="A locus; or, with --penetrances, a column of affection status.",
        ),
    ):
        run_command = option(run_command)
    return run_command


def require_trait(trait: Any, pedigree: Pedigree) -> Any:
    if trait is None:
        names = ", ".join(pedigree.columns.columns[:8]) or "none"
        raise DaskgenError(f"Give --trait. The pedigree's columns are: {names}.")
    return trait


def write_table(table: pd.DataFrame, prefix: OutputLocation, suffix: str) -> None:
    from daskgen.dataset.output import write_spreadsheet_table

    write_spreadsheet_table(table, prefix.with_suffix(suffix))
    logger.info(f"Wrote {prefix}{suffix}.")


def save_plot(plot_function: Any, result: xr.Dataset, prefix: OutputLocation, suffix: str) -> None:
    from daskgen.plot.style import open_png_figure

    with open_png_figure(prefix.with_suffix(suffix), (7, 4.5)) as png_figure:
        plot_function(result, ax=png_figure.subplots())
    logger.info(f"Wrote {prefix}{suffix}.")


markers = click.option(
    "--markers", multiple=True, metavar="A,B", help="Loci of the pedigree.  [default: all]"
)
