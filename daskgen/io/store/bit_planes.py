"""Write and read bit planes as a bit-shuffled Blosc chunk (c-blosc 1's README_CHUNK_FORMAT).

Blosc would first shuffle the bits, but calls are already bit planes, most of them zero. The chunk
is therefore framed here, and Zstandard compresses only the non-constant planes.
"""

import struct
from functools import lru_cache

import numpy as np
import zstandard

from daskgen.io.store.zarr_array import ZSTD
from daskgen.typing import Array

BLOSC_CONFIG = {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 2, "blocksize": 0}
_FLAGS = 0x04 | 0x10 | 4 << 5  # bit shuffle; blocks are not split; Zstandard
_PLANE_BYTES = 1 << 18
_SPARSE_RATIO = 16  # above this compression ratio, repeating the frame saves time
_EMPTY_FRAME = struct.pack("<II", 0x184D2A50, 0)  # Zstandard skips it
_DEFAULT_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, write_checksum=1)
# Dense unphased calls have few matches: a shallow search gives the same size in half the time.
_FAST_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=18, hash_log=10, min_match=7, write_checksum=1
)


@lru_cache(maxsize=16)
def _compress_constant(byte: int, size: int) -> bytes:
    return ZSTD.encode(np.full(size, byte, np.uint8))


class BitPlane:
    """A plane's bytes, or one byte value that fills it. Compressed frames are cached for reuse."""

    def __init__(self, bits: Array | int, *, unphased: bool = False) -> None:
        self.bits, self.unphased = bits, unphased
        self._frames: dict[int, bytes] = {}

    def compress(self, start: int, stop: int, repeat_count: int) -> bytes:
        if isinstance(self.bits, int):
            return _compress_constant(self.bits, (stop - start) * repeat_count)
        if start not in self._frames:
            segment, parameters = self.bits[start:stop], _DEFAULT_PARAMETERS
            if self.unphased and 2 * np.count_nonzero(segment[::64]) > len(segment) // 64:
                parameters = _FAST_PARAMETERS
            encoder = zstandard.ZstdCompressor(compression_params=parameters)
            self._frames[start] = encoder.compress(segment.data)
        frame = self._frames[start]
        if repeat_count == 1 or len(frame) * _SPARSE_RATIO < stop - start:
            return frame * repeat_count
        return ZSTD.encode(np.tile(self.bits[start:stop], repeat_count))


def encode_planes(planes: list[tuple[BitPlane, int]], size: int) -> bytes:
    """Encode a chunk of `8 * size` integers from their bit planes, least significant first.

    Each entry of `planes` is a plane of `size` bytes and its repeat count.
    """
    n_bits = sum(repeat_count for _, repeat_count in planes)
    blocks = []
    for start in range(0, size, _PLANE_BYTES):
        stop = min(start + _PLANE_BYTES, size)
        block = b"".join(
            plane.compress(start, stop, repeat_count) for plane, repeat_count in planes
        )
        if len(block) == n_bits * (stop - start):  # that length would mean "not compressed"
            block += _EMPTY_FRAME
        blocks.append(struct.pack("<I", len(block)) + block)
    starts = np.cumsum([16 + 4 * len(blocks), *map(len, blocks)]).astype("<u4")
    sizes = (n_bits * size, n_bits * min(size, _PLANE_BYTES), starts[-1])
    header = struct.pack("<4B3I", 2, 1, _FLAGS, n_bits // 8, *sizes)
    return b"".join([header, starts[:-1].tobytes(), *blocks])


def decode_planes(data: bytes, size: int) -> Array:
    """Return the lowest and highest bit planes of a chunk of `8 * size` int8 values from -2 to 1.

    Raises ValueError if the chunk has another format or is corrupt.
    """
    block_size = min(size, _PLANE_BYTES)
    block_starts, planes = range(0, size, block_size), np.empty((2, size), np.uint8)
    if data[:16] != struct.pack("<4B3I", 2, 1, _FLAGS, 1, 8 * size, 8 * block_size, len(data)):
        raise ValueError("another header")
    decoder, view = zstandard.ZstdDecompressor(), memoryview(data)
    try:
        for block_start, offset in zip(
            block_starts, struct.unpack_from(f"<{len(block_starts)}I", data, 16), strict=True
        ):
            frames = view[offset + 4 :][: struct.unpack_from("<I", data, offset)[0]]
            byte_count = min(block_size, size - block_start)
            block = decoder.stream_reader(frames, read_across_frames=True).read(8 * byte_count + 1)
            bits = np.frombuffer(block, np.uint8).reshape(8, byte_count)
            if not block.startswith(bits[2:].data.cast("B"), byte_count):
                raise ValueError("higher alleles")
            planes[:, block_start : block_start + byte_count] = bits[::7]
    except (struct.error, zstandard.ZstdError) as error:
        raise ValueError(error) from None
    return planes
