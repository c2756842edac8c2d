"""Packed genotypes: rows of 64-bit words, two bits a sample.

Sample i is bits 2(i % 32) and up of word i // 32. Its code is the count of non-REF alleles, or 3
if the call is missing. Unused bits are zero.
"""

import numpy as np

from daskgen.batching import ceil_div
from daskgen.kernels.jit import inline, kernel
from daskgen.kernels.simd import count_trailing_zeros, popcount, shift_right
from daskgen.typing import Array

MISSING = 3
LOW_BITS = 0x5555555555555555  # the low bit of every code
CODES_OF_BYTE = (np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3).astype(np.uint8)


def count_words(n_samples: int) -> int:
    return ceil_div(n_samples, 32)


def pack_bits(bits: Array) -> Array:
    """Pack rows of booleans into rows of zero-padded words."""
    rows = np.packbits(bits, axis=-1, bitorder="little")
    words = np.zeros((*rows.shape[:-1], ceil_div(rows.shape[-1], 8)), np.int64)
    words.view(np.uint8)[..., : rows.shape[-1]] = rows
    return words


def pack_planes(low: Array, negative: Array | None) -> Array:
    """Pack the diploid bit planes of calls into codes. A haploid call is doubled."""
    packed = np.empty_like(low)
    _pack_planes(
        low.ravel(), low[:0].ravel() if negative is None else negative.ravel(), packed.ravel()
    )
    return packed


@kernel
def _pack_planes(low: Array, negative: Array, packed: Array) -> None:
    for i in range(len(low)):
        packed[i] = (low[i] & LOW_BITS) + ((low[i] >> 1) & LOW_BITS)
    for i in range(len(negative)):
        second, second_negative = (low[i] >> 1) & LOW_BITS, (negative[i] >> 1) & LOW_BITS
        missing = (negative[i] & LOW_BITS) | (second_negative & second)
        haploid_alt = second_negative & ~second & low[i]
        packed[i] = (packed[i] + haploid_alt) | missing | missing << 1


def count_codes(packed: Array, n_samples: int) -> Array:
    """Count the samples with each of the four codes, for every row."""
    counts = np.empty((len(packed), 4), np.int64)
    _count_codes(packed, n_samples, counts)
    return counts


@kernel
def _count_codes(packed: Array, n_samples: int, counts: Array) -> None:
    for row in range(len(packed)):
        odd = high = missing = 0
        for i in range(packed.shape[1]):
            word = packed[row, i]
            odd += popcount(word & LOW_BITS)
            high += popcount(word & ~LOW_BITS)
            missing += popcount(word & (word >> 1) & LOW_BITS)
        counts[row, 0] = n_samples - odd - high + missing
        counts[row, 1] = odd - missing
        counts[row, 2] = high - missing
        counts[row, 3] = missing


def unpack_codes(packed: Array, values: Array, n_samples: int) -> Array:
    """Decode to variants x samples, replacing each code by its row's entry in `values`."""
    out = np.empty((len(packed), 32 * packed.shape[1]))
    _unpack_codes(packed, np.ascontiguousarray(values, np.float64), out)
    return out[:, :n_samples]


@kernel
def _unpack_codes(packed: Array, values: Array, out: Array) -> None:
    for row in range(len(packed)):
        zero, one, two, three = values[row, 0], values[row, 1], values[row, 2], values[row, 3]
        for i in range(packed.shape[1]):
            word = packed[row, i]
            for lane in range(32):
                odd, high = (word >> 2 * lane) & 1, (word >> 2 * lane) & 2
                high_value, low_value = three if odd else two, one if odd else zero
                out[row, np.uint64(32 * i + lane)] = high_value if high else low_value


class SampleSelector:
    """Selects the samples in a mask from packed rows."""

    def __init__(self, mask: Array) -> None:
        self.size, self._selects_all = int(mask.sum()), bool(mask.all())
        self._plan = _plan_compaction(mask)

    def __call__(self, packed: Array) -> Array:
        if self._selects_all:
            return packed
        subset = np.zeros((len(packed), count_words(self.size)), np.int64)
        self.write_into(packed, subset, 0)
        return subset

    def write_into(self, packed: Array, out: Array, first_sample: int) -> None:
        """Write the selected samples into zeroed rows of `out`, starting at `first_sample`."""
        _compact_samples(
            packed, self._plan, out, 2 * first_sample, np.empty(packed.shape[1], np.int64)
        )


