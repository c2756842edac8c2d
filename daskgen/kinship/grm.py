"""Dense and sparse genomic relationship matrices (GRMs)."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from daskgen.dataset.genotypes import check_polymorphic, get_source_field, make_autosomal_matrix
from daskgen.dataset.labels import get_sample_ids, make_provenance_attrs, make_string_variable
from daskgen.dataset.pairwise import PairStatistic, compute_dense_pairs, compute_sparse_pairs
from daskgen.dataset.results import ResultDestination
from daskgen.engine.coding import Coding
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.gram import GramBlock
from daskgen.engine.resources import get_current_workers
from daskgen.errors import check_choice, check_range
from daskgen.io.location import PathLike, StorageOptions
from daskgen.log import logger
from daskgen.typing import Array

METHODS = ("standard", "robust", "mom")
GRM_VARIABLE = "stat_genomic_relationship"


@dataclass(frozen=True)
class _GrmEstimator:
    """A genotype coding, and the conversion of its Gram matrix to relationships."""

    method: str
    min_maf: float

    def __call__(self, counts: Array) -> Array:
        if self.method == "mom":
            return Coding(center=False, min_maf=self.min_maf)(counts) - 1
        return Coding(scale=self.method == "standard", min_maf=self.min_maf)(counts)

    def finalize_tile(self, tile: GramBlock) -> GramBlock:
        totals = tile.totals
        check_polymorphic(totals, self.min_maf)
        divisor = totals.n_variants if self.method == "standard" else totals.heterozygosity
        values = tile.values
        if self.method == "mom":
            values = values + (2 * totals.heterozygosity - totals.n_variants)
        return GramBlock(np.divide(values, divisor, out=np.empty(values.shape, np.float32)), totals)


def grm(
    ds: xr.Dataset,
    *,
    method: str = "standard",
    min_maf: float = 0.01,
    field: str = "auto",
    out: PathLike | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Compute the genomic relationship matrix (GRM), twice the kinship, from autosomal variants.

    Missing calls are mean-imputed, so every pair uses the same K variants.

    Parameters
    ----------
    ds
        Genotypes.
    method
        With x a count of ALT alleles, p their frequency and H the sum of 2p(1 - p):

        - "standard": the mean of (x_i - 2p)(x_j - 2p) / 2p(1 - p), as in GCTA and PLINK;
        - "robust": the sum of (x_i - 2p)(x_j - 2p), over H, which gives rare variants less weight;
        - "mom", the method of moments: (the sum of (x_i - 1)(x_j - 1), plus 2H - K) over H. It
          need not be positive semidefinite.
    min_maf
        Exclude variants with a lower minor allele frequency (MAF).
    field
        "DS" for dosages, "GT" for hard calls, or "auto": dosages if there are any.
    out
        A Zarr directory or URL that the workers write tile by tile. The result is then lazy, and an
        interrupted run resumes.
    overwrite
        Replace an existing `out`.
    storage_options
        Options for fsspec, if `out` is a URL.

    Returns
    -------
    A Dataset of `stat_genomic_relationship` (samples_0, samples_1), float32, with the sample IDs
    on both axes and as `sample_id`. K is its attribute `n_variants`.

    Raises
    ------
    DaskgenError
        If no autosomal variant passes `min_maf`, or the matrix exceeds the memory budget.

    References
    ----------
    Yang et al. (2011), Am J Hum Genet 88:76 (GCTA). VanRaden (2008), J Dairy Sci 91:4414.

    Examples
    --------
    >>> dg.grm(ds)["stat_genomic_relationship"].shape
    (200, 200)
    """
    destination = ResultDestination.from_options(out, overwrite, storage_options, inputs=[ds])
    return _estimate_grm(
        ds, method, min_maf, field, partial(compute_dense_pairs, destination=destination), {}
    )


def sparse_grm(
    ds: xr.Dataset,
    threshold: float = 0.05,
    *,
    method: str = "standard",
    min_maf: float = 0.01,
    field: str = "auto",
    out: PathLike | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Compute the diagonal of `grm` and its entries above `threshold`, without the dense matrix.

    The other parameters are those of `grm`.

    Returns
    -------
    A Dataset of `stat_genomic_relationship`, `pair_sample_0` and `pair_sample_1` (pairs), the last
    two being indices into `sample_id`. Each pair occurs once, with the larger index first.

    Raises
    ------
    DaskgenError
        If no autosomal variant passes `min_maf`, or the pairs exceed the memory budget.

    Examples
    --------
    >>> pairs = dg.sparse_grm(ds, threshold=0.25)
    >>> int((pairs["pair_sample_0"] == pairs["pair_sample_1"]).sum())
    200
    """
    check_range("threshold", threshold, -1e9, 1e9)
    destination = ResultDestination.from_options(out, overwrite, storage_options, inputs=[ds])
    build_result = partial(compute_sparse_pairs, threshold=threshold, destination=destination)
    return _estimate_grm(ds, method, min_maf, field, build_result, {"threshold": threshold})


def build_grm_statistic(
    ds: xr.Dataset, method: str, min_maf: float, field: str
) -> tuple[EncodedMatrix, PairStatistic]:
    check_choice("method", method, METHODS)
    Coding(min_maf=min_maf)  # validates min_maf
    estimator = _GrmEstimator(method, min_maf)
    matrix, _ = make_autosomal_matrix(ds, estimator, get_current_workers(), "GRM", field)
    return matrix, PairStatistic(GRM_VARIABLE, estimator.finalize_tile)


def _estimate_grm(
    ds: xr.Dataset,
    method: str,
    min_maf: float,
    field: str,
    build_result: Any,
    extra_attrs: dict[str, float],
) -> xr.Dataset:
    matrix, statistic = build_grm_statistic(ds, method, min_maf, field)
    attrs = make_provenance_attrs(
        "grm", method=method, min_maf=min_maf, field=get_source_field(matrix.source), **extra_attrs
    )
    ids = make_string_variable("samples", get_sample_ids(ds))
    result: xr.Dataset = build_result(matrix, statistic, ids, attrs)
    logger.info(
        f"GRM used {result.attrs['n_variants']:,} variants with MAF of {min_maf:g} or more."
    )
    return result
