"""Read a large numeric table whose rows are samples or features, with or without IDs."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from daskgen.errors import DaskgenError
from daskgen.io.location import Location
from daskgen.io.tables.layout import (
    ROW_NAMES,
    SAMPLE_ID_NAMES,
    TextTable,
    find_column,
    normalize_name,
    read_text_table,
)
from daskgen.io.tables.samples import (
    check_unnamed_columns,
    find_id_column,
    match_column,
    read_row_ids,
)
from daskgen.io.tables.text import CELL_SEPARATOR
from daskgen.io.tables.values import parse_columns
from daskgen.log import logger

# Normalized by `normalize_name`. `_FEATURE_KEYS` columns are IDs even if numeric.
_FEATURE_KINDS = (
    *("feature", "gene", "probe", "probeset", "transcript", "cpg", "otu", "asv"),
    *("protein", "peptide", "metabolite", "mirna", "taxon", "variant", "snp"),
)
_FEATURE_KEYS = (
    *(f"{kind}id" for kind in (*_FEATURE_KINDS, "ensembl", "ensemblgene", "entrez", "entrezgene")),
    *("idref", "ilmnid", "targetid", "rsid", "gene"),
)
FEATURE_ID_NAMES = (
    *_FEATURE_KEYS,
    *_FEATURE_KINDS,
    "genename",
    "genesymbol",
    "hugosymbol",
    "symbol",
)
_SUMMARY_LABELS = ("total", "totals", "grandtotal", "sum", "mean", "average")
_NON_VALUE_COLUMNS = ("", ROW_NAMES, "FID")


def read_text_features(
    path: Path,
    id_column: str | None,
    features_in_rows: bool,
    missing: list[str],
    not_missing: list[str],
) -> pd.DataFrame:
    """Read delimited text or a workbook, in the formats of `read_table`."""
    explicit_names = () if id_column is None else (normalize_name(id_column),)
    layout = read_text_table(path, (*explicit_names, *SAMPLE_ID_NAMES, *FEATURE_ID_NAMES))
    if not layout.rows:
        raise DaskgenError(f"{path} has a header but no rows.")
    check_unnamed_columns(layout)
    if id_column is None:
        id_name = _detect_id_column(
            path, layout.names, lambda: layout.get_column(0), features_in_rows
        )
    else:
        id_name = find_id_column(layout, id_column)
    column_indices = [
        index
        for index, name in enumerate(layout.names)
        if name not in (id_name, *_NON_VALUE_COLUMNS)
    ]
    table = _parse_features(layout, column_indices, missing, not_missing)
    if id_name is not None:
        table = table.set_axis(pd.Index(read_row_ids(layout, id_name), name=id_name))
    for last_label in (*table.index[-1:], *(table.columns[-1:] if features_in_rows else ())):
        if normalize_name(str(last_label)).rstrip(":") in _SUMMARY_LABELS:
            raise DaskgenError(
                f"{path} ends with {last_label!r}, which looks like a summary of the table. "
                "Delete it, or rename it if it is data."
            )
    return table


def _detect_id_column(
    path: Path, names: list[str], read_first_column: Callable[[], list[str]], features_in_rows: bool
) -> str | None:
    first_name = names[0]
    if normalize_name(first_name) in (FEATURE_ID_NAMES if features_in_rows else _FEATURE_KEYS):
        return first_name
    if name := find_column(names[:1] if features_in_rows else names, SAMPLE_ID_NAMES):
        return name
    if features_in_rows and (name := find_column(names, FEATURE_ID_NAMES)):
        return name
    if first_name == ROW_NAMES or _is_label_column(read_first_column()):
        return first_name
    logger.info(
        f"{path} has no column of IDs, so every column is a "
        f"{'sample' if features_in_rows else 'feature'}. If one holds IDs, name it with "
        "--id-column (id_column=)."
    )
    return None


def _is_label_column(cells: list[str]) -> bool:
    """Return whether most `cells` are distinct and most are not numbers."""
    numbers = pd.to_numeric(
        pd.Series(cells).str.replace(r"[\s,.'()\u2212]", "", regex=True), "coerce"
    )
    return len(set(cells)) > len(cells) / 2 and numbers.isna().mean() > 0.5


def _parse_features(
    layout: TextTable, column_indices: list[int], missing: list[str], not_missing: list[str]
) -> pd.DataFrame:
    names = [layout.names[index] for index in column_indices]
    if missing:
        return pd.DataFrame(parse_columns(layout, names, missing, not_missing))
    with suppress(ValueError):  # fast path for purely numeric tables
        values = np.loadtxt(
            layout.rows, delimiter=CELL_SEPARATOR, usecols=column_indices, comments=None, ndmin=2
        )
        ambiguous_columns = [names[index] for index in np.flatnonzero((values == -9).any(axis=0))]
        # raises on a -9 that may mean missing
        parse_columns(layout, ambiguous_columns, (), not_missing)
        return pd.DataFrame(values, columns=names, copy=False)
    return pd.DataFrame(parse_columns(layout, names, (), not_missing))


def read_parquet_features(
    path: Path, id_column: str | None, features_in_rows: bool
) -> pd.DataFrame:
    try:
        table = pd.read_parquet(path)
    except ImportError:
        raise DaskgenError("Parquet needs pyarrow: pip install 'daskgen[parquet]'.") from None
    except FileNotFoundError:
        raise DaskgenError(f"Cannot read {path}: No such file or directory.") from None
    except (OSError, ValueError) as error:
        raise DaskgenError(f"Cannot read {path} as Parquet: {error}") from None
    names = list(map(str, table.columns))
    if id_column is not None:
        if (id_name := match_column(names, id_column)) is None:
            raise DaskgenError(f"{path} has no column {id_column!r}.")
    else:
        has_index = not isinstance(table.index, pd.RangeIndex)
        if table.empty or (has_index and not find_column(names, SAMPLE_ID_NAMES)):
            return table
        id_name = _detect_id_column(
            path, names, lambda: list(map(str, table.iloc[:, 0])), features_in_rows
        )
        if id_name is None:
            return table
    return table.set_index(table.columns[names.index(id_name)])


def open_zarr_features(directory: Location) -> Any:
    """Open a Zarr array, or a Zarr group through xarray."""
    import xarray as xr
    import zarr

    options: Any = None if directory.is_local else dict(directory.options)
    try:
        node = zarr.open(directory.url, mode="r", storage_options=options)
        if isinstance(node, zarr.Array):
            return node
        return xr.open_zarr(directory.url, storage_options=options, consolidated=False)
    except (OSError, KeyError, ValueError) as error:
        raise DaskgenError(f"Cannot read {directory} as Zarr: {error}") from None
