"""Iterate over a Dataset in blocks of variants, to write files in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import dask.array as da
import dask.threaded
import numpy as np
import xarray as xr
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull

from daskgen.batching import ceil_div
from daskgen.dataset.labels import VARIANT_LABELS, to_string_array
from daskgen.engine.blas import limit_blas_threads
from daskgen.engine.origins import get_origin
from daskgen.engine.resources import Workers, get_local_workers
from daskgen.engine.tasks import create_task, show_progress
from daskgen.io.tables.tsv import StringColumn
from daskgen.typing import Array

VariantBlock = dict[str, Any]
_BLOCK_CELLS = 1 << 20


def iter_results(tasks: Sequence[Delayed], workers: Workers, batch_size: int) -> Iterator[Any]:
    """Yield the results of `tasks` in order, prefetching `batch_size` on local threads."""
    graph = HighLevelGraph.merge(*(delayed.dask for delayed in tasks)).to_dict()
    pending: deque[Future[list[Any]]] = deque()
    prefetch_depth = min(batch_size, 2)  # overlapping batches keep all threads busy
    with (
        limit_blas_threads(),
        ThreadPoolExecutor(workers.threads) as pool,
        ThreadPoolExecutor(prefetch_depth) as prefetch_pool,
    ):
        for start in range(0, len(tasks), batch_size):
            keys = [delayed.key for delayed in tasks[start : start + batch_size]]
            batch, _ = cull(graph, keys)
            pending.append(
                prefetch_pool.submit(dask.threaded.get, batch, keys, pool=pool, callbacks=())
            )
            if len(pending) > prefetch_depth:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def build_block_tasks(
    ds: xr.Dataset, names: Sequence[str], edges: Sequence[int], *, as_string_columns: bool = False
) -> list[Delayed]:
    """Return one task per range between `edges`, which loads the labels and any existing `names`.

    With `as_string_columns`, `variant_id` is a `StringColumn` and `variant_allele` is a [REF, ALT]
    pair of them.
    """
    spans = [slice(*bounds) for bounds in pairwise(edges)]
    parts: dict[str, Sequence[Any]] = {}
    for name in (name for name in (*VARIANT_LABELS, *names) if name in ds):
        data = ds[name].data
        if name in VARIANT_LABELS and (stored := get_origin(data).stored_array):
            is_text = as_string_columns and stored.is_native_text and stored.shape[1:] in ((), (2,))
            read_rows = partial(StringColumn.from_zarr, stored) if is_text else stored.__getitem__
            parts[name] = [create_task(partial(read_rows, rows)) for rows in spans]
        elif isinstance(data, da.Array):
            chunks = (tuple(np.diff(edges).tolist()), *data.shape[1:])
            # Optimizing each array's graph separately would duplicate their shared tasks.
            blocks = data.rechunk(chunks, method="tasks").to_delayed(optimize_graph=False)
            parts[name] = list(blocks.ravel())
        else:
            parts[name] = [data[rows] for rows in spans]
    assemble = _assemble_string_columns if as_string_columns else _assemble_arrays
    return [
        create_task(assemble, *block, names=list(parts))
        for block in zip(*parts.values(), strict=True)
    ]


def _assemble_arrays(*parts: Array, names: Sequence[str]) -> VariantBlock:
    block = {"variant_id": np.full(len(parts[0]), ".", object)}
    return block | {
        name: to_string_array(part) if part.dtype.kind in "OSUT" else part
        for name, part in zip(names, parts, strict=True)
    }


def _assemble_string_columns(*parts: Any, names: Sequence[str]) -> VariantBlock:
    block = dict(zip(names, parts, strict=True))
    ids, alleles = block["variant_id"], block["variant_allele"]
    block["variant_id"] = (
        ids[0] if isinstance(ids, list) else _to_string_column(to_string_array(ids).tolist())
    )
    if not isinstance(alleles, list):
        refs, *alt_columns = to_string_array(alleles).T.tolist()
        alts = (
            [",".join(filter(None, row)) for row in zip(*alt_columns, strict=True)]
            if alt_columns[1:]
            else alt_columns[0]
        )
        block["variant_allele"] = [_to_string_column(refs), _to_string_column(alts)]
    return block


def _to_string_column(items: list[str]) -> StringColumn:
    return StringColumn.from_strings([item or "." for item in items] if "" in items else items)


def _choose_block_edges(ds: xr.Dataset, names: Sequence[str], threads: int) -> list[int]:
    """Return block edges aligned to a lazy variable's chunks, which may be costly to compute."""
    n_variants = ds.sizes["variants"]
    present_names = [name for name in (*names, *VARIANT_LABELS) if name in ds]
    max_rows = max(_BLOCK_CELLS * n_variants // sum(ds[name].size for name in present_names), 256)
    min_rows = min(max_rows, max(n_variants // (4 * threads), 256)) // 4
    chunks = next(
        (lazy_chunks[0] for name in present_names if (lazy_chunks := ds[name].chunks)),
        (n_variants,),
    )
    edges = [0]
    for stop in accumulate(chunks):
        if stop - edges[-1] >= min_rows or stop == n_variants > edges[-1]:
            start, n_blocks = edges[-1], ceil_div(stop - edges[-1], 2 * max_rows)
            edges += [start + (stop - start) * (i + 1) // n_blocks for i in range(n_blocks)]
    return edges


def map_variant_blocks[T](
    ds: xr.Dataset,
    names: Sequence[str],
    function: Callable[[VariantBlock, bool], T],
    *,
    as_string_columns: bool = False,
    label: str | None = None,
) -> Iterator[T]:
    """Yield `function(block, is_first)` for each block of variants, computed on local threads.

    A progress bar with `label` is shown if the variables are not yet computed.
    """
    workers = get_local_workers()
    needs_compute = any(
        ds[name].chunks and not get_origin(ds[name].data).stored_array for name in names
    )
    block_tasks = build_block_tasks(
        ds,
        names,
        _choose_block_edges(ds, names, workers.threads),
        as_string_columns=as_string_columns,
    )
    tasks = [create_task(function, block, i == 0) for i, block in enumerate(block_tasks)]
    with show_progress(label if needs_compute else None, len(tasks)) as progress_bar:
        for result in iter_results(tasks, workers, 2 * workers.threads):
            yield result
            if progress_bar is not None:
                progress_bar.update()
