"""Tails of Q = sum((sqrt(weight) * normal + shift)**2), by inverting its Laplace transform.

The contour is a hyperbola through the saddlepoint. Along it the integrand barely oscillates and
decays quickly, so the trapezoid rule keeps its relative accuracy however small the tail is.
"""

import math

from daskgen.kernels.jit import fastmath_kernel, inline, kernel
from daskgen.typing import Array

_CONTOUR_CURVATURE = 0.4
_STEP = 0.125
_TERM_TOLERANCE = 1e-10
_BATCH_POINTS = 16  # contour points evaluated together
# Scratch offsets for each point z = x + iy. The product of 1 - 2 z weights is stored as its real
# and imaginary parts, its winding number about zero, and the log of an extracted factor. The shift
# is the sum of scale * squares / (1 - 2 z weights).
_X, _Y, _REAL, _IMAGINARY, _WINDING, _LOG, _SHIFT, _SHIFT_IMAGINARY, SCRATCH_SIZE = range(
    0, 9 * _BATCH_POINTS, _BATCH_POINTS
)
# Seven-point Kronrod and three-point Gauss rules.
_NODES = (0.0, 0.434243749347, 0.774596669241, 0.960491268708)
_KRONROD = (0.450916538658, 0.401397414776, 0.268488089868, 0.104656226026)
_GAUSS = (8 / 9, 0.0, 5 / 9, 0.0)
_TOLERANCE = 2e-3  # of the three-point rule; the seven-point result is far more accurate


@fastmath_kernel
def _compute_cgf_derivatives(
    s: float, weights: Array, squares: Array, scale: float, extra_weight: float, df: float
) -> tuple[float, float]:
    """Compute the first two derivatives of the cumulant generating function at `s`."""
    tilted = extra_weight / (1 - 2 * s * extra_weight)
    gradient, curvature = df * tilted, 2 * df * tilted * tilted
    for i in range(len(weights)):
        inverse = 1 / (1 - 2 * s * weights[i])
        tilted, shift = weights[i] * inverse, scale * squares[i] * inverse * inverse
        gradient += tilted + shift
        curvature += 2 * tilted * (tilted + 2 * shift)
    return gradient, curvature


@fastmath_kernel
def _accumulate_factors(weights: Array, squares: Array, scale: float, scratch: Array) -> None:
    """Fill `scratch` for its contour points, which have y >= 0. The loops over points vectorize."""
    for k in range(_REAL, SCRATCH_SIZE):
        scratch[k] = k < _IMAGINARY
    for i in range(len(weights)):
        factor, square = -2 * weights[i], scale * squares[i]
        direction, n_extreme = math.copysign(1, factor), 0
        for k in range(_BATCH_POINTS):
            a, b = 1 + factor * scratch[_X + k], factor * scratch[_Y + k]
            real, imaginary = scratch[_REAL + k], scratch[_IMAGINARY + k]
            was_negative = imaginary < 0
            real, imaginary = real * a - imaginary * b, real * b + imaginary * a
            scratch[_REAL + k], scratch[_IMAGINARY + k] = real, imaginary
            crosses_branch_cut = (was_negative != (imaginary < 0)) & (was_negative == (factor < 0))
            scratch[_WINDING + k] += direction if crosses_branch_cut else 0.0
            norm = abs(real) + abs(imaginary)
            n_extreme += (norm < 1e-100) | (norm > 1e100)
        for k in range(_BATCH_POINTS if square else 0):
            a, b = 1 + factor * scratch[_X + k], factor * scratch[_Y + k]
            coefficient = square / (a * a + b * b)
            scratch[_SHIFT + k] += coefficient * a
            scratch[_SHIFT_IMAGINARY + k] -= coefficient * b
        for k in range(_BATCH_POINTS if n_extreme else 0):
            norm = abs(scratch[_REAL + k]) + abs(scratch[_IMAGINARY + k])
            scratch[_REAL + k] /= norm
            scratch[_IMAGINARY + k] /= norm
            scratch[_LOG + k] += math.log(norm)


