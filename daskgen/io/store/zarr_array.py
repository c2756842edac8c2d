"""Zarr format 2 arrays and groups, read and written one chunk at a time.

Calling the codecs directly is 1.2 to 3 times faster per chunk than the `zarr` package, and
makes a missing or corrupt chunk an error.
"""

import itertools
import json
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import deflate
import numcodecs
import numpy as np
from numcodecs.compat import ensure_ndarray

from daskgen.batching import ceil_div
from daskgen.errors import DaskgenError
from daskgen.io.location import Location, MissingFileError
from daskgen.io.store.bounded_codecs import decode_bounded
from daskgen.typing import Array

# Every frame that we write carries a checksum, which any Zstandard reader verifies.
ZSTD = numcodecs.Zstd(level=1, checksum=True)
_ZSTD_CONFIG = {"id": "zstd", "level": 1}
# The cache encoding is 1.5 times larger and four times faster to read.
CACHE_ENCODING = {"filters": [{"id": "lz4", "acceleration": 1}], "compressor": {"id": "crc32"}}
_PROBE_BYTES = 1 << 16
_MAX_ACCELERATION = 1 << 16  # LZ4 acceleration for nearly incompressible data
_STRING_CODEC = numcodecs.VLenUTF8()


class _Crc32(numcodecs.CRC32):  # type: ignore[misc]
    checksum = staticmethod(deflate.crc32)  # ten times zlib's speed


