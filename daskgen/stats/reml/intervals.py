"""95% confidence intervals for one trait's heritability."""

import numpy as np

from daskgen.stats.reml.fit import VarianceComponentFit
from daskgen.stats.reml.optimize import Z_95
from daskgen.typing import Array


def compute_mixture_weights(variances: Array) -> Array:
    """Return each fit's proportions of the matrices (fits x matrices), which sum to 1."""
    weights = np.where(variances.any(axis=1, keepdims=True), variances, 1)
    return weights / weights.sum(axis=1, keepdims=True)


def compute_heritability_interval(
    fit: VarianceComponentFit, scales: Array, gradient: Array
) -> Array:
    """Return the lower and upper bounds (2 x fits). `gradient` is that of h2, fits x components.

    The likelihood interval under the fitted mixture of matrices has the correct skew, and suffices
    for one exact matrix. Two approximately normal errors are added in quadrature: that of the
    mixture's proportions, and the Monte Carlo error.
    """
    variances = fit.sigma[:, :, 0, 0]
    scaled_variances, weights = variances * scales, compute_mixture_weights(variances[:, :-1])
    h2 = 1 - scaled_variances[:, -1] / scaled_variances.sum(axis=1)
    ratios = fit.ratio_interval.T * (weights @ scales[:-1])
    bounds = ratios / (1 + ratios)
    extra_variance, shift = fit.compute_monte_carlo_error(gradient[:, None])[:, 0] ** 2, 0
    if len(scales) > 2:
        # Regress h2 on the contrasts that stay zero while the proportions are fixed.
        contrasts = np.linalg.svd(weights[:, None])[2][:, 1:]
        contrast_covariance = contrasts @ fit.sigma_covariance.reshape(*variances.shape, -1)[:, :-1]
        h2_covariance = contrast_covariance @ gradient[:, :, None]
        slopes = np.linalg.solve(contrast_covariance[:, :, :-1] @ contrasts.mT, h2_covariance).mT
        extra_variance = extra_variance + (slopes @ h2_covariance).ravel()
        # Constraining variances to zero biases their sum by the unconstrained Newton step. That
        # step is approximate, so it may widen the interval but never narrow it.
        shift = (slopes @ contrast_covariance @ fit.score[:, :, 0]).ravel()
    half_widths = np.sqrt((bounds - h2) ** 2 + Z_95**2 * extra_variance.clip(0))
    signs = np.array([[-1], [1]])
    return np.where(bounds == 0, 0, h2 + signs * (half_widths + (signs * shift).clip(0))).clip(0, 1)
