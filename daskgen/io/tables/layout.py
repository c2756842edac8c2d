"""Locate a table in a file: its header, ID columns and rows."""

import csv
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path
from statistics import mode

from daskgen.errors import DaskgenError
from daskgen.io.tables.cell_escapes import COMMENT_PREFIXES
from daskgen.io.tables.text import (
    CELL_SEPARATOR,
    WHITESPACE,
    detect_separator,
    make_line_error,
    read_lines,
    split_line,
    split_rows,
)
from daskgen.log import logger

# In priority order, normalized by `normalize_name`.
SAMPLE_ID_NAMES = (
    *("iid", "sampleid", "samplename", "individualid", "participantid", "subjectid", "personid"),
    *("patientid", "eid", "feid", "id", "sample", "individual", "participant", "subject"),
    "person",
)
ROW_NAMES = "row.names"
HEAD_LINE_COUNT = 200
PLINK_ID_HEADER = "#IID"
_PLINK_HEADER_CELLS = (PLINK_ID_HEADER, "#FID")
NUMBER_PATTERN = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_VALUE = re.compile(f"{NUMBER_PATTERN.pattern}|NA", re.IGNORECASE)


@dataclass(frozen=True)
class TextTable:
    """A table's column names, and its unparsed rows with their line numbers."""

    path: Path
    separator: str
    names: list[str]
    rows: list[str]
    line_numbers: list[int]

    def make_error(self, row: int, message: str) -> DaskgenError:
        return make_line_error(self.path, self.line_numbers[row], message)

    def get_column(self, index: int) -> list[str]:
        """Return column `index` as strings."""
        return [row.split(CELL_SEPARATOR, index + 1)[index].strip() for row in self.rows]


def normalize_name(name: str) -> str:
    """Return a column name in lower case and without punctuation."""
    return re.sub(r"[\s#._-]", "", name).lower()


def find_column(names: list[str], aliases: tuple[str, ...]) -> str | None:
    """Return the entry of `names` that matches the earliest of `aliases`, or None."""
    by_normalized_name = {normalize_name(name): name for name in reversed(names)}
    return next((by_normalized_name[name] for name in aliases if name in by_normalized_name), None)


