"""Select the principal components that measure ancestry, for analyses to adjust for."""

import numpy as np
import xarray as xr

from daskgen.dataset.contigs import ContigKind, classify_contigs
from daskgen.dataset.genotypes import make_subset_source
from daskgen.dataset.labels import CONTIG_SHIFT, load_array
from daskgen.engine.coding import Coding
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from daskgen.kernels.products import EXACT_LIMBS
from daskgen.linalg.lanczos import compute_basis_size
from daskgen.log import logger
from daskgen.popgen.ld import prune_matrix
from daskgen.popgen.svd import (
    LOW_PRECISION_MIN_GENOTYPES,
    compute_block_size,
    find_genotype_eigenpairs,
)
from daskgen.typing import Array

_MIN_MAF = 0.05
_MIN_VARIANTS, _MAX_VARIANTS = 100, 20_000
_PRUNING_R2, _PRUNING_WINDOW, _PRUNING_TASK_VARIANTS = 0.2, 50, 2500  # windows count variants
_COMPONENT_COUNTS = (8, 32)  # the second is computed if the first may omit a component
_SAMPLES_PER_COMPONENT = 10
_TOLERANCE = 0.03  # limits noise components; those with an eigengap converge much further
_TRACY_WIDOM_QUANTILE = 3.2724  # p = 0.001
_CHI_SQUARE_MEDIAN = 0.4549
_PROBE_COUNT = 16
_MIN_NOISE_EIGENVALUE = 1.0  # below this, eigenvalues are the rounding error of a low-rank matrix


def find_ancestry_components(
    ds: xr.Dataset, alt_frequency: Array, covariates: Array, seed: int
) -> Array:
    """Return the significant genome-wide principal components, samples x components.

    They have unit variance, and are orthogonal to the intercept and to `covariates` (samples x
    columns), so ancestry that the covariates already measure yields no component. `alt_frequency`
    has a value per variant of `ds`, and NaN excludes the variant. No trait is used.
    """
    n_samples, rows = ds.sizes["samples"], _select_variants(ds, alt_frequency)
    basis = compute_covariate_basis(covariates)[0]
    max_count = (n_samples - basis.shape[1]) // _SAMPLES_PER_COMPONENT
    if len(rows) < _MIN_VARIANTS or max_count == 0:
        logger.info(
            f"No ancestry adjustment: {n_samples:,} samples and {len(rows):,} common, pruned "
            "autosomal variants are too few to estimate principal components."
        )
        return np.empty((n_samples, 0))

    matrix = EncodedMatrix(make_subset_source(ds, rows), Coding(scale=True), get_current_workers())
    max_count = min(max_count, _COMPONENT_COUNTS[-1])
    matrix.reserve_client_memory(
        12 * n_samples * compute_basis_size(max_count, compute_block_size(max_count)),
        f"PCA of {n_samples:,} samples",
        "pass adjust_ancestry=False (--no-adjust-ancestry), with components as covariates",
    )
    matrix.cache_batches(_PROBE_COUNT)
    for count in sorted({min(count, max_count) for count in _COMPONENT_COUNTS}):
        vectors, is_significant = _test_components(matrix, basis, count, seed)
        if not is_significant[-2:].any():
            break
    logger.info(
        f"Adjusting for ancestry. Significant principal components of {len(rows):,} pruned "
        f"variants: {is_significant.sum()}."
        if is_significant.any()
        else f"No ancestry adjustment: no principal component of {len(rows):,} pruned variants is "
        "significant after the covariates."
    )
    return vectors[:, is_significant] * np.sqrt(n_samples)


def compute_covariate_basis(
    covariates: Array, fit_mask: Array | None = None
) -> tuple[Array, Array]:
    """Return an orthonormal basis of the centered `covariates` of the samples in `fit_mask`.

    Also return the other samples' coordinates in it. Collinear and constant columns add nothing.
    """
    fit_mask = np.ones(len(covariates), bool) if fit_mask is None else fit_mask
    varying = covariates[:, np.ptp(covariates[fit_mask], axis=0) > 0]
    standardized = (varying - varying[fit_mask].mean(axis=0)) / varying[fit_mask].std(axis=0)
    _, singular_values, rotation = np.linalg.svd(standardized[fit_mask], full_matrices=False)
    is_nonzero = singular_values > 1e-7 * singular_values.max(initial=0)
    coordinates = standardized @ (rotation[is_nonzero].T / singular_values[is_nonzero])
    return coordinates[fit_mask], coordinates[~fit_mask]


