"""Read an uncompressed, gzip or BGZF text file in independent spans."""

import gzip
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import deflate
import numpy as np
from isal import igzip, isal_zlib

from daskgen.errors import DaskgenError
from daskgen.io.bounded_text import describe_long_line
from daskgen.io.formats.bgzf import END_OF_FILE
from daskgen.io.location import Location
from daskgen.io.memory_budget import get_max_record_bytes
from daskgen.kernels import inflate

UNCOMPRESSED, GZIP, BGZF = "plain", "gzip", "bgzf"
_BATCH_BYTES = 1 << 19  # text that stays in cache between inflating and parsing
_READ_BYTES = 1 << 22
_PADDING_BYTES = inflate.MAX_BLOCK_BYTES + inflate.PADDING_BYTES


class CorruptTextError(DaskgenError):
    """The text is corrupt or truncated. The caller adds the file and record to the message."""


@dataclass(frozen=True)
class TextSpan:
    """The lines that follow a newline in bytes `start` to `stop` of a file.

    For BGZF, these are the newlines of the blocks that start in that range.
    """

    file: Location
    compression: str
    size: int
    start: int
    stop: int

    @classmethod
    def from_file(cls, file: Location) -> TextSpan:
        size = file.read_signature()[0]
        magic = file.read(0, 16) if size else b""
        if magic[:4] == END_OF_FILE[:4] and magic[12:14] == b"BC":
            return cls(file, BGZF, size, 0, size)
        return cls(file, GZIP if magic[:2] == END_OF_FILE[:2] else UNCOMPRESSED, size, 0, size)

    def open_lines(self) -> LineReader:
        return LineReader(self)

    def is_missing_eof_marker(self) -> bool:
        start = max(self.size - len(END_OF_FILE), 0)
        return self.compression == BGZF and self.file.read(start, self.size) != END_OF_FILE

    def split(self, first_stop: int, span_bytes: int) -> list[TextSpan]:
        """Split a whole-file span every `span_bytes`, with no boundary before `first_stop`."""
        split_offsets = range(max(first_stop, span_bytes), self.size - span_bytes // 4, span_bytes)
        edges = [0, *([] if self.compression == GZIP else split_offsets), self.size]
        return [
            TextSpan(self.file, self.compression, self.size, *bounds) for bounds in pairwise(edges)
        ]


class LineReader:
    """Reads a span's text into a reused buffer, in batches of complete lines."""

    def __init__(self, span: TextSpan) -> None:
        self.span = span
        self.offset = span.start  # file offset consumed so far
        self.is_unterminated = False  # whether the last line had no newline
        self._buffer = bytearray(2 * _BATCH_BYTES + _PADDING_BYTES)
        self._buffered_bytes = 0

    def __iter__(self) -> Iterator[tuple[bytearray, int, int]]:
        """Yield (buffer, start, stop) for each batch of complete lines."""
        fill_buffer = self._inflate_blocks if self.span.compression == BGZF else self._read_stream
        is_skipping, search_start = self.span.start > 0, 0
        for is_past_span in fill_buffer():
            text, start = self._buffer, 0
            if is_skipping and is_past_span:
                return
            if is_skipping:
                start = text.find(b"\n", 0, self._buffered_bytes) + 1
                is_skipping = start == 0
                start = start or self._buffered_bytes
            stop = (text.find if is_past_span else text.rfind)(
                b"\n", search_start, self._buffered_bytes
            ) + 1
            if stop > start:
                yield text, start, stop
                if is_past_span:
                    return
            if start := max(start, stop):
                text[: self._buffered_bytes - start] = text[start : self._buffered_bytes]
            search_start = self._buffered_bytes = self._buffered_bytes - start
            if self._buffered_bytes + _BATCH_BYTES + _PADDING_BYTES > len(text):
                if self._buffered_bytes > (max_line_length := get_max_record_bytes()):
                    raise CorruptTextError(describe_long_line(max_line_length))
                self._buffer = text + bytes(len(text))
        if self._buffered_bytes:
            self.is_unterminated = True
            self._buffer[self._buffered_bytes] = ord("\n")
            yield self._buffer, 0, self._buffered_bytes + 1

    def _read_stream(self) -> Iterator[bool]:
        """Append text to the buffer, yielding whether each read is past the span's end."""
        span = self.span
        with span.file.open_read() as file:
            file.seek(span.start)
            stream = igzip.IGzipFile(fileobj=file) if span.compression == GZIP else file
            while True:
                remaining_bytes = (
                    span.stop - self.offset if span.compression == UNCOMPRESSED else _BATCH_BYTES
                )
                byte_count = (
                    min(remaining_bytes, _BATCH_BYTES) if remaining_bytes > 0 else _BATCH_BYTES
                )
                try:
                    free_space = memoryview(self._buffer)[self._buffered_bytes :][:byte_count]
                    byte_count = stream.readinto(free_space)  # type: ignore[union-attr]
                except EOFError:
                    raise CorruptTextError("the file is truncated") from None
                except gzip.BadGzipFile, isal_zlib.error:  # type: ignore[misc]
                    raise CorruptTextError("the compressed data is corrupt") from None
                if byte_count == 0:
                    return
                self.offset += byte_count
                self._buffered_bytes += byte_count
                yield remaining_bytes <= 0

    def _inflate_blocks(self) -> Iterator[bool]:
        """Append inflated BGZF blocks to the buffer, yielding as `_read_stream` does."""
        span = self.span
        scratch = np.zeros(inflate.SCRATCH_SHAPE, np.int32)
        is_aligned = span.start == 0
        while self.offset < span.size:
            base_offset = self.offset
            read_bytes = (
                min(max(span.stop - base_offset, 0), _READ_BYTES) + 3 * inflate.MAX_BLOCK_BYTES
            )
            raw = span.file.read(base_offset, min(base_offset + read_bytes, span.size))
            data = np.frombuffer(bytearray(raw) + bytes(inflate.PADDING_BYTES), np.uint8)
            block_offset = 0 if is_aligned else inflate.find_block(data, len(raw))
            if block_offset < 0 and base_offset + len(raw) < span.size:
                raise CorruptTextError("the compressed data is corrupt")
            if block_offset < 0:  # the span starts inside the last block
                break
            is_aligned = True
            while True:
                is_past_span = base_offset + block_offset >= span.stop
                previous_offset, buffered_bytes = block_offset, self._buffered_bytes
                text = np.frombuffer(self._buffer, np.uint8)
                stop = block_offset + 1 if is_past_span else span.stop - base_offset
                block_offset, self._buffered_bytes, crc, is_corrupt = inflate.inflate_blocks(
                    data,
                    block_offset,
                    stop,
                    len(raw),
                    text,
                    buffered_bytes,
                    buffered_bytes + _BATCH_BYTES,
                    scratch,
                )
                if deflate.crc32(text[buffered_bytes : self._buffered_bytes]) != crc or (
                    is_corrupt and block_offset == previous_offset
                ):
                    raise CorruptTextError("the compressed data is corrupt")
                self.offset = base_offset + block_offset
                if block_offset == previous_offset:
                    break
                yield is_past_span
            if self.offset == base_offset:
                raise CorruptTextError("the file is truncated")
        if span.is_missing_eof_marker():
            raise CorruptTextError("the file is truncated: it lacks BGZF's end-of-file marker")
