"""Principal component analysis (PCA) of the samples."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from daskgen.dataset.genotypes import check_polymorphic, get_source_field, make_autosomal_matrix
from daskgen.dataset.labels import (
    LABEL_BYTES,
    check_genotypes,
    get_sample_ids,
    get_variant_labels,
    make_provenance_attrs,
    make_string_variable,
)
from daskgen.dataset.pca_scores import FITTED_VARIABLE, SCORES_VARIABLE
from daskgen.dataset.results import ResultDestination, ResultWriter
from daskgen.dataset.select import build_mask, select
from daskgen.engine.coding import Coding
from daskgen.engine.genotype_matrix import EncodedMatrix, VariantTotals
from daskgen.engine.gram import TiledGram, estimate_gather_bytes
from daskgen.engine.resources import get_current_workers
from daskgen.engine.tasks import compute_tasks
from daskgen.errors import check_choice
from daskgen.io.location import PathLike, StorageOptions
from daskgen.linalg.lanczos import (
    Eigenpairs,
    check_lanczos_arguments,
    compute_basis_size,
    find_leading_eigenpairs,
)
from daskgen.log import logger
from daskgen.popgen.projection import (
    MEAN_VARIABLE,
    SHRINKAGE_VARIABLE,
    ProjectionModel,
    check_kinship,
    correct_shrinkage,
    estimate_shrinkage,
)
from daskgen.popgen.svd import (
    LOW_PRECISION_MIN_GENOTYPES,
    compute_block_size,
    find_genotype_eigenpairs,
)
from daskgen.typing import Array

METHODS = ("auto", "gram", "lanczos")
_GRAM_TOLERANCE = 1e-8  # passes over a matrix in memory are cheap
# Below these sample counts, forming AA' is faster than Lanczos for ten components.
_GRAM_SAMPLES_SCALED, _GRAM_SAMPLES_UNSCALED = 2000, 7000
# the callable applies AA'
_PcaSolution = tuple[Eigenpairs, VariantTotals, Callable[[Array], Array]]


def pca(
    ds: xr.Dataset,
    n_components: int = 10,
    *,
    method: str = "auto",
    scale: bool = True,
    coding: str = "additive",
    min_maf: float = 0.01,
    field: str = "auto",
    fit_on: Any = None,
    kinship: xr.Dataset | None = None,
    loadings: bool = False,
    tolerance: float = 1e-3,
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Compute principal components of the samples from autosomal variants.

    Variants are centered, and missing calls are mean-imputed.

    Parameters
    ----------
    ds
        Genotypes.
    n_components
        The number of components.
    method
        "gram" sums AA' over blocks of variants in one pass, and needs samples x samples memory.
        "lanczos" iterates over the genotypes. "auto" takes the cheaper.
    scale
        Divide each variant by its binomial standard deviation.
    coding
        "additive", "carrier" (1 with any ALT allele; also "dominant") or "recessive".
    min_maf
        Exclude variants with a lower minor allele frequency (MAF).
    field
        "DS" for dosages, "GT" for hard calls, or "auto": dosages if there are any.
    fit_on
        The samples to fit, as for `select`, such as an unrelated set. The others are projected, as
        by `project`.
    kinship
        With `fit_on`, a result of `king_pairs`: see `project`.
    loadings
        Also return the variant loadings that `project` needs, at the cost of three more passes.
    tolerance
        The maximum residual, relative to each eigenvalue.
    seed
        The seed of the starting vectors.
    out, overwrite, storage_options
        Also write the result, with loadings, to a Zarr store that `open_store` reads.

    Returns
    -------
    A Dataset of

    - `sample_pca_projection` (samples, components): the scores, U times S;
    - `sample_pca_explained_variance` (components): S squared over samples minus one;
    - `sample_pca_explained_variance_ratio` (components): its fraction of the total;
    - `sample_pca_residual` (components): `|AA'u - s²u|` / s²;
    - with `fit_on` or `loadings`, `sample_pca_fitted` (samples), and `sample_pca_shrinkage`
      (components), by which projected scores are divided;
    - with `loadings`, `sample_pca_component` (variants, components), the unit vectors V, and
      `sample_pca_loading`, those times the component's standard deviation, and
      `variant_pca_mean` (variants), the centers. Excluded variants have zeros. These
      are lazy if they would fill a quarter of the memory budget.

    Each component's sign is the one that skews its scores to the right.

    Raises
    ------
    DaskgenError
        If no autosomal variant passes `min_maf`, or `n_components` exceeds the number of samples or
        variants.

    References
    ----------
    Patterson, Price and Reich (2006), PLoS Genet 2:e190.

    Examples
    --------
    >>> dg.pca(ds, n_components=3)["sample_pca_projection"].shape
    (200, 3)
    """
    check_choice("method", method, METHODS)
    genotype_coding = Coding(coding, scale=scale, min_maf=min_maf)
    destination = ResultDestination.from_options(
        out, overwrite, storage_options, inputs=[ds, kinship]
    )
    check_genotypes(ds)
    check_kinship(kinship)
    fit_mask = (
        np.ones(ds.sizes["samples"], bool) if fit_on is None else build_mask(ds, "samples", fit_on)
    )
    fit_ds = ds if fit_mask.all() else select(ds, samples=fit_mask)
    matrix, variant_mask = make_autosomal_matrix(
        fit_ds, genotype_coding, get_current_workers(), "PCA", field
    )
    ids, (n_samples, n_variants) = get_sample_ids(ds), matrix.shape
    shape = f"{n_samples:,} samples and {n_variants:,} variants"
    check_lanczos_arguments(n_components, min(n_samples, n_variants), tolerance, seed, shape)
    if method == "auto":
        method = _select_method(matrix, n_components, scale)
    solve = _solve_by_gram if method == "gram" else _solve_by_lanczos
    eigenpairs, totals, gram_operator = solve(matrix, n_components, tolerance, seed, min_maf)
    logger.info(
        f"PCA used {totals.n_variants:,} variants with MAF of {min_maf:g} or more, by the {method} "
        f"method. The largest residual is {eigenpairs.residuals.max():.1e} of its eigenvalue."
    )

    variance = eigenpairs.values / (n_samples - 1)
    scores = np.empty((len(ids), n_components))
    scores[fit_mask] = eigenpairs.vectors * np.sqrt(eigenpairs.values)
    variables = {
        SCORES_VARIABLE: (("samples", "components"), scores),
        "sample_pca_explained_variance": ("components", variance),
        "sample_pca_explained_variance_ratio": (
            "components",
            eigenpairs.values / totals.sum_of_squares,
        ),
        "sample_pca_residual": ("components", eigenpairs.residuals),
    }
    attrs = make_provenance_attrs(
        "pca",
        method=method,
        scale=int(scale),
        coding=coding,
        min_maf=min_maf,
        tolerance=tolerance,
        seed=seed,
        field=get_source_field(matrix.source),
        n_variants=totals.n_variants,
        n_fitted=n_samples,
        residual=float(eigenpairs.residuals.max()),
        n_passes=1 if method == "gram" else eigenpairs.n_passes,
    )
    result = xr.Dataset(variables, {"sample_id": make_string_variable("samples", ids)}, attrs)
    loadings = loadings or destination is not None
    if fit_on is None and not loadings:
        return result

    result[FITTED_VARIABLE] = "samples", fit_mask
    result[SHRINKAGE_VARIABLE] = "components", estimate_shrinkage(gram_operator, eigenpairs, seed)
    weights, means = _compute_variant_weights(matrix, genotype_coding, eigenpairs, variant_mask)
    dims = "variants", "components"
    result["sample_pca_component"], result[MEAN_VARIABLE] = (dims, weights), ("variants", means)
    if not fit_mask.all():
        model = ProjectionModel.from_reference(result)
        rows, projected_ds = np.flatnonzero(model.variant_mask), select(ds, samples=~fit_mask)
        scores[~fit_mask] = model.project_samples(
            projected_ds, rows, np.zeros(len(rows), bool), field
        ).scores
        result[SCORES_VARIABLE].values = correct_shrinkage(
            scores, fit_mask, result[SHRINKAGE_VARIABLE].values, ds, rows, kinship
        )
    if not loadings:
        return result.drop_dims("variants")
    result["sample_pca_loading"] = dims, weights * np.sqrt(variance)
    is_lazy = destination is not None or isinstance(weights, da.Array)
    result = result.assign(get_variant_labels(ds, lazy=is_lazy))
    if destination is None:
        return result
    writer = ResultWriter(
        destination.start_job(matrix.workers, matrix.source.compute_fingerprint(), attrs)
    )
    return writer.publish({str(name): array for name, array in result.variables.items()}, attrs)


