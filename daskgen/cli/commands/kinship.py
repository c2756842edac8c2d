"""Commands for kinship and the genomic relationship matrix (GRM)."""

from typing import TYPE_CHECKING, Any

import click

from daskgen.cli import options, outputs
from daskgen.cli.group import Section, main

if TYPE_CHECKING:
    import xarray as xr

    from daskgen.io.outputs import OutputLocation

# Operations that take about ten seconds. A larger job checkpoints its steps.
_GRM_CHECKPOINT_COST = 1e13


@main.declare_command(
    "king",
    section=Section.RELATIVES,
    summary="Find related pairs and an unrelated set.",
    writes=outputs.Files(".kin0", ".unrelated.id"),
)
@click.option("--threshold", default=0.0442, metavar="X", help="Report pairs with kinship above X.")
@click.option(
    "--cutoff",
    "--max-kinship",
    "cutoff",
    default=0.0884,
    metavar="X",
    help="Maximum kinship between samples in PREFIX.unrelated.id.",
)
@click.option("--cases", metavar="FILE", help="Samples to prefer in the unrelated set.")
@click.option(
    "--method",
    type=click.Choice(["auto", "robust", "inbred"]),
    default="auto",
    help="KING-robust, or its counterpart for inbred lines; auto chooses by heterozygosity.",
)
@options.prefix
@options.zarr
@options.with_genotypes
def run_king(
    ds: xr.Dataset,
    threshold: float,
    cutoff: float,
    cases: str | None,
    method: str,
    prefix: OutputLocation,
    zarr: str | None,
    **store_options: Any,
) -> None:
    """Estimate KING-robust kinship. Writes PREFIX.kin0, and an unrelated set to .unrelated.id."""
    import pandas as pd

    from daskgen.dataset.labels import get_sample_ids
    from daskgen.dataset.output import write_ids, write_kinship
    from daskgen.io.tables.samples import read_ids
    from daskgen.kinship.king import king_pairs
    from daskgen.kinship.unrelated import unrelated

    preferred = None if cases is None else pd.Series(True, read_ids(cases, get_sample_ids(ds)))
    pairs = king_pairs(
        ds, min(threshold, cutoff), method=method, out=zarr, **store_options
    ).compute()
    is_unrelated = unrelated(pairs, cutoff, cases=preferred)
    if threshold > cutoff:
        pairs = pairs.isel(pairs=pairs["stat_kinship"].values > threshold)
    write_kinship(pairs, prefix)
    write_ids(is_unrelated.index[is_unrelated].tolist(), prefix.with_suffix(".unrelated.id"))


@main.declare_command(
    "pc-relate",
    section=Section.RELATIVES,
    summary="Estimate kinship adjusted for ancestry.",
    writes=outputs.Files(".kin0"),
)
@click.option("--pcs", required=True, metavar="FILE", help="An .eigenvec, from pca --fit-on.")
@options.components_used
@click.option(
    "--fit-on", metavar="FILE", help="Unrelated samples for estimating allele frequencies."
)
@click.option("--threshold", default=0.0442, metavar="X", help="Report pairs with kinship above X.")
@options.min_maf
@options.prefix
@options.zarr
@options.with_genotypes
def run_pc_relate(
    ds: xr.Dataset,
    pcs: str,
    fit_on: str | None,
    prefix: OutputLocation,
    zarr: str | None,
    **arguments: Any,
) -> None:
    """Estimate kinship adjusted for ancestry and admixture. Writes PREFIX.kin0."""
    from daskgen.dataset.labels import get_sample_ids
    from daskgen.dataset.output import write_kinship
    from daskgen.io.tables.samples import read_ids, read_table
    from daskgen.kinship.pc_relate import pc_relate_pairs

    fit_ids = None if fit_on is None else read_ids(fit_on, get_sample_ids(ds))
    pairs = pc_relate_pairs(ds, read_table(pcs), fit_on=fit_ids, out=zarr, **arguments)
    write_kinship(pairs.compute(), prefix)


@main.declare_command(
    "grm",
    section=Section.RELATIVES,
    summary="Build the genomic relationship matrix.",
    writes=outputs.Files(*outputs.GRM_SUFFIXES),
)
@click.option(
    "--method",
    type=click.Choice(["standard", "robust", "mom"]),
    default="standard",
    help="The estimator; mom is the method of moments.",
)
@options.min_maf
@click.option(
    "--sparse",
    type=float,
    metavar="X",
    help="Keep only the diagonal and entries above X, in PREFIX.grm.sp.",
)
@options.field
@options.prefix
@options.zarr
@options.with_genotypes
def run_grm(
    ds: xr.Dataset,
    prefix: OutputLocation,
    sparse: float | None,
    zarr: str | None,
    overwrite: bool,
    **arguments: Any,
) -> None:
    """Compute the GRM. Writes PREFIX.grm.bin, .grm.N.bin and .grm.id in GCTA's format."""
    from daskgen.dataset.output import write_grm
    from daskgen.engine.genotype_matrix import is_gpu_enabled
    from daskgen.engine.gram import GPU_SPEEDUP
    from daskgen.engine.resources import get_current_workers
    from daskgen.kinship.grm import grm, sparse_grm

    n_entries = ds.sizes.get("samples", 0) ** 2
    speedup = GPU_SPEEDUP if is_gpu_enabled() else 1
    is_large = n_entries * ds.sizes.get("variants", 0) > 2 * _GRM_CHECKPOINT_COST * speedup
    is_large |= sparse is None and 16 * n_entries > get_current_workers().client_memory
    with outputs.open_result_store(
        prefix.with_suffix(".grm"), zarr, is_large, overwrite
    ) as output_options:
        arguments |= output_options
        write_grm(
            grm(ds, **arguments) if sparse is None else sparse_grm(ds, sparse, **arguments), prefix
        )
