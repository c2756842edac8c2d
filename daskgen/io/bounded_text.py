"""Read plain or compressed text within the memory budget, whole or in batches of lines."""

import gzip
import io
from collections.abc import Iterator
from pathlib import Path

from daskgen.errors import DaskgenError
from daskgen.io.location import Location
from daskgen.io.memory_budget import (
    MAX_RECORD_BYTES,
    check_memory,
    get_available_bytes,
    get_machine_memory,
    get_max_record_bytes,
)

_BLOCK_BYTES = 1 << 16
# Peak memory of parsing a table: copies of its text, Python objects, and pandas's tokens.
TEXT_COPY_COUNT, LINE_BYTES, CELL_BYTES = 5, 300, 24
SIZE_HINT = "remove the rows and columns that are not needed"


def read_blocks(path: Path | Location) -> Iterator[bytes]:
    """Yield the file's contents, decompressed if it is gzipped.

    A `Location` may also be a URL, or have the suffix of any compression that fsspec reads.
    """
    location = path if isinstance(path, Location) else Location(str(path))
    try:
        with (
            path.open("rb")
            if isinstance(path, Path)
            else io.BufferedReader(path.fs.open(path.url, "rb", compression="infer"))
        ) as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            while block := stream.read(_BLOCK_BYTES):
                yield block
    except MemoryError:
        raise
    except Exception as error:  # each codec and file system has its own exception types
        cause = location.redact_error(error)
        if isinstance(error, FileNotFoundError):
            cause = "No such file or directory"
        elif location.is_local and not getattr(error, "strerror", None):
            cause = f"the file is corrupt ({cause})"
        raise DaskgenError(f"Cannot read {location}: {cause}.") from None


def count_lines(block: bytes) -> int:
    return block.count(b"\n") or block.count(b"\r")


def _estimate_parsed_bytes(block: bytes, line_bytes: int = LINE_BYTES) -> int:
    cell_count = len(block) - len(block.translate(None, b"\t,; "))
    return TEXT_COPY_COUNT * len(block) + CELL_BYTES * cell_count + line_bytes * count_lines(block)


def read_whole_text(path: Path) -> bytes:
    """Return the file's contents; raise DaskgenError if parsing them would exceed the budget."""
    available_bytes, required_bytes = get_available_bytes(), 0
    max_bytes = max(available_bytes, get_machine_memory())
    blocks = []
    for block in read_blocks(path):
        required_bytes += _estimate_parsed_bytes(block)
        if required_bytes <= available_bytes:
            blocks.append(block)
        elif required_bytes > max_bytes:  # below this, keep counting to name a sufficient budget
            raise DaskgenError(
                f"Reading {path} needs more memory than this machine has; {SIZE_HINT}."
            )
    check_memory(required_bytes, f"Reading {path}", SIZE_HINT)
    return b"".join(blocks)


def read_text_batches(path: Path | Location, batch_bytes: int, line_bytes: int) -> Iterator[bytes]:
    """Yield whole lines, in batches that take about `batch_bytes` of memory to process.

    `line_bytes` is the caller's memory for each line. An empty file has one empty batch.
    """
    blocks: list[bytes] = []
    required_bytes = quote_count = line_length = 0
    max_line_length = get_max_record_bytes()
    for block in read_blocks(path):
        end = block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1
        line_length = len(block) - end if end else line_length + len(block)
        if line_length > max_line_length:
            raise DaskgenError(f"{path}: {describe_long_line(max_line_length)}.")
        if required_bytes > batch_bytes and end:
            # A quoted cell may span lines; an unpaired quotation mark must not prevent the cut.
            is_in_quotes = (quote_count + block.count(b'"', 0, end)) % 2
            if not is_in_quotes or required_bytes > 2 * batch_bytes:
                batch = b"".join([*blocks, block[:end]])
                blocks, block, required_bytes, quote_count = [], block[end:], 0, 0
                yield batch
        blocks.append(block)
        required_bytes += _estimate_parsed_bytes(block, line_bytes)
        quote_count += block.count(b'"')
    batch = b"".join(blocks)
    blocks.clear()
    yield batch


def check_header_size(file: object, byte_count: int, line_count: int) -> None:
    """Raise a DaskgenError if parsing a VCF or PVAR header of this size would exceed the budget."""
    if TEXT_COPY_COUNT * byte_count + 2 * LINE_BYTES * line_count > get_available_bytes():
        raise DaskgenError(
            f"{file}: a header of {byte_count:,} bytes or more exceeds the memory budget. Remove "
            "the ## lines that are not needed, or raise --memory."
        )


def describe_long_line(max_line_length: int) -> str:
    if max_line_length == MAX_RECORD_BYTES:
        return "a line is longer than 1 GiB"
    return (
        f"a line is longer than {max_line_length:,} bytes, the limit under this memory budget. "
        "If the file is valid, raise --memory by 8 times the line's length"
    )
