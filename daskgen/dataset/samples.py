"""Join pandas objects to the genotyped samples by ID, never by position."""

import numpy as np
import pandas as pd

from daskgen.errors import DaskgenError, format_examples
from daskgen.log import logger
from daskgen.typing import Array


def make_sample_index(ids: Array | pd.Index, source: str) -> pd.Index:
    """Return `ids` as a string index; raise on duplicates.

    `source` names their origin in messages.
    """
    index = pd.Index(ids)
    if index.hasnans:
        raise DaskgenError(f"Some sample IDs of the {source} are missing. Drop those rows.")
    if index.inferred_type == "bytes":
        index = index.map(bytes.decode)
    index = index.astype(str)
    if not index.is_unique:
        duplicates = index[index.duplicated()].unique()
        raise DaskgenError(
            f"Sample IDs repeat in the {source}: {format_examples(duplicates)}. Remove or rename "
            "the duplicates."
        )
    return index


def to_sample_table(values: object, source: str) -> pd.DataFrame:
    """Convert a Series or DataFrame to a DataFrame; raise unless it is indexed by sample ID."""
    if not isinstance(values, pd.Series | pd.DataFrame):
        raise DaskgenError(
            f"The {source} must be a pandas Series or DataFrame indexed by sample ID, not "
            f"{type(values).__name__}: samples are joined by ID, never by position. Use "
            "read_table(path), or pandas.DataFrame(values, index=sample_ids)."
        )
    index = values.index
    # Filtering or sorting rows turns a RangeIndex into an unnamed integer index.
    if isinstance(index, pd.MultiIndex) or (index.name is None and index.dtype.kind in "iu"):
        raise DaskgenError(
            f"The index of the {source} must be the sample IDs, not row numbers or a MultiIndex: "
            "samples are joined by ID, never by position. Use read_table(path) or "
            ".set_index('IID'); if these numbers are the IDs, use .rename_axis('sample_id')."
        )
    return pd.DataFrame(values)


def match_rows(samples: pd.Index, table: pd.DataFrame, source: str) -> Array:
    """Return the row of `table` for each of `samples`, or -1. A partial overlap is logged."""
    ids = make_sample_index(table.index, source)
    rows = ids.get_indexer(samples)
    if "FID" in table.columns and (rows < 0).all():
        joined_ids = make_sample_index(pd.Index(table["FID"].astype(str)) + "_" + ids, source)
        rows = joined_ids.get_indexer(samples)
        if (rows < 0).all():
            rows = _match_without_family(samples, ids, table["FID"], source)
    is_matched = rows >= 0
    if not is_matched.all() or len(ids) > len(samples):
        overlap = describe_overlap(samples, table, rows, source)
        if not is_matched.any():
            raise DaskgenError(f"{overlap} IDs are compared as text and must match exactly.")
        logger.info(overlap)
    return rows


def _match_without_family(
    samples: pd.Index, ids: pd.Index, families: pd.Series, source: str
) -> Array:
    """Join samples named by IID to a table that is indexed by FID_IID because other IIDs repeat."""
    pairs = zip(families, ids, strict=True)
    individual_ids = pd.Index([name.removeprefix(f"{family}_") for family, name in pairs])
    matched_rows = np.flatnonzero(individual_ids.isin(samples))
    return np.r_[matched_rows, -1][
        make_sample_index(individual_ids[matched_rows], source).get_indexer(samples)
    ]


def describe_overlap(samples: pd.Index, table: pd.DataFrame, rows: Array, source: str) -> str:
    """Describe how many IDs `match_rows` matched, with unmatched examples from both sides."""
    is_matched = rows >= 0
    is_unused = np.ones(len(table), dtype=bool)
    is_unused[rows[is_matched]] = False
    message = (
        f"Matched {is_matched.sum():,} of {len(samples):,} genotyped samples by ID to the "
        f"{source} ({len(table):,} rows)."
    )
    for side, unmatched in (("genotypes", samples[~is_matched]), (source, table.index[is_unused])):
        if len(unmatched):
            message += (
                f" IDs only in the {side}: {len(unmatched):,} ({format_examples(unmatched)})."
            )
    return message


def take_rows(column: pd.Series, rows: Array) -> pd.Series:
    """Reorder `column` by the `rows` from `match_rows`; unmatched samples are missing."""
    if column.dtype == bool:
        column = column.astype("boolean")
    return pd.Series(column.array.take(rows, allow_fill=True), name=column.name)


def take_columns(table: pd.DataFrame, rows: Array) -> list[pd.Series]:
    """Apply `take_rows` to each column except FID, which is used only for matching."""
    return [take_rows(column, rows) for name, column in table.items() if name != "FID"]


def align_single_column(samples: pd.Index, values: object, source: str) -> pd.Series:
    """Return a Series, or a table's only column other than FID, in the order of `samples`."""
    table = to_sample_table(values, source)
    if len(names := table.columns.drop("FID", errors="ignore")) != 1:
        raise DaskgenError(f"The {source} must have one column; got {format_examples(names)}.")
    return take_columns(table, match_rows(samples, table, source))[0]
