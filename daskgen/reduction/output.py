"""Output of reduced tables, and saving and loading of fits."""

import csv
import io
import json
from collections.abc import Iterable, Iterator

import dask.array as da
import xarray as xr

from daskgen.dataset.output import write_spreadsheet_table
from daskgen.engine.resources import get_local_workers
from daskgen.engine.tasks import compute_tasks
from daskgen.errors import DaskgenError
from daskgen.io.location import Location
from daskgen.io.tables.cell_escapes import check_ids, escape_cells
from daskgen.io.tables.tsv import format_header, format_rows
from daskgen.log import logger
from daskgen.reduction.mapping import mapping_key
from daskgen.typing import Array


def write_reduced(result: xr.Dataset, prefix: Location) -> None:
    ids, names = result["sample_id"].values.tolist(), result["group_id"].values.tolist()
    check_ids([*ids, *names])
    with prefix.with_suffix(".reduced.tsv").open_write() as file:
        file.write(format_header(["IID", *names]))
        for name, row in zip(escape_cells(ids), _iter_rows(result["reduced"].data), strict=True):
            cells = format_rows([row])[:-1].replace(b"\n", b"\t")
            file.write(b"%b\t%b\n" % (name.encode(), cells))
    logger.info(f"Wrote {prefix}.reduced.tsv.")


def _iter_rows(table: Array | da.Array) -> Iterator[Array]:
    if not isinstance(table, da.Array):
        yield from table
        return
    for chunk_row in range(table.numblocks[0]):
        yield from compute_tasks([table.blocks[chunk_row]], None, get_local_workers())[0]


def write_fit(fit: xr.Dataset, prefix: Location) -> None:
    fit = fit.drop_vars(["reduced", "sample_id"]).compute()
    key = mapping_key(fit)
    for name in ("mapping", "indices"):
        key[name] = list(map(_join_items, key[name]))
    write_spreadsheet_table(key, prefix.with_suffix(".key.tsv"))
    prefix.with_suffix(".fit.json").write(json.dumps(fit.to_dict()).encode())
    logger.info(f"Wrote {prefix}.key.tsv and .fit.json.")


def _join_items(items: Iterable[object]) -> str:
    """Join items with semicolons, quoting as CSV does an item that contains one."""
    line = io.StringIO()
    csv.writer(line, delimiter=";", lineterminator="").writerow(items)
    return line.getvalue()


def read_fit(file: Location) -> xr.Dataset:
    try:
        return xr.Dataset.from_dict(json.loads(file.read()))
    except ValueError, TypeError, KeyError, AttributeError:
        raise DaskgenError(f"{file} is not a .fit.json file written by partition.") from None
