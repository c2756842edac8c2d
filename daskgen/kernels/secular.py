"""Eigenvalues of a rank-one update of a diagonal matrix, in quadratic time."""

import math

from daskgen.kernels.jit import fastmath_kernel, kernel
from daskgen.typing import Array


@fastmath_kernel
def _evaluate_secular_sum(poles: Array, masses: Array, x: float) -> tuple[float, float]:
    """Return sum(masses / (poles - x)) and its derivative."""
    total, derivative = 0.0, 0.0
    for j in range(len(poles)):
        inverse = 1 / (poles[j] - x)
        total += masses[j] * inverse
        derivative += masses[j] * inverse * inverse
    return total, derivative


@kernel
def solve_secular(
    poles: Array,
    masses: Array,
    levels: Array,
    shifted_poles: Array,
    roots: Array,
    derivatives: Array,
) -> None:
    """Find the roots x of level + sum(masses / (poles - x)), and its derivatives, for each row.

    The poles are ascending, with a root above each that has mass; those without mass come first.
    The last root is infinite for a level of zero. Between two equal poles the derivative is
    infinite. `shifted_poles` is scratch for the poles relative to the one nearest a root, which
    keeps that distance exact.
    """
    for index in range(len(poles)):
        _solve_secular_row(
            poles[index], masses[index], levels, shifted_poles, roots[index], derivatives[index]
        )


@kernel
def _solve_secular_row(
    poles: Array,
    masses: Array,
    levels: Array,
    shifted_poles: Array,
    roots: Array,
    derivatives: Array,
) -> None:
    size, total = len(poles), 0.0
    for mass in masses:
        total += mass
    for row in range(len(levels)):
        level = levels[row]
        for i in range(size):
            split, is_last = i + 1, i == size - 1
            gap = total / level if is_last else poles[split] - poles[i]
            roots[row, i], derivatives[row, i] = poles[i] + gap / 2 if masses[i] else 0.0, math.inf
            if not (masses[i] and 1e-14 * poles[-1] < gap < math.inf):
                continue
            origin, left, right, x = poles[i], 0.0, gap, gap / 2
            low, high = left, right
            for step in range(200):
                for j in range(size if step < 2 else 0):
                    shifted_poles[j] = poles[j] - origin
                lower_sum, lower_derivative = _evaluate_secular_sum(
                    shifted_poles[:split], masses[:split], x
                )
                upper_sum, upper_derivative = _evaluate_secular_sum(
                    shifted_poles[split:], masses[split:], x
                )
                value = level + lower_sum + upper_sum
                if abs(value) < 1e-11 * (level - lower_sum + upper_sum):
                    break
                if step == 0 and value < 0 and not is_last:
                    origin, left, right, x, low, high = poles[split], -gap, 0.0, -x, -gap, 0.0
                low, high = (x, high) if value < 0 else (low, x)
                # Approximate each side by one pole with the same value and derivative, giving a
                # quadratic.
                a, b = lower_derivative * (left - x) ** 2, upper_derivative * (right - x) ** 2
                constant = value - lower_derivative * (left - x) - upper_derivative * (right - x)
                linear, product = constant * (left + right) + a + b, a * right + b * left
                root = math.sqrt(abs(linear * linear - 4 * constant * product))
                x = 2 * product / (linear + root) if linear > 0 else (linear - root) / constant / 2
                if not low < x <= high or x == 0:
                    x = (low + high) / 2
            roots[row, i], derivatives[row, i] = origin + x, lower_derivative + upper_derivative
