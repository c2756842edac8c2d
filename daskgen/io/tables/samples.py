"""Read tables of traits and covariates; read and format lists of IDs."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from statistics import mode

import pandas as pd

from daskgen.errors import DaskgenError, format_examples
from daskgen.io.tables.cell_escapes import escape_ids, join_family_ids, unquote_cell
from daskgen.io.tables.layout import (
    HEAD_LINE_COUNT,
    PLINK_ID_HEADER,
    ROW_NAMES,
    SAMPLE_ID_NAMES,
    EmptyTableError,
    TableHead,
    TableHeader,
    TextTable,
    build_layout,
    detect_header,
    find_column,
    get_fam_names,
    get_suffix,
    infer_plink_header,
    normalize_name,
    read_text_table,
)
from daskgen.io.tables.text import WHITESPACE, make_line_error, read_lines
from daskgen.io.tables.values import parse_columns

_ID_NAMES = (*SAMPLE_ID_NAMES, "variantid", "snpid", "rsid", "snp", "variant", "marker")
_SYNTAX_CHARACTER = re.compile(r"""[\s,;"'#=\ufeff\x03]""")  # \x03 is in the .xlsx signature
# Merged rsIDs and multi-allelic CONTIG:POSITION:REF:ALT names, whose commas are not separators.
_COMPOUND_VARIANT_ID = re.compile(r"rs\d+([;,]\w+)+|[\w.-]+:\d+([;,:]?[\w<>*.-]++)++")
# The columns of CONTIG:POSITION:REF:ALT, normalized by `normalize_name`.
_VARIANT_KEY_COLUMNS = (
    ("chromosome", "chrom", "chr", "contig"),
    ("basepairlocation", "position", "pos"),
    ("ref", "otherallele"),
    ("alt", "effectallele"),
)
_BIM_COLUMNS = ["CHROM", "ID", "CM", "POS", "ALT", "REF"]
_PLINK_TEXT_COLUMNS = ("FID", "SID", "PAT", "MAT")
_ID_COLUMN_HINT = "name the ID column IID, or pass id_column="


def read_table(
    path: str | os.PathLike[str],
    *,
    columns: Iterable[str] | None = None,
    id_column: str | None = None,
    missing: Iterable[str | float] = (),
    not_missing: Iterable[str | float] = (),
) -> pd.DataFrame:
    """Read a table that has one row for each sample.

    Parameters
    ----------
    path
        Text separated by tabs, commas, semicolons or spaces, optionally gzipped; an .xlsx workbook;
        or one of PLINK's .fam, .psam, .pheno and .eigenvec.
    columns
        The columns to read, case-insensitively, besides FID. Other columns are not validated.
    id_column
        The column of sample IDs. By default the one with a standard name (IID, sample_id, ...),
        or else the first.
    missing
        Additional missing-value tokens, such as ``[-9, "unknown"]``.
    not_missing
        Tokens to read as values instead of as missing, such as ``[-9]`` or ``["NA"]``.

    Returns
    -------
    pandas.DataFrame
        Indexed by ``sample_id``, as text: FID_IID where IIDs repeat across families. Columns are
        numbers, booleans or categoricals; FID, PAT and MAT are text.

    Raises
    ------
    DaskgenError
        If the file is unreadable or ambiguous. The message names the line and the cause.

    Examples
    --------
    >>> pheno.to_csv("pheno.csv")
    >>> table = dg.read_table("pheno.csv", columns=["height"])
    >>> table.shape, table.index.name
    ((200, 1), 'sample_id')
    """
    path = Path(path).expanduser()
    missing, not_missing = normalize_missing_options(missing, not_missing)
    explicit_names = () if id_column is None else (normalize_name(id_column),)
    layout = read_text_table(path, (*explicit_names, *SAMPLE_ID_NAMES))
    if not layout.rows:
        raise DaskgenError(f"{path} has a header but no rows.")
    check_unnamed_columns(layout)
    id_name = find_id_column(layout, id_column)
    index = pd.Index(read_row_ids(layout, id_name), name="sample_id")
    check_unique_ids(layout, id_name, index)

    is_fam = get_suffix(path) == ".fam"
    family_column = find_column(layout.names, ("fid",))
    names = [name for name in layout.names if name not in ("", id_name, ROW_NAMES)]
    if columns is not None:
        requested = {
            family_column,
            *(
                _require_column(layout, names, name)
                for name in ([columns] if isinstance(columns, str) else columns)
            ),
        }
        names = [name for name in names if name in requested]
    text_columns = [name for name in names if name == family_column or name in _PLINK_TEXT_COLUMNS]
    typed_columns = [name for name in names if name not in text_columns]
    values = parse_columns(
        layout, typed_columns, [*missing, "-9"] if is_fam else missing, not_missing
    )
    values |= {
        name: pd.Series(layout.get_column(layout.names.index(name))) for name in text_columns
    }
    table = pd.DataFrame(
        {"FID" if name == family_column else name: values[name].array for name in names},
        index=index,
    )
    return _mask_zero_codes(table) if is_fam else table