def _plan_compaction(mask: Array) -> Array:
    """Return masks of the codes that shift by 1, 2, 4, 8 and 16 lanes, then of all selected."""
    word_masks = np.pad(mask, (0, -len(mask) % 32)).reshape(-1, 32)
    # Each code moves down by the number dropped before it in its word: one binary digit a step.
    word, lane = np.nonzero(word_masks)
    distance = np.cumsum(~word_masks, axis=1)[word, lane]
    masks = np.zeros((6, *word_masks.shape), bool)
    masks[5] = word_masks
    for step in range(5):
        is_moved = (distance >> step) & 1
        masks[step, word, lane] = is_moved
        lane = lane - (is_moved << step)
    return pack_bits(np.repeat(masks.reshape(6, -1), 2, axis=1))


@kernel
def _compact_samples(packed: Array, plan: Array, out: Array, first_bit: int, words: Array) -> None:
    for row in range(len(packed)):
        for i in range(len(words)):
            word = packed[row, i] & plan[5, i]
            for step in range(5):
                moved_bits = word & plan[step, i]
                word = (word ^ moved_bits) | shift_right(moved_bits, 2 << step)
            words[i] = word
        offset, n_pending_bits = first_bit >> 6, first_bit & 63
        pending_bits = out[row, offset] if n_pending_bits else 0
        for i in range(len(words)):
            pending_bits |= words[i] << n_pending_bits
            total = n_pending_bits + popcount(plan[5, i])
            if total >= 64:
                out[row, np.uint64(offset)] = pending_bits
                pending_bits = shift_right(shift_right(words[i], 1), 63 - n_pending_bits)
                offset += 1
            n_pending_bits = total & 63
        if n_pending_bits:
            out[row, offset] = pending_bits


@inline
def _match_code(word: int, code: int) -> int:
    """Return the low bit of each sample in `word` that has `code`."""
    difference = word ^ (code * LOW_BITS)
    return ~(difference | difference >> 1) & LOW_BITS


@kernel
def list_entries(
    packed: Array, rows: Array, codes: Array, is_inverted: Array, n_samples: int, entries: Array
) -> None:
    """List `4 * sample + code` for samples with each row's code, or without if `is_inverted`."""
    offset = 0
    width = packed.shape[1]
    last_word = shift_right(LOW_BITS, 2 * (32 * width - n_samples))
    for k, row in enumerate(rows):
        code, flip = codes[k], LOW_BITS if is_inverted[k] else 0
        for base in range(0, width, 64):
            words = packed[row, base : base + 64]
            nonzero_words = 0  # branchless, since most words have no match
            for i in range(len(words)):
                nonzero_words |= int(_match_code(words[i], code) != flip) << i
            while nonzero_words:
                i = count_trailing_zeros(nonzero_words)
                word = words[np.uint64(i)]
                matches = _match_code(word, code) ^ flip
                matches &= last_word if base + i == width - 1 else LOW_BITS
                while matches:
                    bit = count_trailing_zeros(matches)
                    entries[np.uint64(offset)] = 128 * (base + i) + 2 * bit + ((word >> bit) & 3)
                    offset += 1
                    matches &= matches - 1
                nonzero_words &= nonzero_words - 1


@kernel
def copy_levels(packed: Array, rows: Array, levels: tuple[int, int, int], out: Array) -> None:
    """Copy `rows`, mapping codes 0, 1 and 2 to `levels`, and missing calls to 1."""
    for k, row in enumerate(rows):
        for i in range(packed.shape[1]):
            word = packed[row, i]
            level = _match_code(word, MISSING)
            for code in range(3):
                matches = _match_code(word, code)
                level |= (matches & -(levels[code] & 1)) | (matches << 1 & -(levels[code] >> 1))
            out[k, i] = level
