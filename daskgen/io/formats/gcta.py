"""Read and write genomic relationship matrices (GRMs) in GCTA's formats."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from daskgen.batching import iter_slices
from daskgen.errors import InvalidInputError, format_examples
from daskgen.io.location import Location
from daskgen.io.tables.cell_escapes import check_ids
from daskgen.io.tables.tsv import StringColumn, format_rows
from daskgen.typing import Array

_BATCH_VALUES = 1 << 20
_BLOCK_ROWS = 128
_SPARSE_LINE = re.compile(r"\s*(\d{1,18}\s+\d{1,18}\s+[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*)?")
_ID_HEADERS = (["#FID", "IID"], ["FID", "IID"], ["#IID"], ["IID"])


def _write_ids(prefix: Location, ids: Sequence[str]) -> None:
    """Write PREFIX.grm.id, with each sample ID as both FID and IID."""
    prefix.with_suffix(".grm.id").write(format_rows([StringColumn.from_strings(ids)] * 2))


def write_dense_grm(
    prefix: Location, ids: Sequence[str], tiles: Iterable[tuple[int, int, Array]], n_variants: int
) -> None:
    """Write the lower triangle as float32 from (first row, first column, values) tiles."""
    check_ids(ids)
    with prefix.with_suffix(".grm.bin").open_write() as file:
        for first_row, first_column, values in tiles:
            for row, row_values in enumerate(np.ascontiguousarray(values, "<f4"), first_row):
                file.seek(4 * (row * (row + 1) // 2 + first_column))
                file.write(row_values[: row + 1 - first_column].data)
    n_pairs, counts = len(ids) * (len(ids) + 1) // 2, np.full(_BATCH_VALUES, n_variants, "<f4")
    with prefix.with_suffix(".grm.N.bin").open_write() as file:
        for start in range(0, n_pairs, _BATCH_VALUES):
            file.write(counts[: n_pairs - start].data)
    _write_ids(prefix, ids)


def write_sparse_grm(
    prefix: Location, ids: Sequence[str], rows: Array, columns: Array, values: Array
) -> None:
    """Write one line per entry: two zero-based indices into `ids`, and the value."""
    check_ids(ids)
    with prefix.with_suffix(".grm.sp").open_write() as file:
        for batch in iter_slices(len(rows), _BATCH_VALUES):
            file.write(format_rows([rows[batch], columns[batch], values[batch]]))
    _write_ids(prefix, ids)


def read_grm_ids(prefix: Location) -> tuple[list[str], list[str]]:
    """Return the FIDs and IIDs. PLINK 2's header line and IID-only form are accepted."""
    file = prefix.with_suffix(".grm.id")
    try:
        rows = [line.strip() for line in file.read().decode("utf-8-sig").split("\n")]
    except UnicodeDecodeError:
        raise InvalidInputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    cells = [row.split("\t" if "\t" in row else None) for row in rows if row]
    if cells and [cell.upper() for cell in cells[0]] in _ID_HEADERS:
        del cells[0]
    if {len(row) for row in cells} not in ({1}, {2}):
        raise InvalidInputError(
            f"{file} must have a line for each sample: its FID, a tab, and its IID."
        )
    return [row[0].strip() for row in cells], [row[-1].strip() for row in cells]


def read_dense_grm(prefix: Location, n_samples: int, rows: Array) -> Array:
    """Return the symmetric float32 submatrix for `rows`, reading one file row at a time."""
    file, expected_size = prefix.with_suffix(".grm.bin"), 2 * n_samples * (n_samples + 1)
    if (size := file.read_signature()[0]) != expected_size:
        raise InvalidInputError(
            f"{file} has {size:,} bytes, but the {n_samples:,} samples of {prefix}.grm.id need "
            f"{expected_size:,}. It is truncated, or the two files are from different GRMs."
        )
    order, values = np.argsort(rows), np.zeros((len(rows),) * 2, np.float32)
    sorted_rows = rows[order]
    with file.open_read() as stream:
        for rows_read, row in enumerate(sorted_rows.tolist(), 1):
            stream.seek(2 * row * (row + 1))
            row_values = np.frombuffer(stream.read(4 * (row + 1)), "<f4")
            values[order[rows_read - 1]][order[:rows_read]] = row_values[sorted_rows[:rows_read]]
    diagonal = values.diagonal().copy()
    for start in range(0, len(rows), _BLOCK_ROWS):  # each pair is now on one side of the diagonal
        block = slice(start, start + _BLOCK_ROWS)
        with np.errstate(all="ignore"):  # the caller reports non-finite values
            symmetrized = values[block, start:] + values[start:, block].T
        values[block, start:], values[start:, block] = symmetrized, symmetrized.T
    np.fill_diagonal(values, diagonal)
    return values


def check_same_matrix(prefix: Location, sample_count: int) -> None:
    """Raise if the dense and sparse files have different diagonals: they share one .grm.id."""
    rows, columns, values = read_sparse_grm(prefix, sample_count)
    is_diagonal = rows == columns
    with prefix.with_suffix(".grm.bin").open_read() as stream:
        for row, value in zip(rows[is_diagonal].tolist(), values[is_diagonal], strict=True):
            stream.seek(4 * (row * (row + 1) // 2 + row))
            entry = stream.read(4)
            if len(entry) < 4 or abs(np.frombuffer(entry, "<f4")[0] - value) > 1e-4 * abs(value):
                raise InvalidInputError(
                    f"{prefix}.grm.bin and {prefix}.grm.sp hold different matrices, and "
                    f"{prefix}.grm.id may belong to either. Delete the older matrix file."
                )


def read_sparse_grm(prefix: Location, n_samples: int) -> tuple[Array, Array, Array]:
    """Return the row indices, column indices and values of the entries."""
    file = prefix.with_suffix(".grm.sp")
    entry_dtype = [("row", np.int64), ("column", np.int64), ("value", np.float64)]
    requirement = (
        f"Each line of {file} must have two 0-based indices into {prefix}.grm.id and a value"
    )
    content = file.read()
    if not content.strip():
        raise InvalidInputError(f"{requirement}; the file is empty.")
    lines = content.decode("utf-8-sig", "replace").splitlines()
    try:
        entries = np.loadtxt(lines, entry_dtype, ndmin=1)
    except ValueError:
        invalid_lines = (line[:40] for line in lines if not _SPARSE_LINE.fullmatch(line))
        raise InvalidInputError(f"{requirement}; got {format_examples(invalid_lines)}.") from None
    indices = np.r_[entries["row"], entries["column"]]
    if len(invalid_indices := indices[(indices < 0) | (indices >= n_samples)]):
        raise InvalidInputError(
            f"{requirement}; got index {invalid_indices[0]:,} for {n_samples:,} samples."
        )
    if indices.max() < n_samples - 1 and (entries["row"] == entries["column"]).any():
        raise InvalidInputError(
            f"{file} ends at sample {indices.max() + 1:,}, and {prefix}.grm.id has {n_samples:,} "
            "lines. It is truncated, or the IDs have a title line or are from another GRM."
        )
    return entries["row"], entries["column"], entries["value"]
