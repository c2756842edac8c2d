"""Products of columns that are weighted sums of variants, as dense rows or sparse carrier lists.

Variant k adds to row targets[k], and values[k] maps its codes to values. In sparse lists the
targets are ascending, and variant k has entries[starts[k]:starts[k + 1]]. An entry is `4 * sample +
code`.
"""

import numpy as np

from daskgen.kernels.jit import fastmath_kernel, inline, kernel
from daskgen.kernels.simd import add_8_scaled
from daskgen.typing import Array

CarrierLists = tuple[Array, Array, Array, Array]  # starts, entries, values, targets


@inline
def _decode_entry(carrier_lists: CarrierLists, k: int, index: int) -> tuple[np.int64, float]:
    entry = np.int64(carrier_lists[1][np.uint64(index)])
    return entry >> 2, carrier_lists[2][k, np.uint64(entry & 3)]


@fastmath_kernel
def add_products(
    carrier_lists: CarrierLists, first: int, stop: int, vectors: Array, out: Array
) -> None:
    """Add value * vectors[sample] to out[target] for variants `first` to `stop`.

    Row lengths must be multiples of 8.
    """
    starts, targets, row_bytes = carrier_lists[0], carrier_lists[3], vectors.strides[0]
    for k in range(first, stop):
        target = targets[k] * row_bytes
        for index in range(starts[k], starts[k + 1]):
            sample, value = _decode_entry(carrier_lists, k, index)
            for offset in range(0, row_bytes, 64):
                add_8_scaled(out, target + offset, vectors, sample * row_bytes + offset, value)


@kernel
def add_grams(
    carrier_lists: CarrierLists, size: int, weights: Array, scratch: Array, out: Array
) -> None:
    """Add the weighted products within each set of `size` columns. `scratch` is samples x 8 zeros.

    The product of a set's columns i <= j is added to out[j // 8, size * set + i, j % 8].
    """
    starts, entries, _, targets = carrier_lists
    stop = 0
    for base in range(0, out.shape[1], size):
        set_start = stop
        for block in range(len(out)):
            first, end = stop, base + min(8 * block + 8, size)
            while stop < len(targets) and targets[stop] < end:
                for index in range(starts[stop], starts[stop + 1]):
                    sample, value = _decode_entry(carrier_lists, stop, index)
                    scratch[sample, (targets[stop] - base) & 7] += value * weights[sample]
                stop += 1
            add_products(carrier_lists, set_start, stop, scratch, out[block])
            for k in range(first, stop):
                for index in range(starts[k], starts[k + 1]):
                    scratch[entries[index] >> 2, (targets[k] - base) & 7] = 0


@kernel
def add_calls(
    packed: Array, rows: Array, values: Array, targets: Array, start: int, out: Array
) -> None:
    """Add the values from sample `start` to out[target]. 32 must divide `start` and the width."""
    for k in range(len(rows)):
        zero, one, two, three = values[k, 0], values[k, 1], values[k, 2], values[k, 3]
        words, row = packed[rows[k], start >> 5 :], out[targets[k]]
        for i in range(len(row) >> 5):
            word = words[i]
            if word or zero:
                for lane in range(32):
                    odd, high = (word >> 2 * lane) & 1, (word >> 2 * lane) & 2
                    high_value, low_value = three if odd else two, one if odd else zero
                    row[np.uint64(32 * i + lane)] += high_value if high else low_value


@kernel
def add_dosages(
    dosages: Array, rows: Array, values: Array, targets: Array, start: int, out: Array
) -> None:
    """Add as `add_calls` does, for values that are linear in the dosage."""
    for k in range(len(rows)):
        zero, slope, missing = values[k, 0], values[k, 1] - values[k, 0], values[k, 3]
        row_dosages, row = dosages[rows[k], start:], out[targets[k]]
        for i in range(min(len(row_dosages), len(row))):
            row[i] += zero + slope * row_dosages[i] if row_dosages[i] == row_dosages[i] else missing
