"""Imputation without a reference panel, by phasing each sample against the others."""

import numpy as np

from daskgen.kernels.haplotype_matches import BLOCK_MARKERS, N_STATES
from daskgen.kernels.imputation import HET_THRESHOLD, HOM_THRESHOLD
from daskgen.kernels.jit import kernel
from daskgen.kernels.li_stephens import (
    WEIGHT_SHIFT,
    WEIGHT_STRIDE,
    LiStephensModel,
    pack_call_words,
)
from daskgen.kernels.simd import popcount
from daskgen.typing import Array

_N_SWEEPS = 4  # all but the first are averaged
_SWITCH_PROBABILITY = 0.01  # between adjacent variants


def impute_from_cohort(codes: Array, initial_codes: Array, rng: np.random.Generator) -> Array:
    """Impute dosages for missing `codes` (variants x 2 or more samples) from `initial_codes`."""
    calls, n = pack_call_words(codes), 2 * codes.shape[1]
    hets, alt_homs, _ = pack_call_words(initial_codes).transpose(1, 2, 0)
    is_first = rng.integers(1 << BLOCK_MARKERS, size=hets.shape, dtype=np.uint16)
    words = np.zeros((len(hets), n + -n % N_STATES), np.uint16)
    words[:, 0:n:2], words[:, 1:n:2] = alt_homs | hets & is_first, alt_homs | hets & ~is_first

    n_markers = BLOCK_MARKERS * len(words)
    transitions = np.tile(
        np.array([1 - _SWITCH_PROBABILITY, _SWITCH_PROBABILITY / N_STATES], np.float32),
        (n_markers + 1, 1),
    )
    states = np.empty((len(words), N_STATES), np.int32)
    weights = np.empty((n_markers // WEIGHT_STRIDE, N_STATES), np.uint16)
    sums, model = np.zeros((len(calls), n_markers), np.uint16), LiStephensModel(words, transitions)
    scratch = np.empty((2, N_STATES), np.int32)
    for sweep in range(_N_SWEEPS):
        sums *= sweep > 1
        for sample, sample_calls in enumerate(calls):
            _mask_sample_haplotypes(words, 2 * sample, n)
            haplotype_pair = model(sample_calls, states, weights, 1)
            _refine_phase(
                words, sample_calls, states, weights, haplotype_pair, scratch, sums[sample]
            )
            words[:, 2 * sample : 2 * sample + 2] = haplotype_pair.T
    return sums.T[: len(codes)] / np.float32(100 * (_N_SWEEPS - 1))


@kernel
def _mask_sample_haplotypes(words: Array, first_haplotype: int, n: int) -> None:
    """Overwrite a sample's two haplotypes, and the padding after `n`, with other haplotypes."""
    for k in range(2 + words.shape[1] - n):
        target, source = (
            first_haplotype + k if k < 2 else n + k - 2,
            (first_haplotype + 2 + k % (n - 2)) % n,
        )
        for b in range(len(words)):
            words[b, target] = words[b, source]


@kernel
def _refine_phase(
    words: Array,
    calls: Array,
    states: Array,
    weights: Array,
    haplotype_pair: Array,
    scratch: Array,
    sums: Array,
) -> None:
    """Add each missing call's hundredths to `sums`, and phase it and the heterozygous calls.

    Each state is assigned to the haplotype that it resembles, and a single ALT allele goes to the
    haplotype with more weight for it.
    """
    state_words, orientations = scratch[0], scratch[1]
    for b in range(len(words)):
        hets, missing = calls[0, b], ~calls[2, b]
        for k in range(N_STATES):
            state_words[k] = words[b, states[b, k]]
            orientations[k] = np.sign(
                2 * popcount((state_words[k] ^ haplotype_pair[0, b]) & hets) - popcount(hets)
            )
        haplotype_pair[:, b] = calls[1, b]
        for lane in range(BLOCK_MARKERS):
            if not (hets | missing) >> lane & 1:
                continue
            m, total, phase_score, count = BLOCK_MARKERS * b + lane, 1 << (WEIGHT_SHIFT - 1), 0, 1
            for k in range(N_STATES):
                weight, allele = weights[m // WEIGHT_STRIDE, k], state_words[k] >> lane & 1
                total += weight * allele
                phase_score += weight * (2 * allele - 1) * orientations[k]
            if missing >> lane & 1:
                sums[m] += total >> WEIGHT_SHIFT
                count = (total >> WEIGHT_SHIFT >= HET_THRESHOLD) + (
                    total >> WEIGHT_SHIFT >= HOM_THRESHOLD
                )
            for copy in range(count):
                haplotype_pair[copy ^ (phase_score > 0), b] |= 1 << lane
