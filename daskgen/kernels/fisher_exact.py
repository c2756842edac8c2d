"""Fisher's exact test in logarithms, for cells that may be half-integers.

A table is (x, r - x, k - x, x + d). Its probability is proportional to the reciprocal of the
cells' factorials. Only the two tails are summed, each from its largest term.
"""

import math

import numpy as np

from daskgen.kernels.jit import inline, kernel
from daskgen.typing import Array

_TIE_TOLERANCE = 1e-7  # in log probability
_TERM_TOLERANCE = 1e-13


@kernel
def fill_log_gamma(out: Array) -> None:
    """out[i] = log Gamma(i / 2)."""
    for i in range(1, len(out)):
        out[i] = math.lgamma(i / 2)


@inline
def _get_log_factorial(value: float, log_gamma: Array) -> float:
    return log_gamma[np.uint64(2 * value + 2)]


@inline
def _compute_log_weight(x: float, r: float, k: float, d: float, log_gamma: Array) -> float:
    diagonal = _get_log_factorial(x, log_gamma) + _get_log_factorial(x + d, log_gamma)
    return -diagonal - _get_log_factorial(r - x, log_gamma) - _get_log_factorial(k - x, log_gamma)


@inline
def _sum_tail(x: float, r: float, k: float, d: float, step: float) -> float:
    """Sum the probabilities from `x` outward, relative to the first. A zero ratio ends the sum."""
    total = term = 1.0
    while term > _TERM_TOLERANCE:
        if step > 0:
            term *= (r - x) * (k - x) / ((x + 1) * (x + 1 + d))
        else:
            term *= x * (x + d) / ((r - x + 1) * (k - x + 1))
        total, x = total + term, x + step
    return total


@kernel
def compute_log_p_values(tables: Array, log_gamma: Array, out: Array) -> None:
    """Compute two-sided log p-values of `tables`: rows (a, b, c, e), with diagonal a and e."""
    for row in range(len(tables)):
        x, d = min(tables[row, 0], tables[row, 3]), abs(tables[row, 0] - tables[row, 3])
        r, k = x + tables[row, 1], x + tables[row, 2]
        max_x = np.floor(min(r, k) + 0.5)
        mode = min(np.floor((r + 1) * (k + 1) / (r + k + d + 2)), max_x)
        observed_log_weight = _compute_log_weight(x, r, k, d, log_gamma)
        if observed_log_weight >= _compute_log_weight(mode, r, k, d, log_gamma) - _TIE_TOLERANCE:
            out[row] = 0.0
            continue
        step = 1.0 if x > mode else -1.0
        total = _sum_tail(x, r, k, d, step)
        out_of_range = -1.0 if x > mode else max_x + 1
        inner, outer = mode, out_of_range  # the other tail starts between them
        while abs(outer - inner) > 1:
            middle = np.floor((inner + outer) / 2)
            if (
                _compute_log_weight(middle, r, k, d, log_gamma)
                > observed_log_weight + _TIE_TOLERANCE
            ):
                inner = middle
            else:
                outer = middle
        if outer != out_of_range:
            leading_term = math.exp(
                _compute_log_weight(outer, r, k, d, log_gamma) - observed_log_weight
            )
            total += leading_term * _sum_tail(outer, r, k, d, -step)
        margins = _get_log_factorial(r, log_gamma) + _get_log_factorial(r + d, log_gamma)
        margins += _get_log_factorial(k, log_gamma) + _get_log_factorial(k + d, log_gamma)
        margins -= _get_log_factorial(r + k + d, log_gamma)
        out[row] = min(observed_log_weight + margins + math.log(total), 0.0)
