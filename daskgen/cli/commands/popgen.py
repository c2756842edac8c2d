"""Commands for LD pruning, PCA and ancestry."""

from operator import itemgetter
from typing import TYPE_CHECKING, Any

import click

from daskgen.cli import options, outputs
from daskgen.cli.group import Section, main
from daskgen.errors import DaskgenError, check_range, format_examples
from daskgen.log import logger

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from daskgen.io.outputs import OutputLocation


@main.declare_command(
    "prune",
    section=Section.ANCESTRY,
    summary="Prune variants for linkage disequilibrium.",
    writes=outputs.Files(""),
)
@click.option("--r2", default=0.2, metavar="X", help="Maximum r2 between retained variants.")
@click.option("--window-kb", default=500.0, metavar="KB", help="LD window, in kilobases.")
@options.min_maf
@click.option("-o", "--out", "path", required=True, metavar="FILE", help="The list to write.")
@options.with_genotypes
def run_prune(ds: xr.Dataset, path: OutputLocation, storage_options: Any, **arguments: Any) -> None:
    """Prune variants for linkage disequilibrium (LD), and write a list for --extract.

    A variant without a unique ID is listed as CONTIG:POSITION:REF:ALT.
    """
    from daskgen.dataset.output import write_ids
    from daskgen.dataset.select import get_variant_names
    from daskgen.popgen.ld import ld_prune

    write_ids(get_variant_names(ds, ld_prune(ds, **arguments).values), path)


@main.declare_command(
    "pca",
    section=Section.ANCESTRY,
    summary="Compute principal components.",
    writes=outputs.Files(
        outputs.OptionalFile(".loadings.tsv", itemgetter("loadings")), ".eigenval", ".eigenvec"
    ),
)
@click.option("-k", "n_components", default=10, metavar="N", help="Number of principal components.")
@click.option(
    "--method",
    type=click.Choice(["auto", "gram", "lanczos"]),
    default="auto",
    help="gram forms the samples' Gram matrix; lanczos only multiplies by it.",
)
@click.option(
    "--scale/--no-scale", default=True, help="Divide variants by their standard deviation."
)
@click.option(
    "--model",
    "--coding",
    "coding",
    type=click.Choice(["additive", "carrier", "dominant", "recessive"]),
    default="additive",
    help="Genotype coding.",
)
@options.min_maf
@click.option("--fit-on", metavar="FILE", help="Fit to the listed samples; project the rest.")
@click.option("--loadings", is_flag=True, help="Also write PREFIX.loadings.tsv.")
@click.option("--zarr", metavar="STORE", help="Also save the fit, as a reference for project.")
@click.option(
    "--tolerance", default=1e-3, metavar="X", help="Maximum residual, relative to the eigenvalue."
)
@options.seed
@options.field
@options.prefix
@options.with_genotypes
def run_pca(
    ds: xr.Dataset, prefix: OutputLocation, fit_on: str | None, zarr: str | None, **arguments: Any
) -> None:
    """Compute principal components. Writes PREFIX.eigenvec and .eigenval in PLINK's format."""
    from daskgen.dataset.labels import get_sample_ids
    from daskgen.dataset.output import write_components
    from daskgen.io.tables.samples import read_ids
    from daskgen.popgen.pca import pca

    fit_ids = None if fit_on is None else read_ids(fit_on, get_sample_ids(ds))
    result = pca(ds, fit_on=fit_ids, out=zarr, **arguments)
    omit_loadings = zarr is not None and not arguments["loadings"]
    write_components(result.drop_dims("variants") if omit_loadings else result, prefix)