def _select_method(matrix: EncodedMatrix, k: int, scale: bool) -> str:
    n_samples, n_variants = matrix.shape
    max_gram_samples: float = _GRAM_SAMPLES_SCALED if scale else _GRAM_SAMPLES_UNSCALED
    if matrix.source.has_dosages:  # BLAS gains more on AA' than on thin products
        max_gram_samples = 2 * _GRAM_SAMPLES_SCALED
    max_gram_samples *= max(k / 10, 0.5)
    if not matrix.fits_in_memory:  # then each pass of Lanczos reads the store again
        max_gram_samples *= 2
    fits_in_memory = estimate_gather_bytes(n_samples) <= matrix.workers.client_memory / 2
    return (
        "gram"
        if fits_in_memory and n_samples <= min(max_gram_samples, max(n_variants, 500))
        else "lanczos"
    )


def _solve_by_gram(
    matrix: EncodedMatrix, k: int, tolerance: float, seed: int, min_maf: float
) -> _PcaSolution:
    n_samples = matrix.shape[0]
    description = f"PCA of {n_samples:,} samples by the gram method"
    matrix.reserve_client_memory(
        estimate_gather_bytes(n_samples), description, 'use method="lanczos" (--method lanczos)'
    )
    gram, totals = TiledGram(matrix).gather("PCA")
    check_polymorphic(totals, min_maf)
    tolerance = min(tolerance, _GRAM_TOLERANCE)
    operator = partial(_multiply_symmetric, gram)
    eigenpairs = find_leading_eigenpairs(
        operator, n_samples, k, tolerance=tolerance, block_size=16, seed=seed
    )
    return eigenpairs, totals, operator


