"""Blocks of features for tasks. Indexing one by rows gives a (features, samples) array."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from daskgen.batching import iter_slices
from daskgen.typing import Array

_SLICE_CELLS = 1 << 22
_UNPACKED_CELLS = 1 << 16  # float64 values per step, sized to fit in cache


@dataclass(frozen=True, repr=False)
class GenotypeFeatureBlock:
    """A range of variants, either packed in memory or read on each use."""

    chunks: Iterable[Array]
    shape: tuple[int, int]
    means: Array | None = None  # imputed for missing calls; None for the sample means

    def __len__(self) -> int:
        return self.shape[0]

    def __sizeof__(self) -> int:
        return sum(block.nbytes for block in self.chunks) if isinstance(self.chunks, list) else 0

    def read_packed(self) -> Array:
        blocks = list(self.chunks)
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def load_into_memory(self) -> GenotypeFeatureBlock:
        return replace(self, chunks=[self.read_packed().copy()])  # a view would pin its chunk

    def __getitem__(self, rows: Array | slice) -> Array:
        """Return ALT counts or dosages, with missing calls imputed by the variant's mean."""
        from daskgen.engine.blocks import count_codes, unpack_block
        from daskgen.engine.coding import Coding

        packed, n = self.read_packed()[rows], self.shape[1]
        values = np.nan_to_num(Coding(center=False)(count_codes(packed, n)))
        if self.means is not None:
            values[:] = 0, 1, 2, 0
            values[:, 3] = self.means[rows]
        out = np.empty((len(packed), n), np.float32)
        for batch in iter_slices(len(out), _UNPACKED_CELLS // n + 1):
            out[batch] = unpack_block(packed[batch], values[batch], n)
        return out


@dataclass(frozen=True, repr=False)
class FeatureSelection:
    """A subset of features, identified by block and row."""

    blocks: tuple[Array | GenotypeFeatureBlock, ...]
    block: Array
    row: Array

    def __len__(self) -> int:
        return len(self.row)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.blocks[0].shape[1]

    def __getitem__(self, rows: Array | slice) -> Array:
        block, row = self.block[rows], self.row[rows]
        first, *other_blocks = np.unique(block).tolist()
        values = self.blocks[first][row[block == first]]
        if not other_blocks:
            return values
        out = np.empty((len(row), values.shape[1]), values.dtype)
        out[block == first] = values
        for index in other_blocks:
            out[block == index] = self.blocks[index][row[block == index]]
        return out

    def to_compact_block(self) -> FeatureBlock:
        """Return only these rows, which must ascend, in the smallest form to send between tasks."""
        genotype_blocks = [
            block for block in self.blocks if isinstance(block, GenotypeFeatureBlock)
        ]
        if not genotype_blocks:
            return self[:]
        if not isinstance(genotype_blocks[0].chunks, list):
            return self
        parts = [
            block.read_packed()[self.row[self.block == index]]
            for index, block in enumerate(genotype_blocks)
        ]
        return GenotypeFeatureBlock([np.concatenate(parts)], self.shape)


type FeatureBlock = Array | GenotypeFeatureBlock | FeatureSelection


def iter_block_slices(count: int, item_size: int) -> Iterator[slice]:
    """Split `count` rows or columns of `item_size` values each into slices of bounded size."""
    return iter_slices(count, max(_SLICE_CELLS // item_size, 256))


def iter_centered_blocks(values: Array, means: Array) -> Iterator[Array]:
    """Yield `values` minus the row `means` in float64, one slice of samples at a time."""
    return (
        values[:, part] - means[:, None] for part in iter_block_slices(values.shape[1], len(values))
    )
