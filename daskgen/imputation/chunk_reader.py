"""Tasks that gather arbitrary rows of a Dataset's calls or labels, decoding each chunk once."""

from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.delayed import Delayed

from daskgen.batching import iter_slices
from daskgen.dataset.labels import load_array, to_string_array
from daskgen.dataset.stored_calls import PHASE_VARIABLE, make_call_readers
from daskgen.engine.tasks import create_task
from daskgen.io.calls import CallPlanes
from daskgen.io.store.call_reader import CallChunkReader
from daskgen.io.store.packing import concatenate_samples
from daskgen.kernels.packed import count_words
from daskgen.typing import Array

LOW_PLANE, NEGATIVE_PLANE, PHASED_PLANE = range(3)  # the first two as in `CallPlanes`
ID_COLUMN, ALLELES_COLUMN, LENGTH_COLUMN, QUALITY_COLUMN, FILTER_COLUMN = range(5)
_NUMPY_CHUNK_VALUES = 1 << 24
_BLOCK_CALLS = 1 << 18  # stays in cache
_BIT_INTERLEAVE_TABLE = ((np.arange(256)[:, None] >> np.arange(8) & 1) @ 4 ** np.arange(8)).astype(
    "<u2"
)


class ChunkRowReader:
    """A row reader for arrays over variants. `convert` combines them into one array per chunk."""

    def __init__(self, arrays: Sequence[Any], convert: Callable[..., Array], **constants: Any):
        first = arrays[0]
        rows = _NUMPY_CHUNK_VALUES * len(first) // first.size + 1
        grid = first.chunks if isinstance(first, da.Array) else (rows, -1)
        grid = grid[: 2 if first.ndim == 3 else 1]
        dask_arrays = [_as_dask_array(array, (*grid, -1, -1)[: array.ndim]) for array in arrays]
        self.reading_bytes = 2 * sum(int(np.prod(a.chunksize)) * a.itemsize for a in dask_arrays)
        self._starts = np.cumsum([0, *dask_arrays[0].chunks[0]])
        self._widths = dask_arrays[0].chunks[1] if first.ndim == 3 else ()
        self._chunks = np.dstack([a.to_delayed().reshape(a.numblocks[0], -1) for a in dask_arrays])
        self._convert, self._constants = convert, constants
        self._blocks: dict[int, Delayed] = {}

    def _get_block_task(self, row: int) -> Delayed:
        if row not in self._blocks:
            parts = [
                create_task(self._convert, *inputs, **self._constants)
                for inputs in self._chunks[row]
            ]
            self._blocks[row] = (
                create_task(_join_planes, parts, widths=self._widths)
                if len(parts) > 1
                else parts[0]
            )
        return self._blocks[row]

    def take_rows(self, rows: Array) -> Delayed | None:
        """Return a task that gathers `rows` in the given order, or None if `rows` is empty."""
        if len(rows) == 0:
            return None
        chunks, block = np.unique(
            np.searchsorted(self._starts, rows, side="right") - 1, return_inverse=True
        )
        row_offsets = (rows - self._starts[chunks][block]).astype(np.int32)
        blocks = [self._get_block_task(chunk) for chunk in chunks.tolist()]
        return create_task(
            _gather_rows, blocks, block=block.astype(np.int32), row_offsets=row_offsets
        )


class _StoredPlaneReader(ChunkRowReader):
    """A reader that decodes bit planes directly from a store's chunks."""

    def __init__(self, arrays: Sequence[Any], stored: list[CallChunkReader]):
        super().__init__(arrays, _pack_planes)
        self._stored = stored

    def _get_block_task(self, row: int) -> Delayed:
        if row not in self._blocks:
            self._blocks[row] = create_task(_read_stored_planes, read=self._stored[row])
        return self._blocks[row]


def _as_dask_array(array: Any, chunks: tuple[Any, ...]) -> da.Array:
    if isinstance(array, da.Array):
        return array.rechunk(chunks, method="tasks")
    return da.from_array(np.asarray(array), chunks, name=False)