def read_ids(
    path: str | os.PathLike[str], known: Iterable[str] = (), *, is_variant_list: bool = False
) -> list[str]:
    """Read a list of sample or variant IDs.

    Parameters
    ----------
    path
        One ID a line or PLINK's FID IID pairs, with or without a header; or a table whose ID
        column has a standard name. The formats are those of `read_table`. It may be empty.
    known
        The IDs that the list selects from. A line that equals one is an ID, not a comment, a
        header or a pair. If they have the form FID_IID, so has the result.
    is_variant_list
        Without a header, commas and semicolons are part of the IDs. `known` is iterated only if
        a line is ambiguous, and then once. In a table, the ID "." becomes CONTIG:POSITION:REF:ALT.

    Returns
    -------
    list of str
        Each ID once, in the file's order: FID_IID where IIDs repeat across families.
    """
    path = Path(path).expanduser()
    lines = read_lines(path, lambda cells: find_column(cells, _ID_NAMES) is not None)
    if grm_ids := _parse_grm_ids(lines):
        return grm_ids
    has_plink_header = bool(lines) and lines[0].strip() == PLINK_ID_HEADER
    cells = [] if has_plink_header else [x for x in map(str.strip, lines) if x and "\t" not in x]
    ambiguous = set(_find_ambiguous_ids(cells))
    if is_variant_list:
        known = ambiguous.intersection(known) if ambiguous else ()
    known_ids = set(known)
    if not ambiguous.isdisjoint(known_ids) and not any("\t" in line.strip() for line in lines):
        return _parse_single_column(cells, known_ids)
    del cells, ambiguous

    def is_header(row: list[str]) -> bool:
        """Return False for a row of IDs, one of which is spelled like a column name."""
        if _COMPOUND_VARIANT_ID.fullmatch(",".join(row)):
            return False
        return len(row) != 2 or row[1] not in known_ids or bool(find_column(row[:1], ("fid",)))

    infer_header = partial(_infer_header, is_variant_list=is_variant_list)
    try:
        header = detect_header(
            path, lines, _ID_NAMES, is_header=is_header, infer_header=infer_header
        )
    except EmptyTableError:
        return []
    layout = build_layout(path, lines, header)
    ids = read_row_ids(layout, find_column(layout.names, _ID_NAMES) or layout.names[0])
    if is_variant_list and len(layout.names) > 1 and "." in ids:
        ids = _fill_variant_keys(layout, ids)
    if header.is_inferred and header.separator == WHITESPACE:  # a spreadsheet's empty last column
        ids = [name if name in known_ids else name.rstrip(",;") for name in ids]
    if (family_column := find_column(layout.names, ("fid",))) and known_ids.isdisjoint(ids):
        families = layout.get_column(layout.names.index(family_column))
        joined_ids = join_family_ids(families, ids)
        ids = ids if known_ids.isdisjoint(joined_ids) else joined_ids
    return list(dict.fromkeys(ids))


def _parse_grm_ids(lines: list[str]) -> list[str]:
    """Return the unescaped IDs of a .grm.id, in which FID equals IID; [] for any other file."""
    ids = []
    for line in filter(None, lines):
        family_id, _, name = line.partition("\t")
        if not name or family_id.lstrip("\ufeff") != name.lstrip("\ufeff"):
            return []
        ids.append(name.strip())
    return list(dict.fromkeys(ids))


def _fill_variant_keys(layout: TextTable, ids: list[str]) -> list[str]:
    """Replace each missing ID in `ids` with CONTIG:POSITION:REF:ALT from the other columns."""
    columns = []
    for aliases in _VARIANT_KEY_COLUMNS:
        if (name := find_column(layout.names, aliases)) is None:
            raise layout.make_error(
                ids.index("."),
                "the variant ID is '.'. Add the columns chromosome, position, ref and alt, or "
                "remove the row.",
            )
        columns.append(layout.get_column(layout.names.index(name)))
    return [
        ":".join(site).removesuffix(".") if name == "." else name
        for name, *site in zip(ids, *columns, strict=True)
    ]


def format_ids(ids: Sequence[str]) -> bytes:
    """Format one ID per line, below PLINK's #IID header if a line would be ambiguous."""
    header = [PLINK_ID_HEADER] if _find_ambiguous_ids(ids) else []
    return "\n".join([*header, *escape_ids(ids), ""]).encode()


def _find_ambiguous_ids(ids: Sequence[str]) -> list[str]:
    """Return the IDs that could parse as a header, a comment, a quoted cell or several cells."""
    ambiguous = [name for name in ids[:HEAD_LINE_COUNT] if normalize_name(name) in _ID_NAMES]
    if _SYNTAX_CHARACTER.search("".join(ids)):
        candidates = filter(_SYNTAX_CHARACTER.search, ids)
        ambiguous += (name for name in candidates if not _COMPOUND_VARIANT_ID.fullmatch(name))
    return ambiguous


