"""Products of a few packed variants with one vector at a time, and with each other.

They need no preprocessing, which suits a fit of thousands of small steps. Each row of `packed` has
a row of four `values`, one per code.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from daskgen.kernels.jit import kernel
from daskgen.kernels.packed import LOW_BITS, count_codes
from daskgen.kernels.products import allocate_aligned, round_up
from daskgen.kernels.register_tiles import emit_offset, has_cpu_feature
from daskgen.kernels.simd import (
    I32,
    I64,
    build_constant,
    call_intrinsic,
    define_intrinsic,
    emit_load,
    emit_splat,
    emit_store,
    popcount,
)
from daskgen.typing import Array

_WIDTH = 8 if has_cpu_feature("avx512f") else 4
_F64 = ir.DoubleType()
_FLOATS = ir.VectorType(_F64, _WIDTH)
_BLOCK_WORDS = 96  # their samples' floats stay in the first-level cache
_BLOCK_ROWS = 16  # their planes stay in the second


def _load_value_table(builder: Any, values: Any, row: Any) -> Any:
    code_values = emit_load(builder, values, builder.mul(row, I64(32)), ir.VectorType(_F64, 4))
    return builder.shuffle_vector(
        code_values, code_values, build_constant(I32, (i % 4 for i in range(_WIDTH)))
    )


def _emit_value_lookup(builder: Any, table: Any, word: Any, first_sample: int) -> Any:
    """Emit the values of a word's samples from `first_sample`, as a shift and a permute."""
    shifts = build_constant(I64, range(2 * first_sample, 2 * (first_sample + _WIDTH), 2))
    codes = builder.lshr(emit_splat(builder, word, _WIDTH), shifts)
    codes, result = builder.and_(codes, build_constant(I64, [3] * _WIDTH)), table
    for lane in map(I32, range(_WIDTH)):
        value = builder.extract_element(table, builder.extract_element(codes, lane))
        result = builder.insert_element(result, value, lane)
    return result


