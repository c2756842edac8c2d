"""The exact Euclidean minimum spanning tree of the features, in one pass over all pairs.

A pair can be in the tree only if it is closer than the longest edge on the path between them in any
forest found so far. Tiles of pairs are therefore screened in rounds, each against the forest of the
previous rounds, and few pairs pass (Karger, Klein and Tarjan, 1995).
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from dask.delayed import Delayed

from daskgen import config
from daskgen.batching import ceil_div
from daskgen.engine.tasks import create_task
from daskgen.kernels import mst_screening
from daskgen.kernels import spanning_tree as trees
from daskgen.kernels.mst_screening import ERROR, N_TERMS, NORM, SCALED_MEAN, SQUARES, UNIT
from daskgen.kernels.register_tiles import LANES
from daskgen.reduction.blocks import FeatureBlock, iter_block_slices
from daskgen.typing import Array

_TILES_PER_TASK = 8  # per block of rows
_BAND_FEATURES, _BAND_BLOCKS = 4096, 3  # maximum rows per task
_ROUND_GROWTH = 3  # growth factor of the pairs screened, per round
_BYTE_STRIP, _FLOAT_STRIP = 32, 256  # rows
_MISS_COST = 32  # cost of a rejected exact distance, relative to a float32 dot product


@dataclass(frozen=True)
class WeightedEdges:
    """Pairs of features, and their squared distances."""

    endpoints: Array
    weights: Array

    @classmethod
    def concatenate(cls, *parts: WeightedEdges) -> WeightedEdges:
        endpoints = [np.empty((0, 2), np.int64), *(part.endpoints for part in parts)]
        return cls(
            np.concatenate(endpoints), np.concatenate([[], *(part.weights for part in parts)])
        )

    def __getitem__(self, indexer: Array) -> WeightedEdges:
        return WeightedEdges(self.endpoints[indexer], self.weights[indexer])


@dataclass(frozen=True)
class Dendrogram:
    """The leaves in order, and the merge height between each leaf and its predecessor."""

    order: Array
    heights: Array

    @classmethod
    def from_edges(cls, edges: WeightedEdges, n_nodes: int) -> tuple[Dendrogram, Array]:
        """Return the minimum spanning forest's dendrogram, and its edge indices, shortest first."""
        edge_order = np.argsort(edges.weights, kind="stable")
        edges, is_used = edges[edge_order], np.empty(len(edge_order), bool)
        order, heights = np.empty(n_nodes, np.int64), np.empty(n_nodes)
        trees.build_spanning_forest(
            edges.endpoints,
            edges.weights,
            np.empty((4, n_nodes), np.int64),
            is_used,
            order,
            heights,
        )
        return cls(order, heights), edge_order[is_used]

    @cached_property
    def positions(self) -> Array:
        positions = np.empty_like(self.order)
        positions[self.order] = np.arange(len(positions))
        return positions

    def select_leaves(self, nodes: Array) -> Dendrogram:
        """Return the dendrogram of `nodes`, with leaves numbered by their index in `nodes`."""
        order = np.argsort(self.positions[nodes])
        positions = self.positions[nodes[order]]
        heights = np.maximum.reduceat(
            self.heights[: positions[-1] + 1], np.r_[0, positions[:-1] + 1]
        )
        return Dendrogram(order, heights)

    def add_edges(self, edges: WeightedEdges) -> tuple[Dendrogram, WeightedEdges]:
        """Return the dendrogram updated with `edges`, and the subset of `edges` that it uses."""
        path = WeightedEdges(np.column_stack([self.order[:-1], self.order[1:]]), self.heights[1:])
        updated, used = Dendrogram.from_edges(
            WeightedEdges.concatenate(path, edges), len(self.order)
        )
        return updated, edges[used[used >= len(path.weights)] - len(path.weights)]