def match_aliases(names: list[str], aliases: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
    """Return the `find_column` match for each key of `aliases` that has one."""
    return {key: name for key in aliases if (name := find_column(names, aliases[key]))}


def get_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path`, ignoring any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@dataclass(frozen=True)
class TableHeader:
    """A table's separator, its column names, and the index of the line where its rows start."""

    separator: str
    names: list[str]
    start: int
    is_inferred: bool = False


@dataclass(frozen=True)
class TableHead:
    """The cells of a file's first non-empty lines, by line index."""

    path: Path
    lines: dict[int, str]
    separator: str
    cells: dict[int, list[str]]
    data_indices: list[int]  # lines that do not start with #

    @classmethod
    def from_lines(cls, path: Path, lines: dict[int, str], separator: str) -> TableHead:
        try:
            cells = {i: split_line(re.sub("^# +", "#", x), separator) for i, x in lines.items()}
        except csv.Error as error:
            raise DaskgenError(f"{path} is not a table: {error}.") from error
        data_indices = [index for index, line in lines.items() if not line.startswith("#")]
        return cls(path, lines, separator, cells, data_indices)

    @property
    def first_row(self) -> int:
        return self.data_indices[0]

    @property
    def width(self) -> int:
        """The most frequent cell count."""
        return mode(len(self.cells[index]) for index in reversed(self.data_indices))

    def count_used_cells(self) -> dict[int, int]:
        """Return each data line's cell count, without trailing empty cells."""
        return {
            index: max((i for i, cell in enumerate(self.cells[index], 1) if cell), default=1)
            for index in self.data_indices
        }

    def get_header(self, index: int) -> TableHeader:
        first, *others = self.cells[index]
        return TableHeader(self.separator, [first.lstrip("# "), *others], index + 1)


class EmptyTableError(DaskgenError):
    """A file has only blank lines and comments."""


type HeaderTest = Callable[[list[str]], bool]
type HeaderInference = Callable[[TableHead], TableHeader | None]


def infer_plink_header(head: TableHead) -> TableHeader | None:
    """Return the columns of a .fam or an .eigenvec that has no header."""
    if get_suffix(head.path) == ".fam":
        names = get_fam_names(head.width)
    elif get_suffix(head.path) == ".eigenvec":
        names = ["FID", "IID", *(f"PC{i + 1}" for i in range(head.width - 2))]
    else:
        return None
    return TableHeader(head.separator, names, head.first_row)


def get_fam_names(n_columns: int) -> list[str]:
    trait_names = (f"PHENO{i + 1}" for i in range(max(1, n_columns - 5)))
    return ["FID", "IID", "PAT", "MAT", "SEX", *trait_names]


def read_text_table(
    path: Path, id_names: tuple[str, ...], *, infer_header: HeaderInference = infer_plink_header
) -> TextTable:
    """Read the table whose header holds one of `id_names`."""
    lines = read_lines(path, lambda cells: find_column(cells, id_names) is not None)
    return build_layout(
        path, lines, detect_header(path, lines, id_names, infer_header=infer_header)
    )


def detect_header(
    path: Path,
    lines: list[str],
    id_names: tuple[str, ...],
    *,
    is_header: HeaderTest | None = None,
    infer_header: HeaderInference = infer_plink_header,
    separator: str | None = None,
) -> TableHeader:
    """Find the separator and the header from the first `HEAD_LINE_COUNT` non-empty lines.

    The header is the line that holds one of `id_names` and passes `is_header`. Without such a
    line, `infer_header` may name the columns from their contents; if it returns None, the header
    is the first line with a name for each column.
    """

    def is_id_header(cells: list[str]) -> bool:
        return find_column(cells, id_names) is not None and (is_header is None or is_header(cells))

    content = (
        (index, line)
        for index, line in enumerate(lines)
        if re.search(r"[^\s,;]", line.replace('""', "")) and not line.startswith(("##", "sep="))
    )
    head_lines = dict(islice(content, HEAD_LINE_COUNT))
    if separator is None and (header := _detect_tsv_header(path, head_lines, is_id_header)):
        return header
    if get_suffix(path) == ".fam":
        separator = WHITESPACE
    head = TableHead.from_lines(
        path, head_lines, separator or detect_separator(list(head_lines.values()))
    )
    if not head.data_indices:
        raise EmptyTableError(f"{path} is empty: it has no rows.")
    index = _find_id_header(head, id_names, is_id_header)
    if index is None:
        if header := infer_header(head):
            return replace(header, is_inferred=True)
        index = _find_generic_header(path, head.cells, head.width)
    if index > head.first_row:
        logger.info(f"{path}: skipped the text above the header, which is line {index + 1}.")
    return head.get_header(index)


def _detect_tsv_header(
    path: Path, lines: dict[int, str], is_header: HeaderTest
) -> TableHeader | None:
    """Return the first line, if it is a complete header and all rows have its number of tabs.

    daskgen and PLINK write this form. The cells below it take no part in detection, so any text
    can be an ID.
    """
    tab_counts = {x.count("\t") for x in lines.values() if not x.startswith(COMMENT_PREFIXES)}
    if len(tab_counts) != 1:
        return None
    index, line = next(iter(lines.items()))
    head = TableHead.from_lines(path, {index: line}, "\t")
    cells = head.cells[index]
    if line.startswith("#"):
        is_valid = cells[0] in _PLINK_HEADER_CELLS
    else:
        is_valid = len(cells) > 1 and not _has_values(cells) and is_header(cells)
    is_complete = all(cells) and tab_counts == {len(cells) - 1}
    return head.get_header(index) if is_valid and is_complete else None


def _find_id_header(
    head: TableHead, id_names: tuple[str, ...], is_header: HeaderTest
) -> int | None:
    """Return the index of the header line that names an ID column, preferring non-comments."""
    commented_header, n_columns = None, head.width
    used_width = mode(head.count_used_cells().values())
    is_plink = get_suffix(head.path) in (".fam", ".eigenvec")
    seen_full_row = False
    for line_index, row in head.cells.items():
        if row[0].startswith("#"):
            names_first = find_column(row[:1], (*id_names, "fid", "bin"))  # UCSC's start with #bin
            if names_first and sum(map(bool, row)) in (n_columns, used_width) and is_header(row):
                commented_header = line_index
            continue
        n_nonempty = sum(map(bool, row))
        if _has_values(row) and (
            (seen_full_row and n_nonempty > max(2, n_columns / 2))
            or (n_nonempty == n_columns and (is_plink or commented_header is not None))
        ):
            break
        has_header_width = (
            len(row) >= n_columns - 1
            and n_nonempty <= n_columns
            and (n_nonempty > 1 or n_columns <= 2)
        )
        if has_header_width and not (seen_full_row and n_columns == 1) and is_header(row):
            return line_index
        seen_full_row |= n_nonempty == n_columns
    return commented_header


def _find_generic_header(path: Path, cells: dict[int, list[str]], n_columns: int) -> int:
    """Return the index of the first line that names every column, except possibly the ID column."""
    # A comment is the header only if it has the table's width and values come next.
    first_index = next(
        (line_index for line_index, row in cells.items() if not row[0].startswith("#")), None
    )
    if first_index is None:
        raise DaskgenError(f"{path} is empty: every row starts with #.")
    last_comment = first_index - 1 if _has_values(cells[first_index]) else None
    rows = [
        (line_index, row)
        for line_index, row in cells.items()
        if not row[0].startswith("#") or (len(row) == n_columns and line_index == last_comment)
    ]
    has_numeric_data = _has_values(rows[-1][1])
    for (line_index, row), (_, next_row) in pairwise([*rows, (0, [])]):
        n_nonempty = sum(map(bool, row))
        is_next_row_header = (
            has_numeric_data and sum(map(bool, next_row)) == n_columns and not _has_values(next_row)
        )
        if n_nonempty >= n_columns or (n_nonempty == n_columns - 1 and not is_next_row_header):
            if not row[0] or not _has_values(row):
                return line_index
            break
    raise make_line_error(
        path,
        line_index + 1,
        "expected a header with a name for each column. Add one, such as 'IID height age'; "
        "if this is the header, name its ID column IID.",
    )


def _has_values(row: list[str]) -> bool:
    return any(map(_VALUE.fullmatch, row))


def build_layout(
    path: Path, lines: list[str], header: TableHeader, line_offset: int = 0
) -> TextTable:
    """Split `lines` into rows with one cell per header name; raise for a row that differs.

    `line_offset` lines of the file precede `lines`.
    """
    separator, names, header_line = header.separator, list(header.names), header.start
    rows = split_rows(path, lines, header.start, separator, line_offset)
    while len(names) > 1 and not names[-1]:
        names.pop()
    if not names[0]:
        names[0] = ROW_NAMES
    elif not header.is_inferred and _has_row_names(
        names, list(islice(rows.values(), HEAD_LINE_COUNT))
    ):
        names.insert(0, ROW_NAMES)
    column_indices: dict[str, int] = {}
    for index, name in enumerate(names):
        if name and column_indices.setdefault(name, index) != index:
            raise make_line_error(path, header_line, f"two columns are named {name!r}. Rename one.")

    n_breaks = len(names) - 1
    for number in [number for number, row in rows.items() if row.count(CELL_SEPARATOR) != n_breaks]:
        cells = rows[number].split(CELL_SEPARATOR)
        if cells[0].startswith("#"):
            del rows[number]
        elif len(cells) > len(names) and not "".join(cells[len(names) :]).strip():
            rows[number] = CELL_SEPARATOR.join(cells[: len(names)])
        else:
            raise make_line_error(
                path,
                number,
                f"found {len(cells)} cells where the table has {len(names)} columns. Name every "
                "column, write NA for a missing value, and quote a cell that holds the separator.",
            )
    return TextTable(path, separator, names, list(rows.values()), list(rows))


def _has_row_names(names: list[str], rows: list[str]) -> bool:
    """Return whether rows start with a cell that the header omits, as in R's write.table."""
    cells = [row.split(CELL_SEPARATOR) for row in rows]
    if any(len(row) != len(names) + 1 for row in cells) or not any(row[-1] for row in cells):
        return False
    # With an ID column, row names are row numbers or IDs; otherwise the header lacks a name.
    id_name = find_column(names, SAMPLE_ID_NAMES)
    return not id_name or all(
        row[0].isdigit() or row[0] == row[names.index(id_name) + 1] for row in cells
    )
