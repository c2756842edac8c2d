"""Tail areas of a symmetric Gaussian mixture, fitted by EM to draws from a null distribution."""

import numpy as np
from scipy import special

from daskgen.stats.pvalues import LOG_10
from daskgen.typing import Array

_MAX_PAIRS, _EM_ITERATIONS, _N_BINS = 3, 40, 64
_MIN_VARIANCE = 0.02  # of a component, relative to the total variance


def compute_mixture_neg_log10_p(null_draws: Array, statistic: Array) -> Array:
    """Compute the two-sided tail beyond `statistic` for each row of `null_draws`.

    The draws and their negatives are fitted by one centered normal, or by mirrored pairs of
    normals, whichever minimizes the BIC.
    """
    draws, n_draws = np.abs(null_draws).astype(np.float64), null_draws.shape[1]
    scale = np.sqrt(np.square(draws).mean(axis=1)).clip(1e-30)
    x, weights = _bin_draws(draws / scale[:, None])
    statistic = statistic / scale
    best_bic = n_draws * (np.log(2 * np.pi) + np.einsum("ij,ij,ij->i", weights, x, x)) + np.log(
        n_draws
    )
    log_p = np.log(2) + special.log_ndtr(-statistic)
    for n_pairs in range(1, _MAX_PAIRS + 1):
        starts = np.quantile(draws, (np.arange(n_pairs) + 0.5) / n_pairs, axis=1) / scale
        likelihood, proportion, mean, variance = _fit_pairs(x, weights, starts[:, :, None])
        tails = [
            special.log_ndtr((m - statistic[:, None]) / np.sqrt(variance)) for m in (mean, -mean)
        ]
        mixture_log_p = special.logsumexp(np.log(proportion) + np.logaddexp(*tails), axis=0)[:, 0]
        bic = -2 * n_draws * likelihood + (3 * n_pairs - 1) * np.log(n_draws)
        log_p, best_bic = np.where(bic < best_bic, mixture_log_p, log_p), np.minimum(bic, best_bic)
    return np.abs(log_p) / LOG_10


def _bin_draws(draws: Array) -> tuple[Array, Array]:
    """Return each row's root mean square and frequency per bin, to bound the cost of EM."""
    bins = (draws * (_N_BINS - 1) / draws.max(axis=1, keepdims=True).clip(1e-30)).astype(np.intp)
    flat_bins, size = (
        (bins + _N_BINS * np.arange(len(draws))[:, None]).ravel(),
        _N_BINS * len(draws),
    )
    counts = np.bincount(flat_bins, minlength=size).reshape(-1, _N_BINS)
    squares = np.bincount(flat_bins, np.square(draws).ravel(), size).reshape(-1, _N_BINS)
    return np.sqrt(squares / counts.clip(1)), counts / draws.shape[1]


def _fit_pairs(x: Array, weights: Array, mean: Array) -> tuple[Array, Array, Array, Array]:
    """Return each row's mean log-likelihood, and the parameters as pairs x rows x 1."""
    proportion, variance = np.full(mean.shape, 1 / len(mean)), np.full(mean.shape, 0.5 / len(mean))
    for _ in range(_EM_ITERATIONS):
        amplitude = proportion / np.sqrt(8 * np.pi * variance)
        positive_density, negative_density = (
            amplitude * np.exp(np.maximum(np.square(x - m) / (-2 * variance), -200))
            for m in (mean, -mean)
        )
        density = (positive_density + negative_density).sum(axis=0)
        scaled_weights = weights / density
        responsibilities = (positive_density + negative_density) * scaled_weights
        proportion = responsibilities.sum(axis=2, keepdims=True).clip(1e-12)
        mean = ((positive_density - negative_density) * (scaled_weights * x)).sum(
            axis=2, keepdims=True
        ) / proportion
        variance = (responsibilities * x**2).sum(axis=2, keepdims=True) / proportion - mean**2
        variance = variance.clip(_MIN_VARIANCE)
    return (weights * np.log(density)).sum(axis=1), proportion, mean, variance
