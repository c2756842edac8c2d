"""The two register tiles that implement every dense product: integer dot products and popcounts.

Both sum over a panel of 32-bit words that is `LANES` wide, and add the result to rows of float64.
They are written in portable LLVM IR, so they are correct on any processor.
"""

from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import config, types
from numba.core import cgutils

from daskgen.kernels.simd import (
    I16,
    I32,
    I64,
    build_constant,
    call_intrinsic,
    define_intrinsic,
    emit_load,
    emit_splat,
    emit_store,
)

LANES = 32
DOT_ROWS, POPCOUNT_ROWS = 8, 4
PAIR_MASK = 0x00030003  # one code in each half of a word
_F64 = ir.DoubleType()


def has_cpu_feature(feature: str) -> bool:
    if config.CPU_NAME is not None:
        return f"+{feature}" in (config.CPU_FEATURES or "")
    return bool(llvm.get_host_cpu_features().get(feature))


HAS_INTEGER_DOT = has_cpu_feature("avx2")  # without it, BLAS is faster
_WIDTH = LANES if has_cpu_feature("avx512bw") else 8  # lanes summed at once, to fit registers


def emit_offset(builder: Any, base: Any, index: Any, stride: Any) -> Any:
    index, stride = (I64(x) if isinstance(x, int) else x for x in (index, stride))
    return builder.add(base, builder.mul(index, stride))


def prefetch_row(builder: Any, out: Any, byte_offset: Any) -> None:
    for line in range(5):
        pointer = builder.gep(out, [emit_offset(builder, byte_offset, line, 64)])
        call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(1), I32(2), I32(1))


def _add_to_row(builder: Any, out: Any, byte_offset: Any, sums: Any, scale: Any) -> None:
    floats = ir.VectorType(_F64, _WIDTH)
    scaled = builder.fmul(builder.sitofp(sums, floats), emit_splat(builder, scale, _WIDTH))
    emit_store(
        builder,
        out,
        byte_offset,
        builder.fadd(emit_load(builder, out, byte_offset, floats), scaled),
    )


def _allocate_accumulators(builder: Any, count: int) -> list[Any]:
    zero = build_constant(I32, [0] * _WIDTH)
    return [cgutils.alloca_once_value(builder, zero) for _ in range(count)]


def _emit_pair_dots(builder: Any, a: Any, b: Any) -> Any:
    """Emit the dot product of two int16 pairs in each lane. LLVM lowers it to `vpdpwssd`."""
    wide = ir.VectorType(I32, 2 * _WIDTH)
    a, b = (builder.sext(builder.bitcast(x, ir.VectorType(I16, 2 * _WIDTH)), wide) for x in (a, b))
    products = builder.mul(a, b)
    even, odd = (
        builder.shuffle_vector(products, products, build_constant(I32, range(i, 2 * _WIDTH, 2)))
        for i in (0, 1)
    )
    return builder.add(even, odd)


def _emit_dot_tile(
    builder: Any,
    pairs: Any,
    pairs_offset: Any,
    pairs_stride: Any,
    panel: Any,
    panel_offset: Any,
    count: Any,
    shift: Any,
    mask: Any,
    scales: Any,
    targets: Any,
    first: Any,
    out: Any,
    out_offset: Any,
) -> None:
    rows = [emit_offset(builder, builder.mul(first, I64(8)), row, 8) for row in range(DOT_ROWS)]
    row_offsets = [builder.add(out_offset, emit_load(builder, targets, row, I64)) for row in rows]
    for row_offset in row_offsets:
        prefetch_row(builder, out, row_offset)
    shift, mask = (emit_splat(builder, builder.trunc(x, I32), _WIDTH) for x in (shift, mask))
    for lane in range(0, LANES, _WIDTH):
        sums = _allocate_accumulators(builder, DOT_ROWS)
        with cgutils.for_range(builder, count) as loop:
            byte_offset = emit_offset(
                builder, emit_offset(builder, panel_offset, lane, 4), loop.index, 4 * LANES
            )
            words = builder.and_(
                builder.lshr(emit_load(builder, panel, byte_offset, shift.type), shift), mask
            )
            byte_offset = emit_offset(builder, pairs_offset, loop.index, pairs_stride)
            for row, total in enumerate(sums):
                pair = emit_splat(
                    builder,
                    emit_load(builder, pairs, emit_offset(builder, byte_offset, row, 4), I32),
                    _WIDTH,
                )
                builder.store(
                    builder.add(builder.load(total), _emit_pair_dots(builder, words, pair)), total
                )
        for row, row_offset, total in zip(rows, row_offsets, sums, strict=True):
            scale = emit_load(builder, scales, row, _F64)
            _add_to_row(
                builder, out, emit_offset(builder, row_offset, lane, 8), builder.load(total), scale
            )


