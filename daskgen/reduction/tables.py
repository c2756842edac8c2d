"""Conversion of feature tables, from files or memory, to values and IDs."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.labels import load_array, make_string_variable, to_string_array
from daskgen.errors import DaskgenError, format_examples
from daskgen.io.location import Location, PathLike, StorageOptions
from daskgen.io.tables import features as feature_tables
from daskgen.io.tables.layout import SAMPLE_ID_NAMES, normalize_name
from daskgen.io.tables.samples import normalize_missing_options
from daskgen.typing import AnyVariable, Array

# Accessions of genes, probes, sites, variants and taxa; and of samples in the public archives.
_FEATURE_ID_PATTERN = re.compile(
    r"ENS[A-Z]*[GTP]\d{11}\S*|cg\d{8}\S*|rs\d+|ILMN_\d+|\d+\w*_at|[NX][MRP]_\d+\S*|hsa-\S+"
    r"|(?i:otu|asv)_?\d+|chr\w+[:_]\d+\S*"
)
_SAMPLE_ID_PATTERN = re.compile(
    r"GSM\d+\S*|[SED]R[RSX]\d{6,}|(TCGA|GTEX)[-.]\S+|(?i:sample)[ _.-]?\d+"
)
_MAX_SNIFFED_IDS = 200
_ID_NAMES = ("feature_id", "group_id", "sample_id")


def read_features(
    path: PathLike,
    *,
    features_in_rows: bool | None = None,
    id_column: str | None = None,
    missing: Iterable[str | float] = (),
    not_missing: Iterable[str | float] = (),
    storage_options: StorageOptions = None,
) -> xr.DataArray:
    """Read a numeric table of samples and features.

    Parameters
    ----------
    path
        A text file or workbook, as for `read_table`; a Parquet file; or a Zarr array or xarray
        group with one two-dimensional variable, which is read lazily.
    features_in_rows
        True if rows are features, and False if they are samples. By default rows are samples,
        unless the labels suggest otherwise, which is an error.
    id_column
        The column of row IDs. The default is a column with a conventional ID name, or a first
        column of unique strings. Without one, rows are numbered from 1.
    missing, not_missing
        As for `read_table`; for text files and workbooks only.
    storage_options
        Options for fsspec, if `path` is a Zarr URL.

    Returns
    -------
    A DataArray (samples, features) with `sample_id` and `feature_id`.

    Raises
    ------
    DaskgenError
        If a column is not numeric, IDs repeat, or the table appears to be transposed.

    Examples
    --------
    >>> pheno[["age", "height"]].to_csv("features.csv")
    >>> dg.read_features("features.csv").shape
    (200, 2)
    """
    location, file = Location.from_path(path, storage_options), Path(path).expanduser()
    is_parquet = file.suffix.lower() in (".parquet", ".pq") and location.is_local
    is_zarr, cells = (
        not location.is_local or file.is_dir(),
        normalize_missing_options(missing, not_missing),
    )
    if cells[0] and (is_parquet or is_zarr):
        raise DaskgenError(
            "missing (--missing) applies only to text files and workbooks. In Parquet or Zarr, "
            "store NaN."
        )
    if is_parquet:
        table = feature_tables.read_parquet_features(file, id_column, bool(features_in_rows))
    elif is_zarr:
        table = feature_tables.open_zarr_features(location)
    else:
        table = feature_tables.read_text_features(file, id_column, bool(features_in_rows), *cells)
    hint = (
        "If so, pass --features-in-rows, or features_in_rows=True to read_features; if not, "
        "--samples-in-rows, or features_in_rows=False."
    )
    values, samples, features = extract_values_and_ids(table, features_in_rows, hint)
    coords = build_id_coordinates(sample=samples, feature=features)
    result = xr.DataArray(values, coords, ("samples", "features"))
    result.encoding["source"] = str(location)  # so that no output replaces the table
    return result


def is_genotype_store(path: PathLike, storage_options: StorageOptions = None) -> bool:
    location = Location.from_path(path, storage_options)
    return (not location.is_local or Path(location.url).is_dir()) and (
        location / "call_genotype"
    ).exists()


def extract_values_and_ids(
    data: Any,
    features_in_rows: bool | None = None,
    hint: str = "If so, pass its transpose; if not, wrap it in xr.DataArray(table, "
    'dims=("samples", "features")).',
) -> tuple[Any, Array, Array]:
    """Return the (samples, features) values of `data`, and the unique IDs of both axes."""
    labels: list[Any] = [None, None]
    index_name = None
    if isinstance(data, xr.Dataset):
        data = _find_single_table(data)
    if isinstance(data, pd.DataFrame):
        for axis, index in enumerate(data.axes):
            is_numbered = not axis and index.equals(pd.RangeIndex(len(data))) and not index.name
            labels[axis] = None if is_numbered else index.to_flat_index()
        index_name = data.index.name
    elif isinstance(data, xr.DataArray) and data.ndim == 2:
        names = [normalize_name(str(dim)).removesuffix("s") for dim in data.dims]
        if any(is_sample_dim := [name in SAMPLE_ID_NAMES for name in names]):
            features_in_rows = not is_sample_dim[0]
        labels, index_name = [_load_labels(data, dim) for dim in data.dims], names[0]
        data = data.data
    if features_in_rows is None and (evidence := _detect_features_in_rows(index_name, *labels)):
        raise DaskgenError(f"The table seems to have features in rows ({evidence}). {hint}")
    if isinstance(data, pd.DataFrame):
        data = _convert_to_numeric(data)
    elif type(data).__module__.startswith("zarr.") and hasattr(data, "chunks"):
        data = da.from_array(data, data.chunks)
    if not isinstance(data, np.ndarray | da.Array) or data.ndim != 2:
        raise DaskgenError(
            "data must be samples x features: a DataFrame, an array of two dimensions, genotypes, "
            f"or a table's path; got {type(data).__name__}."
        )
    if data.dtype.kind not in "biuf":
        raise DaskgenError(f"data must be real numbers; got dtype {data.dtype}.")
    if np.isnan(data.shape).any():
        raise DaskgenError("The Dask array's shape is unknown. Call its compute_chunk_sizes().")
    if isinstance(data, np.matrix):
        data = np.asarray(data)
    if features_in_rows:
        data, labels = data.T, labels[::-1]
    samples, features = (
        to_string_array(
            [f"{prefix}{i + 1}" for i in range(size)] if axis_labels is None else axis_labels
        )
        for axis_labels, size, prefix in zip(labels, data.shape, ("", "x"), strict=True)
    )
    return data, validate_unique_ids(samples, "sample"), validate_unique_ids(features, "feature")


def _find_single_table(group: xr.Dataset) -> xr.DataArray:
    tables = [name for name, variable in group.data_vars.items() if variable.ndim == 2]
    if len(tables) != 1:
        raise DaskgenError(
            f"The Dataset or Zarr group has {len(tables)} variables of two dimensions; expected 1. "
            "Pass the table's variable or its path."
        )
    return group.set_coords([name for name in _ID_NAMES if name in group])[tables[0]]


def _load_labels(table: xr.DataArray, dim: Any) -> Array | None:
    for name in (*_ID_NAMES, dim):
        if name in table.coords and table.coords.variables[name].dims == (dim,):
            return load_array(table.coords.variables[name].data)
    return None


def _detect_features_in_rows(index_name: Any, rows: Any, columns: Any) -> str | None:
    if normalize_name(str(index_name)) in feature_tables.FEATURE_ID_NAMES:
        return f"its rows are named by {index_name!r}"
    for kind, ids, pattern in (
        ("rows", rows, _FEATURE_ID_PATTERN),
        ("columns", columns, _SAMPLE_ID_PATTERN),
    ):
        leading_ids = [] if ids is None else ids[:_MAX_SNIFFED_IDS].tolist()
        if (
            len(matches := [name for name in leading_ids if pattern.fullmatch(str(name))])
            > len(leading_ids) / 2
        ):
            return f"its {kind} are named {format_examples(matches)}"
    return None


def build_id_coordinates(**ids: Array) -> dict[str, AnyVariable]:
    return {f"{kind}_id": make_string_variable(f"{kind}s", names) for kind, names in ids.items()}


def _convert_to_numeric(table: pd.DataFrame) -> Array:
    if np.dtype(object) in (dtypes := table.dtypes.tolist()):
        table = table.infer_objects()
        dtypes = table.dtypes.tolist()
    if invalid_dtypes := {dtype for dtype in set(dtypes) if dtype.kind not in "biuf"}:
        names = [name for name, dtype in zip(table, dtypes, strict=True) if dtype in invalid_dtypes]
        cells = table.iloc[:, list(table).index(names[0])].dropna().astype(str)
        invalid_cells = cells[pd.to_numeric(cells, "coerce").isna()]
        example = f" (such as {invalid_cells.iloc[0]!r})" if len(invalid_cells) else ""
        raise DaskgenError(
            f"Column {format_examples(names)} is not numeric{example}. Remove it or encode it as "
            "numbers; row IDs belong in the index (--id-column)."
        )
    if all(isinstance(dtype, np.dtype) and dtype.kind == "f" for dtype in set(dtypes)):
        return table.to_numpy()
    return table.to_numpy(np.float64, na_value=np.nan)


def validate_unique_ids(ids: Array, kind: str) -> Array:
    if len(set(ids)) < len(ids):
        repeated = dict.fromkeys(ids[pd.Index(ids).duplicated()])
        raise DaskgenError(
            f"More than one {kind} is named {format_examples(repeated)}. Rename or drop one."
        )
    return ids
