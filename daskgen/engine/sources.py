"""Sources of packed genotypes for tasks: a store's chunks, or any array of calls."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, Protocol

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from daskgen.batching import ceil_div, iter_slices
from daskgen.engine.blocks import BlockSampleSelector
from daskgen.engine.checkpoint import hash_inputs
from daskgen.engine.origins import get_origin, log_fallback
from daskgen.engine.tasks import compute_tasks, create_task
from daskgen.io.store.packing import concatenate_samples, pack_calls, pack_dosages
from daskgen.io.store.reader import GenotypeReader
from daskgen.kernels.packed import count_words
from daskgen.typing import Array

_NUMPY_CHUNK_CALLS = 1 << 24
_SIGNATURES_PER_TASK = 500


class GenotypeSource(Protocol):
    """Variants x samples genotypes."""

    @property
    def n_variants(self) -> int: ...

    @property
    def n_samples(self) -> int: ...

    @property
    def has_dosages(self) -> bool:
        """Whether blocks hold dosages instead of packed calls."""

    @property
    def read_buffer_bytes(self) -> int:
        """The memory needed to read one block."""

    @property
    def is_streaming(self) -> bool:
        """Whether a variant range is read one block at a time, and so may have any length."""

    def read_range(self, variant_range: range) -> Delayed:
        """Create a task for an iterable of the blocks that hold `variant_range`."""

    def compute_fingerprint(self) -> str:
        """Compute a digest that identifies these genotypes."""


@dataclass(frozen=True)
class _StoredRange:
    """Reads its blocks when iterated, so that only this descriptor passes between tasks."""

    reader: GenotypeReader
    rows: range  # indices into the store
    variant_bits: Array | None
    sample_bits: Array | None

    def __iter__(self) -> Iterator[Array]:
        block_rows, rows = self.reader.block_rows, self.rows
        variant_mask = (
            None if self.variant_bits is None else np.unpackbits(self.variant_bits).view(bool)
        )
        blocks: list[tuple[int, Array | slice]] = []
        for block in range(rows.start // block_rows, ceil_div(rows.stop, block_rows)):
            start, stop = (
                max(block * block_rows, rows.start),
                min((block + 1) * block_rows, rows.stop),
            )
            offset = start - block * block_rows
            block_mask = (
                None
                if variant_mask is None
                else variant_mask[start - rows.start : stop - rows.start]
            )
            if block_mask is None or block_mask.all():
                blocks.append((block, slice(offset, offset + stop - start)))
            elif block_mask.any():
                blocks.append((block, offset + np.flatnonzero(block_mask)))
        packed = self.reader.read(blocks)
        if self.sample_bits is None:
            return packed
        sample_mask = np.unpackbits(self.sample_bits, count=self.reader.calls.shape[1]).view(bool)
        return map(BlockSampleSelector(sample_mask), packed)


def compute_block_row_bytes(n_samples: int, has_dosages: bool) -> int:
    return 4 * n_samples if has_dosages else 8 * count_words(n_samples)


def _compose_masks(mask: Array | None, submask: Array | None) -> Array | None:
    if mask is None or submask is None:
        return submask if mask is None else mask
    composed = mask.copy()
    composed[mask] = submask
    return composed


@dataclass(frozen=True, eq=False)
class StoredSource:
    """A store's genotypes, optionally restricted by variant and sample masks."""

    reader: GenotypeReader
    variants: Array | None = None
    samples: Array | None = None
    dosage_reader: GenotypeReader | None = None
    is_streaming = True

    @property
    def has_dosages(self) -> bool:
        return self.reader.has_dosages

    @cached_property
    def _block_offsets(self) -> Array:
        assert self.variants is not None
        block_rows = self.reader.block_rows
        starts = range(0, len(self.variants), block_rows)
        return np.cumsum(
            [0, *(np.count_nonzero(self.variants[start : start + block_rows]) for start in starts)]
        )

    @cached_property
    def _sample_bits(self) -> Array | None:
        return None if self.samples is None else np.packbits(self.samples)

    @property
    def n_variants(self) -> int:
        return self.reader.calls.shape[0] if self.variants is None else int(self._block_offsets[-1])

    @cached_property
    def n_samples(self) -> int:
        return self.reader.calls.shape[1] if self.samples is None else int(self.samples.sum())

    @property
    def read_buffer_bytes(self) -> int:
        reader = self.reader
        block_bytes = reader.block_rows * compute_block_row_bytes(
            reader.calls.shape[1], self.has_dosages
        )
        chunk_bytes = sum(
            int(np.prod(array.chunks)) * array.dtype.itemsize for array in reader.arrays
        )
        return 3 * block_bytes + (0 if reader.cache else 3 * chunk_bytes)

    def select(self, variants: Array | None, samples: Array | None) -> StoredSource:
        return replace(
            self,
            variants=_compose_masks(self.variants, variants),
            samples=_compose_masks(self.samples, samples),
        )

    def _find_store_row(self, row: int) -> int:
        if self.variants is None:
            return row
        block = int(np.searchsorted(self._block_offsets, row, side="right")) - 1
        start = block * self.reader.block_rows
        selected_rows = np.flatnonzero(self.variants[start : start + self.reader.block_rows])
        return start + int(selected_rows[row - self._block_offsets[block]])

    def read_range(self, variant_range: range) -> Delayed:
        start, stop = (
            self._find_store_row(variant_range.start),
            self._find_store_row(variant_range.stop - 1) + 1,
        )
        bits = None if self.variants is None else np.packbits(self.variants[start:stop])
        # The task has no dependencies, so a cluster distributes ranges evenly over its workers.
        return create_task(
            _StoredRange,
            reader=self.reader,
            rows=range(start, stop),
            variant_bits=bits,
            sample_bits=self._sample_bits,
        )

    def compute_fingerprint(self) -> str:
        calls = self.reader.calls
        chunks, step = range(calls.grid[0]), ceil_div(_SIGNATURES_PER_TASK, calls.grid[1])
        tasks = [
            create_task(_hash_chunk_signatures, reader=self.reader, chunks=chunks[batch])
            for batch in iter_slices(len(chunks), step)
        ]
        masks = [
            mask if mask is None else np.packbits(mask) for mask in (self.variants, self.samples)
        ]
        arrays = [(array.directory.url, array.get_metadata()) for array in self.reader.arrays]
        return hash_inputs(arrays, compute_tasks(tasks), masks)