def _multiply_symmetric(matrix: Array, vectors: Array) -> Array:
    return (vectors.T @ matrix).T


def _solve_by_lanczos(
    matrix: EncodedMatrix, k: int, tolerance: float, seed: int, min_maf: float
) -> _PcaSolution:
    n_samples, n_variants = matrix.shape
    block_size = compute_block_size(k)
    basis_bytes = 12 * n_samples * compute_basis_size(k, block_size)
    matrix.reserve_client_memory(
        basis_bytes, f"PCA of {n_samples:,} samples", "compute fewer components"
    )
    totals = matrix.cache_batches(max(block_size, k))
    check_polymorphic(totals, min_maf)
    eigenpairs = find_genotype_eigenpairs(
        matrix.gram_matmul,
        n_samples,
        k,
        tolerance=tolerance,
        seed=seed,
        allow_low_precision=n_samples * n_variants >= LOW_PRECISION_MIN_GENOTYPES,
        label="PCA",
    )
    return eigenpairs, totals, matrix.gram_matmul


def _compute_variant_weights(
    matrix: EncodedMatrix, coding: Coding, eigenpairs: Eigenpairs, variant_mask: Array | None
) -> list[Any]:
    """Return V and the variant means; zero for filtered variants and outside `variant_mask`."""
    is_zero = eigenpairs.values <= 1e-12 * eigenpairs.values[0]
    vectors = eigenpairs.vectors / np.sqrt(np.where(is_zero, np.inf, eigenpairs.values))
    weights = matrix.transposed_matmul_lazily(vectors, variant_mask)
    uncentered_matrix = EncodedMatrix(
        matrix.source, replace(coding, center=False, scale=False), matrix.workers
    )
    means = uncentered_matrix.transposed_matmul_lazily(np.ones((len(vectors), 1)), variant_mask)[
        :, 0
    ] / len(vectors)
    if 2 * weights.nbytes + LABEL_BYTES * len(weights) > matrix.workers.client_memory / 4:
        return [weights, means]
    return compute_tasks([weights, means], "Loadings", matrix.workers)
