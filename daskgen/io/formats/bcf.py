"""Read BCF files: htslib converts the records to VCF text for the VCF parser."""

import gzip
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from zlib import error as InflateError

import pysam

from daskgen.errors import InvalidInputError
from daskgen.io.bounded_text import check_header_size
from daskgen.io.formats.base import (
    GenotypeInput,
    ReadOptions,
    require_local_path,
    translate_library_errors,
)
from daskgen.io.formats.vcf import VcfPartition
from daskgen.io.formats.vcf_header import parse_header
from daskgen.io.location import Location, MissingFileError
from daskgen.io.memory_budget import get_max_record_bytes

_BATCH_BYTES = 1 << 19
_PADDING = bytes(256)  # the parser reads ahead


@contextmanager
def _open_variant_file(file: Location) -> Iterator[pysam.VariantFile]:
    pysam.set_verbosity(0)
    with translate_library_errors(file), pysam.VariantFile(require_local_path(file)) as records:
        yield records


def open_bcf(file: Location) -> GenotypeInput:
    _check_declared_header_size(file)
    with _open_variant_file(file) as records:
        *meta_lines, column_line = str(records.header).encode().rstrip(b"\n").split(b"\n")
    header = parse_header(file, meta_lines, column_line)

    def make_partitions(request: ReadOptions) -> list[VcfPartition]:
        edges = pairwise([0, *_find_split_offsets(file, request.span_bytes), None])
        spans = (BcfSpan(file, start or 0, stop) for start, stop in edges)
        return [VcfPartition(span, len(header.samples), 0, request) for span in spans]

    return GenotypeInput([file], header, make_partitions)


def _check_declared_header_size(file: Location) -> None:
    """Raise if the declared header size, which htslib allocates, exceeds the memory budget."""
    with (
        suppress(OSError, EOFError, InflateError, struct.error),
        file.open_read() as compressed,
        gzip.open(compressed) as stream,
    ):
        (byte_count,) = struct.unpack("<5xI", stream.read(9))
        check_header_size(file, byte_count, 0)


def _iter_record_offsets(index: bytes) -> Iterator[int]:
    """Yield the virtual offsets of record starts listed in the CSI `index`."""
    depth, auxiliary_bytes = struct.unpack_from("<ii", index, 8)
    (n_contigs,) = struct.unpack_from("<i", index, 16 + auxiliary_bytes)
    offset = 20 + auxiliary_bytes
    for _ in range(n_contigs):
        (n_bins,), offset = struct.unpack_from("<i", index, offset), offset + 4
        for _ in range(n_bins):
            bin_number, _, n_chunks = struct.unpack_from("<IQI", index, offset)
            # later bins are metadata
            if n_chunks and bin_number <= (8 ** (min(depth, 10) + 1) - 1) // 7:
                yield struct.unpack_from("<Q", index, offset + 16)[0]
            offset += 16 + 16 * n_chunks


def _find_split_offsets(file: Location, span_bytes: int) -> list[int]:
    """Return virtual offsets about `span_bytes` apart, or none if the file has no usable index."""
    split_offsets = set()
    with suppress(
        MissingFileError,
        InvalidInputError,
        OSError,
        EOFError,
        InflateError,
        struct.error,
        StopIteration,
    ):
        with file.with_suffix(".csi").open_read() as compressed, gzip.open(compressed) as index:
            # An index that is truncated at the limit fails to unpack, and so is not used.
            offsets = _iter_record_offsets(index.read(get_max_record_bytes()))
        first_offsets = {
            (virtual_offset >> 16) // span_bytes: virtual_offset
            for virtual_offset in sorted(offsets, reverse=True)
        }
        with _open_variant_file(file) as records:
            for offset in (offset for span_index, offset in first_offsets.items() if span_index):
                records.seek(offset)
                if next(records, None) is not None:  # normalize the offset through `tell`
                    split_offsets.add(records.tell())
        return sorted(split_offsets)
    return []


@dataclass(frozen=True)
class BcfSpan:
    """The records between two virtual offsets.

    `offset` 0 is the first record; `end` None is EOF.
    """

    file: Location
    offset: int
    end: int | None
    is_unterminated = False

    @property
    def start(self) -> int:
        return self.offset >> 16

    def open_lines(self) -> BcfSpan:
        return self

    def __iter__(self) -> Iterator[tuple[bytearray, int, int]]:
        """Yield (buffer, start, stop) for each batch of complete lines, as `LineReader` does."""
        text = bytearray()
        with _open_variant_file(self.file) as records:
            if self.offset:
                records.seek(self.offset)
            for record in records:
                text += str(record).encode()
                if self.end is not None and records.tell() >= self.end:
                    break
                if len(text) > _BATCH_BYTES:
                    yield text + _PADDING, 0, len(text)
                    text.clear()
            if self.end is not None and records.tell() != self.end:
                raise InvalidInputError(f"{self.file}.csi is not this file's index. Remove it.")
        yield text + _PADDING, 0, len(text)
