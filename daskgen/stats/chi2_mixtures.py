"""Weighted sums of chi-square variables, and the Cauchy combination. P-values are natural logs."""

import numpy as np
from scipy import special

from daskgen.kernels.chi2_mixtures import SCRATCH_SIZE, compute_log_tails, refine_quantiles
from daskgen.typing import Array

_MAX_CAUCHY_P = 0.999  # a single p of 1 would dominate the combination


def compute_mixture_log_p(
    weights: Array, q: Array | float, *, extra_term: tuple[float, float] = (0, 0)
) -> Array:
    """Compute log P(sum(weights * chi2(1)) > q), to about seven digits of p in any tail.

    `weights` may have either sign, and a row for each q. `extra_term` is the weight and the degrees
    of freedom of one more term.
    """
    q, rows = np.array(q, np.float64, ndmin=1, order="C"), _to_contiguous_rows(weights)
    out, zeros = np.empty(q.shape), np.zeros(rows.shape[1])
    compute_log_tails(
        rows,
        zeros,
        float(extra_term[0]),
        float(extra_term[1]),
        q.ravel(),
        np.empty(SCRATCH_SIZE),
        out.ravel(),
    )
    return out


def _to_contiguous_rows(weights: Array) -> Array:
    return np.ascontiguousarray(weights, np.float64).reshape(-1, np.shape(weights)[-1])


def approximate_quantiles(weights: Array, log_p: Array | float) -> Array:
    """Return each row's upper quantile from a chi-square of equal mean, variance and kurtosis."""
    squares = weights * weights
    sum_of_squares = squares.sum(axis=-1)
    df = sum_of_squares**2 / np.vecdot(squares, squares)
    quantile = special.chdtri(df, np.exp(np.maximum(log_p, -690)))
    return weights.sum(axis=-1) + (quantile - df) * np.sqrt(sum_of_squares / df)


def compute_mixture_quantiles(weights: Array, log_p: Array | float) -> Array:
    """Find, for each row of nonnegative `weights`, the q whose upper tail is `log_p`."""
    q = np.maximum(approximate_quantiles(weights, log_p), 1e-3 * weights.sum(axis=-1))
    quantiles, zeros = q.flatten(), np.zeros(weights.shape[-1])
    target_log_p = np.full(q.shape, log_p, np.float64).ravel()
    refine_quantiles(
        _to_contiguous_rows(weights), zeros, target_log_p, np.empty(SCRATCH_SIZE), quantiles
    )
    return quantiles.reshape(q.shape)


def combine_cauchy_log_p(log_p: Array, weights: Array) -> Array:
    """Combine each row of p-values under arbitrary dependence (Liu and Xie, 2020)."""
    log_p, normalized_weights = (
        np.minimum(log_p, np.log(_MAX_CAUCHY_P)),
        weights / weights.sum(-1, keepdims=True),
    )
    with np.errstate(divide="ignore"):
        terms = np.log(normalized_weights) - log_p
    statistic = np.vecdot(normalized_weights, 1 / np.tan(np.pi * np.exp(log_p.clip(-700))))
    is_asymptotic = terms.max(axis=-1) > 40  # tan(x) is x
    direct_log_p = np.log(np.arctan2(1, statistic) / np.pi)
    return np.where(is_asymptotic, -np.logaddexp.reduce(terms, axis=-1), direct_log_p)
