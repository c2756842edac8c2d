"""Read tables of variant weights: PGS Catalog files, summary statistics and PLINK score files."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from daskgen.errors import DaskgenError, format_examples
from daskgen.io.bounded_text import read_blocks, read_text_batches, read_whole_text
from daskgen.io.memory_budget import get_available_bytes
from daskgen.io.tables.layout import (
    TableHead,
    TableHeader,
    TextTable,
    build_layout,
    detect_header,
    find_column,
    match_aliases,
    normalize_name,
    read_text_table,
)
from daskgen.io.tables.samples import match_column
from daskgen.io.tables.text import WORKBOOK_SIGNATURE, decode_lines, make_line_error
from daskgen.io.tables.values import (
    MISSING_TOKENS,
    index_to_column,
    parse_columns,
    to_float_cells,
    to_text_cells,
)
from daskgen.log import logger

# In priority order, normalized by `normalize_name`. Harmonized (hm_) columns come first.
_COLUMN_ALIASES = {
    "id": ("hmrsid", "rsid", "variantid", "id", "snp", "snpid", "markername", "marker"),
    "contig": ("hmchr", "chromosome", "chrname", "chrom", "chr", "contig"),
    "position": ("hmpos", "basepairlocation", "chrposition", "position", "pos", "bp", "genpos"),
    "effect": ("effectallele", "ea", "a1", "allele"),
    "other": ("otherallele", "noneffectallele", "nea", "oa", "a2", "allele0", "omitted"),
}
_WEIGHT_COLUMNS = ("effectweight", "weight", "beta", "effect", "effectsize", "score")
_FREQUENCY_COLUMNS = ("effectallelefrequency", "allelefrequencyeffect", "eaf", "a1freq")
_RATIO_COLUMNS = ("oddsratio", "or", "hazardratio", "hr")
_MULTI_TRAIT_PREFIX = "effect_weight_"  # prefix of each trait's column in a multi-trait file
_NON_ADDITIVE_FLAGS = ("isdominant", "isrecessive", "ishaplotype", "isdiplotype", "isinteraction")
_MISSING_TOKENS = [*MISSING_TOKENS, "None"]
_HEADERLESS_ROW = re.compile(r"\S+ [ACGTID0-9]+( [-+]?\.?\d\S*)+", re.IGNORECASE)
_RATIO_TYPE = re.compile(r"#weight_type=(OR|HR|odds.?ratio|hazard.?ratio)\s*$", re.IGNORECASE)
_AMBIGUOUS_RATIOS = (
    "the weight type is a ratio, and such files hold ratios or their logarithms. "
    "Say which, with odds_ratios= (--odds-ratios or --no-odds-ratios)."
)
_FRAME = "The table of weights"
MATCHING_BYTES = 1200  # peak memory for each variant, while it is parsed and matched


def read_weights(
    source: Path | pd.DataFrame,
    columns: Sequence[str] | None,
    odds_ratios: bool | None,
    read_frequencies: bool = True,
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Yield batches of variants (id, contig, position, effect, other, frequency) and their weights.

    Each score has a column of weights. Matching a batch takes half of the memory budget.

    An unknown label is "", an unknown position -1, and an unknown weight NaN. The frequency is
    that of the effect allele, and is NaN if it is unknown or `read_frequencies` is False.
    """
    batch_bytes = get_available_bytes() // 2
    if isinstance(source, pd.DataFrame):
        batches = _split_frame(source, columns, batch_bytes // MATCHING_BYTES)
    else:
        batches = _read_batches(source, columns, batch_bytes)
    first_error = None
    is_scale_known: dict[str, bool] = {}  # a value <= 0 shows that a column holds logarithms
    for table, label_columns, weight_columns, declares_ratios, make_error in batches:
        first_error = first_error or make_error(0, _AMBIGUOUS_RATIOS)
        variants, scores = _parse_variants(table, label_columns, make_error), {}
        variants["frequency"] = (
            _parse_frequencies(table, make_error) if read_frequencies else np.nan
        )
        for name in weight_columns:
            values = _parse_numbers(table[name], make_error)
            if normalize_name(name) in _RATIO_COLUMNS if odds_ratios is None else odds_ratios:
                values = _take_logarithms(values, make_error)
                if name not in is_scale_known:
                    logger.info(f"The weights are the logarithms of {name}.")
                is_scale_known[name] = True
            elif declares_ratios and odds_ratios is None:
                is_scale_known[name] = is_scale_known.get(name) or bool((values <= 0).any())
            scores[name.removeprefix(_MULTI_TRAIT_PREFIX)] = values
        del table
        yield variants, pd.DataFrame(scores)
    if first_error is None:
        source_name = _FRAME if isinstance(source, pd.DataFrame) else source
        raise DaskgenError(f"{source_name} has no variants, so there is nothing to score.")
    if not all(is_scale_known.values()):
        raise first_error


class _Batch(NamedTuple):
    table: pd.DataFrame
    label_columns: dict[str, str]
    weight_columns: list[str]
    declares_ratios: bool
    make_error: Callable[[int, str], DaskgenError]


def _split_frame(
    frame: pd.DataFrame, columns: Sequence[str] | None, row_count: int
) -> Iterator[_Batch]:
    table = index_to_column(frame)
    labels, weights = _match_weight_columns(list(table.columns), columns, _FRAME)

    def make_error(start: int, row: int, message: str) -> DaskgenError:
        return DaskgenError(f"{_FRAME}, row {start + row + 1}: {message}")

    for start in range(0, len(table), row_count):
        rows = table.iloc[start : start + row_count].reset_index(drop=True)
        yield _Batch(rows, labels, weights, False, partial(make_error, start))


def _read_batches(path: Path, columns: Sequence[str] | None, batch_bytes: int) -> Iterator[_Batch]:
    layout, line_offset = None, 0
    is_workbook = next(read_blocks(path), b"").startswith(WORKBOOK_SIGNATURE)
    batches = read_text_batches(path, batch_bytes, MATCHING_BYTES)
    for data in [read_whole_text(path)] if is_workbook else batches:
        lines = decode_lines(path, data, _is_header, line_offset)
        if layout is None:
            layout, declares_ratios = _read_weight_table(path, lines)
            labels, weights = _match_weight_columns(layout.names, columns, str(path))
        else:
            header = TableHeader(layout.separator, layout.names, 0, is_inferred=True)
            layout = build_layout(path, lines, header, line_offset)
        line_offset += len(lines) - 1
        del data, lines
        if layout.rows:
            table = _parse_columns(layout, labels, weights)
            layout = replace(layout, rows=[])  # errors need only the line numbers
            yield _Batch(table, labels, weights, declares_ratios, layout.make_error)


def _parse_columns(layout: TextTable, labels: dict[str, str], weights: list[str]) -> pd.DataFrame:
    flags = [name for name in layout.names if normalize_name(name) in _NON_ADDITIVE_FLAGS]
    texts = {
        name: layout.get_column(layout.names.index(name)) for name in [*labels.values(), *flags]
    }
    frequency_column = find_column(layout.names, _FREQUENCY_COLUMNS)
    typed = [name for name in layout.names if name in weights or name == frequency_column]
    numbers = parse_columns(layout, typed, _MISSING_TOKENS, ["-9"])
    return pd.DataFrame(texts | {name: values.array for name, values in numbers.items()})


def _parse_variants(
    table: pd.DataFrame, labels: dict[str, str], make_error: Callable[[int, str], DaskgenError]
) -> pd.DataFrame:
    flags = [name for name in table.columns if normalize_name(name) in _NON_ADDITIVE_FLAGS]
    for name in flags:
        for row in np.flatnonzero(_to_strings(table[name]).str.lower().isin(["true", "1"]))[:1]:
            raise make_error(row, f"{name} is set, but only additive weights can be applied.")

    # A variant may be named NA.
    texts = {
        canonical_name: _to_strings(
            table[name], ["."] if canonical_name == "id" else _MISSING_TOKENS
        )
        for canonical_name, name in labels.items()
    }
    variants = pd.DataFrame(
        {canonical_name: texts.get(canonical_name, "") for canonical_name in _COLUMN_ALIASES}
    )
    variants["contig"] = variants["contig"].str.removesuffix(".0")
    position_cells = variants["position"][variants["position"] != ""].rename(labels.get("position"))
    position = _parse_numbers(position_cells, make_error).reindex(variants.index, fill_value=-1.0)
    for row in np.flatnonzero((position % 1 != 0) | (position > 2**53))[:1]:
        raise make_error(row, f"the position {position[row]} is not a whole number.")
    variants["position"] = np.where(variants["contig"] == "", -1, position).astype(np.int64)
    for canonical_name in ("effect", "other"):
        variants[canonical_name] = variants[canonical_name].str.upper()
    variants.loc[variants["other"].str.contains("/"), "other"] = ""  # several candidate alleles
    return variants


def _parse_frequencies(
    table: pd.DataFrame, make_error: Callable[[int, str], DaskgenError]
) -> pd.Series:
    """Return the effect allele frequencies; NaN for text such as the PGS Catalog's NR."""
    if (name := find_column(list(table.columns), _FREQUENCY_COLUMNS)) is None:
        return pd.Series(np.nan, table.index)
    values = to_float_cells(table[name])
    for row in np.flatnonzero((values < 0) | (values > 1))[:1]:
        raise make_error(
            row,
            f"{name} is {values[row]:g}, but a frequency must be from 0 to 1. Correct it, or pass "
            'frequencies="samples" (--frequencies samples) to ignore the column.',
        )
    return values


def read_annotation(path: str, column: str) -> pd.Series:
    """Read one `column` of a variant table, indexed by variant ID.

    "weight" is parsed as numeric.
    """
    layout = read_text_table(Path(path).expanduser(), _COLUMN_ALIASES["id"])
    id_name = find_column(layout.names, _COLUMN_ALIASES["id"])
    name = find_column(layout.names, (column,))
    if id_name is None or name is None or not layout.rows:
        raise DaskgenError(
            f"{path} needs rows under the columns variant_id and {column}; it has "
            f"{format_examples(layout.names, 30)}."
        )
    if column == "weight":
        values = _parse_numbers(
            parse_columns(layout, [name], (), ())[name].rename(name), layout.make_error
        )
    else:
        values = pd.Series(layout.get_column(layout.names.index(name)))
        values = values.mask(values.isin(_MISSING_TOKENS))
    return values.set_axis(layout.get_column(layout.names.index(id_name)))


def _is_header(cells: list[str]) -> bool:
    return find_column(cells, _COLUMN_ALIASES["effect"]) is not None


def _read_weight_table(path: Path, lines: list[str]) -> tuple[TextTable, bool]:
    """Return the table, and whether its preamble declares the weights to be ratios."""
    preamble = takewhile(lambda line: line.startswith("#") or not line.strip(), lines)
    names = (*_COLUMN_ALIASES["effect"], *_COLUMN_ALIASES["id"], *_COLUMN_ALIASES["contig"])
    header = detect_header(path, lines, names, infer_header=_infer_plink_header)
    return build_layout(path, lines, header), any(map(_RATIO_TYPE.match, preamble))


def _infer_plink_header(head: TableHead) -> TableHeader | None:
    """Name the columns of PLINK's headerless format: ID, effect allele and weight."""
    cells = head.cells[head.first_row]
    comments = (line for index, line in head.lines.items() if index < head.first_row)
    if not _HEADERLESS_ROW.fullmatch(" ".join(cells)) or any(map(_has_allele_column, comments)):
        return None
    if len(cells) > 3:
        message = "a file without a header must hold ID, allele and weight. Add a header."
        raise make_line_error(head.path, head.first_row + 1, message)
    return TableHeader(head.separator, ["id", "allele", "weight"], head.first_row)


def _has_allele_column(line: str) -> bool:
    return find_column(line.split()[1:], _COLUMN_ALIASES["effect"][:3]) is not None


def _match_weight_columns(
    names: list[str], columns: Sequence[str] | None, source_name: str
) -> tuple[dict[str, str], list[str]]:
    """Return the label columns by canonical name, and the weight columns."""
    label_columns = match_aliases(names, _COLUMN_ALIASES)
    # With ALLELE0, ALLELE1 is the effect allele. With Allele2, programs differ.
    if find_column(names, ("allele0",)) and (name := find_column(names, ("allele1",))):
        label_columns.setdefault("effect", name)
    available_columns = f"it has {format_examples(names, 30)}"
    if "effect" not in label_columns:
        raise DaskgenError(
            f"{source_name} needs a column effect_allele (or A1); {available_columns}."
        )
    if "id" not in label_columns and not {"contig", "position"} <= set(label_columns):
        raise DaskgenError(
            f"{source_name} needs a column variant_id, or chromosome and position; "
            f"{available_columns}."
        )
    if columns is not None:
        matches = [match_column(names, name) for name in columns]
        if not matches or None in matches or set(matches) & set(label_columns.values()):
            raise DaskgenError(
                f"{source_name} lacks the weights {format_examples(columns, 10)}; "
                f"{available_columns}."
            )
        return label_columns, list(dict.fromkeys(filter(None, matches)))
    default_column = find_column(names, (*_WEIGHT_COLUMNS, *_RATIO_COLUMNS))
    weight_columns = [name for name in names if name.startswith(_MULTI_TRAIT_PREFIX)] or (
        [default_column] if default_column else []
    )
    if not weight_columns:
        raise DaskgenError(
            f"{source_name} has no column effect_weight, beta or odds_ratio; {available_columns}. "
            "Name the weight columns with columns= (--columns)."
        )
    return label_columns, weight_columns


def _to_strings(column: pd.Series, missing_tokens: Sequence[str] = _MISSING_TOKENS) -> pd.Series:
    text = to_text_cells(column)
    return text.mask(text.isin(missing_tokens), "")


def _parse_numbers(column: pd.Series, make_error: Callable[[int, str], DaskgenError]) -> pd.Series:
    numbers = to_float_cells(column)
    for row in column.index[~np.isfinite(numbers) & column.notna()][:1]:
        raise make_error(
            row, f"{column.name} is {str(column[row])!r}, which is not a finite number."
        )
    return numbers


def _take_logarithms(
    values: pd.Series, make_error: Callable[[int, str], DaskgenError]
) -> pd.Series:
    for row in np.flatnonzero(values <= 0)[:1]:
        raise make_error(row, f"{values.name} is {values[row]:g}, but a ratio must be positive.")
    return values.map(np.log)
