"""Read samples (.fam, .psam, Oxford .sample) and variants (.bim, .pvar, .pvar.zst)."""

import codecs
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from io import Reader
from typing import IO

import numpy as np

from daskgen.errors import DaskgenError, InvalidInputError
from daskgen.io.bounded_text import check_header_size, describe_long_line
from daskgen.io.fields import VcfField
from daskgen.io.formats.base import check_sample_ids
from daskgen.io.formats.vcf_fields import FieldReader
from daskgen.io.formats.vcf_header import parse_meta_lines
from daskgen.io.formats.vcf_text import CorruptTextError
from daskgen.io.location import Location
from daskgen.io.memory_budget import get_max_record_bytes
from daskgen.io.records import GenotypeHeader, VariantRecords, find_line_starts
from daskgen.io.store.zarr_array import ZSTD
from daskgen.io.tables.cell_escapes import join_family_ids
from daskgen.kernels.vcf_parser import MAX_POSITION
from daskgen.typing import Array

_FAM_COLUMNS = ["FID", "IID", "PAT", "MAT", "SEX"]
_BLOCK_BYTES = 1 << 22
_BIM_COLUMNS = ("CHROM", "ID", "CM", "POS", "ALT", "REF")
_MISSING_ALLELES = (b"0", b".")
_SEX_CODES = {"1": 1, "m": 1, "male": 1, "2": 2, "f": 2, "female": 2}


def _read_sample_rows(file: Location) -> list[list[str]]:
    try:
        text = file.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise DaskgenError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    rows = [line.split() for line in text.splitlines() if not line.startswith("##")]
    if not (rows := [row for row in rows if row]):
        raise DaskgenError(f"{file} lists no samples.")
    return rows


def _to_columns(
    file: Location, names: list[str], rows: list[list[str]]
) -> dict[str, Sequence[str]]:
    if not rows:
        raise DaskgenError(f"{file} lists no samples.")
    n_columns = max(len(names), len(rows[0]))
    for sample_number, row in enumerate(rows, 1):
        if len(row) != n_columns:
            raise DaskgenError(
                f"{file}: sample {sample_number:,} has {len(row)} columns; expected {n_columns}. "
                "Cells are separated by spaces or tabs, and cannot contain them."
            )
    return dict(zip((name.upper() for name in names), zip(*rows, strict=True), strict=False))


def _build_header(
    file: Location, ids: Sequence[str], families: Sequence[str] | None, sexes: Sequence[str] | None
) -> GenotypeHeader:
    if families and len(set(ids)) < len(ids):
        ids = join_family_ids(families, ids)
    check_sample_ids(file, ids)
    sex_codes = tuple(_SEX_CODES.get(sex.lower(), 0) for sex in sexes or ())
    return GenotypeHeader(tuple(ids), {}, families=tuple(families or ()), sexes=sex_codes)


def read_plink_samples(file: Location) -> GenotypeHeader:
    """Read a .fam or .psam file. Sample IDs are the IIDs, or all FID_IID if any IID repeats."""
    rows = _read_sample_rows(file)
    has_header = rows[0][0] in ("#FID", "#IID")
    names = [name.lstrip("#") for name in rows[0]] if has_header else _FAM_COLUMNS
    columns = _to_columns(file, names, rows[has_header:])
    if "IID" not in columns:
        raise DaskgenError(f"{file} has no column IID.")
    return _build_header(file, columns["IID"], columns.get("FID"), columns.get("SEX"))


def read_oxford_samples(file: Location) -> GenotypeHeader:
    """Read an Oxford .sample file like `read_plink_samples`, with ID_1 as FID and ID_2 as IID."""
    names, *rows = _read_sample_rows(file)
    if not rows or rows[0][0] != "0" or not set(rows[0]) <= set("0DCPB"):
        raise DaskgenError(f"{file}: the second line must give the columns' types, as in 0 0 0 D.")
    columns = _to_columns(file, names, rows[1:])
    first_column = columns[names[0].upper()]
    if "ID_2" in columns and set(columns["ID_2"]) - {"0", "NA"}:
        return _build_header(file, columns["ID_2"], first_column, columns.get("SEX"))
    return _build_header(file, first_column, None, columns.get("SEX"))


