"""The Gram matrix `X @ X.T` as a task graph of tiles, each summed over variant ranges."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from dask.delayed import Delayed

from daskgen.batching import ceil_div, iter_slices
from daskgen.engine import gpu_tiles
from daskgen.engine.genotype_matrix import (
    EncodedMatrix,
    Encoder,
    VariantTotals,
    compute_row_bytes,
    split_variant_ranges,
)
from daskgen.engine.gpu_encoding import query_gpu_task_memory
from daskgen.engine.gram_tiles import BufferedTile, Float32GramTile, GramTile, KingTile
from daskgen.engine.resources import Workers
from daskgen.engine.tasks import compute_tasks, create_task, sum_pairwise
from daskgen.engine.threaded_linalg import map_threaded
from daskgen.kernels.products import round_up
from daskgen.typing import Array

type _CountedBatch = tuple[Array, Array, Array, VariantTotals]
MAX_EDGE = 2560  # samples on a side of a tile, unless that makes too many tiles
_MIN_EDGE = 512
_MAX_TILES = 10_000
_BATCH_BYTES = 1 << 25  # genotype bytes added to a tile per flush
_PRODUCTS_PER_TASK = 1e13  # about one minute of CPU time
GPU_SPEEDUP = 50
MAX_GPU_EDGE = 12_288
_GPU_TILE_CLASSES: dict[type[BufferedTile], type[BufferedTile]] = {
    GramTile: gpu_tiles.GpuGramTile,
    Float32GramTile: gpu_tiles.GpuFloat32GramTile,
    KingTile: gpu_tiles.GpuKingTile,
}
_STRIP_ROWS = 256  # tile rows that stay in cache during a transpose


@dataclass(frozen=True, repr=False)
class GramBlock:
    """One tile of the Gram matrix, summed over a subset of the variants."""

    values: Array
    totals: VariantTotals

    def __add__(self, other: GramBlock) -> GramBlock:
        return GramBlock(self.values + other.values, self.totals + other.totals)

    def __sizeof__(self) -> int:
        return self.values.nbytes


class TiledGram:
    """The tiles of the Gram matrix on and below the diagonal."""

    def __init__(
        self,
        matrix: EncodedMatrix,
        edge: int | None = None,
        tile_class: type[BufferedTile] = GramTile,
    ) -> None:
        self.source, self._encoder, n_samples = matrix.source, matrix.encoder, matrix.shape[0]
        # Every tile needs counts over all samples. Threads read the genotypes once if they fit in
        # memory.
        workers, genotype_bytes = (
            matrix.workers,
            matrix.shape[1] * (compute_row_bytes(self.source) + 64),
        )
        has_many_tiles = n_samples > 2 * (edge or MAX_EDGE)
        cache_genotypes = (
            workers.client is None and has_many_tiles and genotype_bytes < workers.memory / 4
        )
        workers = replace(workers, memory=workers.memory - cache_genotypes * genotype_bytes)
        use_gpu = matrix.encoder.gpu and tile_class in _GPU_TILE_CLASSES
        self._tile_class = tile_class = _GPU_TILE_CLASSES[tile_class] if use_gpu else tile_class
        max_edge, batch_bytes = max(MAX_EDGE, n_samples // 32), _BATCH_BYTES
        if use_gpu:
            max_edge, batch_bytes = _compute_gpu_limits(n_samples, workers)
        available_bytes = workers.task_memory - matrix.estimate_task_bytes(0)
        self._batch_bytes = min(max(available_bytes // 32, _BATCH_BYTES // 16), batch_bytes)
        max_fitting_edge = math.isqrt(
            max(available_bytes - 5 * self._batch_bytes, 0) // tile_class.BYTES_PER_PAIR
        )
        # With little memory, fewer threads with larger tiles are faster than many small tiles.
        min_edge = max(min(_MIN_EDGE, MAX_EDGE), n_samples // math.isqrt(2 * _MAX_TILES))
        max_edge = max(min(max_edge, max_fitting_edge), min_edge)
        self.edge = edge or round_up(ceil_div(n_samples, ceil_div(n_samples, max_edge)), 32)
        tile_bytes = tile_class.BYTES_PER_PAIR * (self.edge - 32) ** 2
        required_bytes = matrix.estimate_task_bytes(0) + 5 * self._batch_bytes + tile_bytes
        self.workers = workers.limit_threads(
            required_bytes, f"A Gram matrix tile for {n_samples:,} samples"
        )
        self.ranges = [range(n_samples)[part] for part in iter_slices(n_samples, self.edge)]
        self.tile_indices = [(i, j) for i in range(len(self.ranges)) for j in range(i + 1)]

        n_variants, threads = self.source.n_variants, self.workers.threads
        n_products = self.edge**2 * n_variants
        # The load is balanced if each thread has a variant range of every tile, or many tasks.
        n_balanced_ranges = min(threads, ceil_div(8 * threads, len(self.tile_indices)))
        if use_gpu:  # threads only read, and downloading a tile takes longer than summing it
            n_balanced_ranges, n_products = (
                threads // len(self.tile_indices),
                n_products // GPU_SPEEDUP,
            )
        n_ranges = max(n_balanced_ranges, math.ceil(n_products / _PRODUCTS_PER_TASK), 1)
        n_ranges = min(n_ranges, max(_MAX_TILES // len(self.tile_indices), 1))
        n_ranges = round_up(n_ranges, threads) if len(self.tile_indices) == 1 else n_ranges
        n_parts = n_ranges * threads if cache_genotypes else n_ranges
        variant_ranges = split_variant_ranges(
            self.source, self.workers, self._encoder.batch_rows, n_parts
        )
        read_tasks = [
            create_task(
                _read_counted_batches if cache_genotypes else _LazyCountedBatches,
                self.source.read_range(variant_range),
                encoder=self._encoder,
            )
            for variant_range in variant_ranges
        ]
        step = ceil_div(len(read_tasks), n_ranges) if cache_genotypes else 1
        self._read_task_groups = [read_tasks[part] for part in iter_slices(len(read_tasks), step)]

    def create_tile_task(self, tile_index: tuple[int, int]) -> Delayed:
        """Create the task for the `GramBlock` at `tile_index`, a (row, column) of the grid."""
        options = {
            "use_fast_kernels": self._encoder.use_fast_kernels,
            "tile_class": self._tile_class,
            "batch_bytes": self._batch_bytes,
            "rows": self.ranges[tile_index[0]],
            "columns": self.ranges[tile_index[1]],
        }
        return sum_pairwise(
            [
                create_task(_sum_tile, *read_tasks, **options)
                for read_tasks in self._read_task_groups
            ]
        )

    def gather(
        self, label: str, finalize: Callable[[GramBlock], GramBlock] | None = None
    ) -> tuple[Array, VariantTotals]:
        """Assemble the matrix in client memory. Workers first apply `finalize` to each tile."""
        tasks = [self.create_tile_task(index) for index in self.tile_indices]
        tiles = compute_tasks(
            [create_task(finalize, t) for t in tasks] if finalize else tasks, label, self.workers
        )
        totals, edge = tiles[0].totals, self.edge
        if len(tiles) == 1:
            return np.require(tiles[0].values, requirements="W"), totals
        gram_matrix = np.empty((self.source.n_samples,) * 2, tiles[0].values.dtype)

        def copy_tile(tile_index: tuple[int, int]) -> None:
            (row, column), values = tile_index, values_by_index.pop(tile_index)
            for start in range(0, len(values), _STRIP_ROWS):
                strip = values[start : start + _STRIP_ROWS]
                rows = slice(row * edge + start, row * edge + start + len(strip))
                columns = slice(column * edge, (column + 1) * edge)
                gram_matrix[rows, columns] = strip
                if row != column:
                    gram_matrix[columns, rows] = strip.T

        values_by_index = {
            tile_index: tiles.pop().values for tile_index in reversed(self.tile_indices)
        }
        map_threaded(copy_tile, self.tile_indices, gram_matrix.size)
        return gram_matrix, totals


def _compute_gpu_limits(n_samples: int, workers: Workers) -> tuple[int, int]:
    """Return the maximum tile edge and batch bytes on the GPU.

    Each tile reads all genotypes, so the edge gives the fewest tiles that occupy every thread.
    """
    memory = query_gpu_task_memory(workers)
    n_ranges = (math.isqrt(8 * workers.threads + 1) - 1) // 2
    max_fitting_edge = math.isqrt(memory // 2 // gpu_tiles.GPU_BYTES_PER_PAIR)
    max_edge = min(max(ceil_div(n_samples, n_ranges), MAX_EDGE), MAX_GPU_EDGE, max_fitting_edge)
    return max_edge, min(memory // 2 // gpu_tiles.GPU_BYTES_PER_QUEUED_BYTE, 4 * _BATCH_BYTES)


def estimate_gather_bytes(n_samples: int, itemsize: int = 8) -> int:
    """Estimate the client memory of `TiledGram.gather`: the matrix plus its tiles."""
    return int(1.6 * itemsize * n_samples**2)


@dataclass(frozen=True, repr=False)
class _LazyCountedBatches:
    """Reads and counts a variant range when iterated, inside the task that sums it."""

    blocks: Iterable[Array]
    encoder: Encoder

    def __iter__(self) -> Iterator[_CountedBatch]:
        return self.encoder.iter_included(self.blocks)


def _read_counted_batches(blocks: Iterable[Array], encoder: Encoder) -> list[_CountedBatch]:
    # A view would retain its entire block in addition to the batches copied from it.
    return [
        (np.require(rows, requirements="O"), counts, values, batch_totals)
        for rows, counts, values, batch_totals in encoder.iter_included(blocks)
    ]


def _sum_tile(
    *parts: Iterable[_CountedBatch],
    use_fast_kernels: bool,
    tile_class: type[BufferedTile],
    batch_bytes: int,
    rows: range,
    columns: range,
) -> GramBlock:
    tile, totals = tile_class(rows, columns, use_fast_kernels), VariantTotals()
    for packed, counts, values, batch_totals in chain(*parts):
        totals += batch_totals
        if tile.enqueue(packed, counts, values) >= batch_bytes:
            tile.flush()
    return GramBlock(tile.compute_total(), totals)
