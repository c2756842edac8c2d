"""Statistics of sample pairs: dense in memory, tiled into Zarr, or sparse above a threshold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from dask.delayed import Delayed

from daskgen.dataset.labels import make_string_variable
from daskgen.dataset.results import ResultDestination, ResultWriter
from daskgen.engine.checkpoint import ResumableJob
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.gram import GramBlock, TiledGram, estimate_gather_bytes
from daskgen.engine.gram_tiles import BufferedTile, Float32GramTile
from daskgen.engine.tasks import compute_tasks, create_task
from daskgen.errors import DaskgenError
from daskgen.io.location import Location, MissingFileError
from daskgen.io.memory_budget import PROCESS_BYTES, make_budget_error
from daskgen.io.store.zarr_array import ZSTD, ZarrArray
from daskgen.typing import AnyVariable, Array

_PAIR_DIMS = ("samples_0", "samples_1")
_PAIR_DTYPE = np.dtype([("row", np.int32), ("column", np.int32), ("value", np.float32)])
_BYTES_PER_PAIR = 32  # peak use while gathering and sorting
_MIN_TILE_BYTES = 64 << 20


@dataclass(frozen=True)
class PairStatistic:
    """A pairwise statistic: the tile class that accumulates its sums, and their finalizer."""

    name: str
    finalize: Callable[[GramBlock], GramBlock]  # from the sums to float32 values
    tile_class: type[BufferedTile] = Float32GramTile
    sparse_has_diagonal: bool = True


def compute_dense_pairs(
    matrix: EncodedMatrix,
    statistic: PairStatistic,
    ids: AnyVariable,
    attrs: dict[str, Any],
    destination: ResultDestination | None,
) -> xr.Dataset:
    n_samples, name = len(ids), statistic.name
    labels = {"sample_id": ids} | {
        axis: make_string_variable(axis, ids.values) for axis in _PAIR_DIMS
    }
    if destination is None:
        description = f"A matrix of {n_samples:,} x {n_samples:,} samples"
        matrix.reserve_client_memory(
            estimate_gather_bytes(n_samples, 4), description, "write it to Zarr with out="
        )
        values, totals = TiledGram(matrix, tile_class=statistic.tile_class).gather(
            attrs["analysis"].upper(), statistic.finalize
        )
        return xr.Dataset(
            {name: (_PAIR_DIMS, values)}, labels, attrs | {"n_variants": totals.n_variants}
        )

    job, gram = _start_job(matrix, statistic, destination, attrs)
    writer = ResultWriter(job)
    array = writer.declare_array(
        name, dict.fromkeys(_PAIR_DIMS, n_samples), (gram.edge,) * 2, np.float32
    )
    variant_counts = _run_tiles(job, gram, attrs, _write_tile, statistic=statistic, array=array)
    return writer.publish(labels, attrs | {"n_variants": variant_counts[0]})


def _start_job(
    matrix: EncodedMatrix,
    statistic: PairStatistic,
    destination: ResultDestination,
    attrs: dict[str, Any],
) -> tuple[ResumableJob, TiledGram]:
    gram = TiledGram(matrix, tile_class=statistic.tile_class)
    job = destination.start_job(gram.workers, matrix.source.compute_fingerprint(), attrs)
    tile_size = job.record_choice("edge", gram.edge)  # a resumed job may have different workers
    gram = gram if tile_size == gram.edge else TiledGram(matrix, tile_size, statistic.tile_class)
    job.workers = gram.workers
    return job, gram


def _run_tiles(
    job: ResumableJob,
    gram: TiledGram,
    attrs: dict[str, Any],
    step: Callable[..., Any],
    **constants: Any,
) -> list[Any]:
    tile_indices = {f"tile-{i}-{j}": (i, j) for i, j in gram.tile_indices}

    def build_task(name: str) -> Delayed:
        return job.create_step(
            name,
            step,
            gram.create_tile_task(tile_indices[name]),
            tile_index=tile_indices[name],
            **constants,
        )

    return job.run_steps(dict.fromkeys(tile_indices, build_task), attrs["analysis"].upper())


def _write_tile(
    tile: GramBlock, tile_index: tuple[int, int], statistic: PairStatistic, array: ZarrArray
) -> int:
    values = statistic.finalize(tile).values
    array.write_chunk(tile_index, values)
    if tile_index[0] != tile_index[1]:
        array.write_chunk(tile_index[::-1], values.T)
    return tile.totals.n_variants


def compute_sparse_pairs(
    matrix: EncodedMatrix,
    statistic: PairStatistic,
    ids: AnyVariable,
    attrs: dict[str, Any],
    threshold: float,
    destination: ResultDestination | None,
) -> xr.Dataset:
    # Pairs accumulate while tiles are summed, so the two share the client's memory.
    client_bytes, task_bytes = (
        matrix.workers.client_memory,
        matrix.estimate_task_bytes(0) + _MIN_TILE_BYTES,
    )
    reserved_bytes = min(client_bytes // 2, max(client_bytes - task_bytes, client_bytes // 16))
    capacity = min(client_bytes // _BYTES_PER_PAIR, reserved_bytes // _PAIR_DTYPE.itemsize)
    reserved_bytes = min(capacity, len(ids) * (len(ids) + 1) // 2) * _PAIR_DTYPE.itemsize
    matrix.reserve_client_memory(reserved_bytes, "Listing pairs", "select fewer samples")
    job, gram = (
        _start_job(matrix, statistic, destination, attrs)
        if destination
        else (None, TiledGram(matrix, tile_class=statistic.tile_class))
    )
    budget = _PairBudget(gram, threshold, capacity, task_bytes, client_bytes + PROCESS_BYTES)
    options = {"statistic": statistic, "edge": gram.edge, "threshold": threshold, "budget": budget}
    if job is None:
        tasks = [
            create_task(
                _select_pairs, gram.create_tile_task(tile_index), tile_index=tile_index, **options
            )
            for tile_index in gram.tile_indices
        ]
        results = compute_tasks(tasks, attrs["analysis"].upper(), gram.workers)
        parts = {index: pairs for index, (pairs, _) in zip(gram.tile_indices, results, strict=True)}
        variant_counts = [results[0][1]]
        del results
    else:
        variant_counts = _run_tiles(
            job, gram, attrs, _save_pairs, directory=job.stage.scratch, **options
        )
        parts, budget.pair_counts = {}, []
        for index in gram.tile_indices:
            parts[index] = _load_pairs(job, index)
            budget.add_tile(len(parts[index]), index[0] == index[1])
    budget.check_total(sum(map(len, parts.values())))
    fields = _merge_tiles(parts, len(gram.ranges))
    columns = {statistic.name: "value", "pair_sample_0": "row", "pair_sample_1": "column"}
    variables = {key: xr.Variable("pairs", fields[column]) for key, column in columns.items()}
    attrs = attrs | {"n_variants": variant_counts[0]}
    if job is None:
        return xr.Dataset(variables, {"sample_id": ids}, attrs)
    return ResultWriter(job).publish(variables | {"sample_id": ids}, attrs)


class _PairBudget:
    """Raises as soon as the completed tiles predict more than `capacity` pairs.

    Threads share one instance. A worker process has a copy, so the client checks the total.
    """

    def __init__(
        self, gram: TiledGram, threshold: float, capacity: int, task_bytes: int, budget_bytes: int
    ) -> None:
        self.pair_counts: list[int] = []
        self._tile_count, self._diagonal_count = len(gram.tile_indices), len(gram.ranges)
        self._threshold, self._capacity = threshold, capacity
        self._task_bytes, self._budget_bytes = task_bytes, budget_bytes

    def add_tile(self, pair_count: int, is_diagonal: bool) -> None:
        self.pair_counts.append(pair_count)
        total_count = sum(self.pair_counts)
        # Relatives cluster near the diagonal, so other tiles get a tighter limit, which fails
        # early.
        min_count = pair_count * (self._diagonal_count if is_diagonal else self._tile_count / 3)
        if max(total_count, min_count) > self._capacity:
            # A diagonal tile is a triangle, so it counts double; 1.25 is a margin for variation.
            tile_mean = max(pair_count * (1 + is_diagonal), total_count / len(self.pair_counts))
            raise self._make_error(1.25 * tile_mean * self._diagonal_count**2 / 2)

    def check_total(self, pair_count: int) -> None:
        if pair_count > self._capacity:
            raise self._make_error(pair_count)

    def _make_error(self, pair_count: float) -> DaskgenError:
        return make_budget_error(
            f"Listing up to {pair_count:,.0f} pairs above {self._threshold:g}",
            pair_count * _BYTES_PER_PAIR + self._task_bytes + PROCESS_BYTES,
            self._budget_bytes,
            "raise the threshold, select one ancestry, or write the dense matrix with out=. So "
            "many pairs suggest too few variants, or population structure",
        )


def _merge_tiles(tiles: dict[tuple[int, int], Array], grid_size: int) -> dict[str, Array]:
    """Return the pairs' fields, sorted by row and column. Empties `tiles` to free memory."""
    pair_count, start = sum(map(len, tiles.values())), 0
    fields = {name: np.empty(pair_count, _PAIR_DTYPE[name]) for name in ("row", "column", "value")}
    for row in range(grid_size):
        pairs = np.concatenate([tiles.pop((row, column)) for column in range(row + 1)])
        order = np.argsort(pairs["row"], kind="stable")
        for name, values in fields.items():
            values[start : start + len(pairs)] = pairs[name][order]
        start += len(pairs)
    return fields


