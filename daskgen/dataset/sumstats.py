"""GWAS-SSF's column names, and a reader of summary statistics that have them."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.contigs import normalize_contig
from daskgen.dataset.labels import make_string_variable
from daskgen.errors import DaskgenError
from daskgen.io.bounded_text import LINE_BYTES, read_text_batches
from daskgen.io.location import Location, PathLike
from daskgen.io.memory_budget import check_memory, get_available_bytes
from daskgen.io.tables.cell_escapes import remove_formula_guards
from daskgen.io.tables.layout import detect_header
from daskgen.io.tables.values import MISSING_TOKENS

# The columns of `build_variant_table`, in GWAS-SSF's order, with their names in it.
_SITE_COLUMNS = {
    "contig": "chromosome",
    "position": "base_pair_location",
    "alt": "effect_allele",
    "ref": "other_allele",
    "id": "variant_id",
}
_TEXT_COLUMNS = [_SITE_COLUMNS[key] for key in ("contig", "ref", "alt", "id")]
# The statistics that GWAS-SSF requires, in its order, with their columns.
SSF_COLUMNS = {
    "variant_beta": "beta",
    "variant_se": "standard_error",
    "variant_frequency": "effect_allele_frequency",
    "variant_neg_log10_p": "neg_log_10_p_value",
}
_VARIABLE_BY_COLUMN = {column: name for name, column in SSF_COLUMNS.items()} | {"n": "variant_n"}
_MAX_BATCH_BYTES = 1 << 27
_HEAD_BYTES = 1 << 20  # searched for the header
_ROW_BYTES = 300  # to match a row to the genotypes


def label_site_columns(**columns: Any) -> dict[str, Any]:
    """Key the columns `contig`, `position`, `alt` and `ref` by their GWAS-SSF names."""
    return {_SITE_COLUMNS[key]: values for key, values in columns.items()}


def to_ssf_sites(variants: pd.DataFrame) -> pd.DataFrame:
    """Return the columns of a `build_variant_table` result in GWAS-SSF's order and names."""
    return variants[list(_SITE_COLUMNS)].rename(columns=_SITE_COLUMNS)


def read_associations(path: PathLike, max_p: float = 1) -> xr.Dataset:
    """Read a tab-separated table with GWAS-SSF's column names, such as `daskgen gwas` writes.

    `path` may be a URL, and may end in .gz, .bz2, .xz, .zst or .zip. If `max_p` is below 1, only
    the rows whose p-value is at most `max_p` are kept.
    """
    file, tables, required_bytes = Location.from_path(path), [], 0
    for table in _read_tables(file):
        if 0 < max_p < 1:
            table = table[table["neg_log_10_p_value"] >= -np.log10(max_p)]
        required_bytes += len(table) * _ROW_BYTES + 2 * int(table.memory_usage(deep=True).sum())
        if required_bytes <= get_available_bytes():
            tables.append(table)
    check_memory(required_bytes, f"Reading {file}", "lower --p1 and --p2")
    table = pd.concat(tables, ignore_index=True)
    return _to_dataset(table, pd.Index(table["chromosome"].unique()), file)


def read_association_batches(path: PathLike) -> Iterator[xr.Dataset]:
    """As `read_associations`, in consecutive batches of rows that fit in the memory budget."""
    contigs: dict[str, None] = {}
    file, has_all_contigs = Location.from_path(path), False
    if _is_pipe(file):  # which cannot be read a second time for its contigs
        yield read_associations(path)
        return
    for table in _read_tables(file):
        contigs |= dict.fromkeys(table["chromosome"].unique())
        # Whether these are PLINK's codes or autosomes depends on the other contigs of the file.
        if not has_all_contigs and {"23", "24", "25", "26"} & set(map(normalize_contig, contigs)):
            for batch in _read_tables(file):
                contigs |= dict.fromkeys(batch["chromosome"].unique())
            has_all_contigs = True
        yield _to_dataset(table, pd.Index(list(contigs), dtype=object), file)


def _is_pipe(file: Location) -> bool:
    return file.is_local and Path(file.url).is_fifo()


def _read_tables(file: Location) -> Iterator[pd.DataFrame]:
    batch_bytes, header = min(get_available_bytes() // 4, _MAX_BATCH_BYTES), b""
    source = Path(file.url) if _is_pipe(file) else file  # fsspec opens only seekable files
    for data in read_text_batches(source, batch_bytes, LINE_BYTES):
        if not header:
            header, data = _split_header(data, file)
        yield _parse_table(header + data, file)


def _split_header(data: bytes, file: Location) -> tuple[bytes, bytes]:
    """Return the header line of a file's first batch, and the lines below it."""
    lines = data[:_HEAD_BYTES].splitlines(keepends=True)
    start = detect_header(
        Path(str(file)),
        [line.decode("utf-8-sig", "replace").rstrip("\r\n") for line in lines],
        ("basepairlocation",),
        infer_header=lambda head: head.get_header(head.first_row),
        separator="\t",
    ).start
    return lines[start - 1], data[sum(map(len, lines[:start])) :]


def _parse_table(data: bytes, file: Location) -> pd.DataFrame:
    numbers = ["base_pair_location", "p_value", *_VARIABLE_BY_COLUMN]
    try:
        table = pd.read_table(
            io.BytesIO(data),
            usecols=lambda name: name in _TEXT_COLUMNS + numbers,
            dtype=dict.fromkeys(_TEXT_COLUMNS, object) | dict.fromkeys(numbers, float),
            na_values={name: list(MISSING_TOKENS) for name in numbers},
            keep_default_na=False,
        )
        if "neg_log_10_p_value" not in table and "p_value" in table:
            table["neg_log_10_p_value"] = -np.log10(table["p_value"].clip(lower=1e-320))
        required_columns = table[[*_TEXT_COLUMNS[:3], "base_pair_location", "neg_log_10_p_value"]]
        table["base_pair_location"] = required_columns["base_pair_location"].astype(np.int64)
    except (ValueError, KeyError) as error:
        raise DaskgenError(f"{file} is not a table that gwas wrote, or GWAS-SSF: {error}") from None
    return table


def _to_dataset(table: pd.DataFrame, contigs: pd.Index, file: Location) -> xr.Dataset:
    contig, position = (
        contigs.get_indexer(pd.Index(table["chromosome"])),
        table["base_pair_location"],
    )
    ids = table["variant_id"].tolist() if "variant_id" in table else ["."] * len(table)
    variables = {
        "variant_contig": ("variants", contig),
        "contig_id": make_string_variable("contigs", contigs),
        "variant_position": ("variants", position.to_numpy()),
        "variant_id": make_string_variable("variants", remove_formula_guards(ids)),
        "variant_allele": (("variants", "alleles"), table[_TEXT_COLUMNS[1:3]].to_numpy(object)),
    }
    for column in _VARIABLE_BY_COLUMN.keys() & set(table):
        variables[_VARIABLE_BY_COLUMN[column]] = (
            ("variants", "traits"),
            table[[column]].to_numpy(),
        )
    return xr.Dataset(variables, {"traits": [Path(str(file)).stem]})
