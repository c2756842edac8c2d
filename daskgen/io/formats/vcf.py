"""Read the records in a span of a VCF file."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from daskgen.batching import ceil_div
from daskgen.errors import InvalidInputError
from daskgen.io.calls import CallPlanes
from daskgen.io.formats.base import GenotypeInput, ReadOptions
from daskgen.io.formats.vcf_fields import FieldReader
from daskgen.io.formats.vcf_header import read_header
from daskgen.io.formats.vcf_text import CorruptTextError, TextSpan
from daskgen.io.location import Location
from daskgen.io.records import VariantRecords
from daskgen.kernels import vcf_parser
from daskgen.kernels.packed import count_words

if TYPE_CHECKING:
    from daskgen.io.formats.bcf import BcfSpan

MAX_PLOIDY = 64
_PLANE_BYTES = 1 << 21
_DOSAGE_BYTES = 1 << 22
_MAX_ROWS = 1 << 16

_ERROR_MESSAGES = {
    vcf_parser.INVALID_COLUMNS: "one of the eight tab-separated fixed columns is empty or missing",
    vcf_parser.INVALID_POSITION: f"POS is not an integer from 0 to {vcf_parser.MAX_POSITION:,}",
    vcf_parser.INVALID_ALLELES: (
        f"REF must be one allele, and ALT a list of fewer than {vcf_parser.MAX_ALLELES:,}"
    ),
    vcf_parser.INVALID_QUALITY: "QUAL is not a number",
    vcf_parser.INVALID_FORMAT: "FORMAT has an empty key, or GT is not its first key",
    vcf_parser.INVALID_GENOTYPE: "{call} is not a genotype",
    vcf_parser.INVALID_ALLELE_INDEX: "{call} names an allele that ALT does not list",
    vcf_parser.INVALID_DOSAGE: "{call} has a DS that is not a number",
    vcf_parser.TOO_FEW_SAMPLES: "it ends after {sample:,} of {n_samples:,} samples (truncated?)",
    vcf_parser.TOO_MANY_SAMPLES: "it has more columns than the header's {n_samples:,} samples",
    vcf_parser.UNEXPECTED_HEADER: "unexpected header line; pass concatenated files separately",
    vcf_parser.NEEDS_PLOIDY: f"{{call}} has more than {MAX_PLOIDY} alleles",
}


class _ParserBuffers:
    """The parser's output arrays. Each instance is filled once."""

    def __init__(
        self, n_samples: int, ploidy: int, has_dosages: bool, capacity_factor: int, n_fields: int
    ) -> None:
        self.n_samples, self.ploidy = n_samples, ploidy
        row_words = ceil_div(n_samples * ploidy, 64)
        max_rows = min(_PLANE_BYTES // max(8 * row_words, 1), _MAX_ROWS) // (1 + 8 * n_fields) + 1
        dosage_rows = capacity_factor * (_DOSAGE_BYTES // (4 * n_samples) + 1) if has_dosages else 0
        max_rows = min(max_rows, dosage_rows or max_rows)
        self.low, self.negative = np.zeros((2, max_rows, row_words), np.int64)
        self.phased = np.zeros((max_rows, 4 * count_words(n_samples)), np.uint8)
        self.heaps = tuple(np.empty((3, capacity_factor << 21), np.uint8))
        self.numbers = np.empty((max_rows, vcf_parser.N_NUMBERS), np.int32)
        self.quality = np.empty(max_rows, np.float32)
        self.high = np.empty((n_samples * ploidy + (1 << 20), 3), np.int32)
        self.dosages = np.full((dosage_rows, n_samples), np.nan, np.float32)
        self.state = np.zeros(vcf_parser.N_STATE, np.int64)

    def parse(self, text: bytearray, start: int, stop: int) -> tuple[int, int]:
        planes = (self.low.view(np.uint8), self.negative.view(np.uint8), self.phased)
        outputs = (self.heaps, self.numbers, self.quality, self.high, self.dosages)
        inputs = (np.frombuffer(text, np.uint8), start, stop, self.n_samples, self.ploidy)
        return vcf_parser.parse_records(
            *inputs, planes, *outputs, np.empty(10, np.int64), self.state
        )

    def to_records(self) -> VariantRecords:
        state = self.state.tolist()
        n_rows = state[vcf_parser.ROWS]
        sizes = (
            state[vcf_parser.ID_BYTES],
            state[vcf_parser.ALLELE_BYTES],
            state[vcf_parser.LABEL_BYTES],
        )
        ids, alleles, labels = (
            heap[:size].tobytes() for heap, size in zip(self.heaps, sizes, strict=True)
        )
        position, length, n_alleles, is_new_label = self.numbers[:n_rows].T.copy()
        for lines, line_positions in (
            (ids, position),
            (alleles, position),
            (labels, position[is_new_label > 0]),
        ):
            try:
                lines.decode()
            except UnicodeDecodeError as error:
                record_position = line_positions[lines.count(b"\n", 0, error.start)]
                raise CorruptTextError(
                    f"the record at position {record_position} is not UTF-8 text"
                ) from None
        label_indices: dict[str, int] = {}
        label_codes = [
            label_indices.setdefault(line, len(label_indices))
            for line in labels.decode().split("\n")[:-1]
        ]
        high = self.high[: state[vcf_parser.HIGH]]
        n_phased = state[vcf_parser.PHASED_CALLS]
        calls = CallPlanes(
            self.n_samples,
            self.ploidy,
            self.low[:n_rows],
            self.negative[:n_rows] if state[vcf_parser.ANY_NEGATIVE] else None,
            self.phased[:n_rows] if 0 < n_phased < n_rows * self.n_samples else n_phased > 0,
            high[high[:, 0] < n_rows],  # exclude a partially parsed record
        )
        return VariantRecords(
            calls,
            labels=[line.partition("\t")[::2] for line in label_indices],
            label=np.array(label_codes, np.int32)[np.cumsum(is_new_label) - 1],
            position=position,
            length=length,
            quality=self.quality[:n_rows],
            n_alleles=n_alleles,
            ids=ids,
            alleles=alleles,
            dosages=self.dosages[: state[vcf_parser.DOSAGE_ROWS]] if len(self.dosages) else None,
            max_ploidy=state[vcf_parser.MAX_PLOIDY],
        )


@dataclass(frozen=True)
class VcfPartition:
    """A callable that yields the records of a span, with samples in the store's order."""

    span: TextSpan | BcfSpan
    n_samples: int
    header_bytes: int
    request: ReadOptions

    def __call__(self) -> Iterator[VariantRecords]:
        for records in self._iter_records():
            yield records.reorder_samples(self.request.sample_order)

    def _iter_records(self) -> Iterator[VariantRecords]:
        reader = self.span.open_lines()
        n_fields = len(self.request.fields)
        field_reader = FieldReader(self.request.fields, self.n_samples, self.request.split)
        skip_bytes = 0 if self.span.start else self.header_bytes
        ploidy, has_dosages, capacity_factor = 2, False, 1
        buffers = _ParserBuffers(self.n_samples, ploidy, has_dosages, capacity_factor, n_fields)
        context = f"after byte {self.span.start:,}"
        try:
            for text, start, stop in reader:
                start, skip_bytes = start + skip_bytes, max(skip_bytes - (stop - start), 0)
                while start < stop:
                    batch_start, (status, start) = start, buffers.parse(text, start, stop)
                    if n_fields:
                        field_reader.add_lines(bytes(text[batch_start:start]))
                    if status == vcf_parser.DONE:
                        last_line_start = text.rfind(b"\n", 0, stop - 1) + 1
                        last_line = text[last_line_start : min(stop, last_line_start + 200)]
                        context = f"after record {_format_record_name(last_line)}"
                        if reader.is_unterminated and not self._is_complete_line(
                            text[last_line_start : stop - 1]
                        ):
                            raise CorruptTextError(
                                "the last line has no newline, so the file may be truncated"
                            )
                        break
                    if status == vcf_parser.NEEDS_PLOIDY and ploidy < MAX_PLOIDY:
                        ploidy += 1
                    elif status == vcf_parser.NEEDS_DOSAGES:
                        has_dosages = True
                    elif status != vcf_parser.BUFFER_FULL:
                        raise self._make_error(
                            status, text, start, int(buffers.state[vcf_parser.SAMPLE])
                        )
                    if buffers.state[vcf_parser.ROWS]:
                        yield replace(buffers.to_records(), fields=field_reader.pop_arrays())
                    elif status == vcf_parser.BUFFER_FULL:  # a single record exceeds the buffers
                        capacity_factor *= 2
                    buffers = _ParserBuffers(
                        self.n_samples, ploidy, has_dosages, capacity_factor, n_fields
                    )
            if buffers.state[vcf_parser.ROWS]:
                yield replace(buffers.to_records(), fields=field_reader.pop_arrays())
        except CorruptTextError as error:
            raise InvalidInputError(f"{self.span.file}, {context}: {error}.") from None

    def _is_complete_line(self, line: bytearray) -> bool:
        """Return whether an unterminated last line cannot be truncated inside its last call."""
        columns = bytes(line).split(b"\t")
        if self.n_samples == 0 or not line.strip() or line.endswith((b"\r", b"\t")):
            return True
        if not {b"GT", b"DS"} & set(columns[8].split(b":")):  # then no call is stored
            return True
        diploid_match = re.match(rb"[\d.]+[/|][\d.]+", columns[-1])
        return bool(diploid_match) and columns[-1].count(b":") == columns[8].count(b":")

    def _make_error(
        self, status: int, text: bytearray, start: int, sample: int
    ) -> InvalidInputError:
        line = text[start : text.index(b"\n", start)]
        column = b"".join(line.split(b"\t")[9 + sample :][:1])[:40].decode(errors="replace")
        call = f"{column!r}, in sample column {sample + 1:,},"
        message = _ERROR_MESSAGES[status].format(call=call, sample=sample, n_samples=self.n_samples)
        return InvalidInputError(
            f"{self.span.file}, record {_format_record_name(line[:200])}: {message}."
        )


def open_vcf(file: Location) -> GenotypeInput:
    file_span = TextSpan.from_file(file)
    header, header_bytes, header_stop = read_header(file_span)
    n_samples = len(header.samples)

    def make_partitions(request: ReadOptions) -> list[VcfPartition]:
        spans = file_span.split(header_stop, request.span_bytes)
        partitions = [VcfPartition(span, n_samples, header_bytes, request) for span in spans]
        if file_span.is_missing_eof_marker():  # fail now, and name the last record
            deque(partitions[-1](), maxlen=0)
        return partitions

    return GenotypeInput([file], header, make_partitions)


def _format_record_name(line: bytearray) -> str:
    """Return a record's CHROM:POS, escaped for printing."""
    return repr(b":".join(line.split()[:2])[:80].decode(errors="replace"))[1:-1]
