"""Open a VCF Zarr store and read its genotypes in blocks, from its cache where that is valid."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, product
from typing import Any

import deflate

from daskgen.errors import DaskgenError
from daskgen.io.location import Location, MissingFileError
from daskgen.io.store.layout import (
    CACHE_SIGNATURES,
    DOSAGE_CACHE,
    FORMAT_VERSION,
    PACKED_CACHE,
    SUBGROUP,
)
from daskgen.io.store.packing import concatenate_samples, pack_calls, pack_dosages
from daskgen.io.store.zarr_array import CorruptChunkError, ZarrArray, open_group, read_json
from daskgen.kernels.dosages import dequantize_dosages
from daskgen.typing import Array


@dataclass(frozen=True)
class GenotypeReader:
    """Reads packed calls, or dosages if `arrays` holds call_DS after call_genotype."""

    check_store: Callable[[], None]
    arrays: tuple[ZarrArray, ...]
    cache: ZarrArray | None = None
    signatures: ZarrArray | None = None

    @property
    def calls(self) -> ZarrArray:
        return self.arrays[0]

    @property
    def has_dosages(self) -> bool:
        return len(self.arrays) > 1

    @property
    def block_rows(self) -> int:
        return (self.cache or self.calls).chunks[0]

    def read(self, blocks: Sequence[tuple[int, Array | slice]]) -> Iterator[Array]:
        """Yield the selected rows of each (block index, rows) in the ascending `blocks`."""
        self.check_store()
        blocks_per_chunk = self.calls.chunks[0] // self.block_rows
        for chunk, group in groupby(blocks, lambda block: block[0] // blocks_per_chunk):
            is_cache_valid = self._is_cache_valid(chunk)
            for block, rows in group:
                yield self._read_block(block, rows, is_cache_valid)
        self.check_store()

    def read_signatures(self, chunks: range) -> list[tuple[int, int] | None]:
        """Return the current file signatures of the variant `chunks`; None for a missing file."""
        self.check_store()
        signatures: list[tuple[int, int] | None] = []
        for array in self.arrays:
            for index in product(chunks, *map(range, array.grid[1:])):
                try:
                    signatures.append(array.get_chunk_file(index).read_signature())
                except MissingFileError:
                    signatures.append(None)
        return signatures

    def _is_cache_valid(self, chunk: int) -> bool:
        """Return whether the files of variant `chunk` are unchanged since the cache was written."""
        if self.signatures is None:
            return False
        with suppress(MissingFileError, CorruptChunkError):
            for column, signatures in enumerate(self.signatures[chunk].tolist()):
                for array, (size, version, crc) in zip(self.arrays, signatures, strict=False):
                    file = array.get_chunk_file((chunk, column, 0)[: array.ndim])
                    if (
                        file.read_signature() != (size, version)
                        and deflate.crc32(file.read()) != crc
                    ):
                        return False
            return True
        return False

    def _read_block(self, block: int, rows: Array | slice, is_cache_valid: bool) -> Array:
        (n_variants, n_samples, _), chunk_samples = self.calls.shape, self.calls.chunks[1]
        start = block * self.block_rows
        stop = min(start + self.block_rows, n_variants)
        if is_cache_valid and self.cache:
            with suppress(CorruptChunkError):
                cached_block = self.cache.read_chunk((block, 0))[: stop - start][rows]
                return (
                    dequantize_dosages(cached_block, self.cache.attrs["scale"])
                    if self.has_dosages
                    else cached_block
                )
        pack: Callable[..., Array] = pack_dosages if self.has_dosages else pack_calls
        sample_starts = range(0, n_samples, chunk_samples)
        parts = [
            pack(
                *(
                    array[start:stop, sample_start : sample_start + chunk_samples][rows]
                    for array in self.arrays
                )
            )
            for sample_start in sample_starts
        ]
        return concatenate_samples(
            parts, [min(chunk_samples, n_samples - sample_start) for sample_start in sample_starts]
        )


def get_identity_file(directory: Location) -> Location:
    """Return the file that holds a store's ID and format version."""
    return directory / SUBGROUP / ".zattrs"


def _check_store(directory: Location, store_id: str | None) -> None:
    """Raise if the store was deleted or replaced after it was opened."""
    current_id = read_json(get_identity_file(directory)).get("id")
    if current_id is None and not (directory / ".zgroup").exists():
        raise DaskgenError(
            f"A worker cannot see the store {directory}. It must still exist, on a file system or "
            "object store that every worker shares."
        )
    if current_id != store_id:
        raise DaskgenError(f"{directory} has been replaced since it was opened. Open it again.")


@dataclass(frozen=True)
class ZarrStore:
    """A Zarr group's attributes and arrays."""

    attrs: dict[str, Any]
    arrays: dict[str, ZarrArray]
    genotypes: GenotypeReader | None = None
    dosages: GenotypeReader | None = None

    @classmethod
    def open(cls, directory: Location) -> ZarrStore:
        if not directory.exists():
            raise DaskgenError(
                f"There is no store at {directory}. Create one with `daskgen ingest`."
            )
        if not (directory / ".zgroup").exists():
            raise DaskgenError(
                f"{directory} is not a finished Zarr store. Create one with `daskgen ingest`."
            )
        identity = read_json(get_identity_file(directory))
        if identity.get("format_version", 0) > FORMAT_VERSION:
            raise DaskgenError(f"{directory} was written by a newer daskgen. Upgrade to read it.")
        attrs = read_json(directory / ".zattrs")
        arrays, guard = open_group(directory), partial(_check_store, directory, identity.get("id"))
        for name, array in arrays.items():
            # daskgen writes every chunk; a program that rewrote an array with a fill value may not.
            complete = name in identity.get("arrays", []) and array.encoding["fill_value"] is None
            arrays[name] = replace(array, is_complete=complete, guard=guard)
        calls, dosages = arrays.get("call_genotype"), arrays.get("call_DS")
        if calls is None or calls.dims != ("variants", "samples", "ploidy"):
            return cls(attrs, arrays)

        def make_reader(cache_name: str, *sources: ZarrArray) -> GenotypeReader:
            grids = [[list(source.shape[:2]), list(source.chunks[:2])] for source in sources]
            cache = []
            if all(grid == identity.get("grid") for grid in grids) and calls.shape[2] <= 2:
                with suppress(DaskgenError):
                    cache = [
                        ZarrArray.open(directory / name) for name in (cache_name, CACHE_SIGNATURES)
                    ]
            return GenotypeReader(
                guard, tuple(replace(source_array, guard=None) for source_array in sources), *cache
            )

        if dosages is None or dosages.chunks[0] != calls.chunks[0]:
            return cls(attrs, arrays, make_reader(PACKED_CACHE, calls))
        return cls(
            attrs,
            arrays,
            make_reader(PACKED_CACHE, calls),
            make_reader(DOSAGE_CACHE, calls, dosages),
        )
