"""LD as squared correlation between variants, over the samples called at both."""

import numpy as np

from daskgen.batching import ceil_div
from daskgen.kernels.jit import inline, kernel
from daskgen.kernels.packed import LOW_BITS, count_words, pack_bits
from daskgen.kernels.simd import popcount
from daskgen.typing import Array

_HOM, _ALT_HOM, _CALLED = range(3)


def build_bit_planes(packed: Array, n_samples: int) -> Array:
    """Return variants x 3 x words, one bit per sample: homozygous, homozygous ALT, and called."""
    planes = np.zeros((len(packed), 3, ceil_div(count_words(n_samples), 16) * 8), np.int64)
    _fill_bit_planes(packed, pack_bits(np.tile([True, False], n_samples)), planes)
    return planes


@kernel
def _fill_bit_planes(packed: Array, samples: Array, planes: Array) -> None:
    half = -(-packed.shape[1] // 2)
    for row in range(len(packed)):
        for side in range(2):  # the second half of the samples fills the odd bits
            words, sample_mask = packed[row, side * half :], samples[side * half :]
            for i in range(min(half, len(words))):
                low, high = words[i] & LOW_BITS, (words[i] >> 1) & LOW_BITS
                planes[row, _HOM, i] |= (~low & sample_mask[i]) << side
                planes[row, _ALT_HOM, i] |= (~low & high) << side
                planes[row, _CALLED, i] |= (~(low & high) & sample_mask[i]) << side


@inline
def _compute_r2(planes: Array, a: int, b: int) -> float:
    """Compute r2 with genotypes coded -1, 0 and 1; NaN if either variant is monomorphic."""
    n = n_both_hom = n_opposite = squares_a = squares_b = alts_a = alts_b = 0
    for i in range(planes.shape[2]):
        called_a, called_b = planes[a, _CALLED, i], planes[b, _CALLED, i]
        hom_a, hom_b = planes[a, _HOM, i], planes[b, _HOM, i]
        alt_a, alt_b = planes[a, _ALT_HOM, i], planes[b, _ALT_HOM, i]
        n += popcount(called_a & called_b)
        n_both_hom += popcount(hom_a & hom_b)
        n_opposite += popcount(hom_a & hom_b & (alt_a ^ alt_b))
        squares_a += popcount(hom_a & called_b)
        squares_b += popcount(hom_b & called_a)
        alts_a += popcount(alt_a & called_b)
        alts_b += popcount(alt_b & called_a)
    sum_a, sum_b = 2 * alts_a - squares_a, 2 * alts_b - squares_b
    covariance = float(n * (n_both_hom - 2 * n_opposite) - sum_a * sum_b)
    return covariance**2 / (float(n * squares_a - sum_a**2) * float(n * squares_b - sum_b**2))


@kernel
def compute_r2_values(planes: Array, variant: int, partners: Array, out: Array) -> None:
    for i, partner in enumerate(partners):
        out[i] = _compute_r2(planes, variant, partner)


@kernel
def prune_variants(
    planes: Array, position: Array, n_retained: int, r2: float, window: int, retained: Array
) -> int:
    """Retain each variant that exceeds `r2` with no retained variant in the `window` before it.

    The first `n_retained` are already listed in `retained`, and the rest are appended. Returns the
    new count.
    """
    for variant in range(n_retained, len(planes)):
        index = n_retained - 1
        while index >= 0 and position[variant] - position[retained[index]] <= window:
            if _compute_r2(planes, variant, retained[index]) > r2:
                break
            index -= 1
        if index < 0 or position[variant] - position[retained[index]] > window:
            retained[n_retained] = variant
            n_retained += 1
    return n_retained
