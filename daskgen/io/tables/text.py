"""Split a text file or workbook into numbered rows of cells."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from daskgen.errors import DaskgenError
from daskgen.io.bounded_text import LINE_BYTES, SIZE_HINT, TEXT_COPY_COUNT, read_whole_text
from daskgen.io.memory_budget import check_memory, get_available_bytes
from daskgen.io.tables.cell_escapes import COMMENT_PREFIXES, remove_formula_guards, unquote_cell
from daskgen.log import logger

# Each row is one string with this separator: a list per row is too slow at biobank scale.
CELL_SEPARATOR = "\x1f"
WHITESPACE = " "
WORKBOOK_SIGNATURE = b"PK\x03\x04"
_WORKBOOK_CELL_BYTES = 100


def make_line_error(path: Path, line_number: int, message: str) -> DaskgenError:
    """Return the error for line `line_number` of `path`."""
    return DaskgenError(f"{path}, line {line_number}: {message}")


def read_lines(path: Path, is_header: Callable[[list[str]], bool]) -> list[str]:
    """Read a file's lines.

    A workbook gives tab-separated lines from the sheet that `is_header` matches.
    """
    return decode_lines(path, read_whole_text(path), is_header)


def decode_lines(
    path: Path, data: bytes, is_header: Callable[[list[str]], bool], line_offset: int = 0
) -> list[str]:
    """As `read_lines`, for the part of the file that follows `line_offset` lines."""
    if data.startswith(WORKBOOK_SIGNATURE):
        return _read_sheet_lines(path, data, is_header)

    not_text = "this is not UTF-8 text. Save the table as UTF-8 text (CSV UTF-8) or as .xlsx."
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise make_line_error(
            path, data.count(b"\n", 0, error.start) + line_offset + 1, not_text
        ) from error
    if "\0" in text:
        raise make_line_error(
            path, text.count("\n", 0, text.index("\0")) + line_offset + 1, not_text
        )
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.split("\n")


def _read_sheet_lines(path: Path, data: bytes, is_header: Callable[[list[str]], bool]) -> list[str]:
    from zipfile import ZipFile

    import openpyxl  # type: ignore[import-untyped]

    sheets = {}
    available_bytes, required_bytes = get_available_bytes(), 0
    try:
        with ZipFile(io.BytesIO(data)) as archive:  # which reads no more than the declared sizes
            xml_bytes = sum(member.file_size for member in archive.infolist())
        check_memory(2 * TEXT_COPY_COUNT * xml_bytes, f"Reading {path}", "save it as CSV")
        for sheet in openpyxl.load_workbook(io.BytesIO(data), True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some programs record a wrong size
            rows, column_count = [], 0
            for row_count, cells in enumerate(sheet.iter_rows(), 1):
                # Shared strings and omitted cells make a sheet larger than its XML.
                row = [_format_cell(cell) for cell in cells]
                new_columns = max(len(row) - column_count, 0)
                column_count += new_columns
                cell_count = column_count + new_columns * (row_count - 1)
                required_bytes += LINE_BYTES + _WORKBOOK_CELL_BYTES * cell_count
                required_bytes += 2 * TEXT_COPY_COUNT * sum(map(len, row))
                if required_bytes > available_bytes:
                    raise DaskgenError(
                        f"{path}: sheet {sheet.title!r} exceeds the memory budget at row "
                        f"{row_count:,}. Raise --memory, or {SIZE_HINT}."
                    )
                rows.append(row)
            if any(map(any, rows)):
                sheets[sheet.title] = rows
    except DaskgenError:
        raise
    except Exception as error:  # the archive, XML and cell parsers raise different types
        raise DaskgenError(f"Cannot read {path}: the file is corrupt ({error}).") from error
    if not sheets:
        return []
    title = max(sheets, key=lambda title: any(map(is_header, sheets[title][:20])))
    if len(sheets) > 1:
        logger.info(f"{path} has several sheets; reading {title!r}.")
    n_columns = max(map(len, sheets[title]))
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter="\t", lineterminator="\n")
    writer.writerows(row + [""] * (n_columns - len(row)) for row in sheets[title])
    return buffer.getvalue().split("\n")


def _format_cell(cell: Any) -> str:
    if cell.value is None:
        return ""
    if type(cell.value) is int and re.fullmatch("0+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))  # an ID shown with leading zeros
    return " ".join(str(cell.value).split())


def detect_separator(lines: list[str]) -> str:
    """Detect the separator from a file's first non-blank `lines`."""
    unquoted_lines = [re.sub('"[^"]*"', "x", line) for line in lines if not line.startswith("#")]
    # Title lines come first, so the last lines best represent the table.
    last_lines = unquoted_lines[-3:]
    candidates = [
        separator
        for separator in "\t;,"
        if 2 * sum(separator in line for line in last_lines) > len(last_lines)
    ]
    return max(
        candidates,
        key=lambda separator: sum(separator in line for line in unquoted_lines),
        default=WHITESPACE,
    )