def _encode_cache_chunk(values: Array) -> bytes:
    probe = values[:: values.nbytes // _PROBE_BYTES + 1].copy()
    is_dense = len(numcodecs.LZ4().encode(probe)) > 0.85 * probe.nbytes
    return (
        _Crc32()
        .encode(numcodecs.LZ4(_MAX_ACCELERATION if is_dense else 1).encode(values))
        .tobytes()
    )


class CorruptChunkError(DaskgenError):
    """A chunk is missing or cannot be decoded."""


@contextmanager
def _translate_chunk_errors(file: Location) -> Iterator[None]:
    hint = "Restore it from a copy, or recreate the store."
    try:
        yield
    except MissingFileError:
        raise CorruptChunkError(f"The chunk {file} is missing. {hint}") from None
    except (RuntimeError, ValueError, TypeError, struct.error) as error:
        raise CorruptChunkError(f"The chunk {file} is corrupt ({error}). {hint}") from None


@dataclass(frozen=True)
class ZarrArray:
    """An array's directory and metadata. Indexing it reads its chunks."""

    directory: Location
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: np.dtype[Any]
    encoding: Mapping[str, Any] = field(default_factory=dict)  # entries of .zarray
    attrs: Mapping[str, Any] = field(default_factory=dict)
    is_complete: bool = True  # other writers omit chunks that hold only the fill value
    guard: Callable[[], None] | None = None  # raises if the store has changed

    @classmethod
    def open(cls, directory: Location) -> ZarrArray:
        meta, attrs = read_json(directory / ".zarray"), read_json(directory / ".zattrs")
        try:
            dims, dtype = tuple(attrs.pop("_ARRAY_DIMENSIONS")), np.dtype(meta["dtype"])
            shape, chunks = tuple(meta["shape"]), tuple(meta["chunks"])
        except (KeyError, TypeError) as error:
            raise DaskgenError(
                f"{directory} is not an array of VCF Zarr: it lacks {error}."
            ) from None
        if attrs.pop("dtype", None) == "bool":  # xarray stores booleans as int8
            dtype = np.dtype(bool)
        return cls(directory, dims, shape, chunks, dtype, meta, attrs)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of chunks along each axis."""
        return tuple(
            ceil_div(size, chunk) for size, chunk in zip(self.shape, self.chunks, strict=True)
        )

    @property
    def n_chunks(self) -> int:
        return math.prod(self.grid)

    def get_metadata(self) -> dict[str, Any]:
        return {
            "zarr_format": 2,
            "shape": self.shape,
            "chunks": self.chunks,
            "dtype": self.dtype.str,
            "compressor": _ZSTD_CONFIG,
            "filters": [_STRING_CODEC.get_config()] if self.dtype.hasobject else None,
            "fill_value": None,
            "order": "C",
            "dimension_separator": ".",
            **self.encoding,
        }

    def get_chunk_file(self, index: tuple[int, ...]) -> Location:
        separator = self.encoding.get("dimension_separator") or "."
        return self.directory / (separator.join(map(str, index)) or "0")

    def write_chunk(self, index: tuple[int, ...], values: Array) -> None:
        self.get_chunk_file(index).write(self.encode_chunk(values))

    def encode_chunk(self, values: Array) -> bytes:
        """Encode `values` as the contents of a chunk file, padding an edge chunk."""
        if values.shape != self.chunks:
            padded = np.full(self.chunks, "" if self.dtype.hasobject else 0, self.dtype)
            padded[tuple(map(slice, values.shape))] = values
            values = padded
        values = np.ascontiguousarray(values, self.dtype)
        if self.encoding == CACHE_ENCODING:
            return _encode_cache_chunk(values)
        raw = _STRING_CODEC.encode(values) if self.dtype.hasobject else values
        return numcodecs.Zstd(self.get_metadata()["compressor"]["level"], checksum=True).encode(raw)

    def write(self, values: Array, first_chunk: int = 0) -> None:
        """Write complete chunks, starting at chunk `first_chunk` of the first axis."""
        chunk_counts = (
            ceil_div(size, chunk) for size, chunk in zip(values.shape, self.chunks, strict=True)
        )
        for index in itertools.product(*map(range, chunk_counts)):
            slices = tuple(
                slice(i * chunk_size, (i + 1) * chunk_size)
                for i, chunk_size in zip(index, self.chunks, strict=True)
            )
            self.write_chunk((first_chunk + index[0], *index[1:]), values[slices])

    def read_chunk(self, index: tuple[int, ...]) -> Array:
        """Read the chunk at `index`, including any padding."""
        file, meta = self.get_chunk_file(index), self.get_metadata()
        with _translate_chunk_errors(file):
            try:
                data: Any = file.read()
            except MissingFileError:
                if self.is_complete:
                    raise
                if self.dtype.kind in "OSU":
                    return np.full(self.chunks, "", self.dtype)
                return np.full(self.chunks, meta["fill_value"] or 0).astype(self.dtype)
            codecs = [meta["compressor"], *reversed(meta["filters"] or [])]
            for config in filter(None, codecs):
                if config["id"] == "pickle":
                    raise ValueError("pickled chunks are not read")
                if config["id"] == "blosc" and struct.unpack_from("<I", data, 12) != (len(data),):
                    raise ValueError("wrong length")  # Blosc would read past the end
                is_native_encoding = config == CACHE_ENCODING["compressor"]
                codec = _Crc32() if is_native_encoding else numcodecs.get_codec(dict(config))
                data = decode_bounded(codec, data, math.prod(self.chunks) * self.dtype.itemsize)
            flat_values = ensure_ndarray(data).reshape(-1)
            flat_values = flat_values if self.dtype.hasobject else flat_values.view(self.dtype)
            return flat_values.reshape(self.chunks, order=meta["order"])

    @contextmanager
    def _run_guard_after(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self.guard:
                self.guard()

    @property
    def is_native_text(self) -> bool:
        """Whether this is a string array in daskgen's encoding, chunked only on axis 0."""
        meta = self.get_metadata()
        is_native_encoding = (meta["compressor"], meta["filters"]) == (
            _ZSTD_CONFIG,
            [_STRING_CODEC.get_config()],
        )
        return (
            is_native_encoding
            and self.is_complete
            and meta["order"] == "C"
            and self.chunks[1:] == self.shape[1:]
        )

    def read_lines(self, chunks: range) -> bytes:
        """Read `chunks` of an `is_native_text` array as bytes, one line per item."""
        from daskgen.kernels.text import decode_strings

        def decode_lines(_: int, encoded: Array) -> Array | None:
            out = np.empty_like(encoded)
            size = decode_strings(encoded, math.prod(self.chunks), out)
            return None if size < 0 else out[:size]

        return self._concatenate_text(chunks, decode_lines)

    def copy_text(self, source: ZarrArray, chunk: int) -> None:
        """Write `chunk` from `source`, an `is_native_text` array, without decoding the strings."""
        from daskgen.kernels.text import skip_strings

        source_rows, n_columns = source.chunks[0], math.prod(self.shape[1:])
        rows = range(self.shape[0])[chunk * self.chunks[0] :][: self.chunks[0]]

        def slice_items(index: int, encoded: Array) -> Array | None:
            start_row, stop_row = (
                max(rows.start - index * source_rows, 0),
                min(rows.stop - index * source_rows, source_rows),
            )
            start, stop = (
                skip_strings(encoded, 4, row * n_columns) for row in (start_row, stop_row)
            )
            return None if stop < 0 else encoded[start:stop]

        encoded_items = source._concatenate_text(
            range(rows.start // source_rows, ceil_div(rows.stop, source_rows)), slice_items
        )
        item_count = math.prod(self.chunks)
        raw = (
            struct.pack("<I", item_count)
            + encoded_items
            + bytes(4 * (item_count - len(rows) * n_columns))
        )
        self.get_chunk_file((chunk, *(0 for _ in self.shape[1:]))).write(ZSTD.encode(raw))

    def _concatenate_text(
        self, chunks: range, extract: Callable[[int, Array], Array | None]
    ) -> bytes:
        parts = []
        with self._run_guard_after():
            for chunk in chunks:
                file = self.get_chunk_file((chunk, *(0 for _ in self.shape[1:])))
                with _translate_chunk_errors(file):
                    encoded = decode_bounded(ZSTD, file.read(), 0)
                    part = extract(chunk, np.frombuffer(encoded, np.uint8))
                    if part is None:
                        raise ValueError("too few strings")
                parts.append(part.data)
        return b"".join(parts)

    def __getitem__(self, key: Any) -> Array:
        """Read a region selected by integers and slices."""
        key = key if isinstance(key, tuple) else (key,)
        key += (slice(None),) * (self.ndim - len(key))
        selections = [range(size)[part] for size, part in zip(self.shape, key, strict=True)]
        spans = [
            range(selection, selection + 1) if isinstance(selection, int) else selection
            for selection in selections
        ]
        shape = [len(selection) for selection in selections if isinstance(selection, range)]
        if math.prod(shape) == 0:
            return np.empty(shape, self.dtype)
        bounds = [
            (min(axis_range[0], axis_range[-1]), max(axis_range[0], axis_range[-1]) + 1)
            for axis_range in spans
        ]
        steps = tuple(slice(None, None, span.step) for span in spans)
        with self._run_guard_after():
            return self._read_region(bounds)[steps].reshape(shape)

    def _read_region(self, bounds: list[tuple[int, int]]) -> Array:
        def iter_overlaps(low: int, high: int, chunk: int) -> Iterable[tuple[int, slice, slice]]:
            for i in range(low // chunk, (high - 1) // chunk + 1):
                start, stop = max(low, i * chunk), min(high, (i + 1) * chunk)
                yield i, slice(start - i * chunk, stop - i * chunk), slice(start - low, stop - low)

        axes = (
            iter_overlaps(*bound, chunk) for bound, chunk in zip(bounds, self.chunks, strict=True)
        )
        if not bounds:
            return self.read_chunk(())
        region = np.empty([high - low for low, high in bounds], self.dtype)
        for overlap in itertools.product(*axes):
            index, source, target = zip(*overlap, strict=True)
            region[target] = self.read_chunk(index)[source]
        return region


def read_json(file: Location) -> dict[str, Any]:
    """Return the entries of a JSON metadata file, or {} if it does not exist."""
    try:
        return dict(json.loads(file.read()))
    except MissingFileError:
        return {}
    except ValueError, TypeError:
        raise DaskgenError(f"{file} is corrupt: it is not a JSON object.") from None


def write_group(directory: Location, attrs: Mapping[str, Any], arrays: Iterable[ZarrArray]) -> None:
    """Write the metadata of a group and of its arrays, and a consolidated copy."""
    entries: dict[str, Any] = {".zattrs": attrs}
    for array in arrays:
        name = array.directory.url.removeprefix(directory.url + "/")
        entries[f"{name}/.zarray"] = array.get_metadata()
        entries[f"{name}/.zattrs"] = {"_ARRAY_DIMENSIONS": array.dims, **array.attrs}
    entries[".zgroup"] = {"zarr_format": 2}
    consolidated = {"zarr_consolidated_format": 1, "metadata": entries}
    for name, entry in {".zmetadata": consolidated, **entries}.items():
        (directory / name).write(json.dumps(entry, indent=1).encode())


def open_group(directory: Location) -> dict[str, ZarrArray]:
    """Open the arrays that are direct children of the group."""
    names = sorted(name for name in directory.list_names() if not name.startswith("."))
    arrays = (name for name in names if (directory / name / ".zarray").exists())
    return {name: ZarrArray.open(directory / name) for name in arrays}