def _emit_popcount_tile(
    builder: Any,
    left: Any,
    left_offset: Any,
    right: Any,
    right_offset: Any,
    count: Any,
    scale: Any,
    out: Any,
    out_offset: Any,
    out_stride: Any,
) -> None:
    vector, plane = ir.VectorType(I32, _WIDTH), 4 * LANES
    row_offsets = [
        emit_offset(builder, out_offset, row, out_stride) for row in range(POPCOUNT_ROWS)
    ]
    for row_offset in row_offsets:
        prefetch_row(builder, out, row_offset)
    for lane in range(0, LANES, _WIDTH):
        nonzero, negative = (_allocate_accumulators(builder, POPCOUNT_ROWS) for _ in range(2))
        with cgutils.for_range(builder, count) as loop:
            byte_offset = emit_offset(
                builder, emit_offset(builder, right_offset, lane, 4), loop.index, 2 * plane
            )
            magnitude, sign = (
                emit_load(builder, right, emit_offset(builder, byte_offset, i, plane), vector)
                for i in (0, 1)
            )
            for row in range(POPCOUNT_ROWS):
                byte_offset = emit_offset(
                    builder, emit_offset(builder, left_offset, row, 4), loop.index, 2 * plane
                )
                left_magnitude, left_sign = (
                    emit_splat(
                        builder,
                        emit_load(builder, left, emit_offset(builder, byte_offset, i, plane), I32),
                        _WIDTH,
                    )
                    for i in (0, 1)
                )
                both_nonzero = builder.and_(magnitude, left_magnitude)
                opposite_signs = builder.and_(both_nonzero, builder.xor(sign, left_sign))
                for bits, total in ((both_nonzero, nonzero[row]), (opposite_signs, negative[row])):
                    ones = call_intrinsic(builder, f"llvm.ctpop.v{_WIDTH}i32", vector, bits)
                    builder.store(builder.add(builder.load(total), ones), total)
        for row, row_offset in enumerate(row_offsets):
            opposite_signs = builder.load(negative[row])
            total = builder.sub(
                builder.load(nonzero[row]), builder.add(opposite_signs, opposite_signs)
            )
            _add_to_row(builder, out, emit_offset(builder, row_offset, lane, 8), total, scale)


# accumulate_dot_tile takes the arguments of `_emit_dot_tile`. For each of DOT_ROWS rows r and each
# lane, it sums over `count` steps the dot product of int16 pair r of `pairs` with that of (panel
# word >> shift) & mask, then adds scales[first + r] times the sum to the row of `out` at byte
# targets[first + r].
accumulate_dot_tile = define_intrinsic(types.void, _emit_dot_tile)

# accumulate_popcount_tile takes the arguments of `_emit_popcount_tile`. Values are -1, 0 or 1; a
# panel has a plane of magnitudes, then one of signs, for every 32 of them. It adds `scale` times
# the dot products of POPCOUNT_ROWS lanes of `left` with each lane of `right`.
accumulate_popcount_tile = define_intrinsic(types.void, _emit_popcount_tile)