def split_line(line: str, separator: str) -> list[str]:
    """Split a line leniently: it may be free text, so quoting is not validated."""
    if separator == WHITESPACE:
        line = " ".join(line.split())
    if '"' in line:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        cells = line.split(separator)
    return remove_formula_guards([cell.strip() for cell in cells])


def split_rows(
    path: Path, lines: list[str], start: int, separator: str, line_offset: int = 0
) -> dict[int, str]:
    """Return the rows of `lines[start:]` by line number, without empty rows and comments."""
    rows = {}
    is_rectangular = cache(lambda: _is_rectangular(lines[max(start - 1, 0) :], separator))
    numbered_lines = enumerate(lines[start:], line_offset + start + 1)
    for line_number, line in numbered_lines:
        if line.startswith(COMMENT_PREFIXES):
            continue
        if '"' in line:
            try:
                row = _unquote_line(line, separator, is_rectangular)
                if row is None:
                    row = _parse_quoted_row(
                        chain([line], (text for _, text in numbered_lines)), separator
                    )
            except csv.Error as error:
                raise make_line_error(
                    path, line_number, "a quotation mark is unpaired or misplaced."
                ) from error
        elif separator == WHITESPACE:
            row = CELL_SEPARATOR.join(line.split())
        else:
            row = line.replace(separator, CELL_SEPARATOR)
        if "'" in row:
            row = CELL_SEPARATOR.join(remove_formula_guards(row.split(CELL_SEPARATOR)))
        if row.strip():  # CELL_SEPARATOR counts as whitespace
            rows[line_number] = row
    return rows


def _split_verbatim(line: str, separator: str) -> list[str]:
    return line.split(None if separator == WHITESPACE else separator)


def _is_rectangular(lines: list[str], separator: str) -> bool:
    """Return whether every line has the same cell count without quoting, as in PLINK's files."""
    rows = (line for line in lines if line.strip() and not line.startswith(COMMENT_PREFIXES))
    return separator in ("\t", WHITESPACE) and (
        len({len(_split_verbatim(line, separator)) for line in rows}) == 1
    )


def _unquote_line(line: str, separator: str, is_rectangular: Callable[[], bool]) -> str | None:
    """Parse a line that has quotation marks; None if a quoted cell may continue on the next."""
    cells = _split_verbatim(line, separator)
    try:
        row = _parse_quoted_row(iter([line]), separator)
    except csv.Error:
        row = None
    # With spaces as the separator, "Pat 1" is one cell even if every line has that form.
    is_parsed = row is not None and (
        separator != "\t" or row.count(CELL_SEPARATOR) == len(cells) - 1
    )
    return (
        row if is_parsed or not is_rectangular() else CELL_SEPARATOR.join(map(unquote_cell, cells))
    )


def _parse_quoted_row(lines: Iterator[str], separator: str) -> str:
    """Parse one row, whose quoted cells may span several lines."""
    if separator == WHITESPACE:
        lines = (line.replace("\t", " ").strip() for line in lines)
    terminated_lines = (line.rstrip(" ") + "\n" for line in lines)
    cells = next(
        csv.reader(terminated_lines, delimiter=separator, skipinitialspace=True, strict=True)
    )
    return CELL_SEPARATOR.join(cells).replace("\n", " ")
