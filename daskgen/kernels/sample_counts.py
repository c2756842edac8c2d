"""Per-sample genotype counts over rows of packed calls."""

import numpy as np

from daskgen.kernels.jit import kernel
from daskgen.kernels.packed import LOW_BITS
from daskgen.kernels.simd import count_trailing_zeros
from daskgen.typing import Array

_BYTE_BITS = 0x0101010101010101


def count_by_sample(packed: Array, weights: Array, n_samples: int) -> Array:
    """Return samples x 5: the count of each code, and the sum of `weights` over the called rows."""
    counters = np.zeros((8, packed.shape[1]), np.int64)
    bits, missing_sums = np.zeros(64 * packed.shape[1], np.int64), np.zeros((n_samples, 2))
    _count_bits(packed, counters, counters.view(np.uint8), bits)
    _add_missing_calls(packed, weights, missing_sums)
    missing = missing_sums[:, 0]
    het, alt = bits.reshape(-1, 2)[:n_samples].T - missing
    ref = len(packed) - het - alt - missing
    return np.column_stack([ref, het, alt, missing, weights.sum() - missing_sums[:, 1]])


@kernel
def _count_bits(packed: Array, counters: Array, counter_bytes: Array, out: Array) -> None:
    for first in range(0, len(packed), 255):  # a byte counts each bit
        for row in range(first, min(first + 255, len(packed))):
            words = packed[row]
            for bit in range(8):
                counter = counters[bit]
                for i in range(len(words)):
                    counter[i] += (words[i] >> bit) & _BYTE_BITS
        for i in range(counter_bytes.shape[1]):
            for bit in range(8):
                out[np.uint64(8 * i + bit)] += counter_bytes[bit, i]
                counter_bytes[bit, i] = 0


@kernel
def _add_missing_calls(packed: Array, weights: Array, out: Array) -> None:
    for row in range(len(packed)):
        for base in range(0, packed.shape[1], 64):
            words = packed[row, base : base + 64]
            nonzero_words = 0  # branchless, since most words have no missing call
            for i in range(len(words)):
                nonzero_words |= int((words[i] & (words[i] >> 1) & LOW_BITS) != 0) << i
            while nonzero_words:
                i = count_trailing_zeros(nonzero_words)
                word = words[np.uint64(i)]
                missing_bits = word & (word >> 1) & LOW_BITS
                while missing_bits:
                    sample = np.uint64(32 * (base + i) + (count_trailing_zeros(missing_bits) >> 1))
                    out[sample, 0] += 1
                    out[sample, 1] += weights[row]
                    missing_bits &= missing_bits - 1
                nonzero_words &= nonzero_words - 1
