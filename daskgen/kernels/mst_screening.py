"""Screening for feature pairs that can shorten a spanning tree, using quantized dot products.

A feature is its mean plus a centered vector. Dot products of the centered vectors, rounded to 8
bits or to float32, give a Cauchy-Schwarz lower bound on each squared distance. The exact distance
is computed only for pairs whose bound is below the longest edge on the tree path between them.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from daskgen.kernels.jit import fastmath_kernel, inline, kernel
from daskgen.kernels.register_tiles import DOT_ROWS, LANES, emit_offset, has_cpu_feature
from daskgen.kernels.simd import (
    I32,
    I64,
    call_intrinsic,
    count_trailing_zeros,
    define_intrinsic,
    emit_load,
    emit_splat,
    emit_store,
)
from daskgen.typing import Array

HAS_BYTE_DOT = has_cpu_feature("avx512vnni")
MAX_BYTE_SAMPLES = (1 << 31) // 127**2
# A feature's terms: its centered sum of squares, its mean times sqrt(n), the unit of its rounded
# vector, a bound on the norm of the rounding error, and a bound on the norm of either vector.
SQUARES, SCALED_MEAN, UNIT, ERROR, NORM = range(5)
N_TERMS = 5
_F32 = ir.FloatType()


def _emit_byte_tile(
    builder: Any,
    rows: Any,
    totals: Any,
    row: Any,
    panel: Any,
    panel_offset: Any,
    count: Any,
    out: Any,
    out_offset: Any,
    out_stride: Any,
) -> None:
    vector, halves = ir.VectorType(I32, 16), range(LANES // 16)
    row_indices = [builder.add(row, I64(i)) for i in range(DOT_ROWS)]
    sums = []
    for row_index in row_indices:  # the panel's bytes are unsigned, and so 128 too large
        bias = builder.mul(
            emit_load(builder, totals, builder.mul(row_index, I64(4)), I32), I32(-128)
        )
        sums.append(
            [cgutils.alloca_once_value(builder, emit_splat(builder, bias, 16)) for _ in halves]
        )
    with cgutils.for_range(builder, count) as loop:
        byte_offset = emit_offset(builder, panel_offset, loop.index, 4 * LANES)
        words = [
            emit_load(builder, panel, emit_offset(builder, byte_offset, half, 64), vector)
            for half in halves
        ]
        for row_index, pair in zip(row_indices, sums, strict=True):
            byte_offset = builder.mul(emit_offset(builder, loop.index, row_index, count), I64(4))
            row_bytes = emit_splat(builder, emit_load(builder, rows, byte_offset, I32), 16)
            for word, total in zip(words, pair, strict=True):
                name = "llvm.x86.avx512.vpdpbusd.512"
                builder.store(
                    call_intrinsic(builder, name, vector, builder.load(total), word, row_bytes),
                    total,
                )
    for i, pair in enumerate(sums):
        for half, total in enumerate(pair):
            byte_offset = emit_offset(
                builder, emit_offset(builder, out_offset, i, out_stride), half, 64
            )
            emit_store(
                builder,
                out,
                byte_offset,
                builder.sitofp(builder.load(total), ir.VectorType(_F32, 16)),
            )


def _emit_bound_distances(
    builder: Any,
    dots: Any,
    dots_offset: Any,
    terms: Any,
    terms_offset: Any,
    bounds: Any,
    limit: Any,
    *feature_terms: Any,
) -> Any:
    vector = ir.VectorType(_F32, LANES)
    a = [emit_splat(builder, term, LANES) for term in feature_terms]
    b = [
        emit_load(builder, terms, emit_offset(builder, terms_offset, i, 4 * LANES), vector)
        for i in range(5)
    ]

    def multiply_add(*operands: Any) -> Any:
        return call_intrinsic(builder, f"llvm.fmuladd.v{LANES}f32", vector, *operands)

    max_dot = builder.fmul(
        builder.fmul(a[UNIT], emit_load(builder, dots, dots_offset, vector)), b[UNIT]
    )
    max_dot = multiply_add(a[ERROR], b[NORM], multiply_add(a[NORM], b[ERROR], max_dot))
    shift = builder.fsub(a[SCALED_MEAN], b[SCALED_MEAN])
    lower_bound = multiply_add(shift, shift, builder.fadd(a[SQUARES], b[SQUARES]))
    lower_bound = multiply_add(max_dot, emit_splat(builder, _F32(-2), LANES), lower_bound)
    emit_store(builder, bounds, I64(0), lower_bound)
    is_within_limit = builder.fcmp_ordered("<=", lower_bound, emit_splat(builder, limit, LANES))
    return builder.zext(builder.bitcast(is_within_limit, I32), I64)


# multiply_byte_tile(rows, totals, row, panel, offset, count, out, offset, stride) stores, as
# float32, the dot products of DOT_ROWS rows of `count` words with each lane of a panel. It needs
# HAS_BYTE_DOT.
multiply_byte_tile = define_intrinsic(types.void, _emit_byte_tile)
# bound_distances(dots, offset, terms, offset, bounds, limit, *feature_terms) stores a lower bound
# on each lane's squared distance, and returns a bit mask of those within the limit. All are
# float32.
bound_distances = define_intrinsic(types.int64, _emit_bound_distances)


@fastmath_kernel
def quantize_features(
    values: Array, origin: Array, centered: Array, out: Array, terms: Array
) -> None:
    """Subtract `origin` from each row, center it, and round it to int8."""
    n = len(origin)
    for i in range(len(values)):
        total = raw_squares = 0.0
        for s in range(n):
            centered[s] = values[i, s] - origin[s]
            total += centered[s]
            raw_squares += np.float64(values[i, s]) ** 2 + origin[s] ** 2
        squares = max_magnitude = error = 0.0
        for s in range(n):
            centered[s] -= total / n
            squares += centered[s] ** 2
        for s in range(n):
            max_magnitude = max(max_magnitude, abs(centered[s]))
        factor = 127 / max_magnitude if max_magnitude > 1e-150 else 0.0
        for s in range(n):
            rounded = np.rint(centered[s] * factor)
            out[i, s] = np.int32(rounded)
            error += (centered[s] - rounded * (max_magnitude / 127)) ** 2
        # The small margins exceed every rounding error in the terms and in the bound made of them.
        terms[i, SQUARES] = squares * (1 - 1e-8) - 1e-18 * raw_squares
        terms[i, SCALED_MEAN] = total / np.sqrt(n) * (1 - 1e-8)
        terms[i, UNIT] = max_magnitude / 127
        terms[i, NORM] = np.sqrt(squares) + np.sqrt(error)
        terms[i, ERROR] = np.sqrt(error) + 1e-6 * terms[i, NORM]


@kernel
def pack_panels(words: Array, order: Array, panels: Array) -> None:
    """Interleave the rows of signed bytes in `order` into panels of unsigned bytes."""
    for panel in range(len(panels)):
        rows = order[panel * LANES :]
        for word in range(words.shape[1]):
            for lane in range(LANES):
                panels[panel, word, lane] = words[np.uint64(rows[lane]), word] ^ 0x80808080


@kernel
def compute_byte_dots(
    words: Array, totals: Array, first_row: int, panels: Array, out: Array
) -> None:
    """Compute the dot products of `len(out)` rows from `first_row` with every lane of `panels`."""
    count, stride = words.shape[1], 4 * out.shape[1]
    for panel in range(len(panels)):
        for row in range(0, len(out), DOT_ROWS):
            panel_offset, out_offset = 4 * LANES * count * panel, row * stride + 4 * LANES * panel
            multiply_byte_tile(
                words, totals, first_row + row, panels, panel_offset, count, out, out_offset, stride
            )


@kernel
def locate_rows(
    order: Array,
    heights: Array,
    first_column: int,
    gaps: Array,
    slots: Array,
    neighbor_heights: Array,
) -> None:
    """Locate a tile's rows in a dendrogram whose leaves from `first_column` are the tile's columns.

    `gaps` gets the height between each column and the previous one; `slots`, the number of columns
    up to each row; `neighbor_heights`, the heights between a row and the columns on either side.
    """
    height, count = np.inf, 0
    for index in range(len(order)):
        height = max(height, heights[index])
        if order[index] >= first_column:
            gaps[count], height = height, 0.0
            count += 1
        if order[index] < len(slots):
            slots[order[index]], neighbor_heights[order[index], 0] = count, height
    height = 0.0
    for index in range(len(order) - 1, -1, -1):
        if order[index] < len(slots):
            neighbor_heights[order[index], 1] = height
        height = heights[index] if order[index] >= first_column else max(height, heights[index])


@inline
def _fill_home_limits(
    gaps: Array, slot: int, left_height: float, right_height: float, home_limits: Array
) -> Any:
    """Fill the heights from a row to its panel's columns; return those to adjacent panels."""
    start = slot // LANES * LANES
    for j in range(slot - 1, start - 1, -1):
        home_limits[j - start], left_height = left_height, max(left_height, gaps[j])
    for j in range(slot, start + LANES):
        home_limits[j - start], right_height = right_height, max(right_height, gaps[j + 1])
    return left_height, right_height