@main.declare_command(
    "project",
    section=Section.ANCESTRY,
    summary="Project samples onto reference PCs.",
    writes=outputs.Files(
        outputs.OptionalFile(".ancestry.tsv", itemgetter("labels")), ".eigenval", ".eigenvec"
    ),
)
@click.option("--reference", required=True, metavar="STORE", help="A fit saved by pca --zarr.")
@click.option(
    "--min-overlap", default=0.25, metavar="X", help="Minimum fraction of the reference to match."
)
@click.option("--labels", metavar="FILE", help="Table of the reference samples' populations.")
@click.option("--label", metavar="NAME", help="The column of --labels, if it has several.")
@click.option(
    "--min-probability",
    default=0.9,
    metavar="P",
    help="Minimum probability to assign a population.",
)
@options.components_used
@options.field
@options.prefix
@options.with_genotypes
def run_project(
    ds: xr.Dataset,
    reference: str,
    labels: str | None,
    label: str | None,
    min_probability: float,
    n_components: int | None,
    prefix: OutputLocation,
    storage_options: Any,
    **arguments: Any,
) -> None:
    """Project samples onto a reference's principal components. Writes PREFIX.eigenvec.

    With --labels, also assigns ancestry and writes PREFIX.ancestry.tsv.
    """
    from daskgen.dataset.output import write_components, write_spreadsheet_table
    from daskgen.dataset.store import open_store
    from daskgen.popgen.ancestry import assign_ancestry
    from daskgen.popgen.projection import project

    groups = _read_labels(labels, label)
    fit = open_store(reference, storage_options=storage_options)
    check_range("--min-probability", min_probability, 0, 1)
    if n_components is not None and "components" in fit.dims:
        check_range("-k", n_components, 1, fit.sizes["components"], integer=True)
        fit = fit.isel(components=slice(n_components))
    result = project(ds, fit, **arguments)
    write_components(result, prefix)
    if groups is not None:
        table = assign_ancestry(result, groups, reference=fit, min_probability=min_probability)
        write_spreadsheet_table(table.reset_index(), prefix.with_suffix(".ancestry.tsv"))
        logger.info(f"Wrote {prefix}.ancestry.tsv.")


def _read_labels(path: str | None, column: str | None) -> pd.DataFrame | None:
    from daskgen.io.tables.samples import read_table

    if path is None:
        if column is not None:
            raise DaskgenError(f"--label {column} needs --labels, the table that has that column.")
        return None
    table = read_table(path, columns=None if column is None else [column])
    names = [name for name in table.columns if name != "FID" or column == "FID"]
    if len(names) != 1:
        raise DaskgenError(
            f"--labels {path} must have one column of labels, or --label must name one; "
            f"it has {format_examples(names, 10)}."
        )
    return table  # includes FID, for matching IDs


@main.declare_command(
    "ancestry-markers",
    section=Section.ANCESTRY,
    summary="Select ancestry-informative markers.",
    writes=outputs.Files(".markers.tsv", ".markers.id"),
)
@click.option("--labels", required=True, metavar="FILE", help="Table of the samples' populations.")
@click.option("--label", metavar="NAME", help="The column of --labels, if it has several.")
@options.sex
@click.option("-n", "n_markers", default=100, metavar="N", help="Number of markers to select.")
@click.option(
    "--balance/--no-balance",
    default=True,
    help="Distinguish every pair of populations, or take the top-ranked markers.",
)
@click.option("--r2", type=float, metavar="X", help="Prune for LD: maximum r2 between markers.")
@click.option("--window-kb", default=500.0, metavar="KB", help="LD window, in kilobases.")
@options.min_maf
@options.prefix
@options.with_genotypes
def run_ancestry_markers(
    ds: xr.Dataset,
    labels: str,
    label: str | None,
    sex: str | None,
    prefix: OutputLocation,
    storage_options: Any,
    **arguments: Any,
) -> None:
    """Select the variants whose allele frequencies differ most between populations.

    Writes PREFIX.markers.tsv, best first, and the list PREFIX.markers.id, for --extract.
    """
    from daskgen.cli.phenotypes import read_columns, read_sex
    from daskgen.dataset.output import write_ids, write_spreadsheet_table
    from daskgen.dataset.select import get_variant_names
    from daskgen.popgen.ancestry_markers import ancestry_markers, build_marker_table

    groups = _read_labels(labels, label)
    assert groups is not None
    arguments["sex"] = read_sex(sex, lambda names: read_columns(names, labels, None))
    result = ancestry_markers(ds, groups, **arguments)
    write_spreadsheet_table(build_marker_table(result), prefix.with_suffix(".markers.tsv"))
    marker_names = get_variant_names(result, result["variant_is_marker"].values)
    write_ids(marker_names, prefix.with_suffix(".markers.id"))
