"""PC-Relate (Conomos et al., 2016): recent kinship, adjusted for each sample's ancestry."""

from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.batching import iter_slices
from daskgen.dataset.genotypes import check_polymorphic, make_autosomal_matrix
from daskgen.dataset.labels import (
    check_genotypes,
    get_sample_ids,
    load_array,
    make_provenance_attrs,
    make_string_variable,
)
from daskgen.dataset.pairwise import PairStatistic, compute_dense_pairs, compute_sparse_pairs
from daskgen.dataset.pca_scores import FITTED_VARIABLE, build_score_table
from daskgen.dataset.results import ResultDestination
from daskgen.dataset.samples import match_rows
from daskgen.dataset.select import build_mask, select
from daskgen.engine import blocks
from daskgen.engine.checkpoint import hash_inputs
from daskgen.engine.coding import Coding
from daskgen.engine.encoding import EncodedBatch, EncodingPlan, TransposedProduct
from daskgen.engine.gram import GramBlock
from daskgen.engine.gram_tiles import BufferedTile
from daskgen.engine.resources import get_current_workers
from daskgen.errors import DaskgenError, check_range, format_examples
from daskgen.io.location import PathLike, StorageOptions
from daskgen.kernels.gram import add_scaled
from daskgen.kernels.pc_relate import fill_residuals
from daskgen.kernels.products import EXACT_LIMBS
from daskgen.kinship.king import FIRST_DEGREE, KINSHIP_VARIABLE, THIRD_DEGREE, king
from daskgen.typing import Array

_BLOCK_ROWS = 1024
_MIN_SAMPLES_PER_TERM = 10
_MAX_INFLUENCE = 0.05  # of one relative on another's allele frequencies
_ALT_COUNT_CODING = Coding(center=False, min_maf=1e-9)  # of polymorphic variants only


@dataclass(frozen=True, eq=False)
class AncestryModel:
    """A sample's allele frequencies are `design[sample] @ solver.T @ genotypes / 2`."""

    design: Array
    solver: Array
    min_maf: float
    BYTES_PER_PAIR = 48  # two sums, a product, and pending partial sums

    def __call__(self, rows: range, columns: range, fast: bool) -> PcRelateTile:
        return PcRelateTile(self, (rows,) if rows == columns else (rows, columns), fast)


class PcRelateTile:
    """A `BufferedTile` of uncentered codes that sums PC-Relate's numerators and denominators."""

    def __init__(self, model: AncestryModel, ranges: tuple[range, ...], fast: bool) -> None:
        self._model, self._ranges, self._fast = model, ranges, fast
        self._regress = TransposedProduct(model.solver / 2, EXACT_LIMBS)
        self._sums = np.zeros((2, len(ranges[0]), len(ranges[-1])))
        self._product = np.empty(self._sums.shape[1:], np.float32)

    def enqueue(self, block: Array, counts: Array, values: Array) -> int:
        """Add the variants immediately, so none remains queued."""
        coefficients = self._regress(
            EncodedBatch.from_packed(
                EncodingPlan.from_values(counts, values, self._fast), block, counts
            )
        )
        for rows in iter_slices(len(block), _BLOCK_ROWS):
            sides = [
                self._compute_residuals(block[rows], coefficients[rows], samples)
                for samples in self._ranges
            ]
            for total, left, right in zip(self._sums, sides[0], sides[-1], strict=True):
                add_scaled(np.matmul(left.T, right, out=self._product), 1.0, total)
        return 0

    def _compute_residuals(self, packed: Array, coefficients: Array, samples: range) -> Array:
        design = self._model.design
        packed_range, range_design = (
            blocks.slice_samples(packed, samples, len(design)),
            design[samples.start : samples.stop],
        )
        code_frequencies = np.tile([0, 0.5, 1, np.nan], (len(packed), 1))
        out = np.empty((2, len(packed), len(samples)), np.float32)
        # whole words are contiguous
        observed = blocks.unpack_block(packed_range, code_frequencies, 32 * packed_range.shape[1])
        fill_residuals(observed, coefficients @ range_design.T, self._model.min_maf, out)
        return out

    def compute_total(self) -> Array:
        return self._sums


