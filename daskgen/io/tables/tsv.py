"""Format tab-separated text at tens of millions of cells per second."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskgen.batching import ceil_div, iter_slices
from daskgen.errors import DaskgenError
from daskgen.io.records import find_line_starts
from daskgen.io.store.zarr_array import ZarrArray
from daskgen.io.tables.cell_escapes import escape_cells
from daskgen.kernels import text
from daskgen.typing import Array

_BATCH_ROWS = 10_000  # a batch's cells and text fit in the CPU cache


@dataclass(frozen=True)
class StringColumn:
    """A column of strings stored as newline-terminated bytes. Row i is line `codes[i]`."""

    lines: bytes
    starts: Array
    codes: Array | range

    @classmethod
    def from_strings(cls, strings: Sequence[str], codes: Array | None = None) -> StringColumn:
        return cls._from_lines(("\n".join(strings) + "\n").encode(), len(strings), codes)

    @classmethod
    def from_zarr(cls, array: ZarrArray, rows: slice) -> list[StringColumn]:
        """Read `rows` of an array that `is_native_text`, as one StringColumn per array column."""
        chunk_rows, n_columns = array.chunks[0], math.prod(array.chunks[1:])
        chunks = range(rows.start // chunk_rows, ceil_div(rows.stop, chunk_rows))
        all_lines = cls._from_lines(array.read_lines(chunks), len(chunks) * chunk_rows * n_columns)
        start, stop = (
            n_columns * (row - chunks.start * chunk_rows) for row in (rows.start, rows.stop)
        )
        columns = range(math.prod(array.shape[1:]))
        return [replace(all_lines, codes=range(start + i, stop, n_columns)) for i in columns]

    @classmethod
    def _from_lines(cls, lines: bytes, line_count: int, codes: Array | None = None) -> StringColumn:
        starts = find_line_starts(lines)
        if len(starts) != line_count + 1 or b"\t" in lines:
            raise DaskgenError("An ID or an allele contains a tab or a line break. Rename it.")
        return cls(lines, starts, range(line_count) if codes is None else codes)

    def escape(self) -> StringColumn:
        """Return the column with its cells escaped for a table that has CSV quoting."""
        if b'"' not in self.lines and b"'" not in self.lines and b"#" not in self.lines:
            return self
        cells = escape_cells(self.lines.decode().split("\n")[:-1])
        return replace(StringColumn.from_strings(cells), codes=self.codes)

    def __len__(self) -> int:
        return len(self.codes)

    @cached_property
    def _max_line_bytes(self) -> int:
        return int(np.diff(self.starts).max())

    def find_offsets(self, rows: slice) -> tuple[Array, int]:
        """Return the byte offsets of the lines of `rows`, and a bound on their total size."""
        codes = self.codes[rows]
        if not isinstance(codes, range):
            return self.starts.take(codes), self._max_line_bytes * len(codes)
        starts = self.starts[codes.start : codes[-1] + 2]
        return starts[: -1 : codes.step], int(starts[-1] - starts[0])


def format_rows(columns: Sequence[StringColumn | Array]) -> bytes:
    """Format `columns` as tab-separated lines: floats to six significant digits, and NaN as NA."""
    texts = [column.lines if isinstance(column, StringColumn) else b"" for column in columns]
    heap = np.frombuffer(b"".join([*texts, bytes(text.PADDING_BYTES)]), np.uint8)
    offsets = np.cumsum([0, *map(len, texts)])
    kinds, batches = np.array(list(map(_get_column_kind, columns))), []
    for rows in iter_slices(len(columns[0]), _BATCH_ROWS):
        cells = np.empty((len(columns), rows.stop - rows.start))
        size = cells.size * (text.MAX_NUMBER_BYTES + 1) + text.PADDING_BYTES
        for column, column_cells, offset in zip(columns, cells, offsets, strict=False):
            if isinstance(column, StringColumn):
                starts, max_bytes = column.find_offsets(rows)
                column_cells[:], size = starts + offset, size + max_bytes
            else:
                column_cells[:] = column[rows]
        out = np.empty(size, np.uint8)
        batches.append(out[: text.format_table(kinds, cells, heap, out)].tobytes())
    return b"".join(batches)


def _get_column_kind(column: StringColumn | Array) -> int:
    if isinstance(column, StringColumn):
        return text.TEXT
    return text.FLOAT if column.dtype.kind == "f" else text.INTEGER


def format_header(names: Sequence[str]) -> bytes:
    return ("\t".join(escape_cells(names)) + "\n").encode()