def _gather_rows(blocks: list[Array], block: Array, row_offsets: Array) -> Array:
    out = np.empty((len(block), *blocks[0].shape[1:]), blocks[0].dtype)
    for i, values in enumerate(blocks):
        out[block == i] = values[row_offsets[block == i]]
    return out


def open_call_planes(ds: xr.Dataset, *, phase: bool) -> ChunkRowReader:
    """Return a reader of (variants, planes, words) arrays, with two bits per sample and plane."""
    names = ["call_genotype", *[PHASE_VARIABLE] * (phase and PHASE_VARIABLE in ds)]
    arrays, stored = [ds[name].data for name in names], make_call_readers(ds[names])
    return _StoredPlaneReader(arrays, stored) if stored else ChunkRowReader(arrays, _pack_planes)


def _pack_planes(alleles: Array, phased: Array | None = None) -> Array:
    parts = (
        CallPlanes.from_alleles(alleles[rows], phased is not None and phased[rows])
        for rows in iter_slices(len(alleles), _BLOCK_CALLS // alleles.shape[1] + 1)
    )
    return np.concatenate(
        [_stack_planes(calls.rearrange(2), phased is not None) for calls in parts]
    )


def _read_stored_planes(read: CallChunkReader) -> Array:
    return _stack_planes(read(), read.phased is not None)


def _stack_planes(calls: CallPlanes, has_phase: bool) -> Array:
    planes = np.zeros((len(calls), 2 + has_phase, count_words(calls.n_samples)), np.int64)
    planes[:, LOW_PLANE] = calls.low
    if calls.negative is not None:
        planes[:, NEGATIVE_PLANE] = calls.negative
    if calls.phased is not False:
        planes[:, PHASED_PLANE] = _BIT_INTERLEAVE_TABLE.take(calls.to_phase_plane()).view(np.int64)
    return planes


def _join_planes(parts: list[Array], widths: Sequence[int]) -> Array:
    joined = concatenate_samples([part.reshape(-1, part.shape[2]) for part in parts], widths)
    return joined.reshape(*parts[0].shape[:2], -1)


def open_site_labels(ds: xr.Dataset, *, filters: bool) -> ChunkRowReader:
    """Return a reader of (variants, columns) labels, with QUAL and FILTER only if `filters`."""
    candidate_names = ["allele", "id", "length", *["quality", "filter"] * filters]
    names = [name for name in candidate_names if f"variant_{name}" in ds]
    filter_ids = to_string_array(load_array(ds["filter_id"].data)) if "filter_id" in ds else None
    arrays = [ds[f"variant_{name}"].data for name in names]
    return ChunkRowReader(arrays, _convert_labels, names=names, filter_ids=filter_ids)


def _convert_labels(*arrays: Array, names: list[str], filter_ids: Array | None) -> Array:
    columns = dict(zip(names, arrays, strict=True))
    ref, alt = to_string_array(columns["allele"][:, :2]).T
    out = np.empty((len(ref), 5), object)
    out[:, ID_COLUMN] = to_string_array(columns["id"]) if "id" in columns else "."
    out[:, ALLELES_COLUMN] = np.where(alt == "", ref, ref + "," + alt)
    out[:, LENGTH_COLUMN] = columns["length"] if "length" in columns else list(map(len, ref))
    with np.errstate(invalid="ignore"):  # the stored NaN is signaling
        out[:, QUALITY_COLUMN], out[:, FILTER_COLUMN] = columns.get("quality", np.nan), "."
    if "filter" in columns and filter_ids is not None:
        flag_patterns, pattern_indices = np.unique(columns["filter"], axis=0, return_inverse=True)
        filter_strings = [";".join(filter_ids[flags]) or "." for flags in flag_patterns]
        out[:, FILTER_COLUMN] = np.array(filter_strings, object)[pattern_indices.ravel()]
    return out