def pc_relate(
    ds: xr.Dataset,
    components: xr.Dataset | pd.DataFrame,
    *,
    n_components: int | None = None,
    fit_on: Any = None,
    min_maf: float = 0.01,
    out: PathLike | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Estimate every pair's kinship from autosomal hard calls, adjusted for ancestry (PC-Relate).

    Regressing each variant on the components gives individual-specific allele frequencies. Kinship
    is the scaled covariance of two samples' residuals.

    Parameters
    ----------
    ds
        Genotypes, preferably LD-pruned.
    components
        Principal component scores of all samples, joined by ID. They must reflect ancestry and not
        families, as those of `pca(ds, fit_on=unrelated)` do.
    n_components
        The number of leading components to use; by default all.
    fit_on
        The samples of the regression, as for `select`. By default those that `pca` was fitted on,
        or else all.
    min_maf
        A variant is used for a sample only if its individual-specific MAF exceeds this.
    out, overwrite, storage_options
        As for `grm`: the workers write the result to Zarr.

    Returns
    -------
    A Dataset of `stat_kinship` (samples_0, samples_1), float32. The diagonal is (1 + F) / 2 for an
    inbreeding coefficient F. A pair without a variant in common has NaN.

    Raises
    ------
    DaskgenError
        If a sample has no scores, too few samples are fitted, or the components were fitted to all
        samples and capture a family.

    References
    ----------
    Conomos et al. (2016), Am J Hum Genet 98:127.

    Examples
    --------
    >>> components = dg.pca(ds, 2, fit_on=dg.unrelated(dg.king_pairs(ds)))
    >>> dg.pc_relate(ds, components)["stat_kinship"].shape
    (200, 200)
    """
    build_result = partial(
        compute_dense_pairs,
        destination=ResultDestination.from_options(
            out, overwrite, storage_options, inputs=[ds, components]
        ),
    )
    return _estimate_pc_relate(ds, components, n_components, fit_on, min_maf, build_result)


def pc_relate_pairs(
    ds: xr.Dataset,
    components: xr.Dataset | pd.DataFrame,
    threshold: float = THIRD_DEGREE,
    *,
    n_components: int | None = None,
    fit_on: Any = None,
    min_maf: float = 0.01,
    out: PathLike | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Find the pairs whose `pc_relate` kinship exceeds `threshold`, without the dense matrix.

    The result has the form of `king_pairs`. Other parameters and errors are those of `pc_relate`.

    Examples
    --------
    >>> components = dg.pca(ds, 2, fit_on=dg.unrelated(dg.king_pairs(ds)))
    >>> pairs = dg.pc_relate_pairs(ds, components, threshold=0.177)
    >>> bool((pairs["stat_kinship"] > 0.177).all())
    True
    """
    check_range("threshold", threshold, -1e9, 0.5)
    destination = ResultDestination.from_options(
        out, overwrite, storage_options, inputs=[ds, components]
    )
    build_result = partial(compute_sparse_pairs, threshold=threshold, destination=destination)
    return _estimate_pc_relate(
        ds, components, n_components, fit_on, min_maf, build_result, threshold=threshold
    )


def _estimate_pc_relate(
    ds: xr.Dataset,
    components: xr.Dataset | pd.DataFrame,
    n_components: int | None,
    fit_on: Any,
    min_maf: float,
    build_result: Any,
    **parameters: float,
) -> xr.Dataset:
    check_genotypes(ds)
    check_range("min_maf", min_maf, 1e-6, 0.49)
    ids, table = get_sample_ids(ds), build_score_table(components, n_components)
    rows = match_rows(pd.Index(ids), table, "components")
    scores = table.to_numpy()[rows]
    if (is_missing := (rows < 0) | np.isnan(scores).any(axis=1)).any():
        raise DaskgenError(
            f"components has no scores for {is_missing.sum():,} of the {len(ids):,} samples "
            f"({format_examples(ids[is_missing])}). Project those samples, or exclude them."
        )
    fit_mask = np.ones(len(ids), bool)
    if fit_on is not None:
        fit_mask = build_mask(ds, "samples", fit_on)
    elif components.attrs.get("analysis") == "pca" and FITTED_VARIABLE in components:
        fit_mask = load_array(components[FITTED_VARIABLE].data)[rows]
    model = _build_ancestry_model(scores, fit_mask, min_maf)
    if fit_on is None and fit_mask.all():
        _check_family_components(ds, ids, model)

    matrix, _ = make_autosomal_matrix(
        ds, _ALT_COUNT_CODING, get_current_workers(), "PC-Relate", "GT"
    )
    statistic = PairStatistic(
        KINSHIP_VARIABLE, _finalize_tile, cast(type[BufferedTile], model), sparse_has_diagonal=False
    )
    attrs = make_provenance_attrs(
        "pc_relate",
        n_components=scores.shape[1],
        n_fitted=fit_mask.sum(),
        min_maf=min_maf,
        components=hash_inputs(scores, fit_mask),  # prevents resuming with other components
        **parameters,
    )
    return build_result(matrix, statistic, make_string_variable("samples", ids), attrs)


def _build_ancestry_model(scores: Array, fit_mask: Array, min_maf: float) -> AncestryModel:
    if fit_mask.sum() < (min_samples := _MIN_SAMPLES_PER_TERM * (scores.shape[1] + 1)):
        raise DaskgenError(
            f"PC-Relate with n_components={scores.shape[1]} needs at least {min_samples:,} samples "
            f"to fit; got {fit_mask.sum():,}. Lower n_components (-k), or use king."
        )
    design = np.column_stack([np.ones(len(scores)), scores / (np.abs(scores).max() or 1)])
    solver = np.zeros_like(design)
    solver[fit_mask] = np.linalg.pinv(design[fit_mask], 1e-9).T
    return AncestryModel(design, solver, min_maf)


def _check_family_components(ds: xr.Dataset, ids: Array, model: AncestryModel) -> None:
    """Raise if components capture a family. Only the few high-leverage samples need checking."""
    rows = np.flatnonzero(np.einsum("ij,ij->i", model.design, model.solver) > _MAX_INFLUENCE)
    is_influential = np.tril(model.design[rows] @ model.solver[rows].T > _MAX_INFLUENCE, -1)
    if is_influential.any():
        is_influential &= king(select(ds, samples=rows))[KINSHIP_VARIABLE].values > FIRST_DEGREE
    if is_influential.any():
        raise DaskgenError(
            "The components capture families "
            f"({format_examples(ids[rows[is_influential.any(axis=1)]])}), which would hide their "
            "kinship. Fit the components to unrelated samples, with pca(ds, "
            "fit_on=unrelated(king_pairs(ds))) or --fit-on in both commands, or lower "
            "n_components."
        )


def _finalize_tile(tile: GramBlock) -> GramBlock:
    check_polymorphic(tile.totals, 0)
    products, weights = tile.values
    return GramBlock(
        (products / np.where(weights > 0, weights, np.nan)).astype(np.float32), tile.totals
    )