@dataclass(frozen=True)
class SpanningForest:
    """A minimum spanning forest, with edges in ascending weight."""

    edges: WeightedEdges
    dendrogram: Dendrogram

    @classmethod
    def from_parts(cls, *parts: WeightedEdges | SpanningForest, n_nodes: int) -> SpanningForest:
        edges = WeightedEdges.concatenate(
            *(p.edges if isinstance(p, SpanningForest) else p for p in parts)
        )
        dendrogram, used = Dendrogram.from_edges(edges, n_nodes)
        return cls(edges[used], dendrogram)


@dataclass(frozen=True, repr=False)
class _QuantizedBlock:
    """A range of features, with the int8 copy used to screen their pairs."""

    first: int
    values: Array
    origin: Array
    words: Array  # four int8 per word, padded with a strip of zero rows
    totals: Array
    terms: Array

    @classmethod
    def from_block(
        cls, block: FeatureBlock | _QuantizedBlock, origin: Array, first: int
    ) -> _QuantizedBlock:
        if isinstance(block, _QuantizedBlock):
            return block
        values = block[:]
        count, n = values.shape
        rounded = np.zeros((count + _BYTE_STRIP, ceil_div(n, 4) * 4), np.int8)
        terms = np.empty((count, N_TERMS))
        mst_screening.quantize_features(values, origin, np.empty(n), rounded, terms)
        totals = rounded.sum(axis=1, dtype=np.int32)
        return cls(first, values, origin, rounded.view(np.uint32), totals, terms)

    def __sizeof__(self) -> int:
        return self.values.nbytes + self.words.nbytes

    def to_float32(self) -> tuple[Array, Array]:
        """Return the centered float32 features, of norm at most 1, and their screening terms."""
        floats, terms = np.empty(self.values.shape, np.float32), self.terms.copy()
        for part in iter_block_slices(len(floats), len(self.origin)):
            centered = self.values[part] - self.origin
            centered -= centered.mean(axis=1, keepdims=True)
            terms[part, UNIT] = np.sqrt(np.vecdot(centered, centered))
            np.divide(centered, np.maximum(terms[part, UNIT, None], 1e-150), out=floats[part])
        terms[:, ERROR] = terms[:, NORM] * (len(self.origin) + 20) * 2.0**-24
        return floats, terms


