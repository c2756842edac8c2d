"""Sparse products over the carriers of rare variants and over missing calls.

Variant k has entries[starts[k]:starts[k + 1]]. An entry is `4 * sample + code`, in ascending order,
and represents the value deltas[k, code].
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from daskgen.kernels import packed as codes
from daskgen.kernels.jit import fastmath_kernel
from daskgen.kernels.products import allocate_aligned, round_up
from daskgen.kernels.register_tiles import LANES, emit_offset, prefetch_row
from daskgen.kernels.simd import (
    I32,
    I64,
    add_8_scaled,
    build_constant,
    define_intrinsic,
    emit_load,
    emit_store,
)
from daskgen.typing import Array

_TWO, _THREE = np.uint32(2), np.uint32(3)
_PANEL_VARIANTS = 2048  # their values for LANES samples stay in the second-level cache


def pad_rows(vectors: Array) -> Array:
    """Copy `vectors` with rows padded to full cache lines, as `add_products` requires."""
    copy = allocate_aligned((len(vectors), round_up(vectors.shape[1], 8)), np.float64)
    copy[:, : vectors.shape[1]] = vectors
    return copy


@fastmath_kernel
def add_products(
    starts: Array, entries: Array, deltas: Array, over_samples: bool, vectors: Array, out: Array
) -> None:
    """Add value * vectors[sample] to out[variant] if `over_samples`; otherwise the transpose."""
    row_bytes = out.strides[0]
    for k in range(len(deltas)):
        for column in range(0, row_bytes, 64):
            variant = k * row_bytes + column
            for entry in entries[starts[k] : starts[k + 1]]:
                sample = np.int64(entry >> _TWO) * row_bytes + column
                target, source = (variant, sample) if over_samples else (sample, variant)
                add_8_scaled(out, target, vectors, source, deltas[k, entry & _THREE])


def transpose_entries(starts: Array, entries: Array, n_samples: int) -> tuple[Array, Array]:
    """Transpose the sparse lists, giving each sample's `4 * variant + code`."""
    sample_starts, sample_entries = np.zeros(n_samples + 2, np.int64), np.empty_like(entries)
    _transpose_entries(starts, entries, sample_starts, sample_entries)
    return sample_starts[:-1], sample_entries


@fastmath_kernel
def _transpose_entries(
    starts: Array, entries: Array, sample_starts: Array, sample_entries: Array
) -> None:
    for entry in entries:
        sample_starts[(entry >> _TWO) + _TWO] += 1
    for i in range(2, len(sample_starts)):
        sample_starts[i] += sample_starts[i - 1]
    for k in range(len(starts) - 1):
        for entry in entries[starts[k] : starts[k + 1]]:
            slot = (entry >> _TWO) + np.uint32(1)
            sample_entries[np.uint64(sample_starts[slot])] = 4 * k + (entry & _THREE)
            sample_starts[slot] += 1


@fastmath_kernel
def add_pairs(
    sample_starts: Array,
    sample_entries: Array,
    starts: Array,
    entries: Array,
    deltas: Array,
    symmetric: bool,
    out: Array,
) -> None:
    """Add the product of each two entries of a variant to out[i, j]; half of it if `symmetric`."""
    for i in range(len(sample_starts) - 1):
        row = out[i]
        stop = np.uint32(4 * i if symmetric else 0xFFFFFFFF)
        for sample_entry in sample_entries[sample_starts[i] : sample_starts[i + 1]]:
            k = sample_entry >> _TWO
            values = deltas[k]
            value = values[sample_entry & _THREE]
            for entry in entries[starts[k] : starts[k + np.uint32(1)]]:
                if entry >= stop:
                    row[i] += value * value / 2
                    break
                row[entry >> _TWO] += value * values[entry & _THREE]