def _select_pairs(
    tile: GramBlock,
    tile_index: tuple[int, int],
    statistic: PairStatistic,
    edge: int,
    threshold: float,
    budget: _PairBudget,
) -> tuple[Array, int]:
    values, is_diagonal = statistic.finalize(tile).values, tile_index[0] == tile_index[1]
    is_selected = values > threshold
    if is_diagonal:
        is_selected = np.tril(is_selected)
        np.fill_diagonal(is_selected, statistic.sparse_has_diagonal)
    budget.add_tile(int(np.count_nonzero(is_selected)), is_diagonal)
    rows, columns = np.nonzero(is_selected)
    pairs = np.empty(len(rows), _PAIR_DTYPE)
    pairs["row"], pairs["column"] = rows + tile_index[0] * edge, columns + tile_index[1] * edge
    pairs["value"] = values[rows, columns]
    return pairs, tile.totals.n_variants


def _save_pairs(
    tile: GramBlock, tile_index: tuple[int, int], directory: Location, **options: Any
) -> int:
    pairs, n_variants = _select_pairs(tile, tile_index, **options)
    # The last byte keeps the frame from being empty.
    (directory / f"{tile_index[0]}-{tile_index[1]}").write(ZSTD.encode(pairs.tobytes() + b"\0"))
    return n_variants


def _load_pairs(job: ResumableJob, tile_index: tuple[int, int]) -> Array:
    file = job.stage.scratch / f"{tile_index[0]}-{tile_index[1]}"
    try:
        return np.frombuffer(ZSTD.decode(file.read())[:-1], _PAIR_DTYPE)
    except MissingFileError, RuntimeError:
        job.abort(file)
