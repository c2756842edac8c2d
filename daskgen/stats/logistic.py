"""Logistic regression, with or without Firth's penalty."""

from dataclasses import dataclass

import numpy as np

from daskgen.kernels.regression import compute_firth_terms, compute_logistic_terms
from daskgen.stats.glm import NewtonState, compute_newton_step, maximize_likelihood
from daskgen.typing import Array

_MIN_LEVERAGE = 0.005  # below this, a sample adds little to the curvature of Firth's penalty


@dataclass(frozen=True)
class LogisticState(NewtonState):
    fisher_information: Array  # without the penalty


class LogisticLikelihood:
    """The likelihood of the 0/1 outcomes `y`, penalized by the Jeffreys prior if `firth`."""

    def __init__(self, y: Array, offset: Array | float, *, firth: bool = False) -> None:
        self._y, self._firth = np.ascontiguousarray(y, float), firth
        self._offset = np.full(len(y), offset, float)

    def __call__(self, columns: Array, parameters: Array) -> LogisticState:
        columns, mu = np.ascontiguousarray(columns, float), np.empty(len(self._y))
        objective, gradient, information = compute_logistic_terms(
            columns, self._y, parameters, self._offset, mu
        )
        curvature = information
        if self._firth:
            factor = np.linalg.cholesky(information)
            leverage, penalty_gradient = compute_firth_terms(columns, mu, np.linalg.inv(factor))
            objective += np.log(factor.diagonal()).sum()
            gradient = gradient + penalty_gradient
            # The penalty acts as `leverage` extra observations of each sample.
            rows = np.flatnonzero(leverage > _MIN_LEVERAGE)
            extra_weights = mu[rows] * (1 - mu[rows]) * leverage[rows]
            curvature = information + (columns[:, rows] * extra_weights) @ columns[:, rows].T
        residuals = np.subtract(self._y, mu, out=mu)
        return LogisticState(parameters, objective, gradient, curvature, residuals, information)


def fit_firth_null(columns: Array, model: LogisticLikelihood, start: Array) -> Array:
    """Return the coefficients that maximize the penalized `model`, or `start` on failure."""
    state = maximize_likelihood(model, columns, start, 1e-5)
    return state.parameters if state else start


def run_firth_test(
    columns: Array, model: LogisticLikelihood, start: Array
) -> tuple[float, float, float] | None:
    """Return the last predictor's coefficient, standard error and penalized LRT statistic.

    `start` holds coefficients for the other predictors, ideally from `fit_firth_null`. The null fit
    keeps the penalty of the full model, as the likelihood-ratio test requires.
    """
    null = maximize_likelihood(model, columns, np.append(start, 0), 1e-4, len(start))
    full = null and maximize_likelihood(model, columns, null, 1e-7)
    if null is None or full is None:
        return None
    # The final steps are short enough that their gain is known without evaluating the model.
    final_step = compute_newton_step(full)
    gain = final_step @ full.gradient - compute_newton_step(null, len(start)) @ null.gradient
    return (
        full.parameters[-1] + final_step[-1],
        np.sqrt(np.linalg.inv(full.fisher_information)[-1, -1]),
        max(2 * (full.objective - null.objective) + gain, 0),
    )