@inline
def _evaluate_integrand(
    scratch: Array, k: int, extra_weight: float, df: float, q: float
) -> tuple[float, float, float, float]:
    """Evaluate E exp(z (Q - q)) at point `k`, as (a + ib) exp(log_modulus + i angle).

    Returns a, b, log_modulus and angle.
    """
    x, y, real, imaginary = (
        scratch[_X + k],
        scratch[_Y + k],
        scratch[_REAL + k],
        scratch[_IMAGINARY + k],
    )
    # The reciprocal square root of the product; each winding negates it.
    norm = math.sqrt(real * real + imaginary * imaginary)
    major_part = math.sqrt((norm + abs(real)) / 2)
    minor_part, scale = (
        abs(imaginary) / (2 * major_part),
        (1 - 2 * (int(scratch[_WINDING + k]) & 1)) / norm,
    )
    a, b = (major_part, minor_part) if real >= 0 else (minor_part, major_part)
    shift, shift_imaginary = scratch[_SHIFT + k] - q, scratch[_SHIFT_IMAGINARY + k]
    log_modulus = x * shift - y * shift_imaginary - scratch[_LOG + k] / 2
    angle = x * shift_imaginary + y * shift
    if df > 0:
        x, y = -2 * x * extra_weight, -2 * y * extra_weight
        log_modulus -= df * math.log1p(x * (2 + x) + y * y) / 4
        angle -= df * math.atan2(y, 1 + x) / 2
    return a * scale, (b if imaginary < 0 else -b) * scale, log_modulus, angle


@kernel
def _compute_log_tail(
    weights: Array,
    squares: Array,
    scale: float,
    extra_weight: float,
    df: float,
    q: float,
    scratch: Array,
) -> tuple[float, float]:
    """Return log P(Q > q) and the log density at `q`."""
    min_weight, max_weight, sign_balance = (
        min(extra_weight, 0.0),
        max(extra_weight, 0.0),
        -df * extra_weight / (abs(extra_weight) + 1e-300),
    )
    for weight in weights:
        min_weight, max_weight = min(min_weight, weight), max(max_weight, weight)
        sign_balance += (weight < 0) - (weight > 0)
    mean, variance = _compute_cgf_derivatives(0.0, weights, squares, scale, extra_weight, df)
    is_upper = q >= mean
    if (max_weight == 0 and q >= 0) or (min_weight == 0 and q <= 0):
        return -math.inf if is_upper else 0.0, -math.inf

    # The smaller tail is integrated, from the minimum of K(s) - s q - log|s| on its side.
    low, high = (0.0, 0.5 / max_weight) if is_upper else (-0.5 / abs(min_weight), 0.0)
    s = min(1 / math.sqrt(variance), high / 2) if is_upper else max(-(variance**-0.5), low / 2)
    width = 0.0
    for _ in range(300):
        gradient, curvature = _compute_cgf_derivatives(s, weights, squares, scale, extra_weight, df)
        gradient, width = gradient - q - 1 / s, 1 / math.sqrt(curvature + 1 / (s * s))
        if abs(gradient) * width < 0.05:
            break
        low, high = (low, s) if gradient > 0 else (s, high)
        s -= gradient * width * width
        if not low < s < high:
            s = (low + high) / 2

    contour_curvature = math.copysign(_CONTOUR_CURVATURE, q if q != 0 else sign_balance)
    tail, density, exp_t, peak = width / s / 2, width / 2, 1.0, 0.0
    for point in range(400):
        k = point % _BATCH_POINTS
        if k == 0:
            for lane in range(_BATCH_POINTS):
                scratch[_X + lane] = s + contour_curvature * width * ((exp_t + 1 / exp_t) / 2 - 1)
                scratch[_Y + lane] = width * (exp_t - 1 / exp_t) / 2
                exp_t *= math.exp(_STEP)
            _accumulate_factors(weights, squares, scale, scratch)
        a, b, modulus, angle = _evaluate_integrand(scratch, k, extra_weight, df, q)
        if point == 0:
            peak = modulus + math.log(a)
            if not is_upper and not peak > -40:
                return 0.0, -math.inf
            continue
        x, y, modulus = scratch[_X + k], scratch[_Y + k], math.exp(modulus - peak)
        cos, sin, cosh = (
            modulus * math.cos(angle),
            modulus * math.sin(angle),
            (x - s) / contour_curvature + width,
        )
        cos, sin = a * cos - b * sin, a * sin + b * cos
        real, imaginary = (
            cos * contour_curvature * y - sin * cosh,
            cos * cosh + sin * contour_curvature * y,
        )
        tail += (imaginary * x - real * y) / (x * x + y * y)
        density += imaginary
        if math.sqrt(cos * cos + sin * sin) * cosh < _TERM_TOLERANCE * abs(tail) * (abs(x) + y):
            break
    log_smaller_tail = peak + math.log(abs(tail) * _STEP / math.pi)
    log_p = log_smaller_tail if is_upper else math.log1p(-math.exp(log_smaller_tail))
    return log_p, peak + math.log(abs(density) * _STEP / math.pi)


