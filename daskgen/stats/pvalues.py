"""Two-sided p-values as -log10 p, which does not underflow."""

import numpy as np
from scipy import special

from daskgen.typing import Array

LOG_10 = np.log(10)


def compute_normal_neg_log10_p(z: Array) -> Array:
    return np.abs(special.log_ndtr(-np.abs(z)) + np.log(2)) / LOG_10


def compute_normal_quantile(neg_log10_p: Array) -> Array:
    """Return the |z| whose two-sided p-value is given by `neg_log10_p`."""
    return -special.ndtri_exp(-neg_log10_p * LOG_10 - np.log(2))


def compute_chi2_neg_log10_p(statistic: Array, df: int) -> Array:
    half = np.maximum(statistic, 1e-300) / 2
    # For integer degrees of freedom the tail is a finite sum.
    log_p = np.log(2) + special.log_ndtr(-np.sqrt(2 * half)) if df % 2 else -half
    with np.errstate(invalid="ignore"):
        for power in np.arange(df / 2 - 1, 0, -1):
            log_p = np.logaddexp(log_p, power * np.log(half) - half - special.gammaln(power + 1))
    return np.abs(log_p) / LOG_10


def compute_student_neg_log10_p(t: Array, df: int) -> Array:
    if df < 1000:
        return _compute_exact_student_tail(t, df)
    # Hill's (1970) transformation to a normal deviate is much faster, and here accurate to 1e-9.
    square = np.log1p(t * t / df) * (df - 0.5)
    is_extreme = square > 50
    z = np.sqrt(square / 2) * (1 + (square + 3) / (48 * (df - 0.5) ** 2))
    z[is_extreme] = 0
    neg_log10_p = np.abs(np.log10(special.erfc(z)))
    neg_log10_p[is_extreme] = _compute_exact_student_tail(t[is_extreme], df)
    return neg_log10_p


def _compute_exact_student_tail(t: Array, df: int) -> Array:
    log_p = np.log(np.maximum(2 * special.stdtr(df, -np.abs(t)), 1e-300))
    is_extreme = log_p < -600
    if is_extreme.any():
        # The incomplete beta function's hypergeometric series, whose terms fall like k / t**2.
        ratio, half = df / t[is_extreme] ** 2, df / 2
        series = np.ones_like(ratio)
        for k in range(8, -1, -1):
            series = 1 - series * ratio * (k + 0.5) / (half + 1 + k)
        factor = np.log1p(ratio) / 2 - np.log(half) - special.betaln(half, 0.5)
        log_p[is_extreme] = -half * np.log1p(1 / ratio) + factor + np.log(series)
    return np.abs(log_p) / LOG_10
