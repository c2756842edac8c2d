"""The SKAT-O p-value: the minimum p over Q(rho) = (1 - rho) * sum(S**2) + rho * sum(S)**2.

Given the burden's deviate z, the normal S is `slopes * z` plus a normal remainder, so sum(S**2) is
a noncentral mixture of chi-squares, and every Q(rho) is linear in it. That leaves one integral,
over z.
"""

import numpy as np
from scipy import special

from daskgen.kernels.chi2_mixtures import SCRATCH_SIZE, add_crossing_ratios
from daskgen.kernels.secular import solve_secular
from daskgen.stats.chi2_mixtures import (
    approximate_quantiles,
    compute_mixture_log_p,
    compute_mixture_quantiles,
)
from daskgen.typing import Array

_EIGENVALUE_TOLERANCE = 1e-10  # relative to the largest eigenvalue


def _compute_spectra(covariance: Array, rho: Array) -> tuple[Array, Array, Array]:
    """Return the ascending chi-square weights of Q(rho) for each set and rho.

    Also returns the remainder's variances along its principal axes, and the squared slopes along
    those. In the covariance's eigenbasis each is a rank-one update, so one decomposition serves
    all.
    """
    values, vectors = np.linalg.eigh(covariance)
    scale = values[:, -1:]
    values = np.where(values > _EIGENVALUE_TOLERANCE * scale, values / scale, 0)
    masses = np.maximum(values * vectors.sum(axis=1) ** 2, 1e-30) * (values > 0)
    is_interior, total = (rho > 0) & (rho < 1), masses.sum(axis=1, keepdims=True)
    levels = np.append(1 / rho[is_interior] - 1, 0)
    roots, slopes = np.empty((2, len(values), len(levels), values.shape[1]))
    solve_secular(values, masses, levels, np.empty(values.shape[1]), roots, slopes)
    weights = (1 - rho[:, None]) * values[:, None]
    weights[:, is_interior] = (1 - rho[is_interior, None]) * roots[:, :-1]
    weights[:, rho == 1, -1] = total
    remainder_variances = roots[:, -1, :-1]
    squared_slopes = (
        scale
        * total
        / (np.where(remainder_variances > 0, remainder_variances, 1) * slopes[:, -1, :-1])
    )
    return scale[:, None] * weights, scale * remainder_variances, squared_slopes


def compute_skat_o_log_p(
    scores: Array, covariance: Array, rho: Array, approximate: bool = False
) -> tuple[Array, Array]:
    """Return, for each row of `scores`, the log p of the minimum p, and the log p at each `rho`.

    `rho` is ascending. `approximate` follows Lee, Wu and Lin (2012): quantiles come from matched
    moments, and the remainder is assumed independent of z.
    """
    rho = np.minimum(rho, 0.999) if approximate and len(rho) > 1 else rho
    if rho[-1] == 0:
        weights, remainder_variances, squared_slopes = (
            np.linalg.eigvalsh(covariance)[:, None],
            scores[:, :0],
            scores[:, :0],
        )
    else:
        weights, remainder_variances, squared_slopes = _compute_spectra(covariance, rho)
    max_weight = weights.max(axis=(1, 2))
    weights[weights < _EIGENVALUE_TOLERANCE * max_weight[:, None, None]] = 0
    statistics = np.outer(np.vecdot(scores, scores), 1 - rho) + np.outer(scores.sum(1) ** 2, rho)
    has_variance = weights[:, :, -1] > 0
    rho_log_p = np.where(has_variance, compute_mixture_log_p(weights, statistics), 0)
    min_log_p = rho_log_p.min(axis=1)

    needs_correction = (
        (len(rho) > 1)
        & remainder_variances.any(axis=1)
        & (min_log_p <= -1e-6)
        & has_variance.all(axis=1)
    )
    ratios = np.where(needs_correction, float(len(rho)), 1)
    # Below this, the correction is less than 1/5000 of log p.
    if (needs_integral := needs_correction & (min_log_p >= -1e4)).any():
        parts = (
            x[needs_integral]
            for x in (
                weights,
                remainder_variances,
                squared_slopes,
                covariance.sum(axis=2),
                min_log_p,
            )
        )
        ratios[needs_integral] = _compute_correction_ratios(
            *parts, rho=rho, approximate=approximate
        ).clip(1, len(rho))
    return np.minimum(min_log_p + np.log(ratios), 0), rho_log_p


def _compute_correction_ratios(
    weights: Array,
    remainder_variances: Array,
    squared_slopes: Array,
    row_sums: Array,
    min_log_p: Array,
    *,
    rho: Array,
    approximate: bool,
) -> Array:
    """Compute each set's p over exp(`min_log_p`). `row_sums` are those of its covariance."""
    burden = np.maximum(row_sums.sum(axis=1), 1e-30 * weights.max(axis=(1, 2)))[:, None]
    fixed_part = np.vecdot(row_sums, row_sums)[:, None] / burden  # coefficient of z**2 in sum(S**2)
    quantiles = (approximate_quantiles if approximate else compute_mixture_quantiles)(
        weights, min_log_p[:, None]
    )
    if not approximate:
        fixed_part = np.maximum(fixed_part - squared_slopes.sum(axis=1, keepdims=True), 0)

    # No Q(rho) reaches its quantile while the random part lies below every line in z**2.
    rho_below_one = rho[rho < 1]
    intercepts, decay_rates = (
        quantiles[:, : len(rho_below_one)] / (1 - rho_below_one),
        fixed_part + burden * rho_below_one / (1 - rho_below_one),
    )
    upper_limits = (quantiles / (fixed_part * (1 - rho) + burden * rho)).min(axis=1).clip(0)
    if approximate:
        shrinkage = (
            1
            + 2
            * np.vecdot(squared_slopes, remainder_variances)
            / np.vecdot(remainder_variances, remainder_variances)
        )[:, None] ** -0.5
        mean, squared_slopes = (
            remainder_variances.sum(axis=1, keepdims=True),
            np.zeros(remainder_variances.shape),
        )
        intercepts, decay_rates = mean + (intercepts - mean) * shrinkage, decay_rates * shrinkage
    ratios = np.exp(
        np.minimum(np.log(2) + special.log_ndtr(-np.sqrt(upper_limits)) - min_log_p, 300)
    )
    add_crossing_ratios(
        remainder_variances,
        squared_slopes,
        intercepts,
        decay_rates,
        upper_limits,
        min_log_p,
        np.empty(SCRATCH_SIZE),
        ratios,
    )
    return ratios
