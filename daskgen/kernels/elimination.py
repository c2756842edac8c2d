"""Execution of a planned sequence of tensor contractions, for many lanes at once.

A tensor is stored in `work` with its lanes innermost, or only once if all lanes share it.
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from daskgen.kernels.jit import inline, kernel
from daskgen.kernels.simd import I64, define_intrinsic, emit_load, emit_splat, emit_store
from daskgen.typing import Array

# The columns of a step. Its dimensions are rows FIRST to SUMMED of `dims`, then summed to LAST.
OUT, LEFT, RIGHT, RIGHT_HAS_LANES, FIRST, SUMMED, LAST, SLICES = range(8)
WIDTH = 32  # lanes whose sums are kept in registers


def _emit_sum_products(
    builder: Any,
    work: Any,
    out: Any,
    left: Any,
    right: Any,
    left_offsets: Any,
    right_offsets: Any,
    count: Any,
    *,
    is_shared: bool,
) -> None:
    """Emit, for `WIDTH` lanes: work[out] = sum over s of the product of the two offset operands."""
    lanes = ir.VectorType(ir.DoubleType(), WIDTH)
    total = cgutils.alloca_once_value(builder, ir.Constant(lanes, None))

    def load_operand(start: Any, offsets: Any, index: Any, width: int) -> Any:
        offset = builder.mul(
            emit_load(builder, offsets, builder.mul(index, I64(8)), I64), I64(width)
        )
        byte_offset = builder.mul(builder.add(start, offset), I64(8))
        if width == 1:
            return emit_splat(
                builder, emit_load(builder, work, byte_offset, ir.DoubleType()), WIDTH
            )
        return emit_load(builder, work, byte_offset, lanes)

    with cgutils.for_range(builder, count) as loop:
        right_operand = load_operand(right, right_offsets, loop.index, 1 if is_shared else WIDTH)
        product = builder.fmul(
            load_operand(left, left_offsets, loop.index, WIDTH), right_operand, flags=["contract"]
        )
        builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
    emit_store(builder, work, builder.mul(out, I64(8)), builder.load(total))


_sum_with_lanes = define_intrinsic(types.void, partial(_emit_sum_products, is_shared=False))
_sum_with_shared = define_intrinsic(types.void, partial(_emit_sum_products, is_shared=True))


@inline
def _fill_offsets(dims: Array, first: int, last: int, left: Array, right: Array) -> int:
    """List each entry's offset in both operands. A row of `dims` is a size and two strides."""
    left[0], right[0], count = 0, 0, 1
    for dim in range(last - 1, first - 1, -1):
        for i in range(count, count * dims[dim, 0]):
            left[i] = left[i - count] + np.uint64(dims[dim, 1])
            right[i] = right[i - count] + np.uint64(dims[dim, 2])
        count *= dims[dim, 0]
    return count


@kernel
def run_steps(
    steps: Array, dims: Array, work: Array, offsets: Array, maxima: Array, log_scales: Array
) -> None:
    """Run the contractions, adding the scales to `log_scales`: cases x lanes (1 or `WIDTH`)."""
    width = np.uint64(log_scales.shape[1])
    left_offsets, right_offsets = offsets[2], offsets[3]
    for step in steps:
        n_out = _fill_offsets(dims, step[FIRST], step[SUMMED], offsets[0], offsets[1])
        n_sum = _fill_offsets(dims, step[SUMMED], step[LAST], left_offsets, right_offsets)
        right_width = width if step[RIGHT_HAS_LANES] else np.uint64(1)
        for o in range(n_out):
            out = np.uint64(step[OUT]) + np.uint64(o) * width
            left = np.uint64(step[LEFT]) + offsets[0, o] * width
            right = np.uint64(step[RIGHT]) + offsets[1, o] * right_width
            if width == WIDTH and step[RIGHT_HAS_LANES]:
                _sum_with_lanes(work, out, left, right, left_offsets, right_offsets, n_sum)
            elif width == WIDTH:
                _sum_with_shared(work, out, left, right, left_offsets, right_offsets, n_sum)
            else:  # one lane
                total = 0.0
                for s in range(n_sum):
                    total += work[left + left_offsets[s]] * work[right + right_offsets[s]]
                work[out] = total

        # Scale each slice of each lane to a largest entry of 1, and keep the logarithm.
        for part in range(step[SLICES]):
            size = np.uint64(n_out // step[SLICES])
            start = np.uint64(step[OUT]) + np.uint64(part) * size * width
            for w in range(width):
                maxima[w] = 1e-300
            for i in range(size):
                for w in range(width):
                    maxima[w] = max(maxima[w], work[start + i * width + w])
            for w in range(width):
                scale = np.log(maxima[w])
                for case in range(part, len(log_scales), step[SLICES]):
                    log_scales[case, w] += scale
                maxima[w] = 1 / maxima[w]
            for i in range(size):
                for w in range(width):
                    work[start + i * width + w] *= maxima[w]


@kernel
def eliminate_variables(
    steps: Array,
    dims: Array,
    loads: Array,
    tables: Array,
    selections: Array,
    work: Array,
    offsets: Array,
    maxima: Array,
    out: Array,
) -> None:
    """Fill `out` (chunks x cases x width, zeroed) with the logarithm of the last step's result.

    A row of `loads` is a tensor's offset in `work`, its size, the start of its alternatives in
    `tables`, and the row of `selections` that chooses one for each lane.
    """
    n_chunks, n_cases, width = out.shape
    for chunk in range(n_chunks):
        for tensor in loads:
            for w in range(width):
                start = tensor[2] + tensor[1] * selections[tensor[3], chunk * width + w]
                for i in range(tensor[1]):
                    work[tensor[0] + i * width + w] = tables[start + i]
        run_steps(steps, dims, work, offsets, maxima, out[chunk])
        for case in range(n_cases):
            for w in range(width):
                out[chunk, case, w] += np.log(work[steps[-1, OUT] + case * width + w])