def residualize_columns(vectors: Array, basis: Array) -> Array:
    """Subtract from `vectors` their projection on the orthonormal columns of `basis`."""
    return vectors - basis @ (basis.T @ vectors) if basis.shape[1] else vectors


def _select_variants(ds: xr.Dataset, alt_frequency: Array) -> Array:
    """Return the rows of evenly spaced, common, autosomal variants, pruned for LD."""
    is_autosomal = (classify_contigs(ds) == ContigKind.AUTOSOME)[
        load_array(ds["variant_contig"].data)
    ]
    rows = np.flatnonzero(is_autosomal & (np.abs(alt_frequency - 0.5) <= 0.5 - _MIN_MAF))
    if len(rows) < _MIN_VARIANTS:
        return rows
    indices = np.arange(min(len(rows), _MAX_VARIANTS))
    rows = rows[indices * len(rows) // len(indices)]
    matrix = EncodedMatrix(make_subset_source(ds, rows), Coding(), get_current_workers())
    # Indices replace positions, so that windows suit any marker density and need no sorting.
    positions = indices + (indices // _PRUNING_TASK_VARIANTS << CONTIG_SHIFT)
    return rows[prune_matrix(matrix, positions, _PRUNING_R2, _PRUNING_WINDOW)]


def _test_components(
    matrix: EncodedMatrix, basis: Array, count: int, seed: int
) -> tuple[Array, Array]:
    """Return `count` leading eigenvectors orthogonal to `basis`, and which measure ancestry.

    An eigenvalue is the sum of the variants' squared loadings. Both it and its robust estimate,
    from their median, must exceed the noise threshold. The latter rejects a component that loads on
    few variants, such as an LD block or a subgroup of cases.
    """
    n_samples, n_variants = matrix.shape

    def apply_gram(vectors: Array, n_limbs: int = EXACT_LIMBS) -> Array:
        products = matrix.gram_matmul(residualize_columns(vectors, basis), n_limbs)
        return residualize_columns(products, basis)

    eigenpairs = find_genotype_eigenpairs(
        apply_gram,
        n_samples,
        count,
        tolerance=_TOLERANCE,
        seed=seed,
        allow_low_precision=n_samples * n_variants >= LOW_PRECISION_MIN_GENOTYPES,
    )
    values, vectors = eigenpairs.values, eigenpairs.vectors
    squared_loadings = matrix.transposed_matmul(vectors) ** 2
    robust_values = n_variants * np.median(squared_loadings, axis=0) / _CHI_SQUARE_MEDIAN

    # Hutchinson's estimates of the mean and variance of the eigenvalues after the first `count`.
    probes = np.random.default_rng(seed).standard_normal((n_samples, _PROBE_COUNT))
    probes = residualize_columns(probes - probes.mean(axis=0), np.hstack([basis, vectors]))
    images = residualize_columns(apply_gram(probes), vectors)
    moments = np.array([np.sum(probes * images), np.sum(images**2)]) / np.sum(probes**2)
    n_remaining = n_samples - 1 - basis.shape[1] - count
    thresholds = [
        _compute_noise_threshold(values[index:], n_remaining, moments) for index in range(count)
    ]
    # A cluster of large eigenvalues inflates the thresholds of its first members.
    lowest_thresholds = np.minimum.accumulate(thresholds[::-1])[::-1]
    is_significant = np.logical_or.accumulate((values > thresholds)[::-1])[::-1]
    return vectors, is_significant & (robust_values > lowest_thresholds)


def _compute_noise_threshold(values: Array, n_remaining: int, moments: Array) -> float:
    """Return the Tracy-Widom critical value of `values[0]`, were it and all below it noise.

    `moments` are the mean and mean square of the `n_remaining` eigenvalues below `values`. As in
    Patterson, Price and Reich (2006), their variance gives the effective number of variants.
    """
    size = n_remaining + len(values)
    mean, mean_square = (n_remaining * moments + [values.sum(), values @ values]) / size
    mean = max(mean, _MIN_NOISE_EIGENVALUE)
    effective_variants = size * mean**2 / max(mean_square - mean**2, 1e-12 * mean**2)
    roots = np.sqrt([size, effective_variants])
    center, scale = roots.sum() ** 2, roots.sum() * (1 / roots).sum() ** (1 / 3)
    return float(mean * (center + _TRACY_WIDOM_QUANTILE * scale) / effective_variants)
