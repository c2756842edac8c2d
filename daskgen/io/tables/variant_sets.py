"""Read variant set definitions: membership tables and BED intervals."""

import re
from collections.abc import Callable
from functools import partial
from itertools import chain, islice
from pathlib import Path
from statistics import mode

import numpy as np
import pandas as pd

from daskgen.errors import DaskgenError, format_examples
from daskgen.io.tables.layout import (
    HEAD_LINE_COUNT,
    NUMBER_PATTERN,
    EmptyTableError,
    TableHead,
    TableHeader,
    TextTable,
    build_layout,
    detect_header,
    find_column,
    get_suffix,
    match_aliases,
    normalize_name,
)
from daskgen.io.tables.text import WHITESPACE, make_line_error, read_lines
from daskgen.io.tables.values import (
    MISSING_TOKENS,
    index_to_column,
    parse_columns,
    to_float_cells,
    to_text_cells,
)

RowErrorFactory = Callable[[int, str], DaskgenError]

# In priority order, normalized by `normalize_name`.
_COLUMN_ALIASES = {
    "set": (
        *("set", "setid", "setname", "gene", "geneid", "genename", "genesymbol", "symbol"),
        *("group", "groupid", "pathway", "region", "name"),
    ),
    "id": ("variantid", "variant", "snpid", "snp", "rsid", "markerid", "marker", "id"),
    "contig": ("chromosome", "chrom", "chr", "contig"),
    "position": ("position", "pos", "basepairlocation", "bp"),
    "ref": ("ref", "otherallele"),
    "alt": ("alt", "effectallele"),
    "start": ("start", "chromstart"),
    "end": ("end", "chromend", "stop"),
    "weight": ("weight",),
    "annotation": ("annotation", "consequence"),
}
_COLUMN_NAMES = tuple(chain.from_iterable(_COLUMN_ALIASES.values()))
_NUMERIC_COLUMNS = ("position", "start", "end", "weight")
_BED_DIRECTIVES = ("track ", "browser ")
_SET_LIST_LINE = re.compile(r"[^\s,;]+\s+[^\s,;]+\s+\d+\s+[^\s,;]+(,[^\s,]+)+\s*")
_GMMAT_COLUMNS = ["set", "contig", "position", "ref", "alt", "weight"]
_REQUIRED_COLUMNS = (
    "the columns set and variant_id; or set, chromosome and position; or chromosome, start and end"
)


def read_sets(source: Path | pd.DataFrame) -> pd.DataFrame:
    """Return one row per member or interval, with the keys of `_COLUMN_ALIASES` as columns.

    Intervals are 1-based and closed. In a headerless file of names the set column is ambiguous, so
    the result has `attrs["may_be_swapped"]`.
    """
    if isinstance(source, pd.DataFrame):
        table = index_to_column(source)
        column_names = _require_set_columns(list(table.columns), "The table of sets")

        def make_error(row: int, message: str) -> DaskgenError:
            return DaskgenError(f"The table of sets, row {row + 1}: {message}")

        if table.empty:
            raise DaskgenError("The table of sets has no rows.")
        return _validate_sets(
            {canonical_name: table[name] for canonical_name, name in column_names.items()},
            make_error,
            False,
        )

    layout, has_header = _read_set_table(source)
    if not layout.rows:
        raise DaskgenError(f"{source} defines no sets: it has no rows.")
    column_names = _require_set_columns(layout.names, str(source))
    numeric_names = [
        name
        for name in layout.names
        if any(column_names.get(numeric_key) == name for numeric_key in _NUMERIC_COLUMNS)
    ]
    numbers = parse_columns(layout, numeric_names, (), ["-9"])
    columns = {
        canonical_name: numbers[name]
        if name in numbers
        else pd.Series(layout.get_column(layout.names.index(name)), dtype=object)
        for canonical_name, name in column_names.items()
    }
    is_bed = (
        get_suffix(source) == ".bed"
        or normalize_name(column_names.get("start", "")) == "chromstart"
    )
    table = _validate_sets(columns, layout.make_error, is_bed)
    if not has_header and "listed_contig" in layout.names:
        return table.assign(id=table["id"].str.split(",")).explode("id", ignore_index=True)
    table.attrs["may_be_swapped"] = not has_header and "id" in column_names
    return table


def _match_set_columns(names: list[str]) -> dict[str, str]:
    """Map canonical names to the set-defining columns; {} if `names` are insufficient."""
    column_names = match_aliases(names, _COLUMN_ALIASES)
    for required, optional in (
        (("set", "contig", "position", "ref", "alt"), ("weight", "annotation")),
        (("set", "id"), ("weight", "annotation")),
        (("set", "contig", "position"), ("weight", "annotation")),
        (("contig", "start", "end"), ("set", "annotation")),
    ):
        if set(required) <= set(column_names):
            if (
                required[1] == "id"
                and normalize_name(column_names["id"]) == "id"
                and "start" in column_names
            ):
                continue  # the gene's ID in a table of intervals
            return {
                canonical_name: column_names[canonical_name]
                for canonical_name in (*required, *optional)
                if canonical_name in column_names
            }
    return {}