@kernel
def compute_log_tails(
    weights: Array,
    zeros: Array,
    extra_weight: float,
    df: float,
    q: Array,
    scratch: Array,
    out: Array,
) -> None:
    """Set out[row] = log P(Q > q[row]), where Q has no shifts but a term `extra_weight * chi2(df)`.

    `weights` has a single row, or one for each q.
    """
    for row in range(len(q)):
        row_weights = weights[min(row, len(weights) - 1)]
        out[row] = _compute_log_tail(row_weights, zeros, 0.0, extra_weight, df, q[row], scratch)[0]


@kernel
def refine_quantiles(
    weights: Array, zeros: Array, target_log_p: Array, scratch: Array, q: Array
) -> None:
    """Refine each `q` by Newton's method until its row of `weights` gives it `target_log_p`."""
    for row in range(len(q)):
        log_p = target_log_p[row]
        for _ in range(100):
            current_log_p, density = _compute_log_tail(
                weights[row], zeros, 0.0, 0.0, 0.0, q[row], scratch
            )
            step = (current_log_p - log_p) * math.exp(min(current_log_p - density, 300.0))
            q[row] = min(max(q[row] + step, q[row] / 2), q[row] * 2)
            if abs(current_log_p - log_p) < 1e-3 * min(-log_p, 1.0):  # this step squared the error
                break


@kernel
def _integrate_panel(
    weights: Array,
    squares: Array,
    intercept: float,
    decay_rate: float,
    log_p: float,
    a: float,
    b: float,
    scratch: Array,
) -> float:
    """Integrate one line of `add_crossing_ratios` over a < |z| < b, by adaptive bisection."""
    total, depth, index = 0.0, 0, 0
    while depth > 0 or index == 0:
        radius = (b - a) / (2 << depth)
        center, area, gauss_area = a + (2 * index + 1) * radius, 0.0, 0.0
        for node in range(-3, 4):
            square = (center + math.copysign(radius * _NODES[abs(node)], node)) ** 2
            tail = _compute_log_tail(
                weights, squares, square, 0.0, 0.0, intercept - decay_rate * square, scratch
            )[0]
            value = radius * math.exp(min(tail - square / 2 - log_p, 300)) * math.sqrt(2 / math.pi)
            area, gauss_area = (
                area + value * _KRONROD[abs(node)],
                gauss_area + value * _GAUSS[abs(node)],
            )
        if abs(area - gauss_area) > _TOLERANCE and depth < 8:
            depth, index = depth + 1, 2 * index
            continue
        total, index = total + area, index + 1
        while depth > 0 and index % 2 == 0:
            depth, index = depth - 1, index // 2
    return total


@kernel
def add_crossing_ratios(
    weights: Array,
    squares: Array,
    intercepts: Array,
    decay_rates: Array,
    upper_limits: Array,
    log_p: Array,
    scratch: Array,
    out: Array,
) -> None:
    """Add P(z**2 < upper limit, and Q > min(intercepts - decay_rates * z**2)) / exp(log_p) per row.

    That ratio must be about 1. z is normal, Q's squared shifts are `z**2 * squares`, and
    `decay_rates` is ascending.
    """
    for row in range(len(out)):
        row_intercepts, row_rates, line, start = intercepts[row], decay_rates[row], 0, 0.0
        for other_line in range(len(row_intercepts)):
            line = other_line if row_intercepts[other_line] < row_intercepts[line] else line
        while start < upper_limits[row]:
            next_line, stop = line, upper_limits[row]
            for other_line in range(line + 1, len(row_intercepts)):
                crossing = (row_intercepts[other_line] - row_intercepts[line]) / (
                    row_rates[other_line] - row_rates[line]
                )
                if crossing < stop:
                    next_line, stop = other_line, crossing
            if stop > start:
                low, length = math.sqrt(start), math.sqrt(stop) - math.sqrt(start)
                count = int(length / 1.5) + 1
                arguments = (
                    weights[row],
                    squares[row],
                    row_intercepts[line],
                    row_rates[line],
                    log_p[row],
                )
                for i in range(count):
                    a, b = low + length * i / count, low + length * (i + 1) / count
                    out[row] += _integrate_panel(*arguments, a, b, scratch)
            line, start = next_line, max(start, stop)
