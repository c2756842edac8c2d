"""Maximization of smooth functions that are fastest to evaluate at many points at once."""

from collections.abc import Callable
from itertools import product

import numpy as np

from daskgen.typing import Array

_GRADIENT_STEP, _CURVATURE_STEP = 1e-5, 1e-3
_MAX_STEP, _MAX_ITERATIONS, _STEP_TOLERANCE, _GRADIENT_TOLERANCE = 2.0, 80, 1e-6, 1e-8


def maximize_bounded(
    function: Callable[[Array], Array], start: Array, low: float, high: float
) -> tuple[Array, float]:
    """Return the maximizer in [`low`, `high`] and the maximum.

    `function` takes an array of points x parameters.
    """
    from scipy.optimize import minimize

    size = len(start)
    steps = _GRADIENT_STEP * np.vstack([np.zeros(size), np.eye(size), -np.eye(size)])

    def evaluate_loss(point: Array) -> tuple[float, Array]:
        values = -function(point + steps)
        return values[0], (values[1 : size + 1] - values[size + 1 :]) / (2 * _GRADIENT_STEP)

    options = {"ftol": 1e-13, "gtol": 1e-7}
    bounds, start = [(low, high)] * size, np.clip(start, low, high)
    fit = minimize(
        evaluate_loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return fit.x, -float(fit.fun)


def estimate_hessian(function: Callable[[Array], Array], point: Array) -> Array:
    """Estimate the Hessian at `point` by central differences."""
    half_steps = _CURVATURE_STEP / 2 * np.eye(len(point))
    corners = [a * half_steps[:, None] + b * half_steps for a, b in product((1, -1), repeat=2)]
    values = function(point + np.reshape(corners, (-1, len(point)))).reshape(4, *half_steps.shape)
    return (values[0] - values[1] - values[2] + values[3]) / _CURVATURE_STEP**2


def maximize_scalars(
    function: Callable[[Array, Array], Array], start: Array, bound: float
) -> tuple[Array, Array, Array]:
    """Return the maximizers, maxima and curvatures of scalar functions in [-`bound`, `bound`].

    `function(mask, points)` evaluates the functions in the mask at trials x functions points.
    Newton steps are safeguarded by a bracket.
    """
    point, is_active = np.clip(start, -bound, bound), np.ones(len(start), bool)
    low, high = np.full(len(start), -np.inf), np.full(len(start), np.inf)
    maximizers, values, curvatures = np.empty((3, len(start)))
    for _ in range(_MAX_ITERATIONS):
        current = point[is_active]
        lower_value, value, upper_value = function(
            is_active, current + _CURVATURE_STEP * np.c_[[-1, 0, 1]]
        )
        gradient = (upper_value - lower_value) / (2 * _CURVATURE_STEP)
        curvature = (upper_value - 2 * value + lower_value) / _CURVATURE_STEP**2
        maximizers[is_active], values[is_active], curvatures[is_active] = current, value, curvature
        left = low[is_active] = np.where(gradient >= 0, current, low[is_active])
        right = high[is_active] = np.where(gradient >= 0, high[is_active], current)
        step = gradient / np.maximum(
            -curvature, np.maximum(np.abs(gradient), _GRADIENT_TOLERANCE) / _MAX_STEP
        )
        proposal = np.clip(current + step, -bound, bound)
        proposal = np.where((proposal < left) | (proposal > right), (left + right) / 2, proposal)
        point[is_active] = proposal
        is_active[is_active] = (np.abs(proposal - current) > _STEP_TOLERANCE) & (
            np.abs(gradient) > _GRADIENT_TOLERANCE
        )
        if not is_active.any():
            break
    return maximizers, values, curvatures
