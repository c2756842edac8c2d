"""A log-linear model of a quantitative trait's residual variance."""

import numpy as np
from scipy import special

from daskgen.typing import Array

_CONSTANCY_P_THRESHOLD = 1e-4
_MIN_LOG_VARIANCE_RANGE = 0.1  # a smaller difference between samples changes no test noticeably
_PRIOR_SAMPLES = 3  # per covariate, with the pooled variance
_MAX_ITERATIONS, _TOLERANCE = 100, 1e-8


def fit_variance_weights(residuals: Array, basis: Array) -> dict[int, Array]:
    """Return inverse-variance weights, of mean 1, for each heteroscedastic column of `residuals`.

    `basis` is an orthonormal basis of the covariates, and its first column is constant. Constancy
    is tested by Koenker's studentized Breusch-Pagan test, which does not assume normality.
    """
    n_samples, n_columns = basis.shape
    if n_columns == 1:
        return {}
    # Shrinkage by leverage keeps the variance of a small category away from zero.
    leverage, squares = np.vecdot(basis, basis), np.square(residuals.T)
    squares *= (n_samples - n_columns) / squares.sum(axis=1, keepdims=True)
    squares += _PRIOR_SAMPLES * leverage
    squares /= 1 + (_PRIOR_SAMPLES - 1) * leverage
    explained = np.square(squares @ basis[:, 1:]).sum(axis=1)
    critical_value = special.chdtri(n_columns - 1, _CONSTANCY_P_THRESHOLD)
    weights = {}
    for index in np.flatnonzero(explained > critical_value * squares.var(axis=1)).tolist():
        log_variance = _fit_log_variance(squares[index], basis)
        if np.ptp(log_variance) > _MIN_LOG_VARIANCE_RANGE:
            precision = np.exp(-log_variance)
            weights[index] = precision / precision.mean()
    return weights


def _fit_log_variance(squares: Array, basis: Array) -> Array:
    """Return the linear predictor of the gamma regression of `squares` on `basis`, by Newton."""

    def compute_loss(predictor: Array) -> float:
        with np.errstate(over="ignore"):
            return float(np.sum(predictor + squares * np.exp(-predictor)))

    predictor = np.zeros(len(squares))
    for _ in range(_MAX_ITERATIONS):
        ratios, loss = squares * np.exp(-predictor), compute_loss(predictor)
        step = basis @ np.linalg.solve((basis.T * ratios) @ basis, (ratios - 1) @ basis)
        while np.abs(step).max() > _TOLERANCE and compute_loss(predictor + step) > loss:
            step /= 2
        predictor += step
        if np.abs(step).max() <= _TOLERANCE:
            break
    return predictor