def _emit_dot(builder: Any, words: Any, count: Any, values: Any, row: Any, vector: Any) -> Any:
    table, zero = _load_value_table(builder, values, row), build_constant(_F64, [0] * _WIDTH)
    sums = [cgutils.alloca_once_value(builder, zero) for _ in range(32 // _WIDTH)]
    with cgutils.for_range(builder, count) as loop:
        word = emit_load(builder, words, builder.mul(loop.index, I64(8)), I64)
        for first_sample, total in zip(range(0, 32, _WIDTH), sums, strict=True):
            vector_lanes = emit_load(
                builder,
                vector,
                emit_offset(builder, I64(8 * first_sample), loop.index, 256),
                _FLOATS,
            )
            terms = (
                _emit_value_lookup(builder, table, word, first_sample),
                vector_lanes,
                builder.load(total),
            )
            builder.store(
                call_intrinsic(builder, f"llvm.fmuladd.v{_WIDTH}f64", _FLOATS, *terms), total
            )
    for total in sums:
        zero = builder.fadd(zero, builder.load(total))
    return call_intrinsic(builder, f"llvm.vector.reduce.fadd.v{_WIDTH}f64", _F64, _F64(0), zero)


def _emit_add(builder: Any, words: Any, count: Any, values: Any, row: Any, vector: Any) -> None:
    table = _load_value_table(builder, values, row)
    with cgutils.for_range(builder, count) as loop:
        word = emit_load(builder, words, builder.mul(loop.index, I64(8)), I64)
        for first_sample in range(0, 32, _WIDTH):
            byte_offset = emit_offset(builder, I64(8 * first_sample), loop.index, 256)
            terms = (
                emit_load(builder, vector, byte_offset, _FLOATS),
                _emit_value_lookup(builder, table, word, first_sample),
            )
            emit_store(builder, vector, byte_offset, builder.fadd(*terms))


_dot_row = define_intrinsic(types.float64, _emit_dot)
_add_row = define_intrinsic(types.void, _emit_add)


def dot_variants(packed: Array, values: Array, vectors: Array) -> Array:
    """Compute `vectors @ variants.T`, where `vectors` is vectors x samples."""
    out, padded_vector = np.zeros((len(vectors), len(packed))), _allocate_padded_vector(packed)
    for vector, sums in zip(vectors, out, strict=True):
        padded_vector[: len(vector)] = vector
        _dot_variants(packed, np.ascontiguousarray(values), padded_vector, sums)
    return out


def _allocate_padded_vector(packed: Array) -> Array:
    return allocate_aligned((32 * packed.shape[1],), np.float64)


@kernel
def _dot_variants(packed: Array, values: Array, vector: Array, out: Array) -> None:
    for start in range(0, packed.shape[1], _BLOCK_WORDS):
        for row in range(len(packed)):
            words = packed[row, start : start + _BLOCK_WORDS]
            out[row] += _dot_row(words, len(words), values, row, vector[32 * start :])


def combine_variants(packed: Array, values: Array, factors: Array) -> Array:
    """Compute `factors @ variants`, padded to a multiple of 32 samples."""
    out = _allocate_padded_vector(packed)
    _combine_variants(
        packed, np.ascontiguousarray(values * factors[:, None]), np.flatnonzero(factors), out
    )
    return out


@kernel
def _combine_variants(packed: Array, values: Array, rows: Array, out: Array) -> None:
    for start in range(0, packed.shape[1], _BLOCK_WORDS):
        for row in rows:
            words = packed[row, start : start + _BLOCK_WORDS]
            _add_row(words, len(words), values, row, out[32 * start :])


def compute_weighted_products(packed: Array, values: Array, weights: Array, counts: Array) -> Array:
    """Compute each variant's weighted products with the first `counts` variants; else zero."""
    out, padded_vector = (
        np.zeros((len(packed), counts.max(initial=0))),
        _allocate_padded_vector(packed),
    )
    padded_vector[: len(weights)] = weights
    scratch = allocate_aligned((32 * _BLOCK_WORDS,), np.float64)
    _compute_weighted_products(
        packed, np.ascontiguousarray(values), padded_vector, counts, scratch, out
    )
    return out


@kernel
def _compute_weighted_products(
    packed: Array, values: Array, weights: Array, counts: Array, scratch: Array, out: Array
) -> None:
    for start in range(0, packed.shape[1], _BLOCK_WORDS):
        size, block_weights = min(_BLOCK_WORDS, packed.shape[1] - start), weights[32 * start :]
        for row in range(len(packed)):
            for i in range(32 * size):
                scratch[i] = 0
            _add_row(packed[row, start:], size, values, row, scratch)
            for i in range(32 * size):
                scratch[i] *= block_weights[i]
            for other_row in range(counts[row]):
                out[row, other_row] += _dot_row(
                    packed[other_row, start:], size, values, other_row, scratch
                )


def compute_cross_products(packed: Array, values: Array, n_samples: int, first_row: int) -> Array:
    """Compute `variants[first_row:] @ variants.T` by popcounts, for additive `values`.

    A value is that of code 1, plus a step times -1, 0 or 1, plus a delta if the call is missing.
    """
    planes = allocate_aligned((len(packed), 3, round_up(packed.shape[1], 64) // 2), np.int64)
    _split_planes(packed, planes)
    het_values, out = values[:, 1], np.zeros((len(packed) - first_row, len(packed)))
    steps, missing_deltas = values[:, 2] - het_values, values[:, 3] - het_values
    _compute_cross_products(planes, steps, missing_deltas, 64 * planes.shape[2] - n_samples, out)
    out[:, first_row:] += np.tril(out[:, first_row:], -1).T
    sums = np.einsum("ij,ij->i", count_codes(packed, n_samples), values)
    return (
        out
        + np.outer(het_values[first_row:], sums - n_samples * het_values)
        + np.outer(sums[first_row:], het_values)
    )


@kernel
def _split_planes(packed: Array, planes: Array) -> None:
    """Fill three one-bit planes: code 0 or 2, code 2, and missing. Padding has code 0."""
    for row in range(len(packed)):
        for i in range(planes.shape[2]):
            even = packed[row, 2 * i] if 2 * i < packed.shape[1] else 0
            odd = packed[row, 2 * i + 1] if 2 * i + 1 < packed.shape[1] else 0
            low = (even & LOW_BITS) | (odd & LOW_BITS) << 1
            high = (even >> 1 & LOW_BITS) | (odd & ~LOW_BITS)
            planes[row, 0, i], planes[row, 1, i], planes[row, 2, i] = ~low, high & ~low, high & low


@kernel
def _compute_cross_products(
    planes: Array, steps: Array, missing_deltas: Array, n_padding: int, out: Array
) -> None:
    first_row = len(planes) - len(out)
    for start in range(first_row, len(planes), _BLOCK_ROWS):
        stop = min(start + _BLOCK_ROWS, len(planes))
        for b in range(stop):
            for a in range(max(start, b), stop):
                n_both_hom = n_opposite = a_sum = b_sum = n_both_missing = 0
                for i in range(planes.shape[2]):
                    hom, two, missing = planes[a, 0, i], planes[a, 1, i], planes[a, 2, i]
                    hom_b, two_b, missing_b = planes[b, 0, i], planes[b, 1, i], planes[b, 2, i]
                    n_both_hom += popcount(hom & hom_b)
                    n_opposite += popcount(hom & hom_b & (two ^ two_b))
                    a_sum += 2 * popcount(two & missing_b) - popcount(hom & missing_b)
                    b_sum += 2 * popcount(two_b & missing) - popcount(hom_b & missing)
                    n_both_missing += popcount(missing & missing_b)
                step_term = (
                    steps[b] * (n_both_hom - 2 * n_opposite - n_padding) + missing_deltas[b] * a_sum
                )
                missing_term = steps[b] * b_sum + missing_deltas[b] * n_both_missing
                out[a - first_row, b] = steps[a] * step_term + missing_deltas[a] * missing_term