@fastmath_kernel
def find_shorter_edges(
    dots: Array,
    first_row: int,
    rows: tuple[Array, Array, Array, Array],
    columns: tuple[Array, Array, Array, Array, Array],
    scale: float,
    home_limits: Array,
    bounds: Array,
    endpoints: Array,
    weights: Array,
    counts: Array,
) -> int:
    """Append each pair that is closer than its height in the dendrogram, and return the next row.

    Columns are in dendrogram order, so a height is a running maximum of `gaps`. `panel_maxima` has
    these backward from each panel's last column, and forward from its first. `counts` holds the
    numbers of accepted and rejected exact distances. Stops before the edge buffers overflow. Bounds
    from the terms are `scale` times too large.
    """
    row_values, row_terms, slots, neighbor_heights = rows
    values, terms, order, gaps, panel_maxima = columns
    n_panels = len(terms)
    for i in range(first_row, min(first_row + len(dots), len(slots))):
        if counts[0] + len(order) > len(weights):
            return i
        feature_terms = (
            row_terms[i, 0],
            row_terms[i, 1],
            row_terms[i, 2],
            row_terms[i, 3],
            row_terms[i, 4],
        )
        home_panel = slots[i] // LANES
        left_height, right_height = _fill_home_limits(
            gaps, slots[i], neighbor_heights[i, 0], neighbor_heights[i, 1], home_limits
        )
        for step in range(n_panels):
            panel = home_panel + step if home_panel + step < n_panels else n_panels - 1 - step
            start = panel * LANES
            if panel == home_panel:
                limits, index, entry_height, max_height = (
                    home_limits,
                    0,
                    0.0,
                    max(left_height, right_height),
                )
            elif panel > home_panel:
                limits, index, entry_height = panel_maxima, n_panels * LANES + start, right_height
                max_height = max(right_height, panel_maxima[index + LANES - 1])
                right_height = max(max_height, gaps[start + LANES])
            else:
                limits, index, entry_height = panel_maxima, start, left_height
                max_height = max(left_height, panel_maxima[index])
                left_height = max(max_height, gaps[start])
            dots_offset, terms_offset = (
                4 * ((i - first_row) * dots.shape[1] + start),
                4 * N_TERMS * start,
            )
            lanes = bound_distances(
                dots,
                dots_offset,
                terms,
                terms_offset,
                bounds,
                np.float32(max_height * scale),
                *feature_terms,
            )
            while lanes and max_height > 0:
                lane = count_trailing_zeros(lanes)
                lanes &= lanes - 1
                limit = max(entry_height, limits[index + lane])
                if start + lane >= len(order) or limit == 0 or bounds[lane] >= limit * scale:
                    continue
                j, distance = order[start + lane], 0.0
                for s in range(values.shape[1]):
                    distance += (np.float64(row_values[i, s]) - np.float64(values[j, s])) ** 2
                if distance < limit:
                    endpoints[counts[0], 0], endpoints[counts[0], 1], weights[counts[0]] = (
                        i,
                        j,
                        distance,
                    )
                    counts[0] += 1
                else:
                    counts[1] += 1
    return min(first_row + len(dots), len(slots))
