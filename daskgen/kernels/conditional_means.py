"""Gaussian conditional means of missing values, from the inverse of a small covariance matrix."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from daskgen.kernels.jit import kernel
from daskgen.kernels.products import allocate_aligned, round_up
from daskgen.kernels.simd import (
    add_8_scaled,
    call_intrinsic,
    define_intrinsic,
    emit_load,
    emit_splat,
    emit_store,
)
from daskgen.typing import Array

_BLOCK_PIVOTS = 8  # pivots swept together; also the SIMD vector length
_VECTOR = ir.VectorType(ir.DoubleType(), _BLOCK_PIVOTS)


def _emit_add_combination(
    builder: Any, target: Any, target_offset: Any, source: Any, source_offset: Any, weights: Any
) -> None:
    total = emit_load(builder, target, target_offset, _VECTOR)
    for i in range(_BLOCK_PIVOTS):
        weight = emit_splat(builder, builder.extract_value(weights, i), _BLOCK_PIVOTS)
        vector = emit_load(
            builder, source, builder.add(source_offset, source_offset.type(64 * i)), _VECTOR
        )
        total = call_intrinsic(builder, "llvm.fmuladd.v8f64", _VECTOR, weight, vector, total)
    emit_store(builder, target, target_offset, total)


# add_combination(target, offset, source, offset, weights) adds eight weighted consecutive vectors.
add_combination = define_intrinsic(types.void, _emit_add_combination)


def invert_ridge(covariance: Array, penalty: float) -> Array:
    """Invert `covariance + penalty I`. At these sizes LAPACK takes four times as long."""
    size = len(covariance)
    padded_size = round_up(size, _BLOCK_PIVOTS)
    scratch = allocate_aligned((padded_size + _BLOCK_PIVOTS, padded_size), np.float64)
    matrix, rows = (
        scratch[:padded_size],
        scratch[padded_size:].reshape(-1, _BLOCK_PIVOTS, _BLOCK_PIVOTS),
    )
    matrix[:size, :size] = covariance
    _sweep_matrix(matrix, penalty, rows, np.empty(_BLOCK_PIVOTS))
    return matrix[:size, :size]


@kernel
def _sweep_matrix(matrix: Array, penalty: float, rows: Array, scales: Array) -> None:
    """Apply Goodnight's (1979) sweep to the lower triangle.

    `rows[b, p]` is block b of pivot p's row.

    With 1 subtracted from the pivot in its row, a sweep subtracts a multiple of that row's outer
    product, and leaves the pivot too large by 2.
    """
    size = len(matrix)
    for i in range(size):
        matrix[i, i] += penalty
    for block in range(len(rows)):
        for b in range(len(rows)):
            for p in range(_BLOCK_PIVOTS):
                for k in range(_BLOCK_PIVOTS):
                    pivot, column = (
                        np.uint64(_BLOCK_PIVOTS * block + p),
                        np.uint64(_BLOCK_PIVOTS * b + k),
                    )
                    is_lower = b < block or (b == block and k < p)
                    rows[b, p, k] = matrix[pivot, column] if is_lower else matrix[column, pivot]
        for p in range(_BLOCK_PIVOTS):
            scales[p] = -1 / rows[block, p, p]
            rows[block, p, p] -= 1
            for q in range(p + 1, _BLOCK_PIVOTS):
                weight = scales[p] * rows[block, p, q]
                for b in range(len(rows)):
                    add_8_scaled(rows, 512 * b + 64 * q, rows, 512 * b + 64 * p, weight)
        for i in range(size):
            w, s = rows[i >> 3, :, i & 7], scales
            weights = (w[0] * s[0], w[1] * s[1], w[2] * s[2], w[3] * s[3])
            upper_weights = (w[4] * s[4], w[5] * s[5], w[6] * s[6], w[7] * s[7])
            for b in range((i >> 3) + 1):
                add_combination(
                    matrix, 8 * size * i + 64 * b, rows, 512 * b, weights + upper_weights
                )
    for i in range(size):
        for j in range(i):
            matrix[i, j] = matrix[j, i] = -matrix[i, j]
        matrix[i, i] = 2 - matrix[i, i]


def fill_conditional_means(
    precision: Array, values: Array, missing: Array, samples: Array, *, leave_one_out: bool
) -> None:
    """Replace missing centered `values` (variants x samples) of `samples` by conditional means.

    With `leave_one_out`, `precision` inverts the penalized cross products of all columns, and each
    sample is removed from those by the Sherman-Morrison formula.
    """
    size, n = values.shape
    if 4 * len(samples) > 3 * n:  # then gathering costs more than it saves
        x, samples = values, np.arange(n)
    else:
        x = values.take(samples, axis=1)
    precision_products = precision.astype(x.dtype) @ x
    leverages = (
        np.einsum("ij,ij->j", precision_products, x) if leave_one_out else np.empty(0, x.dtype)
    )
    system = allocate_aligned((size, round_up(size, _BLOCK_PIVOTS)), np.float64)
    inputs = (
        np.ascontiguousarray(precision),
        values,
        missing,
        samples,
        precision_products,
        leverages,
    )
    _fill_conditional_means(*inputs, system, np.empty(size), np.empty(size, np.uint64))


@kernel
def _fill_conditional_means(
    precision: Array,
    values: Array,
    missing: Array,
    samples: Array,
    products: Array,
    leverages: Array,
    system: Array,
    steps: Array,
    indices: Array,
) -> None:
    """Solve `precision[indices, indices] steps = products[indices]` per sample, by elimination."""
    size, stride = len(values), system.strides[0]
    for column in range(len(samples)):
        sample, count = np.uint64(samples[column]), np.uint64(0)
        for j in range(size):
            indices[count] = j
            count += np.uint64(missing[j, sample])
        k = np.int64(count)
        for i in range(k):
            for j in range(i, k):
                system[i, np.uint64(j)] = precision[indices[i], indices[np.uint64(j)]]
            steps[i] = products[indices[i], column]
        explained = 0.0
        for i in range(k):
            reciprocal = system[i, i] = 1 / system[i, i]
            explained += steps[i] * steps[i] * reciprocal
            for j in range(i + 1, k):
                weight = -reciprocal * system[i, np.uint64(j)]
                steps[np.uint64(j)] += weight * steps[i]
                for b in range(j >> 3, (k + 7) >> 3):
                    add_8_scaled(system, stride * j + 64 * b, system, stride * i + 64 * b, weight)
        scale = 1 / (1.0 - leverages[column] + explained) if len(leverages) else 1.0
        for i in range(k - 1, -1, -1):
            step = steps[i] * system[i, i]
            values[indices[i], sample] -= scale * step
            for j in range(i):
                steps[j] -= system[j, i] * step
