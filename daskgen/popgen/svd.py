"""Truncated singular value decomposition of a large matrix."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from daskgen.batching import ceil_div
from daskgen.dataset.labels import load_array, make_provenance_attrs
from daskgen.errors import DaskgenError
from daskgen.linalg.lanczos import Eigenpairs, check_lanczos_arguments, find_leading_eigenpairs
from daskgen.typing import Array

LOW_PRECISION_MIN_GENOTYPES = 1 << 27
_LOW_PRECISION_MIN_TOLERANCE = 1e-4  # the limit of 15-bit arithmetic


def compute_block_size(n_components: int) -> int:
    """Return the Lanczos block size: small saves products in total, large saves genotype passes."""
    return 8 * ceil_div(n_components, 16)


def find_genotype_eigenpairs(
    apply_gram: Callable[..., Array],
    size: int,
    k: int,
    *,
    tolerance: float,
    seed: int,
    allow_low_precision: bool,
    label: str | None = None,
) -> Eigenpairs:
    """Find `k` eigenpairs of `apply_gram(vectors, n_limbs=...)`, a product with genotypes.

    If `allow_low_precision` and `tolerance` permit, iterate with one limb and verify with two.
    """
    use_low_precision = allow_low_precision and tolerance >= _LOW_PRECISION_MIN_TOLERANCE
    return find_leading_eigenpairs(
        partial(apply_gram, n_limbs=2) if use_low_precision else apply_gram,
        size,
        k,
        tolerance=tolerance,
        block_size=compute_block_size(k),
        seed=seed,
        low_precision_operator=partial(apply_gram, n_limbs=1) if use_low_precision else None,
        label=label,
    )


def lanczos_svd(
    matrix: Any, n_components: int = 10, *, tolerance: float = 1e-3, seed: int = 0
) -> xr.Dataset:
    """Compute the largest singular values and their vectors by block Lanczos iteration.

    Parameters
    ----------
    matrix
        A two-dimensional Dask, NumPy or xarray array in any chunks, a sparse matrix, or a SciPy
        `LinearOperator` such as `GenotypeMatrix`. It is not centered. Each pass computes a lazy
        array again, so persist one that is costly.
    n_components
        The number of singular values.
    tolerance
        The maximum residual, relative to each squared singular value.
    seed
        The seed of the starting vectors.

    Returns
    -------
    A Dataset of `u` (rows, components), `s` (components), `v` (columns, components) and
    `residual` (components), such that the matrix is about ``u * s @ v.T``.

    Raises
    ------
    DaskgenError
        If `matrix` is not a finite, real, two-dimensional array, or `n_components` exceeds its
        smaller dimension.

    Examples
    --------
    >>> dg.lanczos_svd(np.diag(np.arange(50.0)), 2)["s"].values.round(2).tolist()
    [49.0, 48.0]
    """
    matrix = matrix.data if isinstance(matrix, xr.DataArray) else matrix
    shape: tuple[int, ...] = getattr(matrix, "shape", ())
    if len(shape) != 2 or np.isnan(shape).any() or matrix.dtype.kind not in "biuf":
        raise DaskgenError(
            "matrix must be a two-dimensional array of real numbers, of known shape; got "
            f"{type(matrix).__name__} with shape {shape} and dtype "
            f"{getattr(matrix, 'dtype', None)}."
        )
    check_lanczos_arguments(
        n_components, min(shape), tolerance, seed, f"a matrix of {shape[0]:,} x {shape[1]:,}"
    )
    is_fused = hasattr(matrix, "gram_times")
    wide_matrix = matrix if is_fused or shape[0] <= shape[1] else matrix.T
    eigenpairs = find_leading_eigenpairs(
        wide_matrix.gram_times if is_fused else partial(_apply_gram, wide_matrix),
        wide_matrix.shape[0],
        n_components,
        tolerance=tolerance,
        block_size=max(n_components, 16),
        seed=seed,
        label="SVD",
    )
    singular_values = np.sqrt(eigenpairs.values)
    dual_vectors = load_array(wide_matrix.T @ eigenpairs.vectors) / np.where(
        singular_values > 1e-7 * singular_values[0], singular_values, np.inf
    )
    u, v = (
        (eigenpairs.vectors, dual_vectors)
        if wide_matrix is matrix
        else (dual_vectors, eigenpairs.vectors)
    )
    variables = {
        "u": (("rows", "components"), u),
        "s": ("components", singular_values),
        "v": (("columns", "components"), v),
        "residual": ("components", eigenpairs.residuals),
    }
    attrs = make_provenance_attrs(
        "lanczos_svd", tolerance=tolerance, seed=seed, n_passes=eigenpairs.n_passes
    )
    return xr.Dataset(variables, attrs=attrs)


def _apply_gram(wide_matrix: Any, vectors: Array) -> Array:
    if isinstance(wide_matrix, da.Array):
        # One task per column block, so that each block is read once for both products.
        options = {"vectors": vectors, "new_axes": {"k": vectors.shape[1]}, "concatenate": True}
        column_blocks = (
            wide_matrix.rechunk({0: -1, 1: "auto"}) if wide_matrix.numblocks[0] > 1 else wide_matrix
        )
        partial_products = da.blockwise(
            _multiply_column_block,
            "jik",
            column_blocks,
            "ij",
            adjust_chunks={"j": 1},
            meta=np.empty((0, 0, 0)),
            **options,
        )
        products = load_array(partial_products.sum(axis=0))
    else:
        products = np.asarray(wide_matrix @ (wide_matrix.T @ vectors))
    if not np.isfinite(products).all():
        raise DaskgenError("matrix contains NaN or infinite values. Impute or remove them.")
    return products


def _multiply_column_block(block: Array, vectors: Array) -> Array:
    block = np.asarray(block, np.float64)
    return (block @ (block.T @ vectors))[None]
