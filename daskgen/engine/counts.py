"""Genotype counts per sample, and per variant over a subset of samples."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from daskgen.engine.blocks import count_codes, is_dosage_block
from daskgen.engine.coding import Coding, compute_alt_frequency
from daskgen.engine.genotype_matrix import EncodedMatrix, Encoder
from daskgen.engine.resources import get_current_workers
from daskgen.engine.sources import GenotypeSource, iter_batches
from daskgen.engine.tasks import compute_tasks, create_task, sum_pairwise
from daskgen.kernels.packed import pack_bits
from daskgen.kernels.sample_counts import count_by_sample
from daskgen.typing import Array


class MaskedCodeCounter:
    """Counts the codes of the samples in a mask, without repacking them."""

    def __init__(self, samples: Array) -> None:
        self.samples, self.size = samples, int(samples.sum())
        self._bits = pack_bits(np.repeat(samples, 2))

    def __call__(self, block: Array) -> Array:
        if self.size < len(self.samples):
            block = (
                block.compress(self.samples, 1) if is_dosage_block(block) else block & self._bits
            )
        return count_codes(block, self.size)


@dataclass(frozen=True)
class SampleCounts:
    """Per-sample counts. Dosages distinguish only called from missing."""

    codes: Array  # samples x 4
    expected_het: Array  # the sum of 2p(1 - p) over its calls

    @property
    def call_rate(self) -> Array:
        return 1 - self.codes[:, 3] / self.codes.sum(axis=1)

    @property
    def inbreeding(self) -> Array:
        return 1 - self.codes[:, 1] / np.where(self.expected_het > 1e-6, self.expected_het, np.nan)


def count_sample_genotypes(source: GenotypeSource) -> SampleCounts:
    matrix = EncodedMatrix(source, Coding(), get_current_workers())
    tasks = [
        create_task(
            _count_range_by_sample, source.read_range(variant_range), encoder=matrix.encoder
        )
        for variant_range in matrix.split_ranges(2)
    ]
    sums = compute_tasks([sum_pairwise(tasks)], "Counting", matrix.limit_workers(3))[0]
    return SampleCounts(sums[:, :4].astype(np.int64), sums[:, 4])


def _count_range_by_sample(blocks: Iterable[Array], encoder: Encoder) -> Array:
    sums = np.zeros((encoder.n_samples, 5))
    for block in iter_batches(blocks, encoder.batch_rows):
        if is_dosage_block(block):
            n_missing = np.isnan(block).sum(axis=0)
            sums[:, [0, 3]] += np.column_stack([len(block) - n_missing, n_missing])
        else:
            p = np.nan_to_num(compute_alt_frequency(count_codes(block, encoder.n_samples)))
            sums += count_by_sample(block, 2 * p * (1 - p), encoder.n_samples)
    return sums
