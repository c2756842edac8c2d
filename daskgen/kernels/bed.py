"""Conversion of PLINK's two-bit codes: 0 is two ALT alleles, 1 missing, 2 one ALT, and 3 none."""

from daskgen.batching import ceil_div
from daskgen.kernels.jit import kernel
from daskgen.kernels.packed import LOW_BITS
from daskgen.kernels.simd import get_word
from daskgen.typing import Array


@kernel
def decode_bed_rows(data: Array, n_samples: int, low: Array, negative: Array) -> bool:
    """Fill the `low` and `negative` bit planes of calls, and return whether any call is missing.

    `data` must have eight bytes of padding after its rows.
    """
    row_bytes, last_word = (n_samples + 3) >> 2, low.shape[1] - 1
    last_word_mask = -1 if n_samples & 31 == 0 else (1 << 2 * (n_samples & 31)) - 1
    any_missing = 0
    for row in range(len(low)):
        source, alleles, missing_bits = data[row * row_bytes :], low[row], negative[row]
        for i in range(last_word + 1):
            word = get_word(source, 8 * i)
            missing = word & ~(word >> 1) & LOW_BITS
            alleles[i] = (~word >> 1) & LOW_BITS | (~word & LOW_BITS | missing) << 1
            missing_bits[i] = missing | missing << 1
        alleles[last_word] &= last_word_mask
        missing_bits[last_word] &= last_word_mask
        for i in range(0 if any_missing else last_word + 1):
            any_missing |= missing_bits[i]
    return any_missing != 0


def encode_bed_rows(packed: Array, n_samples: int) -> bytes:
    """Encode packed ALT allele counts as rows of a .bed file."""
    high = ~(packed >> 1) & LOW_BITS
    rows = (high << 1 | (packed ^ high) & LOW_BITS).view("u1")[:, : ceil_div(n_samples, 4)]
    rows[:, -1] &= 0xFF >> 2 * (-n_samples % 4)
    return rows.tobytes()
