"""Read a chunk of a store's calls and phase as bit planes, without expanding them to bytes."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from daskgen.batching import ceil_div
from daskgen.io.calls import CallPlanes
from daskgen.io.location import MissingFileError
from daskgen.io.store.bit_planes import BLOSC_CONFIG, decode_planes
from daskgen.io.store.zarr_array import ZarrArray
from daskgen.kernels.packed import SampleSelector, count_words, pack_bits
from daskgen.typing import Array


@dataclass(frozen=True)
class CallChunkReader:
    """A callable that reads a chunk's diploid calls, filtered by optional bit-packed masks."""

    genotypes: ZarrArray
    phased: ZarrArray | None  # same chunks as `genotypes`
    chunk: int
    variant_bits: Array | None
    sample_bits: Array | None

    def __call__(self) -> CallPlanes:
        (n_variants, n_samples, _), chunk_rows = self.genotypes.shape, self.genotypes.chunks[0]
        span = range(n_variants)[self.chunk * chunk_rows :][:chunk_rows]
        rows = _unpack_mask(self.variant_bits, len(span))
        samples = _unpack_mask(self.sample_bits, n_samples)

        def read_selected(array: ZarrArray) -> Array:
            return array[span.start : span.stop].compress(rows, axis=0).compress(samples, axis=1)

        if (planes := self._read_planes(self.genotypes)) is None:
            calls = CallPlanes.from_alleles(read_selected(self.genotypes), False)
        else:
            subset = SampleSelector(samples)
            low, negative = (
                subset(_to_words(plane[: len(span)][rows], n_samples)) for plane in planes
            )
            calls = CallPlanes(subset.size, 2, low, negative if negative.any() else None, False)
        if self.phased is None:
            return calls
        if (planes := self._read_planes(self.phased)) is None:
            return calls.with_phase(read_selected(self.phased).astype(bool, copy=False))
        if planes[0].min() == 255 or planes[0].max() == 0:
            return replace(calls, phased=bool(planes[0, 0, 0]))
        bits = np.unpackbits(planes[0][: len(span)][rows], 1, n_samples, "little").view(bool)
        return calls.with_phase(bits if samples.all() else bits.compress(samples, axis=1))

    def _read_planes(self, array: ZarrArray) -> Array | None:
        """Return the lowest and sign bits (2 x rows x bytes), or None if those are not enough."""
        meta, (rows, width, *ploidy) = array.get_metadata(), array.chunks
        is_native_encoding = (meta["compressor"], meta["filters"], meta["order"]) == (
            BLOSC_CONFIG,
            None,
            "C",
        )
        if (
            not is_native_encoding
            or array.dtype.kind == "u"
            or width % 8
            or ploidy not in ([], [2])
        ):
            return None
        size = rows * width * (1 + len(ploidy)) // 8
        with suppress(MissingFileError, ValueError):  # the general reader reports any error
            files = (
                array.get_chunk_file((self.chunk, i, 0)[: array.ndim]) for i in range(array.grid[1])
            )
            parts = [decode_planes(file.read(), size).reshape(2, rows, -1) for file in files]
            if array.guard:
                array.guard()
            return np.concatenate(parts, axis=2) if len(parts) > 1 else parts[0]
        return None


def _unpack_mask(bits: Array | None, count: int) -> Array:
    return np.ones(count, bool) if bits is None else np.unpackbits(bits, count=count).view(bool)


def _to_words(plane: Array, n_samples: int) -> Array:
    """Convert rows of bytes to 64-bit words, without the chunk's padding."""
    words = np.zeros((len(plane), count_words(n_samples)), np.int64)
    n_bytes = ceil_div(n_samples, 4)
    words.view(np.uint8)[:, :n_bytes] = plane[:, :n_bytes]
    words[:, -1] &= pack_bits(np.ones(2 * n_samples, bool))[-1]
    return words
