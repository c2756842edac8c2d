"""Sparse lists of the samples that differ from a variant's most common genotype."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from daskgen.engine.blocks import count_codes, is_dosage_block
from daskgen.kernels.packed import MISSING, list_entries
from daskgen.models.glm.base import VariantBatch
from daskgen.typing import Array

_BLOCK_ENTRIES = 1 << 14  # so that their covariates stay in cache
_MAX_CARRIER_FRACTION = 0.25  # above it, all samples are listed
_MIN_RELATIVE_DOSAGE = 0.02  # of a carrier, relative to the variant's largest


@dataclass(frozen=True)
class CarrierList:
    """The entries of consecutive variants, each of which has at least one."""

    sizes: Array  # the number of entries of each variant
    samples: Array
    genotypes: Array  # centered
    differences: Array  # from the most common genotype

    def sum_by_variant(self, values: Array) -> Array:
        """Sum `values`, whose first axis is over the entries."""
        return np.add.reduceat(values, self.sizes.cumsum() - self.sizes)

    def expand(self, values: Array) -> Array:
        """Repeat each variant's element of `values` for its entries."""
        return values.repeat(self.sizes, axis=0)

    def select(self, mask: Array) -> CarrierList:
        """Return the entries of the variants in `mask`."""
        entries = np.flatnonzero(self.expand(mask))
        fields = self.samples, self.genotypes, self.differences
        return CarrierList(self.sizes[mask], *(values[entries] for values in fields))


def iter_carrier_lists(
    variants: VariantBatch, rows: Array, sample_count: int
) -> Iterator[tuple[Array, CarrierList]]:
    """Yield blocks of `rows`, in any order, with their carriers."""
    packed, values = variants.genotypes.packed, variants.genotypes.values[rows]
    counts = count_codes(packed[rows], sample_count)
    modes = counts[:, :MISSING].argmax(axis=1)
    baselines, sizes = values[np.arange(len(rows)), modes], sample_count - counts.max(axis=1)
    is_common = sample_count - counts[:, :MISSING].max(axis=1) > (
        _MAX_CARRIER_FRACTION * sample_count
    )
    is_dense = is_common | is_dosage_block(packed)
    for block in _split_rows(np.flatnonzero(~is_dense), sizes[~is_dense]):
        entries = np.empty(sizes[block].sum(), np.uint32)
        is_inverted = np.ones(len(block), bool)
        list_entries(packed, rows[block], modes[block], is_inverted, sample_count, entries)
        is_called = entries & 3 != MISSING
        indices, entries = block.repeat(sizes[block])[is_called], entries[is_called].astype(np.intp)
        genotypes = values[indices, entries & 3]
        called_sizes = sizes[block] - counts[block, MISSING]
        yield (
            rows[block],
            CarrierList(called_sizes, entries >> 2, genotypes, genotypes - baselines[indices]),
        )
    dense_indices = np.flatnonzero(is_dense)
    for block in _split_rows(dense_indices, np.where(is_common, 1, 0.25)[is_dense] * sample_count):
        genotypes = variants.unpack(rows[block])
        differences = genotypes - baselines[block, None]
        distances = np.abs(differences)
        thresholds = _MIN_RELATIVE_DOSAGE * distances.max(axis=1) * ~is_common[block]
        mask = distances >= thresholds[:, None]
        if is_dosage_block(packed):
            mask &= ~np.isnan(packed[rows[block]]) | is_common[block, None]
        yield (
            rows[block],
            CarrierList(mask.sum(axis=1), mask.nonzero()[1], genotypes[mask], differences[mask]),
        )


def _split_rows(rows: Array, sizes: Array) -> list[Array]:
    """Split `rows` into blocks whose `sizes` total about `_BLOCK_ENTRIES`."""
    edges = np.flatnonzero(np.diff(sizes.cumsum() // _BLOCK_ENTRIES)) + 1
    return np.split(rows, edges) if len(rows) else []
