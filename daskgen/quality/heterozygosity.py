"""Heterozygosity adjusted for population structure, per sample and per variant.

A few principal components give individual-specific allele frequencies (half the projected
genotypes), which determine the expected heterozygosity.
"""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from daskgen.batching import ceil_div
from daskgen.dataset.genotypes import make_subset_source
from daskgen.engine.coding import Coding
from daskgen.engine.counts import count_sample_genotypes
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.resources import get_current_workers
from daskgen.typing import Array

MIN_SAMPLES, MIN_VARIANTS = 20, 100
_MAX_VARIANTS = 10_000
_N_VECTORS, _N_ITERATIONS = 16, 4
_NOISE_MARGIN = 1.3  # in mean eigenvalues: more than a pair of twins adds


@dataclass(frozen=True)
class PopulationStructure:
    """Orthonormal ancestry axes (samples x axes) and each sample's inbreeding coefficients."""

    axes: Array
    pooled_inbreeding: Array
    adjusted_inbreeding: Array  # at individual-specific allele frequencies

    @classmethod
    def from_dataset(
        cls, ds: xr.Dataset, is_common: Array, frequency: Array
    ) -> PopulationStructure | None:
        """Fit to evenly spaced `is_common` variants; None if variants or samples are too few."""
        rows = np.flatnonzero(is_common)
        if len(rows) < MIN_VARIANTS or ds.sizes["samples"] < MIN_SAMPLES:
            return None
        rows = rows[:: ceil_div(len(rows), _MAX_VARIANTS)]
        matrix = EncodedMatrix(make_subset_source(ds, rows), Coding(), get_current_workers())
        axes, counts, p = (
            _compute_axes(matrix),
            count_sample_genotypes(matrix.source),
            frequency[rows],
        )
        pooled_het = np.sum(2 * p * (1 - p))
        individual_het = np.full(len(axes), pooled_het)
        if axes.size:
            loadings = matrix.transposed_matmul(axes)
            individual_het += axes @ (loadings.T @ (1 - 2 * p))
            individual_het -= np.sum(axes @ (loadings.T @ loadings) * axes, axis=1) / 2
            individual_het /= 1 - np.sum(axes**2, axis=1) / 2  # correct for the sample's leverage
        ratio = pooled_het / np.maximum(individual_het, 1e-9)
        return cls(axes, counts.inbreeding, 1 - (1 - counts.inbreeding) * ratio)

    def find_outliers(self, n_sd: float, min_deviation: float) -> Array:
        """Return the outliers in adjusted inbreeding whose pooled value deviates the same way."""
        adjusted, pooled = (
            f - np.nanmedian(f) for f in (self.adjusted_inbreeding, self.pooled_inbreeding)
        )
        robust_sd = 1.4826 * np.nanmedian(np.abs(adjusted))
        return (np.abs(adjusted) > max(n_sd * robust_sd, min_deviation)) & (
            np.sign(adjusted) * pooled > min_deviation / 2
        )

    def estimate_het_deficit(self, ds: xr.Dataset, variants: Array) -> Array:
        """Return the fractional heterozygote deficit due to ancestry, for the mask `variants`."""
        if not self.axes.size:
            return np.zeros(variants.sum())
        matrix = EncodedMatrix(
            make_subset_source(ds, variants), Coding(scale=True), get_current_workers()
        )
        return np.sum(matrix.transposed_matmul(self.axes) ** 2, axis=1) / (2 * len(self.axes))


def _compute_axes(matrix: EncodedMatrix) -> Array:
    """Return the eigenvectors well above the noise level, computed by subspace iteration."""
    n_samples, n_variants = matrix.shape
    mean_eigenvalue = matrix.cache_batches(_N_VECTORS).sum_of_squares / n_samples
    product = np.random.default_rng(0).normal(size=(n_samples, _N_VECTORS))
    for _ in range(_N_ITERATIONS):
        basis = np.linalg.qr(product)[0]
        product = matrix.gram_matmul(basis, n_limbs=1)
    vectors, values, _ = np.linalg.svd(product, full_matrices=False)
    return vectors[
        :, values > mean_eigenvalue * ((1 + np.sqrt(n_samples / n_variants)) ** 2 + _NOISE_MARGIN)
    ]
