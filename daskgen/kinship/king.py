"""KING-robust kinship (Manichaikul et al., 2010), which needs no allele frequencies."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from daskgen.dataset.genotypes import make_autosomal_matrix
from daskgen.dataset.labels import get_sample_ids, make_provenance_attrs, make_string_variable
from daskgen.dataset.pairwise import PairStatistic, compute_dense_pairs, compute_sparse_pairs
from daskgen.dataset.results import ResultDestination
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.gram import GramBlock
from daskgen.engine.gram_tiles import KingTile
from daskgen.engine.resources import get_current_workers
from daskgen.errors import DaskgenError, check_choice, check_range
from daskgen.io.location import PathLike, StorageOptions
from daskgen.kinship.inbred import (
    MIN_INBREEDING,
    GenotypeMoments,
    InbredTile,
    finalize_inbred_tile,
)
from daskgen.log import logger
from daskgen.typing import Array

KINSHIP_VARIABLE = "stat_kinship"
# The minimum kinship of duplicates, and of first-, second- and third-degree relatives.
DUPLICATE, FIRST_DEGREE, SECOND_DEGREE, THIRD_DEGREE = 0.354, 0.177, 0.0884, 0.0442
_MAX_VARIANTS = 500_000_000  # counts are 32 bits


def king(
    ds: xr.Dataset,
    *,
    method: str = "auto",
    out: PathLike | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Estimate the KING-robust kinship of every pair from autosomal hard calls.

    The estimate is 1/2 minus the sum of squared genotype differences over four times the smaller
    heterozygote count, at the variants called in both samples. Population structure biases it
    downward, never upward.

    Parameters
    ----------
    ds
        Genotypes. LD pruning is not needed.
    method
        "robust" is KING-robust. "inbred" is for lines with few heterozygous calls: it replaces the
        heterozygote count by the cohort's genotype variance, summed over variants. "auto" chooses
        "inbred" if the cohort's inbreeding coefficient exceeds 0.7. `attrs` records the choice.
    out, overwrite, storage_options
        As for `grm`: the workers write the result to Zarr.

    Returns
    -------
    A Dataset of `stat_kinship` (samples_0, samples_1), float32, with a diagonal of 0.5. With
    "robust" it is NaN where a sample has no heterozygous call at the variants called in both.

    Raises
    ------
    DaskgenError
        If there is no autosomal variant, or the matrix exceeds the memory budget.

    References
    ----------
    Manichaikul et al. (2010), Bioinformatics 26:2867.

    Examples
    --------
    >>> float(dg.king(ds)["stat_kinship"][0, 0])
    0.5
    """
    destination = ResultDestination.from_options(out, overwrite, storage_options, inputs=[ds])
    return _estimate_king(ds, method, partial(compute_dense_pairs, destination=destination))


def king_pairs(
    ds: xr.Dataset,
    threshold: float = THIRD_DEGREE,
    *,
    method: str = "auto",
    out: PathLike | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Find the pairs whose `king` kinship exceeds `threshold`, without the dense matrix.

    The default `threshold` includes third-degree relatives. Other parameters are those of `king`.

    Returns
    -------
    A Dataset of `stat_kinship`, `pair_sample_0` and `pair_sample_1` (pairs), the last two being
    indices into `sample_id`. Each pair occurs once, with the larger index first.

    Raises
    ------
    DaskgenError
        If `threshold` exceeds 0.5, or the pairs exceed the memory budget.

    Examples
    --------
    >>> pairs = dg.king_pairs(ds, threshold=0.177)  # first degree or closer
    >>> bool((pairs["stat_kinship"] > 0.177).all())
    True
    """
    check_range("threshold", threshold, -1e9, 0.5)
    destination = ResultDestination.from_options(out, overwrite, storage_options, inputs=[ds])
    build_result = partial(compute_sparse_pairs, threshold=threshold, destination=destination)
    return _estimate_king(ds, method, build_result, threshold=threshold)


def build_king_statistic(ds: xr.Dataset) -> tuple[EncodedMatrix, PairStatistic]:
    matrix, _ = make_autosomal_matrix(ds, _code_genotypes, get_current_workers(), "KING", "GT")
    if matrix.shape[1] > _MAX_VARIANTS:
        raise DaskgenError(
            f"KING supports at most {_MAX_VARIANTS:,} variants; got {matrix.shape[1]:,}. Select "
            "common variants."
        )
    return matrix, PairStatistic(
        KINSHIP_VARIABLE, _finalize_tile, KingTile, sparse_has_diagonal=False
    )


def _estimate_king(
    ds: xr.Dataset, method: str, build_result: Any, **parameters: float
) -> xr.Dataset:
    check_choice("method", method, ("auto", "robust", "inbred"))
    matrix, statistic = build_king_statistic(ds)
    if method != "robust":
        moments = GenotypeMoments.from_matrix(matrix)
        if method == "auto":
            method = "inbred" if moments.inbreeding > MIN_INBREEDING else "robust"
        if method == "inbred":
            logger.info(
                f"The cohort's inbreeding coefficient is {moments.inbreeding:.2f}. Kinship is "
                "scaled by the genotype variance (method=inbred) instead of heterozygosity."
            )
            finalize = partial(finalize_inbred_tile, variance=moments.variance)
            statistic = replace(statistic, finalize=finalize, tile_class=InbredTile)
    ids = make_string_variable("samples", get_sample_ids(ds))
    attrs = make_provenance_attrs("king", method=method, **parameters)
    return build_result(matrix, statistic, ids, attrs)


def _code_genotypes(counts: Array) -> Array:
    return np.tile([-1.0, 0, 1, 0], (len(counts), 1))


def _finalize_tile(tile: GramBlock) -> GramBlock:
    distance, hets = tile.values[0], np.minimum(tile.values[1], tile.values[2], dtype=np.int32)
    divisor = hets.astype(np.float32)
    divisor[hets == 0] = np.nan
    return GramBlock(0.5 - 0.25 * distance.astype(np.float32) / divisor, tile.totals)
