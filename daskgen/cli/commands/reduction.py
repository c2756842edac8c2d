"""Commands for feature reduction."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from daskgen.cli import options, outputs
from daskgen.cli.group import Section, main
from daskgen.errors import DaskgenError, check_range
from daskgen.log import logger

if TYPE_CHECKING:
    import xarray as xr

    from daskgen.io.location import Location

_METRICS = ["icc", "minr2", "pc1", "stdmi"]
_threshold_option = click.option(
    "--threshold",
    required=True,
    type=float,
    metavar="X",
    help="Minimum information that a merged group retains, 0 to 1.",
)
_zarr_option = click.option(
    "--zarr",
    "out",
    metavar="STORE",
    help="Also save the unrounded result as Zarr, so that it need not fit in memory.",
)
_plot_option = options.make_plot_option(".png", default=False)


# Without --plot, PREFIX.png is never a stale output: any program may have written it.
_PLOT_FILE = outputs.OptionalFile(".png", can_be_stale=False)

_FIT_FILES = outputs.Files(_PLOT_FILE, ".reduced.tsv", ".key.tsv", ".fit.json")


def _with_features(command: options.CommandFunction) -> options.CommandFunction:
    """Add, open and filter TABLE, a table or genotype store. `command` receives it as `data`."""

    @wraps(command)
    def run_command(
        table: str,
        features_in_rows: bool | None,
        id_column: str | None,
        missing: tuple[str, ...],
        not_missing: tuple[str, ...],
        **arguments: Any,
    ) -> None:
        from daskgen.reduction.tables import is_genotype_store, read_features

        check_range("--threshold", arguments.get("threshold", 0), 0, 1)
        storage_options = arguments["storage_options"]
        filters = options.FilterOptions.pop_from(arguments)
        data: xr.Dataset | xr.DataArray
        if is_genotype_store(table, storage_options):
            data = filters.open_filtered(table, storage_options)
        elif filters.region:
            raise DaskgenError("--region needs a genotype store. For a table, use --extract.")
        else:
            table_options: dict[str, Any] = {"id_column": id_column, "not_missing": not_missing}
            table_options |= {"features_in_rows": features_in_rows, "missing": missing}
            data = read_features(table, **table_options, storage_options=storage_options)
            if filters:
                sample_ids, feature_ids = data["sample_id"].values, data["feature_id"].values
                data = data.isel(
                    samples=filters.build_table_mask(sample_ids, "keep", "remove", table),
                    features=filters.build_table_mask(feature_ids, "extract", "exclude", table),
                )
        command(data=data, **arguments)

    decorators = [
        click.argument("table"),
        click.option(
            "--features-in-rows/--samples-in-rows",
            default=None,
            help="Orientation of TABLE.  [default: samples in rows, or as its labels imply]",
        ),
        click.option("--id-column", metavar="NAME", help="Column of row IDs."),
        options.missing,
        options.not_missing,
        options.prefix,
        options.add_filter_options,
    ]
    return options.with_workers(options.apply_options(run_command, decorators))


def _add_method_options(command: options.CommandFunction) -> options.CommandFunction:
    def make_choice_option(
        name: str, choices: list[str], help_text: str, default: str | None = None
    ) -> Any:
        return click.option(name, type=click.Choice(choices), default=default, help=help_text)

    decorators = [
        make_choice_option("--partitioner", [*_METRICS, "kmeans"], "Partitioning method.", "icc"),
        make_choice_option(
            "--correlation", ["pearson", "spearman"], "Correlation that ranks the pairs.", "pearson"
        ),
        make_choice_option("--metric", _METRICS, "Override the partitioner's metric."),
        make_choice_option("--reducer", ["mean", "pc1"], "Override the partitioner's reducer."),
        click.option("--tolerance", default=1e-4, metavar="X", help="Tolerance below --threshold."),
        click.option(
            "--niter",
            type=int,
            metavar="N",
            help="Maximum consecutive failed merges.  [default: a fifth of the features]",
        ),
        make_choice_option(
            "--search", ["binary", "linear"], "kmeans: how to search for k.", "binary"
        ),
        options.seed,
    ]
    return options.apply_options(command, decorators)


def _add_fit_options(command: options.CommandFunction) -> options.CommandFunction:
    output_options = [
        click.option(
            "--name-prefix",
            default="reduced_var_",
            metavar="TEXT",
            help="Name prefix of merged groups.",
        ),
        _plot_option,
        _zarr_option,
    ]
    return _threshold_option(
        _add_method_options(options.apply_options(_with_features(command), output_options))
    )


def _fit_and_write(
    analysis: Callable[..., xr.Dataset],
    prefix: Location,
    name_prefix: str,
    plot: bool,
    **arguments: Any,
) -> None:
    from daskgen.reduction.output import write_fit, write_reduced

    fit = analysis(prefix=name_prefix, **arguments)
    write_reduced(fit, prefix)
    write_fit(fit, prefix)
    if plot:
        from daskgen.plot.reduction import group_information, group_sizes

        _save_plots(fit, [group_information, group_sizes], prefix)


def _save_plots(result: xr.Dataset, plots: list[Callable[..., Any]], prefix: Location) -> None:
    from daskgen.plot.style import open_png_figure

    with open_png_figure(prefix.with_suffix(".png"), (5 * len(plots), 3.5)) as figure:
        for index, plot_function in enumerate(plots, 1):
            plot_function(result, ax=figure.add_subplot(1, len(plots), index))


@main.declare_command(
    "partition", section=Section.REDUCTION, summary="Merge correlated features.", writes=_FIT_FILES
)
@_add_fit_options
def run_partition(**arguments: Any) -> None:
    """Merge correlated features. Writes PREFIX.reduced.tsv, .key.tsv and .fit.json.

    TABLE is text, a workbook, Parquet, Zarr or a genotype store.
    """
    from daskgen.reduction.partitioning import partition

    _fit_and_write(partition, **arguments)


@main.declare_command(
    "super-partition",
    section=Section.REDUCTION,
    summary="Merge any number of features, in clusters.",
    writes=_FIT_FILES,
)
@click.option("--cluster-size", default=4000, metavar="N", help="Maximum features in a cluster.")
@_add_fit_options
def run_super_partition(**arguments: Any) -> None:
    """Run partition within clusters of correlated features, to scale to any number of them."""
    from daskgen.reduction.partitioning import super_partition

    _fit_and_write(super_partition, **arguments)


@main.declare_command(
    "apply-partition",
    section=Section.REDUCTION,
    summary="Apply a fitted partition to new samples.",
    writes=outputs.Files(".reduced.tsv"),
)
@click.option("--fit", required=True, metavar="FILE", help="A .fit.json that partition wrote.")
@_zarr_option
@_with_features
def run_apply_partition(fit: str, prefix: Location, **arguments: Any) -> None:
    """Apply a fitted partition to new samples. Writes PREFIX.reduced.tsv."""
    from daskgen.io.location import Location
    from daskgen.reduction.mapping import apply_partition
    from daskgen.reduction.output import read_fit, write_reduced

    mapping = read_fit(Location.from_path(fit, arguments["storage_options"]))
    write_reduced(apply_partition(fit=mapping, **arguments), prefix)


@main.declare_command(
    "partition-test",
    section=Section.REDUCTION,
    summary="Run a permutation test of a partition.",
    writes=outputs.Files(_PLOT_FILE, ".permutations.tsv", ".test.tsv"),
)
@click.option(
    "--thresholds",
    default="0.1,0.2,0.3,0.4,0.5,0.6",
    callback=options.parse_numbers,
    metavar="X,Y",
    help="The values of --threshold to try.",
)
@click.option(
    "--permutations", "n_permutations", default=100, metavar="N", help="Number of permutations."
)
@_add_method_options
@_plot_option
@_with_features
def run_partition_test(
    plot: bool, prefix: Location, storage_options: Any, **arguments: Any
) -> None:
    """Run a permutation test of a partition. Writes PREFIX.test.tsv and .permutations.tsv."""
    import pandas as pd

    from daskgen.dataset.output import write_spreadsheet_table
    from daskgen.reduction.permutation import SUMMARIES, partition_test

    result = partition_test(**arguments)
    summary = result.drop_dims("permutations").to_dataframe()
    write_spreadsheet_table(
        summary.rename_axis("threshold").reset_index(), prefix.with_suffix(".test.tsv")
    )
    permuted = pd.DataFrame({name: result[f"permuted_{name}"].to_series() for name in SUMMARIES})
    permuted = permuted.rename_axis(["threshold", "permutation"]).reset_index()
    write_spreadsheet_table(permuted, prefix.with_suffix(".permutations.tsv"))
    logger.info(f"Wrote {prefix}.test.tsv and .permutations.tsv.")
    if plot:
        from daskgen.plot.reduction import partition_test as draw

        _save_plots(result, [draw], prefix)
