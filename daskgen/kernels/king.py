"""KING's counts beyond the Gram matrix: genotypes at another sample's missing calls."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from daskgen.kernels.jit import kernel
from daskgen.kernels.packed import LOW_BITS
from daskgen.kernels.products import allocate_aligned
from daskgen.kernels.register_tiles import emit_offset
from daskgen.kernels.simd import I64, build_constant, define_intrinsic, emit_load, emit_store
from daskgen.kernels.sparse import load_entry_variant
from daskgen.typing import Array

_BLOCK_WORDS = 8  # words of samples counted at once
_NIBBLE_MAX, _BYTE_MAX = 15, 255  # the maximum count that each holds


def count_genotypes(starts: Array, entries: Array, packed: Array, out: Array) -> None:
    """Count each sample's genotypes over each list of variants (entries of `4 * variant + code`).

    out[list, 2 * sample] counts heterozygous calls, and the next entry homozygous ones.
    """
    flags = allocate_aligned((len(packed), _BLOCK_WORDS), np.int64)
    _count_genotypes(
        starts, entries, packed, flags, allocate_aligned((8, 8 * _BLOCK_WORDS), np.uint8), out
    )


def _emit_count_bits(
    builder: Any, entries: Any, start: Any, stop: Any, flags: Any, counters: Any
) -> None:
    def splat_constant(word: int) -> Any:
        return build_constant(I64, [word] * _BLOCK_WORDS)

    vector = ir.VectorType(I64, _BLOCK_WORDS)
    nibbles = [cgutils.alloca_once_value(builder, splat_constant(0)) for _ in range(4)]
    with cgutils.for_range(builder, stop, start) as loop:
        byte_offset = emit_offset(
            builder, I64(0), load_entry_variant(builder, entries, loop.index), 8 * _BLOCK_WORDS
        )
        words = emit_load(builder, flags, byte_offset, vector)
        for bit, total in enumerate(nibbles):
            ones = builder.and_(
                builder.lshr(words, splat_constant(bit)), splat_constant(0x1111111111111111)
            )
            builder.store(builder.add(builder.load(total), ones), total)
    for bit in range(8):
        shifted = builder.lshr(builder.load(nibbles[bit % 4]), splat_constant(bit & 4))
        counts, byte_offset = (
            builder.and_(shifted, splat_constant(0x0F0F0F0F0F0F0F0F)),
            8 * _BLOCK_WORDS * bit,
        )
        emit_store(
            builder,
            counters,
            byte_offset,
            builder.add(emit_load(builder, counters, byte_offset, vector), counts),
        )


# counters[bit, byte] += how many rows of flags, among entries[start:stop], have that bit set.
_count_bits = define_intrinsic(types.void, _emit_count_bits)


@kernel
def _count_genotypes(
    starts: Array, entries: Array, packed: Array, flags: Array, counters: Array, out: Array
) -> None:
    for column in range(0, packed.shape[1], _BLOCK_WORDS):
        width = min(_BLOCK_WORDS, packed.shape[1] - column)
        for k in range(len(packed)):
            for i in range(width):
                word = packed[k, column + i]
                flags[k, i] = (word & ~(word >> 1) & LOW_BITS) | (~word & LOW_BITS) << 1
        for list_index in range(len(starts) - 1):
            row = out[list_index, 64 * column :]
            for first in range(starts[list_index], starts[list_index + 1], _BYTE_MAX):
                last = min(first + _BYTE_MAX, starts[list_index + 1])
                for start in range(first, last, _NIBBLE_MAX):
                    _count_bits(entries, start, min(start + _NIBBLE_MAX, last), flags, counters)
                for i in range(8 * width):
                    for bit in range(8):
                        row[np.uint64(8 * i + bit)] += counters[bit, i]
                for bit in range(8):
                    for i in range(8 * _BLOCK_WORDS):
                        counters[bit, i] = 0


@kernel
def compute_shared_counts(
    products: Array, column_counts: Array, row_counts: Array, out: Array
) -> None:
    """Compute squared distances and both heterozygote counts, over variants called in both samples.

    `products` sums (x - 1)(y - 1). `column_counts` holds, for each row sample, the column samples'
    genotype counts at its missing calls, then a last row of counts over all variants. `row_counts`
    is the converse.
    """
    n_rows, n_columns = products.shape
    column_totals, row_totals = (
        column_counts[len(column_counts) - 1],
        row_counts[len(row_counts) - 1],
    )
    for row in range(0, n_rows, 64):
        for column in range(0, n_columns, 64):
            for i in range(row, min(row + 64, n_rows)):
                for j in range(column, min(column + 64, n_columns)):
                    homs = row_totals[2 * i + 1] - row_counts[j, 2 * i + 1]
                    homs += column_totals[2 * j + 1] - column_counts[i, 2 * j + 1]
                    out[0, i, j] = homs - 2 * np.rint(products[i, j])
                    out[1, i, j] = row_totals[2 * i] - row_counts[j, 2 * i]
                    out[2, i, j] = column_totals[2 * j] - column_counts[i, 2 * j]
