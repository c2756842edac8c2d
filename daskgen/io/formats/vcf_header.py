"""Read VCF headers."""

import codecs
import re
from collections.abc import Sequence

from daskgen.errors import DaskgenError
from daskgen.io.bounded_text import check_header_size
from daskgen.io.fields import VcfField
from daskgen.io.formats.base import check_sample_ids
from daskgen.io.formats.vcf_text import CorruptTextError, LineReader, TextSpan
from daskgen.io.location import Location
from daskgen.io.records import GenotypeHeader

FIXED_COLUMNS = ["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO", "FORMAT"]
_ATTRIBUTE = re.compile(r'(?:^<|,)\s*(\w+)=("(?:[^"\\]|\\.)*"|[^,]*?(?=,|>$))')


def read_header(span: TextSpan) -> tuple[GenotypeHeader, int, int]:
    """Return the header, its uncompressed size, and a file offset past its end."""
    file, reader = span.file, LineReader(span)
    lines: list[bytes] = []
    header_bytes = 0
    try:
        for text, start, stop in reader:
            check_header_size(file, header_bytes, len(lines))
            if header_bytes == 0:
                _check_signature(file, bytes(text[start : min(stop, 256)]))
            while start < stop:
                end = text.index(b"\n", start) + 1
                line = bytes(text[start:end]).removeprefix(codecs.BOM_UTF8).rstrip()
                header_bytes, start = header_bytes + end - start, end
                if line.startswith(b"##"):
                    lines.append(line)
                elif line:
                    return parse_header(file, lines, line), header_bytes, reader.offset
    except CorruptTextError as error:
        raise DaskgenError(f"{file}, before its first record: {error}.") from None
    raise DaskgenError(f"{file} {'ends before its #CHROM line' if lines else 'is empty'}.")


def _check_signature(file: Location, prefix: bytes) -> None:
    if not prefix.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"##fileformat=VCFv4"):
        raise DaskgenError(
            f"{file} is not a VCF 4 file: it must start with ##fileformat=VCFv4. The names of "
            "PLINK and BGEN files must end in .bed, .pgen or .bgen."
        )


def parse_header(file: Location, lines: Sequence[bytes], column_line: bytes) -> GenotypeHeader:
    return parse_meta_lines(lines, _parse_sample_ids(file, column_line))


def parse_meta_lines(lines: Sequence[bytes], samples: tuple[str, ...]) -> GenotypeHeader:
    contigs: dict[str, int | None] = {}
    filters: dict[str, str] = {}
    meta, fields = [], []
    for line in lines:
        key, _, value = line[2:].decode(errors="replace").partition("=")
        if key not in ("contig", "FILTER", "INFO", "FORMAT"):
            meta.append((key, value))
            continue
        attributes = {name: text.strip('"') for name, text in _ATTRIBUTE.findall(value)}
        if key == "contig" and "ID" in attributes:
            length = attributes.get("length", "")
            contigs[attributes["ID"]] = (
                int(length) if length.isdecimal() and len(length) < 19 else None
            )
        elif key == "FILTER" and "ID" in attributes:
            filters[attributes["ID"]] = attributes.get("Description", "")
        elif "ID" in attributes:
            number_and_type = attributes.get("Number", "."), attributes.get("Type", "String")
            fields.append(
                VcfField(key, attributes["ID"], *number_and_type, attributes.get("Description", ""))
            )
    return GenotypeHeader(samples, contigs, filters, tuple(meta), fields=tuple(fields))


def _parse_sample_ids(file: Location, column_line: bytes) -> tuple[str, ...]:
    try:
        columns = column_line.decode().split("\t")
    except UnicodeDecodeError:
        raise DaskgenError(f"{file}: the #CHROM line is not UTF-8 text.") from None
    if len(columns) < 8 or columns[:9] != FIXED_COLUMNS[: len(columns)]:
        raise DaskgenError(
            f"{file}: the ## lines must be followed by {' '.join(FIXED_COLUMNS)} and the sample "
            f"IDs, separated by tabs; got {' '.join(columns)[:80]!r}."
        )
    samples = tuple(map(str.strip, columns[9:]))  # as the table readers strip their cells
    check_sample_ids(file, samples, ", for example with `bcftools reheader`")
    return samples