def _hash_chunk_signatures(reader: GenotypeReader, chunks: range) -> str:
    return hash_inputs(reader.read_signatures(chunks))


class ArraySource:
    """Any array of calls, with optional dosages. One task packs each chunk."""

    is_streaming = False

    def __init__(self, calls: Any, dosages: Any = None) -> None:
        self.n_variants, self.n_samples = calls.shape[:2]
        self.has_dosages = dosages is not None
        rows = _NUMPY_CHUNK_CALLS // max(self.n_samples, 1) + 1
        grid = calls.chunks[:2] if isinstance(calls, da.Array) else (rows, -1)
        arrays = [_rechunk_array(array, grid) for array in (calls, dosages) if array is not None]
        self.read_buffer_bytes = 3 * sum(int(np.prod(a.chunksize)) * a.itemsize for a in arrays)
        self._starts, self._widths = np.cumsum([0, *arrays[0].chunks[0]]), arrays[0].chunks[1]
        self._chunks = np.dstack([array.to_delayed() for array in arrays])
        self._blocks: dict[int, Delayed] = {}

    def _get_block_task(self, block: int) -> Delayed:
        if block not in self._blocks:
            pack = pack_dosages if self.has_dosages else pack_calls
            parts = [create_task(pack, *chunks) for chunks in self._chunks[block]]
            self._blocks[block] = create_task(
                concatenate_samples, parts, sample_counts=self._widths
            )
        return self._blocks[block]

    def read_range(self, variant_range: range) -> Delayed:
        first_block = int(np.searchsorted(self._starts, variant_range.start, side="right")) - 1
        blocks = [
            self._get_block_task(i)
            for i in range(first_block, np.searchsorted(self._starts, variant_range.stop))
        ]
        return create_task(
            _slice_blocks,
            blocks,
            start=variant_range.start - self._starts[first_block],
            count=len(variant_range),
        )

    def compute_fingerprint(self) -> str:
        return uuid.uuid4().hex  # an array's name does not track its underlying files