def _count_band_blocks(block_size: int) -> int:
    return min(max(_BAND_FEATURES // block_size, 1), _BAND_BLOCKS)


def estimate_tree_task_bytes(block_size: int, n_features: int, n_samples: int) -> int:
    """Estimate the bytes of a row band, a column block, their int8 copies and a float32 screen."""
    return (5 * (_count_band_blocks(block_size) + 1) + 16) * min(block_size, n_features) * n_samples


def build_spanning_tree(
    blocks: list[Delayed], sizes: list[int], n_samples: int, is_packed: bool
) -> Delayed:
    """Return a task for the `SpanningForest` of all rows of `blocks`, identical on any scheduler.

    If `is_packed`, each task unpacks and quantizes the blocks that it uses; otherwise that is done
    once.
    """
    kernel_mode = config.KERNELS.get()
    fast = kernel_mode != "portable" and n_samples <= mst_screening.MAX_BYTE_SAMPLES
    block_starts, count, band = (
        np.cumsum([0, *sizes]).tolist(),
        len(blocks),
        _count_band_blocks(sizes[0]),
    )
    origin = create_task(_compute_origin, blocks[0])
    if not is_packed:
        blocks = [
            create_task(_QuantizedBlock.from_block, b, origin, first=block_starts[i])
            for i, b in enumerate(blocks)
        ]
    forest, offsets = create_task(SpanningForest.from_parts, n_nodes=block_starts[-1]), range(1)
    while offsets:
        edge_tasks = []
        for band_start, offset_start in product(
            range(0, count, band), range(0, len(offsets), _TILES_PER_TASK)
        ):
            pairs = product(
                range(band_start, min(band_start + band, count)),
                offsets[offset_start : offset_start + _TILES_PER_TASK],
            )
            tiles = [(i, (i + d) % count) for i, d in pairs if 2 * d < count or i < d]
            task_blocks = {block_starts[i]: blocks[i] for tile in tiles for i in tile}
            edge_tasks.append(
                create_task(
                    _screen_tiles,
                    forest,
                    origin,
                    *task_blocks.values(),
                    block_starts=list(task_blocks),
                    tiles=[(block_starts[i], block_starts[j]) for i, j in tiles],
                    fast=fast,
                )
            )
        forest = create_task(
            SpanningForest.from_parts, forest, *edge_tasks, n_nodes=block_starts[-1]
        )
        offsets = range(offsets.stop, min(_ROUND_GROWTH * offsets.stop - 1, count // 2 + 1))
    return forest


def _compute_origin(block: FeatureBlock) -> Array:
    return block[:].mean(axis=0, dtype=np.float64)


def _screen_tiles(
    forest: SpanningForest,
    origin: Array,
    *blocks: FeatureBlock | _QuantizedBlock,
    block_starts: list[int],
    tiles: list[tuple[int, int]],
    fast: bool,
) -> WeightedEdges:
    """Return the candidate edges of `tiles`. Blocks are keyed by first feature and loaded once."""
    blocks_by_start, fast = (
        dict(zip(block_starts, blocks, strict=True)),
        fast and mst_screening.HAS_BYTE_DOT,
    )
    rows, edge_sets = (
        {i: _QuantizedBlock.from_block(blocks_by_start[i], origin, i) for i in dict(tiles)},
        [],
    )
    for j in dict.fromkeys(j for _, j in tiles):
        columns = rows.get(j) or _QuantizedBlock.from_block(blocks_by_start[j], origin, j)
        edge_sets += [
            _screen_tile(forest.dendrogram, rows[i], columns, fast) for i in rows if (i, j) in tiles
        ]
        del columns  # free it before loading the next
    return WeightedEdges.concatenate(*edge_sets)


def _screen_tile(
    full_dendrogram: Dendrogram, rows: _QuantizedBlock, columns: _QuantizedBlock, fast: bool
) -> WeightedEdges:
    """Return a tile's candidate edges. When many pass, they are added to tighten the screen."""
    n_rows, n_columns = len(rows.values), len(columns.values)
    first_column = 0 if rows.first == columns.first else n_rows
    nodes = np.r_[rows.first + np.arange(first_column), columns.first + np.arange(n_columns)]
    dendrogram, edge_sets = full_dendrogram.select_leaves(nodes), []
    endpoints, weights = np.empty((3 * n_columns, 2), np.int64), np.empty(3 * n_columns)
    counts, row = np.zeros(2, np.int64), 0
    scratch = np.empty(LANES), np.empty(LANES, np.float32)
    max_misses = n_rows * n_columns // _MISS_COST
    screen: _ByteScreen | _FloatScreen = (_ByteScreen if fast else _FloatScreen)(rows, columns)
    while row < n_rows:
        if isinstance(screen, _ByteScreen) and counts[1] > max_misses:
            screen = _FloatScreen(rows, columns)  # int8 is too coarse for these features
        sides = _prepare_screen_inputs(dendrogram, first_column, rows, columns, screen)
        while row < n_rows and counts[0] + n_columns <= len(weights):
            row = mst_screening.find_shorter_edges(
                screen.compute_dots(row), row, *sides, *scratch, endpoints, weights, counts
            )
            if isinstance(screen, _ByteScreen) and counts[1] > max_misses:
                break
        new_edges = WeightedEdges(
            np.add(endpoints[: counts[0]], (0, first_column)), weights[: counts[0]].copy()
        )
        if row < n_rows:
            dendrogram, new_edges = dendrogram.add_edges(new_edges)
        edge_sets.append(WeightedEdges(nodes[new_edges.endpoints], new_edges.weights))
        counts[0] = 0
    return WeightedEdges.concatenate(*edge_sets)


class _ByteScreen:
    def __init__(self, rows: _QuantizedBlock, columns: _QuantizedBlock) -> None:
        self.rows, self.columns, self.terms = rows, columns, (rows.terms, columns.terms)

    def arrange_columns(self, order: Array) -> None:
        self.panels = np.empty((len(order) // LANES, self.rows.words.shape[1], LANES), np.uint32)
        mst_screening.pack_panels(self.columns.words, order, self.panels)
        self.out = np.empty((_BYTE_STRIP, len(order) + 16), np.float32)  # rows in other cache sets

    def compute_dots(self, row: int) -> Array:
        mst_screening.compute_byte_dots(
            self.rows.words, self.rows.totals, row, self.panels, self.out
        )
        return self.out


class _FloatScreen:
    def __init__(self, rows: _QuantizedBlock, columns: _QuantizedBlock) -> None:
        (self.rows, self.columns), self.terms = zip(rows.to_float32(), columns.to_float32())  # noqa: B905

    def arrange_columns(self, order: Array) -> None:
        self.arranged = self.columns[order]

    def compute_dots(self, row: int) -> Array:
        return self.rows[row : row + _FLOAT_STRIP] @ self.arranged.T


def _prepare_screen_inputs(
    dendrogram: Dendrogram,
    first_column: int,
    rows: _QuantizedBlock,
    columns: _QuantizedBlock,
    screen: _ByteScreen | _FloatScreen,
) -> tuple[tuple[Array, Array, Array, Array], tuple[Array, Array, Array, Array, Array], float]:
    """Order the screen's columns by `dendrogram`; return the kernel's row and column arguments."""
    order = dendrogram.order[dendrogram.order >= first_column] - first_column
    padded = np.resize(order, ceil_div(len(order), LANES) * LANES)
    screen.arrange_columns(padded)
    gaps = np.zeros(len(padded) + LANES + 1)
    slots, sides = np.empty(len(rows.values), np.int64), np.empty((len(rows.values), 2))
    mst_screening.locate_rows(
        dendrogram.order, dendrogram.heights, first_column, gaps, slots, sides
    )
    inner_gaps = gaps[: len(padded)].reshape(-1, LANES)[:, 1:]
    lane_maxima = np.zeros((2, len(inner_gaps), LANES))
    lane_maxima[0, :, -2::-1] = np.maximum.accumulate(inner_gaps[:, ::-1], axis=1)
    lane_maxima[1, :, 1:] = np.maximum.accumulate(inner_gaps, axis=1)
    row_terms, terms, scale = _rescale_terms(*screen.terms)
    terms = terms[padded].reshape(-1, LANES, N_TERMS).transpose(0, 2, 1).copy()
    row_side = rows.values, row_terms, slots, sides
    return row_side, (columns.values, terms, order, gaps, lane_maxima.ravel()), scale


def _rescale_terms(rows: Array, columns: Array) -> tuple[Array, Array, float]:
    """Return the terms rescaled to float32 range, and the scale factor of squared distances.

    The margins cover float32 rounding and underflow.
    """
    terms = np.concatenate([rows, columns])
    maxima = np.abs(terms).max(axis=0)
    factor = 1e15 / max(maxima[SQUARES] ** 0.5, maxima[SCALED_MEAN], maxima[NORM], 1e-130)
    terms *= factor
    terms[:, SQUARES] *= factor * (1 - 2e-6)
    terms[:, SQUARES] -= 1e-10 * terms[:, SCALED_MEAN] ** 2 + 1e-12
    terms[:, SCALED_MEAN] *= 1 - 1e-4
    float32_terms = terms.astype(np.float32)
    return float32_terms[: len(rows)], float32_terms[len(rows) :], factor**2
