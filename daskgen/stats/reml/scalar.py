"""The bounded REML search for a single variance ratio, tau."""

from collections.abc import Callable

import numpy as np

_MAX_ITERATIONS = 100


def search_variance_ratio(
    compute_score: Callable[[float], tuple[float, float] | None],
    *,
    scale: float,
    h2: float,
    max_h2: float,
    tolerance: float,
    bracket: tuple[float, float] = (-np.inf, np.inf),
) -> tuple[float, bool]:
    """Find the root of the REML score by average information, then bracketed secant steps.

    `compute_score(tau)` returns the score and its information, or None if tau is too large to
    evaluate. The search variable is `h2` = s / (1 + s) in [0, `max_h2`], where s is tau times
    `scale`, the matrix's mean diagonal. `tolerance` is in standard errors.

    Returns the last tau evaluated, and whether the search converged.
    """
    (low, high), previous_step = bracket, None
    for _ in range(_MAX_ITERATIONS):
        tau = h2 / (1 - h2) / scale
        if (derivatives := compute_score(tau)) is None:
            h2, high = (max(low, 0) + h2) / 2, h2
            continue
        tau_derivative = 1 / ((1 - h2) ** 2 * scale)  # d tau / d h2
        score, information = derivatives[0] * tau_derivative, derivatives[1] * tau_derivative**2
        distance = abs(score) / np.sqrt(information)
        low, high = (h2, high) if score > 0 else (low, h2)
        is_at_bound = h2 == (max_h2 if score > 0 else 0)
        if is_at_bound or min(distance, (high - low) * np.sqrt(information)) < tolerance:
            return tau, True
        if previous_step and previous_step[2] < 2:
            secant = (previous_step[1] - score) / (h2 - previous_step[0])
            information = max(secant, information / 10)
        previous_step = h2, score, distance
        h2 = float(np.clip(h2 + score / information, 0, max_h2))
        if not low < h2 < high:
            h2 = (max(low, 0) + min(high, max_h2)) / 2
    return tau, False
