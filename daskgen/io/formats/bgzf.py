"""BGZF compression, the blocked gzip of `bgzip`. Compressed segments can be concatenated."""

import struct

import deflate
from isal import isal_zlib

BLOCK_BYTES = 65_280
OUTPUT_SUFFIXES = (".tbi", ".csi", "")  # replacing a file removes its stale indexes
DEFAULT_LEVEL = 6
FASTEST_LEVEL = -1  # ISA-L: on genotypes, 2.5 times the speed of level 2 and up to a third larger
_MAX_BLOCK_BYTES = 1 << 16
_BLOCK_HEADER = bytes.fromhex("1f8b08040000000000ff060042430200")
_FRAME_BYTES = len(_BLOCK_HEADER) + 10  # with the block's size, checksum and text length
END_OF_FILE = _BLOCK_HEADER + bytes.fromhex("1b0003000000000000000000")


def compress_bgzf(text: bytes, level: int = DEFAULT_LEVEL) -> bytes:
    """Return `text` as BGZF blocks. A file is any number of blocks followed by `END_OF_FILE`."""
    view = memoryview(text)
    return b"".join(
        _compress_block(view[offset : offset + BLOCK_BYTES], level)
        for offset in range(0, len(text), BLOCK_BYTES)
    )


def _compress_block(text: memoryview, level: int) -> bytes:
    body = isal_zlib.compress(text, 1, wbits=-15) if level == FASTEST_LEVEL else b""
    if not 0 < len(body) <= _MAX_BLOCK_BYTES - _FRAME_BYTES:  # ISA-L may expand random data
        body = bytes(deflate.deflate_compress(text, max(level, 0)))
    size = struct.pack("<H", len(body) + _FRAME_BYTES - 1)
    return _BLOCK_HEADER + size + body + struct.pack("<II", deflate.crc32(text), len(text))
