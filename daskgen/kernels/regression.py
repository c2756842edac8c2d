"""The expensive steps of a weighted regression with many samples and few predictors.

Each copies a block of samples' predictors to a `tile`, whose rows are aligned to cache lines, and
which ends with three rows of zeros so that rows can be processed four at a time.
"""

import math

import numpy as np

from daskgen.kernels.jit import fastmath_kernel, inline
from daskgen.kernels.products import allocate_aligned
from daskgen.typing import Array

_BLOCK_SAMPLES = 512  # so that all their predictors stay in cache
_MAX_PREDICTOR = 30.0
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(14, -1, -1))


def _allocate_scratch(columns: Array) -> tuple[Array, Array]:
    """Allocate a tile and one extra row."""
    rows = allocate_aligned((len(columns) + 4, _BLOCK_SAMPLES + 8), np.float64)
    return rows[:-1], rows[-1]


@fastmath_kernel
def _symmetrize_matrix(lower: Array) -> None:
    for a in range(len(lower)):
        for b in range(a):
            lower[b, a] = lower[a, b]


@fastmath_kernel
def _fill_tile(columns: Array, start: int, size: int, tile: Array) -> None:
    for a in range(len(columns)):
        source = columns[a, start:]
        for i in range(size):
            tile[a, i] = source[i]


@fastmath_kernel
def _add_products(tile: Array, weights: Array, weighted_row: Array, out: Array) -> None:
    """Add the tile's weighted cross products to the lower triangle of `out`."""
    for a in range(len(out)):
        for i in range(len(weights)):
            weighted_row[i] = tile[a, i] * weights[i]
        for b in range(0, a + 1, 4):
            x0, x1, x2, x3 = tile[b], tile[b + 1], tile[b + 2], tile[b + 3]
            s0 = s1 = s2 = s3 = 0.0
            for i in range(len(weights)):
                s0, s1 = s0 + weighted_row[i] * x0[i], s1 + weighted_row[i] * x1[i]
                s2, s3 = s2 + weighted_row[i] * x2[i], s3 + weighted_row[i] * x3[i]
            out[a, b], out[a, b + 1] = out[a, b] + s0, out[a, b + 1] + s1
            out[a, b + 2], out[a, b + 3] = out[a, b + 2] + s2, out[a, b + 3] + s3


@fastmath_kernel
def _add_dots(tile: Array, vector: Array, size: int, out: Array) -> None:
    for b in range(0, len(tile) - 3, 4):
        x0, x1, x2, x3 = tile[b], tile[b + 1], tile[b + 2], tile[b + 3]
        s0 = s1 = s2 = s3 = 0.0
        for i in range(size):
            s0, s1 = s0 + vector[i] * x0[i], s1 + vector[i] * x1[i]
            s2, s3 = s2 + vector[i] * x2[i], s3 + vector[i] * x3[i]
        out[b], out[b + 1] = out[b] + s0, out[b + 1] + s1
        out[b + 2], out[b + 3] = out[b + 2] + s2, out[b + 3] + s3


@fastmath_kernel
def _combine_rows(tile: Array, factors: Array, count: int, size: int, out: Array) -> None:
    """Sum the first `count` rows times `factors`, which ends with three zeros."""
    for b in range(0, count, 4):
        x0, x1, x2, x3 = tile[b], tile[b + 1], tile[b + 2], tile[b + 3]
        f0, f1, f2, f3 = factors[b], factors[b + 1], factors[b + 2], factors[b + 3]
        for i in range(size):
            out[i] = (out[i] if b else 0.0) + f0 * x0[i] + f1 * x1[i] + f2 * x2[i] + f3 * x3[i]


def compute_weighted_gram(columns: Array, weights: Array) -> Array:
    """Compute `columns * weights @ columns.T`."""
    out = np.zeros((len(columns), len(columns) + 3))
    _compute_weighted_gram(columns, weights, *_allocate_scratch(columns), out)
    return out[:, :-3]