def list_missing_by_sample(packed: Array, n_samples: int) -> tuple[Array, Array]:
    """List each sample's missing calls, in the format of `transpose_entries`."""
    n_missing = codes.count_codes(packed, n_samples)[:, codes.MISSING]
    rows, entries = np.flatnonzero(n_missing), np.empty(n_missing.sum(), np.uint32)
    row_codes, is_inverted = np.full(len(rows), codes.MISSING), np.zeros(len(rows), bool)
    codes.list_entries(packed, rows, row_codes, is_inverted, n_samples, entries)
    return transpose_entries(np.r_[0, np.cumsum(n_missing)], entries, n_samples)


def load_entry_variant(builder: Any, entries: Any, index: Any) -> Any:
    entry = emit_load(builder, entries, builder.mul(index, I64(4)), I32)
    return builder.lshr(builder.zext(entry, I64), I64(2))


def _emit_add_rows(itemsize: int, builder: Any, *arguments: Any) -> None:
    entries, start, stop, panel, out, byte_offset, prefetch_offset = arguments
    prefetch_row(builder, out, prefetch_offset)
    zero = build_constant(ir.FloatType() if itemsize == 4 else ir.DoubleType(), [0.0] * LANES)
    total = cgutils.alloca_once_value(builder, zero)
    with cgutils.for_range(builder, stop, start) as loop:
        row = emit_offset(
            builder, I64(0), load_entry_variant(builder, entries, loop.index), itemsize * LANES
        )
        builder.store(
            builder.fadd(builder.load(total), emit_load(builder, panel, row, zero.type)), total
        )
    doubles = ir.VectorType(ir.DoubleType(), LANES)
    addend = builder.fpext(builder.load(total), doubles)
    emit_store(
        builder,
        out,
        byte_offset,
        builder.fadd(emit_load(builder, out, byte_offset, doubles), addend),
    )


# Adds the panel's rows for entries[start:stop] to `out` at `byte_offset`, and prefetches another
# row.
_add_float32_rows, _add_float64_rows = (
    define_intrinsic(types.void, partial(_emit_add_rows, size)) for size in (4, 8)
)


def add_missing_products(
    row_block: Array,
    n_row_samples: int,
    column_block: Array,
    rows: Array,
    values: Array,
    out: Array,
) -> None:
    """Add to out[i, j] the value of j's code in `column_block`, over `rows` where i has no call.

    Each panel of variants is summed in the precision of `values`.
    """
    panel = allocate_aligned((_PANEL_VARIANTS, LANES), values.dtype.type)
    for start in range(0, len(rows), _PANEL_VARIANTS):
        panel_slice = slice(start, start + _PANEL_VARIANTS)
        missing_lists = list_missing_by_sample(row_block[rows[panel_slice]], n_row_samples)
        _add_missing_products(
            *missing_lists, column_block[rows[panel_slice]], values[panel_slice], panel, out
        )


@fastmath_kernel
def _add_missing_products(
    starts: Array, entries: Array, packed: Array, values: Array, panel: Array, out: Array
) -> None:
    stride = out.strides[0]
    for strip in range(packed.shape[1]):
        for k in range(len(packed)):
            zero, one, two, three = values[k, 0], values[k, 1], values[k, 2], values[k, 3]
            word = packed[k, strip]
            for lane in range(panel.shape[1]):
                odd, high = (word >> 2 * lane) & 1, (word >> 2 * lane) & 2
                high_value, low_value = three if odd else two, one if odd else zero
                panel[k, lane] = high_value if high else low_value
        for i in range(len(starts) - 1):
            if starts[i] < starts[i + 1]:
                byte_offset = i * stride + 8 * LANES * strip
                arguments = (
                    entries,
                    starts[i],
                    starts[i + 1],
                    panel,
                    out,
                    byte_offset,
                    byte_offset + 8 * stride,
                )
                if panel.itemsize == 4:
                    _add_float32_rows(*arguments)
                else:
                    _add_float64_rows(*arguments)
