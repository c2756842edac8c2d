"""Infer the type of each table column and mark missing values."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from daskgen.io.tables.layout import TextTable
from daskgen.io.tables.text import CELL_SEPARATOR
from daskgen.log import logger
from daskgen.typing import Array

MISSING_TOKENS = frozenset(
    ("", ".", "NA", "na", "N/A", "n/a", "NaN", "nan", "NAN", "<NA>", "#NA", "#N/A")
)
# These can be categories, so they are missing only in numeric columns. "None" can mean zero.
_NUMERIC_MISSING_TOKENS = {"na", "n.a.", "null", "missing", "-", "?", "#div/0!", "#value!", "#num!"}
_BOOLEANS = {"true": True, "false": False}
_THOUSANDS_PATTERNS = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,\s']\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.\s']\d{3})+(,\d*)?"),
}


def index_to_column(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with string column names, and with a named index as a column."""
    return frame.reset_index(drop=frame.index.name in (None, *frame)).rename(columns=str)


def to_text_cells(column: pd.Series) -> pd.Series:
    """Convert `column` to strings, with "" for missing values."""
    return column.astype(object).where(column.notna(), "").astype(str)


def to_float_cells(column: pd.Series) -> pd.Series:
    """Convert `column` to floats, with NaN for cells that are not numbers."""
    cells = column if column.dtype.kind in "iuf" else column.astype(object)
    return pd.to_numeric(cells, errors="coerce").astype(float)


def parse_columns(
    layout: TextTable, names: list[str], missing: Collection[str], not_missing: Collection[str]
) -> dict[str, pd.Series]:
    """Parse the named columns as numbers, booleans or categories."""
    if not names:
        return {}
    missing_tokens = (MISSING_TOKENS | set(missing)) - set(not_missing)
    has_decimal_comma = layout.separator == ";" and any(
        re.search(r"\d,\d", row) for row in layout.rows[:200]
    )
    decimal = "," if has_decimal_comma else "."
    column_indices = {name: index for index, name in enumerate(layout.names)}
    table = pd.read_csv(
        io.BytesIO("\n".join(layout.rows).encode()),
        sep=CELL_SEPARATOR,
        header=None,
        usecols=[column_indices[name] for name in names],
        quoting=csv.QUOTE_NONE,
        decimal=decimal,
        na_values=list(missing_tokens),
        keep_default_na=False,
        low_memory=False,
    )
    missing_codes = [code for token in missing if (code := _parse_number(token, ".")) is not None]
    columns = {}
    for name, (_, column) in zip(names, table.items(), strict=True):
        if column.dtype.kind not in "iuf":
            column = _infer_column(layout, name, column, missing_tokens, not_missing, decimal)
        if missing_codes and column.dtype.kind in "iuf":
            column = column.mask(column.isin(missing_codes))
        if "-9" not in not_missing:
            _check_minus_nine(layout, name, column)
        columns[name] = column
    return columns


def _infer_column(
    layout: TextTable,
    name: str,
    column: pd.Series,
    missing_tokens: Collection[str],
    not_missing: Collection[str],
    decimal: str,
) -> pd.Series:
    """Infer the type of a column that pandas left as text, parsing each distinct cell once."""
    codes, unique_cells = pd.factorize(column)
    labels = [str(label).strip() for label in unique_cells.tolist()]
    observed_labels = {label for label in labels if label not in missing_tokens}

    def map_labels(value_by_label: Mapping[str, object], dtype: str) -> pd.Series:
        values = pd.Series([*map(value_by_label.get, labels), None], dtype=dtype)
        return values.take(codes).reset_index(drop=True)

    def find_first_row(candidates: Collection[str]) -> tuple[int, str]:
        code = next(code for code, label in enumerate(labels) if label in candidates)
        return int(np.argmax(codes == code)), labels[code]

    if observed_labels and all(label.lower() in _BOOLEANS for label in observed_labels):
        return map_labels({label: _BOOLEANS[label.lower()] for label in observed_labels}, "boolean")

    value_labels = {
        x for x in observed_labels if x.lower() not in _NUMERIC_MISSING_TOKENS or x in not_missing
    }
    primary_values = {label: _parse_number(label, decimal) for label in value_labels}
    alternate_values = {
        label: _parse_number(label, "." if decimal == "," else ",") for label in value_labels
    }
    interpretations = [
        interpretation
        for interpretation in (primary_values, alternate_values)
        if None not in interpretation.values()
    ]
    if len(interpretations) == 2:
        ambiguous_labels = {
            x for x in value_labels if primary_values[x] != alternate_values[x] and decimal not in x
        }
        if ambiguous_labels and not any(decimal in label for label in value_labels):
            row, label = find_first_row(ambiguous_labels)
            raise layout.make_error(
                row,
                f"{label!r} in column {name!r} could be {primary_values[label]:g} or "
                f"{alternate_values[label]:g}. Save the table with one decimal mark and no "
                "thousands separators.",
            )
    if interpretations and (value_labels or not observed_labels):
        return map_labels(interpretations[0], "float64")

    text_labels = {label for label in value_labels if primary_values[label] is None}
    if text_labels and len(value_labels) > 2 * len(text_labels):
        row, label = find_first_row(text_labels)
        logger.warning(
            f"{layout.path}, line {layout.line_numbers[row]}: column {name!r} is read as text "
            f"because {label!r} is not a number. If it means missing, pass "
            f"{_format_missing_option(label)}."
        )
    return map_labels(
        {label: unicodedata.normalize("NFC", label) for label in observed_labels}, "category"
    )


def _parse_number(text: str, decimal: str) -> float | None:
    """Parse `text` with the given `decimal` mark; return None if it is not a number."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    if text.startswith("(") and text.endswith(")"):  # a spreadsheet's negative number
        text = "-" + text[1:-1]
    if _THOUSANDS_PATTERNS[decimal].fullmatch(text):
        text = re.sub(rf"[^-\d{decimal}]", "", text)
    if "_" in text or (decimal == "," and "." in text):  # float() parses 1_2 as 12
        return None
    try:
        return float(text.replace(decimal, "."))
    except ValueError:
        return None


def _format_missing_option(label: str) -> str:
    return f"missing=[{label!r}] (--missing={label})"


def _check_minus_nine(layout: TextTable, name: str, column: pd.Series) -> None:
    """Raise if `column` holds a -9 that may be PLINK's missing-value code."""
    if column.dtype == "category":
        is_minus_nine = (column == "-9").to_numpy()
    elif column.dtype.kind in "if":
        is_minus_nine = column.to_numpy() == -9
        if is_minus_nine.any() and _is_minus_nine_plausible(
            column.to_numpy()[~is_minus_nine], int(is_minus_nine.sum())
        ):
            return
    else:
        return
    if is_minus_nine.any():
        raise layout.make_error(
            int(is_minus_nine.argmax()),
            f"column {name!r} holds -9, which may be a code for missing. If it is, pass "
            f"{_format_missing_option('-9')}; if it is a value, pass not_missing=['-9'] "
            "(--not-missing=-9).",
        )


def _is_minus_nine_plausible(other_values: Array, n_minus_nine: int) -> bool:
    """Return whether `other_values` extend down to about -9, and -9 is not unusually frequent."""
    low_values, counts = np.unique(
        other_values[(other_values > -99) & (other_values <= -6)], return_counts=True
    )
    survey_codes_only = np.isin(low_values, (-7, -8)).all()
    return not survey_codes_only and n_minus_nine <= 2 * int(counts.max()) + 1
