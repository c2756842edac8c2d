"""Convert stored calls and dosages to the blocks that analyses use."""

from collections.abc import Sequence

import numpy as np

from daskgen.batching import iter_slices
from daskgen.errors import DaskgenError
from daskgen.io.calls import pack_allele_planes
from daskgen.kernels.dosages import fill_from_calls
from daskgen.kernels.packed import SampleSelector, count_words, pack_planes
from daskgen.typing import Array

_BATCH_CALLS = 1 << 18  # fits in the CPU cache


def pack_calls(calls: Array) -> Array:
    """Pack an array of variants x samples x ploidy alleles."""
    n_variants, n_samples, ploidy = calls.shape
    if ploidy > 2 and (calls[:, :, 2:] != -2).any():
        raise DaskgenError(
            "Some calls have more than two alleles, but analyses need haploid or diploid calls. "
            "Exclude those variants with `select` or --exclude."
        )
    packed = np.empty((n_variants, count_words(n_samples)), np.int64)
    for rows in iter_slices(n_variants, _BATCH_CALLS // max(n_samples, 1) + 1):
        batch = calls[rows]
        batch = batch[:, :, :2] if ploidy >= 2 else np.repeat(batch, 2, axis=2)
        packed[rows] = pack_planes(*pack_allele_planes(batch.reshape(len(batch), -1)))
    return packed


def concatenate_samples(parts: Sequence[Array], sample_counts: Sequence[int]) -> Array:
    """Concatenate the blocks `parts`, of `sample_counts` samples each, along samples."""
    if len(parts) == 1:
        return parts[0]
    if parts[0].dtype.kind == "f":
        return np.hstack(parts)
    result = np.zeros((len(parts[0]), count_words(sum(sample_counts))), np.int64)
    for part, sample_count, first_sample in zip(
        parts, sample_counts, np.cumsum([0, *sample_counts]), strict=False
    ):
        SampleSelector(np.ones(sample_count, bool)).write_into(part, result, int(first_sample))
    return result


def pack_dosages(calls: Array, dosages: Array) -> Array:
    """Build a dosage block from arrays of call_genotype and call_DS."""
    if dosages.ndim == 3:  # written by another program: one value per ALT, then padding
        dosages = dosages[:, :, 0] + np.nansum(dosages[:, :, 1:], axis=2)
    haploid = calls[:, :, 1] == -2 if calls.shape[2] > 1 else np.True_
    return normalize_dosages(dosages, pack_calls(calls), haploid)


def normalize_dosages(dosages: Array, packed: Array, haploid: Array | np.bool_) -> Array:
    """Double the dosages of `haploid` calls, and fill missing dosages from the `packed` calls."""
    block = np.array(dosages, np.float32, order="C")
    with np.errstate(invalid="ignore"):  # the stored NaN is a signaling NaN
        np.multiply(block, 2, out=block, where=haploid)
    fill_from_calls(block, packed)
    return block