def _parse_single_column(cells: list[str], known_ids: set[str]) -> list[str]:
    """Take each cell as one ID, except comments and a header that are not in `known_ids`."""
    cells = [cell for cell in cells if cell in known_ids or not cell.startswith("#")]
    ids = [cell if cell in known_ids else unquote_cell(cell) for cell in cells]
    has_header = ids[0] not in known_ids and normalize_name(ids[0]) in _ID_NAMES
    return list(dict.fromkeys(ids[has_header:]))


def _infer_header(head: TableHead, is_variant_list: bool) -> TableHeader:
    """Name the columns of a list without a header: IID, FID IID, or those of a .fam or .bim."""
    if header := infer_plink_header(head):
        return header
    if is_variant_list or any(map(_COMPOUND_VARIANT_ID.fullmatch, head.lines.values())):
        head = TableHead.from_lines(head.path, head.lines, WHITESPACE)
    width = mode(reversed(head.count_used_cells().values()))
    if width > 2 and width != 6:
        cause = f"found {width} cells; expected one ID a line, or FID and IID."
        raise make_line_error(head.path, head.first_row + 1, cause)
    names = ["FID", "IID"][-width:]
    if width == 6:
        names = _BIM_COLUMNS if is_variant_list else get_fam_names(width)
    return TableHeader(head.separator, names, head.first_row)


def normalize_missing_options(
    missing: Iterable[str | float], not_missing: Iterable[str | float]
) -> tuple[list[str], list[str]]:
    """Return `missing` and `not_missing` as lists of strings; raise if they overlap."""
    tokens = _to_tokens(missing), _to_tokens(not_missing)
    if conflicts := set(tokens[0]) & set(tokens[1]):
        raise DaskgenError(
            f"{format_examples(sorted(conflicts))} cannot be both missing and not missing."
        )
    return tokens


def match_column(names: Collection[str], requested: str) -> str | None:
    """Return the case-insensitive match of `requested` in `names`; None unless it is unique."""
    matches = (
        [requested]
        if requested in names
        else [name for name in names if name.casefold() == requested.casefold()]
    )
    return matches[0] if len(matches) == 1 else None


def _require_column(layout: TextTable, names: list[str], requested: str) -> str:
    if (name := match_column(names, requested)) is None:
        raise DaskgenError(
            f"{layout.path} has no column {requested!r}; it has {format_examples(names, 30)}."
        )
    return name


def _to_tokens(values: Iterable[str | float] | str | float) -> list[str]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    return [str(value).removesuffix(".0") for value in values]


def check_unnamed_columns(layout: TextTable) -> None:
    for index, name in enumerate(layout.names):
        if not name and any(cells := layout.get_column(index)):
            row = next(row for row, cell in enumerate(cells) if cell)
            raise layout.make_error(
                row, f"column {index + 1} holds {cells[row]!r} but has no name."
            )


def find_id_column(layout: TextTable, id_column: str | None) -> str:
    if id_column is not None:
        name = find_column(layout.names, (normalize_name(id_column),))
        if name is None:
            raise DaskgenError(
                f"{layout.path} has no column {id_column!r}; it has "
                f"{format_examples(layout.names, 20)}."
            )
        return id_column if id_column in layout.names else name
    name = find_column(layout.names, SAMPLE_ID_NAMES) or layout.names[0]
    if name == ROW_NAMES:
        cells = layout.get_column(0)
        if any(
            cells == [str(first_number + row) for row in range(len(cells))]
            for first_number in (0, 1)
        ):
            raise layout.make_error(
                0,
                f"the first column has no name and holds row numbers. Please {_ID_COLUMN_HINT} "
                f"({ROW_NAMES!r} if these numbers are the IDs).",
            )
    return name


def read_row_ids(layout: TextTable, id_name: str) -> list[str]:
    ids = layout.get_column(layout.names.index(id_name))
    if "" in ids:
        raise layout.make_error(ids.index(""), f"the ID (column {id_name!r}) is empty.")
    family_column = find_column(layout.names, ("fid",))
    if family_column and (n_distinct := len(set(ids))) < len(ids):
        families = layout.get_column(layout.names.index(family_column))
        joined_ids = join_family_ids(families, ids)
        if len(set(joined_ids)) > n_distinct:
            return joined_ids
    return ids


def check_unique_ids(layout: TextTable, id_name: str, index: pd.Index) -> None:
    if not index.is_unique:
        row = int(index.duplicated().argmax())
        first_line = layout.line_numbers[int((index == index[row]).argmax())]
        raise layout.make_error(
            row,
            f"sample {index[row]!r} is also on line {first_line}. Keep one row for each sample; "
            f"if {id_name!r} does not hold the IDs, {_ID_COLUMN_HINT}.",
        )


def _mask_zero_codes(fam: pd.DataFrame) -> pd.DataFrame:
    """Mask a .fam file's 0 codes: unknown sex, and unknown status in a 1/2-coded phenotype."""
    for name, column in fam.items():
        unique_values = set(column.dropna().unique())
        if 0 in unique_values and (
            name == "SEX" or (2 in unique_values and unique_values <= {0, 1, 2})
        ):
            fam[name] = column.mask(column == 0)
    return fam