@fastmath_kernel
def _compute_weighted_gram(
    columns: Array, weights: Array, tile: Array, row: Array, out: Array
) -> None:
    for start in range(0, len(weights), _BLOCK_SAMPLES):
        block_weights = weights[start : start + _BLOCK_SAMPLES]
        _fill_tile(columns, start, len(block_weights), tile)
        _add_products(tile, block_weights, row, out)
    _symmetrize_matrix(out)


@inline
def _approximate_exp(x: float) -> float:
    """Compute exp(x) to 14 digits for x in [-30, 0], in a form that vectorizes."""
    x, total = x / 64, 0.0
    for power in range(len(_EXP_SERIES)):
        total = total * x + _EXP_SERIES[power]
    for _ in range(6):
        total *= total
    return total


def compute_logistic_terms(
    columns: Array, y: Array, coefficients: Array, offset: Array, mu: Array
) -> tuple[float, Array, Array]:
    """Return the log-likelihood, gradient and information, and write the fitted means to `mu`."""
    sums = np.zeros((len(columns) + 1, len(columns) + 3))
    factors, weights = np.append(coefficients, [0, 0, 0]), np.empty(_BLOCK_SAMPLES)
    total = _compute_logistic_terms(
        columns, y, factors, offset, *_allocate_scratch(columns), weights, mu, sums
    )
    return total, sums[-1, :-3], sums[:-1, :-3]


@fastmath_kernel
def _compute_logistic_terms(
    columns: Array,
    y: Array,
    factors: Array,
    offset: Array,
    tile: Array,
    row: Array,
    weights: Array,
    means: Array,
    sums: Array,
) -> float:
    objective = 0.0
    for start in range(0, len(y), _BLOCK_SAMPLES):
        block_y, block_offset = y[start : start + _BLOCK_SAMPLES], offset[start:]
        mu, size = means[start:], len(block_y)
        _fill_tile(columns, start, size, tile)
        _combine_rows(tile, factors, len(columns), size, row)
        product = 1.0  # of factors up to 2, so that one logarithm serves them all
        for i in range(size):
            x = min(max(row[i] + block_offset[i], -_MAX_PREDICTOR), _MAX_PREDICTOR)
            odds = _approximate_exp(-abs(x))
            max_probability = 1 / (1 + odds)
            mean = max_probability if x > 0 else odds * max_probability
            objective, product = objective + block_y[i] * x - max(x, 0.0), product * (1 + odds)
            mu[i], weights[i], row[i] = (
                mean,
                odds * max_probability * max_probability,
                block_y[i] - mean,
            )
        objective -= math.log(product)
        _add_dots(tile, row, size, sums[-1])
        _add_products(tile, weights[:size], row, sums[:-1])
    _symmetrize_matrix(sums[:-1])
    return objective


def compute_firth_terms(columns: Array, mu: Array, whitener: Array) -> tuple[Array, Array]:
    """Return each sample's leverage, and the gradient of Firth's penalty.

    `whitener` is the inverse of the information's lower Cholesky factor.
    """
    leverage, gradient = np.empty(len(mu)), np.zeros(len(columns) + 3)
    lower = np.zeros((len(columns), len(columns) + 3))
    lower[:, :-3] = np.tril(whitener)
    _compute_firth_terms(columns, mu, lower, *_allocate_scratch(columns), leverage, gradient)
    return leverage, gradient[:-3]


@fastmath_kernel
def _compute_firth_terms(
    columns: Array, mu: Array, lower: Array, tile: Array, row: Array, leverage: Array, out: Array
) -> None:
    for start in range(0, len(mu), _BLOCK_SAMPLES):
        means, block_leverage = mu[start : start + _BLOCK_SAMPLES], leverage[start:]
        size = len(means)
        _fill_tile(columns, start, size, tile)
        for a in range(len(columns)):
            _combine_rows(tile, lower[a], a + 1, size, row)
            for i in range(size):
                block_leverage[i] = (block_leverage[i] if a else 0.0) + row[i] * row[i]
        for i in range(size):
            block_leverage[i] *= means[i] * (1 - means[i])
            row[i] = block_leverage[i] * (0.5 - means[i])
        _add_dots(tile, row, size, out)
