"""Decode a stored chunk, unless it expands beyond what its shape and the memory budget allow."""

import bz2
import gzip
import io
import lzma
import struct
import zlib
from collections.abc import Callable
from compression import zstd
from typing import Any

from numcodecs.compat import ensure_bytes

from daskgen.io.memory_budget import get_max_record_bytes

_UNCHECKED_BYTES = 1 << 24
# The offset of the uint32 that declares the decoded size, and the bytes for each unit of it.
_SIZE_FIELDS = {"blosc": (4, 1), "lz4": (0, 1), "vlen-utf8": (0, 8), "vlen-bytes": (0, 8)}
# Formats whose decoded size is known only after decoding: (data, max_bytes) -> a prefix.
_PREFIX_READERS: dict[str, Callable[[bytes, int], bytes]] = {
    "zstd": lambda data, max_bytes: zstd.ZstdFile(io.BytesIO(data)).read(max_bytes),
    "gzip": lambda data, max_bytes: gzip.GzipFile(fileobj=io.BytesIO(data)).read(max_bytes),
    "bz2": lambda data, max_bytes: bz2.BZ2File(io.BytesIO(data)).read(max_bytes),
    "lzma": lambda data, max_bytes: lzma.LZMADecompressor().decompress(data, max_bytes),
    "zlib": lambda data, max_bytes: zlib.decompressobj().decompress(data, max_bytes),
}


def decode_bounded(codec: Any, data: Any, chunk_bytes: int) -> Any:
    """Return `codec.decode(data)`; raise ValueError if it far exceeds `chunk_bytes`."""

    def check_size(byte_count: int) -> None:
        # The budget is looked up only for text, or a chunk that is corrupt.
        if byte_count > max(2 * chunk_bytes, _UNCHECKED_BYTES) and byte_count > get_max_bytes():
            raise ValueError(
                f"it expands to more than {get_max_bytes():,} bytes; if that is valid, raise "
                "--memory"
            )

    def get_max_bytes() -> int:
        return max(2 * chunk_bytes, _UNCHECKED_BYTES, get_max_record_bytes())

    name = codec.codec_id
    try:
        if name in _SIZE_FIELDS:
            offset, unit_bytes = _SIZE_FIELDS[name]
            check_size(unit_bytes * struct.unpack_from("<I", data, offset)[0])
        elif name == "zstd" and (byte_count := _get_declared_size(data)) is not None:
            check_size(byte_count)
        elif name in _PREFIX_READERS:
            # Only the codec itself verifies that the data is complete.
            check_size(len(_PREFIX_READERS[name](ensure_bytes(data), get_max_bytes() + 1)))
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise ValueError(error) from None
    return codec.decode(data)


def _get_declared_size(data: Any) -> int | None:
    """Return the decoded size of Zstandard data, if it is one frame that declares it."""
    is_one_frame = zstd.get_frame_size(data) == len(data)
    return zstd.get_frame_info(data).decompressed_size if is_one_frame else None
