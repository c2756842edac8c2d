"""Comparison of pedigree kinship with the kinship estimated from genotypes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xarray as xr

from daskgen.dataset.labels import (
    get_sample_ids,
    load_array,
    make_provenance_attrs,
    make_string_variable,
    to_string_array,
)
from daskgen.dataset.select import select
from daskgen.engine.gram import GramBlock, TiledGram
from daskgen.engine.tasks import compute_tasks, create_task
from daskgen.errors import DaskgenError, check_choice, check_range
from daskgen.kinship.grm import GRM_VARIABLE, METHODS, build_grm_statistic
from daskgen.kinship.grm_input import get_matrix_samples
from daskgen.kinship.king import KINSHIP_VARIABLE, SECOND_DEGREE, THIRD_DEGREE, build_king_statistic
from daskgen.log import logger
from daskgen.pedigree.coefficients import compute_subset_kinship
from daskgen.pedigree.model import PedigreeLike, as_pedigree
from daskgen.typing import Array

_PAIR_DTYPE = np.dtype(
    [("row", "i4"), ("column", "i4"), ("expected", "f8"), ("observed", "f8"), ("deviation", "f8")]
)
_MAX_KINSHIP = 0.99999  # keeps Fisher's transform finite
# Divided by sqrt(total heterozygosity), this is 12 standard errors, a margin for LD.
_NOISE_FACTOR = 5.5


@dataclass(frozen=True, repr=False)
class _TileComparison:
    """The retained pairs and summary statistics of one tile."""

    pairs: Array
    moments: Array  # count, sum and sum of squares of all the differences
    tolerance: float


def compare(
    pedigree: PedigreeLike,
    ds: xr.Dataset,
    *,
    method: str = "king",
    top: int = 1000,
    min_maf: float = 0.01,
) -> xr.Dataset:
    """Rank sample pairs by the difference between their estimated and pedigree kinship.

    All pairs of genotyped pedigree members are compared, within and across families, by the
    difference of their Fisher z-transforms. The full matrix is never held in memory.

    Parameters
    ----------
    pedigree
        A `Pedigree`, or a path or DataFrame for `read`.
    ds
        Genotypes, or a dense result of `grm`, `king` or `pc_relate`.
    method
        The estimator for genotypes. "king" (negative values clipped to 0) needs no allele
        frequencies, so it suits a single family or mixed ancestry. "standard", "robust" and "mom"
        use half of `grm`, and also compare each sample with itself.
    top
        The number of most deviant pairs to return, in addition to the pedigree's relatives up to
        the third degree.
    min_maf
        As for `grm`. KING uses all variants.

    Returns
    -------
    A Dataset over `pairs`, the most deviant first: `pair_sample_0` and `pair_sample_1` (indices
    into `sample_id`), `stat_pedigree_kinship`, `stat_kinship`, `stat_z` (standardized over all
    pairs) and `pair_is_discordant`, which is true where the two kinships differ by more than the
    attribute `tolerance`. `sample_n_discordant` counts those pairs, and `sample_family` names each
    sample's family.

    Raises
    ------
    DaskgenError
        If `ds` is a sparse kinship result, or fewer than two samples are in the pedigree.

    Examples
    --------
    >>> import pandas as pd
    >>> trio = pd.DataFrame({"person": ["S3"], "father": ["S1"], "mother": ["S2"]})
    >>> dg.pedigree.compare(trio, ds).attrs["n_pairs"]
    3
    """
    check_choice("method", method, ("king", *METHODS))
    check_range("top", top, 1, 1e7, integer=True)
    pedigree = as_pedigree(pedigree)
    scales = {KINSHIP_VARIABLE: 1.0, GRM_VARIABLE: 0.5}
    matrix_name = next((name for name in scales if isinstance(ds, xr.Dataset) and name in ds), None)
    if matrix_name and ds[matrix_name].ndim != 2:
        raise DaskgenError(
            "ds must be genotypes or a dense kinship matrix; got a sparse list of pairs."
        )
    if matrix_name:
        labels, columns = get_matrix_samples(ds, matrix_name, "kinship")
    ids = labels.to_numpy(object) if matrix_name else get_sample_ids(select(ds))
    pedigree_indices = pedigree.places_of(ids)
    in_pedigree = pedigree_indices >= 0
    if in_pedigree.sum() < 2:
        raise DaskgenError(
            f"compare needs 2 or more samples in the pedigree; got {in_pedigree.sum()}. Check that "
            "the sample IDs match."
        )
    rows, pair_columns, expected = compute_subset_kinship(pedigree, pedigree_indices[in_pedigree])
    pedigree_pairs = np.zeros(len(rows), _PAIR_DTYPE)
    pedigree_pairs["row"], pedigree_pairs["column"] = rows, pair_columns
    pedigree_pairs["expected"] = expected
    if matrix_name:
        values = (
            scales[matrix_name]
            * load_array(ds[matrix_name].data)[np.ix_(in_pedigree, columns[in_pedigree])]
        )
        results, method = (
            [_screen_matrix(values, pedigree_pairs, (0, 0), top, True, SECOND_DEGREE)],
            "given",
        )
    else:
        results = _screen_genotypes(
            select(ds, samples=in_pedigree), pedigree_pairs, method, min_maf, top
        )

    count, total, squares = np.sum([part.moments for part in results], axis=0)
    if count == 0:
        raise DaskgenError(
            "Kinship is undefined for every pair in ds. Samples need heterozygous calls."
        )
    std = np.sqrt(max(squares - total**2 / count, 0) / max(count - 1, 1)) or 1.0
    pairs = np.concatenate([part.pairs for part in results])
    pairs = pairs[np.lexsort((pairs["column"], pairs["row"], -np.abs(pairs["deviation"])))]
    pairs = pairs[(np.arange(len(pairs)) < top) | (pairs["expected"] > THIRD_DEGREE)]
    tolerance = results[0].tolerance
    is_discordant = np.abs(pairs["observed"] - pairs["expected"]) > tolerance
    is_discordant &= pairs["row"] != pairs["column"]
    discordant_samples = np.r_[pairs["row"][is_discordant], pairs["column"][is_discordant]]
    logger.info(
        f"{is_discordant.sum():,} of {len(pairs):,} reported pairs differ from the pedigree "
        f"kinship by more than {tolerance:.3g}."
    )
    if len(pairs) >= top and is_discordant[:top].all() and count > len(pairs):
        logger.warning(
            f"The {top:,} most deviant pairs are all discordant. Increase top to list more."
        )
    variables = {
        "pair_sample_0": ("pairs", pairs["row"].copy()),
        "pair_sample_1": ("pairs", pairs["column"].copy()),
        "stat_pedigree_kinship": ("pairs", pairs["expected"].copy()),
        "stat_kinship": ("pairs", pairs["observed"].copy()),
        "stat_z": ("pairs", (pairs["deviation"] - total / count) / std),
        "pair_is_discordant": ("pairs", is_discordant),
        "sample_n_discordant": (
            "samples",
            np.bincount(discordant_samples, minlength=in_pedigree.sum()),
        ),
        "sample_family": make_string_variable(
            "samples", to_string_array(pedigree.family[pedigree_indices[in_pedigree]])
        ),
    }
    attrs = make_provenance_attrs(
        "pedigree.compare", method=method, top=top, n_pairs=int(count), tolerance=tolerance
    )
    return xr.Dataset(
        variables, {"sample_id": make_string_variable("samples", ids[in_pedigree])}, attrs
    )


def _screen_genotypes(
    ds: xr.Dataset, pedigree_pairs: Array, method: str, min_maf: float, top: int
) -> list[_TileComparison]:
    is_king = method == "king"
    matrix, statistic = (
        build_king_statistic(ds) if is_king else build_grm_statistic(ds, method, min_maf, "auto")
    )
    description = f"A list of {top:,} pairs from each tile"
    n_tiles = len(TiledGram(matrix, tile_class=statistic.tile_class).tile_indices)
    matrix.reserve_client_memory(2 * _PAIR_DTYPE.itemsize * top * n_tiles, description, "lower top")
    gram = TiledGram(matrix, tile_class=statistic.tile_class)
    i, j = pedigree_pairs["row"] // gram.edge, pedigree_pairs["column"] // gram.edge
    pair_tiles = i * (i + 1) // 2 + j
    order = np.argsort(pair_tiles)
    parts = np.split(
        pedigree_pairs[order], np.searchsorted(pair_tiles[order], range(1, len(gram.tile_indices)))
    )
    tasks = [
        create_task(
            _screen_tile,
            gram.create_tile_task(tile_index),
            pedigree_pairs=part,
            corner=np.multiply(tile_index, gram.edge),
            finalize=statistic.finalize,
            top=top,
            is_king=is_king,
        )
        for tile_index, part in zip(gram.tile_indices, parts, strict=True)
    ]
    return compute_tasks(tasks, "Comparing", gram.workers)


def _screen_tile(
    tile: GramBlock,
    finalize: Callable[[GramBlock], GramBlock],
    pedigree_pairs: Array,
    corner: tuple[int, int],
    top: int,
    is_king: bool,
) -> _TileComparison:
    values = finalize(tile).values
    values = np.maximum(values, 0) if is_king else values / 2
    tolerance = max(SECOND_DEGREE, _NOISE_FACTOR / np.sqrt(max(tile.totals.heterozygosity, 1)))
    return _screen_matrix(
        values, pedigree_pairs, corner, top, not is_king, round(float(tolerance), 4)
    )


def _screen_matrix(
    observed: Array,
    pedigree_pairs: Array,
    corner: tuple[int, int],
    top: int,
    include_diagonal: bool,
    tolerance: float,
) -> _TileComparison:
    """Select a tile's `top` most deviant pairs and its close relatives."""
    expected = np.zeros(observed.shape, np.float32)
    pedigree_cells = pedigree_pairs["row"] - corner[0], pedigree_pairs["column"] - corner[1]
    expected[pedigree_cells] = pedigree_pairs["expected"]
    d = np.clip(observed, -_MAX_KINSHIP, _MAX_KINSHIP, dtype=np.float64)
    np.arctanh(d, out=d)
    d[pedigree_cells] -= np.arctanh(np.minimum(pedigree_pairs["expected"], _MAX_KINSHIP))
    is_pair = ~np.isnan(d)
    if corner[0] == corner[1]:
        is_pair &= np.tri(len(d), k=include_diagonal - 1, dtype=bool)
    d[~is_pair] = 0
    moments = np.array([np.count_nonzero(is_pair), d.sum(), np.vdot(d, d)])
    # The row maxima give a lower bound on the cutoff, which avoids sorting the tile.
    deviations = np.abs(d)
    row_maxima = np.sort(deviations.max(axis=1))
    lower_bound = row_maxima[-top] if len(row_maxima) >= top else 0
    flat_indices = np.flatnonzero((deviations >= lower_bound) & (deviations > 0))
    if len(flat_indices) > top:
        flat_indices = flat_indices[
            deviations.flat[flat_indices] >= np.partition(deviations.flat[flat_indices], -top)[-top]
        ]
        flat_indices = flat_indices[np.argsort(-deviations.flat[flat_indices], kind="stable")[:top]]
    relative_indices = np.ravel_multi_index(pedigree_cells, d.shape)[
        (pedigree_pairs["expected"] > THIRD_DEGREE) & is_pair[pedigree_cells]
    ]
    cells = np.unravel_index(np.union1d(flat_indices, relative_indices), d.shape)
    pairs = np.empty(len(cells[0]), _PAIR_DTYPE)
    pairs["row"], pairs["column"] = cells[0] + corner[0], cells[1] + corner[1]
    pairs["expected"], pairs["observed"], pairs["deviation"] = (
        expected[cells],
        observed[cells],
        d[cells],
    )
    return _TileComparison(pairs, moments, tolerance)