def _rechunk_array(array: Any, grid: tuple[Any, ...]) -> da.Array:
    chunks = (*grid, -1)[: array.ndim]
    if isinstance(array, da.Array):
        return array.rechunk(chunks, method="tasks")
    return da.from_array(np.asarray(array), chunks, name=False)


def _slice_blocks(blocks: list[Array], start: int, count: int) -> list[Array]:
    slices = []
    for block in blocks:
        slices.append(block[start : start + count])
        start, count = 0, count - len(slices[-1])
    return slices


def iter_batches(blocks: Iterable[Array], batch_rows: int) -> Iterator[Array]:
    """Regroup `blocks` into batches of `batch_rows` rows, so that no result depends on chunking."""
    batch, n_filled = None, 0
    for block in blocks:
        while len(block):
            if n_filled == 0 and len(block) >= batch_rows:
                yield block[:batch_rows]
                block = block[batch_rows:]
                continue
            if batch is None:
                batch = np.empty((batch_rows, block.shape[1]), block.dtype)
            count = min(batch_rows - n_filled, len(block))
            batch[n_filled : n_filled + count] = block[:count]
            block, n_filled = block[count:], n_filled + count
            if n_filled == batch_rows:
                yield batch
                batch, n_filled = None, 0
    if batch is not None:
        yield batch[:n_filled]


def resolve_source(calls: Any, dosages: Any = None) -> GenotypeSource:
    """Return the fastest source for the arrays' genotypes that cannot be stale."""
    source = get_origin(calls).source
    if source and dosages is None:
        return source
    if source and source.dosage_reader and get_origin(dosages).source is source:
        return replace(source, reader=source.dosage_reader)
    log_fallback("call_DS" if source else "call_genotype")
    return ArraySource(calls, dosages)


def split_by_label(labels: Array, rows: range) -> list[range]:
    """Split `rows` into ranges wherever `labels` changes."""
    range_labels = labels[rows.start : rows.stop]
    boundaries = rows.start + 1 + np.flatnonzero(range_labels[1:] != range_labels[:-1])
    return [range(*edges) for edges in pairwise([rows.start, *boundaries.tolist(), rows.stop])]


class PatchedSource:
    """`base`, with the variants in the mask `variants` read from `patch`.

    `patch_key` identifies how `patch` was derived from `base`.
    """

    def __init__(
        self, base: GenotypeSource, patch: GenotypeSource, variants: Array, patch_key: Array
    ) -> None:
        self._base, self._patch, self._variants, self._patch_key = base, patch, variants, patch_key
        self._rows = np.flatnonzero(variants)
        self.n_variants, self.n_samples = base.n_variants, base.n_samples
        self.has_dosages, self.is_streaming = (
            base.has_dosages,
            base.is_streaming and patch.is_streaming,
        )
        self.read_buffer_bytes = max(base.read_buffer_bytes, patch.read_buffer_bytes)

    def read_range(self, variant_range: range) -> Delayed:
        return create_task(
            _ChainedBlocks, *map(self._read_segment, split_by_label(self._variants, variant_range))
        )

    def _read_segment(self, rows: range) -> Delayed:
        if not self._variants[rows.start]:
            return self._base.read_range(rows)
        patch_start = int(np.searchsorted(self._rows, rows.start))
        return self._patch.read_range(range(patch_start, patch_start + len(rows)))

    def compute_fingerprint(self) -> str:
        return hash_inputs(self._base.compute_fingerprint(), self._rows, self._patch_key)


class _ChainedBlocks:
    def __init__(self, *iterables: Iterable[Array]) -> None:
        self._iterables = iterables

    def __iter__(self) -> Iterator[Array]:
        return chain.from_iterable(self._iterables)