@dataclass(frozen=True)
class VariantSpan:
    """Consecutive variant lines: a byte range or, for a non-seekable file, compressed text."""

    file: Location
    column_names: tuple[str, ...]
    rows: range
    content: range | bytes

    def read(self, fields: tuple[VcfField, ...] = (), split: bool = True) -> VariantRecords:
        """Return the variant records, without calls."""
        columns = self._split_columns()
        missing_cells = [b"."] * len(self.rows)
        contigs, alts = columns["CHROM"], columns["ALT"]
        position = self._parse_numbers(columns["POS"], "the position")
        if not (is_valid := (position <= MAX_POSITION) & (position == np.rint(position))).all():
            raise self._make_error(
                int(is_valid.argmin()), f"the position must be 0 to {MAX_POSITION:,}"
            )
        refs = [b"N" if ref in _MISSING_ALLELES else ref for ref in columns["REF"]]
        alleles = [
            ref if alt in _MISSING_ALLELES else ref + b"," + alt
            for ref, alt in zip(refs, alts, strict=True)
        ]
        filters = columns.get("FILTER", missing_cells)
        try:
            records = VariantRecords.from_sites(
                contigs, np.maximum(position, 0), columns["ID"], alleles, filters
            )
        except UnicodeDecodeError:
            raise InvalidInputError(f"{self.file} is not UTF-8 text. Save it as UTF-8.") from None
        if "QUAL" in columns:
            qualities = [b"nan" if quality == b"." else quality for quality in columns["QUAL"]]
            records = replace(
                records, quality=self._parse_numbers(qualities, "QUAL").astype(np.float32)
            )
        if fields:
            reader = FieldReader(fields, 0, split)
            try:
                for record in zip(
                    columns["ID"], alts, columns.get("INFO", missing_cells), strict=True
                ):
                    reader.add_record(*record)
            except CorruptTextError as error:
                raise InvalidInputError(f"{self.file}: {error}.") from None
            records = replace(records, fields=reader.pop_arrays())
        return records

    def _split_columns(self) -> dict[str, list[bytes]]:
        content, n_columns = self.content, len(self.column_names)
        is_inline = isinstance(content, bytes)
        text = ZSTD.decode(content) if is_inline else self.file.read(content.start, content.stop)  # type: ignore[union-attr]
        cells = text.split()
        if len(cells) != n_columns * len(self.rows):  # INFO may hold spaces
            cells = []
            for row, line in enumerate(filter(bytes.strip, text.split(b"\n"))):
                cells += line.strip().split(b"\t" if "INFO" in self.column_names else None)
                if len(cells) != n_columns * (row + 1):
                    raise self._make_error(
                        row, f"expected the columns {' '.join(self.column_names)}"
                    )
        return {name: cells[i::n_columns] for i, name in enumerate(self.column_names)}

    def _parse_numbers(self, cells: list[bytes], description: str) -> Array:
        with suppress(ValueError):
            return np.fromiter(map(float, cells), float, len(cells))
        row = 0
        with suppress(ValueError):
            for row in range(len(cells)):
                float(cells[row])
        raise self._make_error(
            row, f"{description}, {cells[row][:40].decode(errors='replace')!r}, is not a number"
        )

    def _make_error(self, row: int, message: str) -> InvalidInputError:
        return InvalidInputError(f"{self.file}, variant {self.rows[row] + 1:,}: {message}.")


def scan_variants(file: Location, max_rows: int) -> tuple[GenotypeHeader, list[VariantSpan]]:
    """Return the header's declarations, and the variant lines in spans of at most `max_rows`."""
    spans: list[VariantSpan] = []
    meta_lines: list[bytes] = []
    column_names: tuple[str, ...] = ()
    is_compressed, offset, row_count = file.url.endswith(".zst"), 0, 0
    with file.open_read() as stream:
        blocks = _iter_decompressed(file, stream) if is_compressed else _iter_blocks(stream)
        for text in _iter_complete_lines(file, blocks):
            if not column_names:
                check_header_size(file, offset, len(meta_lines))
            starts = find_line_starts(text)
            is_blank = np.maximum.reduceat(np.frombuffer(text, np.uint8), starts[:-1]) <= ord(" ")
            starts = np.r_[starts[:-1][~is_blank], len(text)]
            while not column_names and len(starts) > 1:
                starts[0] += 3 * text.startswith(codecs.BOM_UTF8, starts[0])
                line = text[starts[0] : starts[1]].strip()
                if line.startswith(b"#CHROM") or not line.startswith(b"#"):
                    column_names = _parse_column_names(file, line)
                meta_lines += [line] * line.startswith(b"##")
                starts = starts[line.startswith(b"#") :]
            for first_line in range(0, len(starts) - 1, max_rows):
                stop_line = min(first_line + max_rows, len(starts) - 1)
                start, stop = starts[[first_line, stop_line]].tolist()
                byte_range = range(offset + start, offset + stop)
                content = ZSTD.encode(text[start:stop]) if is_compressed else byte_range
                spans.append(
                    VariantSpan(
                        file,
                        column_names,
                        range(row_count, row_count + stop_line - first_line),
                        content,
                    )
                )
                row_count += stop_line - first_line
            offset += len(text)
    if not spans:
        raise InvalidInputError(f"{file} lists no variants.")
    header = parse_meta_lines(meta_lines, ())
    fields = tuple(field for field in header.fields if not field.per_call)
    return GenotypeHeader((), header.contigs, header.filters, fields=fields), spans


def _parse_column_names(file: Location, line: bytes) -> tuple[str, ...]:
    names = tuple(line.decode(errors="replace").lstrip("#").split())
    if not line.startswith(b"#"):
        return tuple(name for name in _BIM_COLUMNS if name != "CM" or len(names) != 5)
    if missing_columns := {"POS", "ID", "REF", "ALT"} - set(names):
        raise InvalidInputError(f"{file} lacks the columns {', '.join(sorted(missing_columns))}.")
    return names


def _iter_blocks(stream: Reader[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(_BLOCK_BYTES), b"")


def _iter_decompressed(file: Location, stream: IO[bytes]) -> Iterator[bytes]:
    from compression import zstd

    try:
        with zstd.ZstdFile(stream) as text:
            yield from _iter_blocks(text)
    except zstd.ZstdError as error:
        raise InvalidInputError(f"{file} is corrupt ({error}).") from None
    except EOFError:
        raise InvalidInputError(f"{file} is truncated.") from None


def _iter_complete_lines(file: Location, blocks: Iterator[bytes]) -> Iterator[bytes]:
    remainder, max_line_length = b"", get_max_record_bytes()
    for block in blocks:
        lines, newline, remainder = (remainder + block).rpartition(b"\n")
        if len(remainder) > max_line_length:
            raise InvalidInputError(f"{file}: {describe_long_line(max_line_length)}.")
        if newline:
            yield lines + newline
    if remainder:
        yield remainder + b"\n"
