"""Saddlepoints of a score: the sum of g * residual over independent samples.

Samples with small |t * g| enter the cumulant generating function K(t) through its power series,
summed once. The others, such as the carriers of a rare variant, enter exactly.

With an empty `table`, a residual is Bernoulli and `mu` is its probability. Otherwise `mu` is the
index of its function in the table: rows of x, K, K' and K'', evenly spaced in x / (1 + |x|).
"""

import math

from daskgen.kernels.jit import fastmath_kernel, inline, kernel
from daskgen.typing import Array

SERIES_ORDER = 10
_NEGLIGIBLE_LOG_RATIO = 20.0  # a tail this far below the other in log p is ignored


@fastmath_kernel
def _partition_samples(
    g: Array, mu: Array, cumulants: Array, limit: float, series: Array, exact_samples: Array
) -> int:
    """Sum the series of samples with |g| <= `limit`, list the others, and return their count."""
    s2 = s3 = s4 = s5 = s6 = s7 = s8 = s9 = s10 = 0.0
    n_exact = 0
    for i in range(len(g)):
        is_small = abs(g[i]) <= limit
        n_exact += not is_small
        x = g[i] if is_small else 0.0
        x2 = x * x
        x4 = x2 * x2
        s2 += cumulants[2, i] * x2
        s3 += cumulants[3, i] * x2 * x
        s4 += cumulants[4, i] * x4
        s5 += cumulants[5, i] * x4 * x
        s6 += cumulants[6, i] * x4 * x2
        s7 += cumulants[7, i] * x4 * x2 * x
        s8 += cumulants[8, i] * x4 * x4
        s9 += cumulants[9, i] * x4 * x4 * x
        s10 += cumulants[10, i] * x4 * x4 * x2
    for power, total in enumerate((0.0, 0.0, s2, s3, s4, s5, s6, s7, s8, s9, s10)):
        series[power] = total
    count = 0
    for i in range(len(g) if n_exact else 0):
        if abs(g[i]) > limit:
            exact_samples[count, 0], exact_samples[count, 1] = g[i], mu[i]
            count += 1
    return count


@inline
def _interpolate_cgf(table: Array, stratum: int, x: float) -> tuple[float, float, float]:
    """Return K, K' and K'' at `x`, from a cubic for K'. Outside the table K is linear."""
    last_index = table.shape[1] - 1
    position = (1 + x / (1 + abs(x))) * (last_index + 2) / 2 - 1
    index = int(min(position, last_index)) if position > 0 else 0
    step, value = x - table[stratum, index, 0], table[stratum, index, 1]
    gradient, knot_curvature = table[stratum, index, 2], table[stratum, index, 3]
    if not 0 < position < last_index:
        return value + step * gradient, gradient, 0.0
    width, next_curvature = (
        table[stratum, index + 1, 0] - table[stratum, index, 0],
        table[stratum, index + 1, 3],
    )
    u, secant = step / width, (table[stratum, index + 1, 2] - gradient) / width
    quadratic, cubic = (
        3 * secant - 2 * knot_curvature - next_curvature,
        knot_curvature + next_curvature - 2 * secant,
    )
    value += step * (gradient + step * (knot_curvature / 2 + u * (quadratic / 3 + u * cubic / 4)))
    curvature = max(
        knot_curvature + u * (2 * quadratic + 3 * u * cubic), min(knot_curvature, next_curvature)
    )
    return value, gradient + step * (knot_curvature + u * (quadratic + u * cubic)), curvature


@kernel
def _evaluate_cgf(
    t: float, series: Array, exact_samples: Array, table: Array, with_value: bool
) -> tuple[float, float, float]:
    """Return K(t), if `with_value`, and its first two derivatives."""
    value = gradient = curvature = 0.0
    for power in range(len(series) - 1, -1, -1):
        curvature = curvature * t + 2 * gradient
        gradient = gradient * t + value
        value = value * t + series[power]
    if len(table):
        for i in range(len(exact_samples)):
            g = exact_samples[i, 0]
            k0, k1, k2 = _interpolate_cgf(table, int(exact_samples[i, 1]), t * g)
            value, gradient, curvature = value + k0, gradient + g * k1, curvature + g * g * k2
        return value, gradient, curvature
    for i in range(len(exact_samples)):
        g, mu = exact_samples[i, 0], exact_samples[i, 1]
        x = t * g
        decay = math.exp(-abs(x))
        case, control = (mu, (1 - mu) * decay) if x > 0 else (mu * decay, 1 - mu)
        total = case + control
        gradient += g * (case / total - mu)
        curvature += g * g * case * control / (total * total)
        if with_value:
            value += math.log(total) + max(x, 0.0) - x * mu
    return value, gradient, curvature


@kernel
def solve_saddlepoint(
    score: float, t_limit: float, series: Array, exact_samples: Array, table: Array
) -> tuple[float, float, float]:
    """Return the t with K'(t) = `score`, t * score - K(t), and K''(t).

    `t_limit` bounds t and has the score's sign. If the root lies beyond it, t is `t_limit`.
    `series` holds K's coefficients, and `exact_samples` a row (g, mu) for each sample outside it.
    """
    inner_bound, outer_bound, t = 0.0, t_limit, t_limit
    for _ in range(100):
        _, gradient, curvature = _evaluate_cgf(t, series, exact_samples, table, False)
        if (gradient - score) * t_limit > 0:
            outer_bound = t
        elif t == t_limit:
            break
        else:
            inner_bound = t
        previous_t, t = t, t - (gradient - score) / curvature
        if abs(t - previous_t) < 1e-6 * abs(previous_t):
            break
        if not (t - inner_bound) * (t - outer_bound) < 0:
            t = (inner_bound + outer_bound) / 2
    value, _, curvature = _evaluate_cgf(t, series, exact_samples, table, True)
    return t, t * score - value, curvature


@kernel
def solve_tails(
    g: Array,
    mu: Array,
    cumulants: Array,
    table: Array,
    radius: float,
    scores: Array,
    variances: Array,
    series: Array,
    exact_samples: Array,
    out: Array,
) -> None:
    """Apply `solve_saddlepoint` to each row of `g` at both signs of its score: out[row, tail].

    The series is used up to |t * g| = `radius`. Where no root exists or the tail is negligible, K''
    is NaN, and the exponent is that of Chernoff's bound.
    """
    for row in range(len(g)):
        t_limit = min(1.25 * abs(scores[row]) / variances[row], 8.0)
        n_exact = _partition_samples(g[row], mu, cumulants, radius / t_limit, series, exact_samples)
        for tail in range(2):
            score = -scores[row] if tail else scores[row]
            while True:
                t, exponent, curvature = solve_saddlepoint(
                    score, math.copysign(t_limit, score), series, exact_samples[:n_exact], table
                )
                if abs(t) < t_limit:
                    break
                if t_limit > 1e4 or (tail and exponent > out[row, 0, 1] + _NEGLIGIBLE_LOG_RATIO):
                    curvature = math.nan
                    break
                t_limit *= 3
                n_exact = _partition_samples(
                    g[row], mu, cumulants, radius / t_limit, series, exact_samples
                )
            out[row, tail, 0], out[row, tail, 1], out[row, tail, 2] = t, exponent, curvature