def _require_set_columns(names: list[str], source_name: str) -> dict[str, str]:
    if column_names := _match_set_columns(names):
        return column_names
    raise DaskgenError(
        f"{source_name} needs {_REQUIRED_COLUMNS}; it has {format_examples(names, 20)}."
    )


def _read_set_table(path: Path) -> tuple[TextTable, bool]:
    """Return the table and whether it has a header. Without one, infer the names from its shape."""
    if get_suffix(path) == ".bed" and path.with_suffix(".bim").exists():
        raise DaskgenError(f"{path} holds PLINK genotypes, not intervals. Pass a table of sets.")

    def is_header(cells: list[str]) -> bool:
        return bool(_match_set_columns(cells))

    lines = ["" if x.startswith(_BED_DIRECTIVES) else x for x in read_lines(path, is_header)]
    data_lines = (line for line in lines if line and not line.startswith("#"))
    is_set_list = any(map(_SET_LIST_LINE.fullmatch, islice(data_lines, HEAD_LINE_COUNT)))
    try:
        header = detect_header(
            path,
            lines,
            _COLUMN_NAMES,
            is_header=is_header,
            infer_header=partial(_infer_header, is_set_list=is_set_list),
            separator=WHITESPACE if is_set_list else None,
        )
    except EmptyTableError:
        raise DaskgenError(f"{path} defines no sets: it has no rows.") from None
    if header.is_inferred or lines[header.start - 1].startswith("#"):  # BED's comment syntax
        lines = ["" if line.startswith("#") else line for line in lines]
    return build_layout(path, lines, header), not header.is_inferred


def _infer_header(head: TableHead, is_set_list: bool) -> TableHeader:
    """Name the columns of a file without a header from its width and its last row."""
    path, widths = head.path, head.count_used_cells()
    width = mode(reversed(widths.values()))
    line_indices = [index for index in widths if widths[index] == width]
    first, last = line_indices[0], head.cells[line_indices[-1]]
    first_cells = head.cells[first][:width]
    if all(find_column([cell], _COLUMN_NAMES) for cell in first_cells):
        raise make_line_error(
            path,
            first + 1,
            f"expected {_REQUIRED_COLUMNS}; got {format_examples(first_cells, 20)}.",
        )
    if get_suffix(path) == ".bed" and width >= 3:
        names = ["contig", "start", "end", "set", *(f"column {i + 1}" for i in range(4, width))]
    elif width == 2 or (width == 3 and not last[2].isdigit()):
        names = [
            "set",
            "variant_id",
            "weight" if NUMBER_PATTERN.fullmatch(last[-1]) else "annotation",
        ]
    elif width == 4 and last[2].isdigit() and not last[3].isdigit() and is_set_list:
        names = ["set", "listed_contig", "listed_position", "variant_id"]
    elif width in (5, 6) and last[2].isdigit() and last[3].isalpha() and last[4].isalpha():
        names = _GMMAT_COLUMNS
    else:
        message = f"expected a header with {_REQUIRED_COLUMNS}. A BED file's name must end in .bed."
        raise make_line_error(path, first + 1, message)
    return TableHeader(head.separator, names[:width], first)


def _validate_sets(
    columns: dict[str, pd.Series], make_error: RowErrorFactory, is_bed: bool
) -> pd.DataFrame:
    table = pd.DataFrame(
        {
            canonical_name: (
                _parse_numbers(column, canonical_name, make_error)
                if canonical_name in _NUMERIC_COLUMNS
                else to_text_cells(column)
            ).to_numpy()
            for canonical_name, column in columns.items()
        }
    )
    if "start" in table:
        for row in np.flatnonzero(table["end"] < table["start"])[:1]:
            raise make_error(row, "the interval ends before it starts.")
        table["start"] += is_bed
        interval_names = (
            table["contig"] + ":" + table["start"].astype(str) + "-" + table["end"].astype(str)
        )
        table["set"] = (
            table["set"].mask(table["set"].isin(MISSING_TOKENS), interval_names)
            if "set" in table
            else interval_names
        )
    for canonical_name, description in {
        "set": "set",
        "id": "variant",
        "contig": "chromosome",
    }.items():
        for row in (
            np.flatnonzero(table[canonical_name] == "")[:1] if canonical_name in table else ()
        ):
            raise make_error(row, f"the {description} has no name.")
    return table


def _parse_numbers(
    column: pd.Series, canonical_name: str, make_error: RowErrorFactory
) -> pd.Series:
    values = to_float_cells(column)
    is_coordinate = canonical_name != "weight"
    is_valid = (
        values.between(0, 2**32) & (values == values.round())
        if is_coordinate
        else values.abs() < 1e100
    )
    for row in np.flatnonzero(~is_valid)[:1]:
        expected = "an integer from 0 to 2^32" if is_coordinate else "a number"
        actual = "missing" if pd.isna(column.iloc[row]) else repr(str(column.iloc[row]))
        raise make_error(row, f"the {canonical_name} is {actual}; expected {expected}.")
    return values.astype(np.int64) if is_coordinate else values
