"""CPU accumulators for the Gram matrix and KING's counts between two ranges of samples."""

from abc import ABC, abstractmethod

import numpy as np

from daskgen.engine import blocks
from daskgen.engine.encoding import EncodedBatch, EncodingPlan, ProductAccumulator
from daskgen.kernels import gram, king, packed, sparse
from daskgen.kernels.packed import MISSING, count_words
from daskgen.kernels.products import EXACT_LIMBS, allocate_aligned
from daskgen.typing import Array

_UNPACKED_ROWS = 512


class BufferedTile(ABC):
    """Accumulates sums over pairs of samples.

    Each range starts on a word boundary, and stops on one or at the last sample.
    """

    BYTES_PER_PAIR: int

    def __init__(self, rows: range, columns: range, use_fast_kernels: bool) -> None:
        self._symmetric, self._use_fast_kernels = rows == columns, use_fast_kernels
        self._ranges = (rows,) if self._symmetric else (rows, columns)
        self._buffers: list[Array] = []  # reused after a flush, to avoid page faults
        self._n_buffered = 0

    def enqueue(self, block: Array, counts: Array, values: Array) -> int:
        """Buffer variants, as each `flush` traverses the tile. Return the buffered bytes."""
        sample_blocks = [blocks.view_samples(block, samples) for samples in self._ranges]
        parts, start = [counts, values, *sample_blocks], self._n_buffered
        self._n_buffered = stop = start + len(block)
        if not self._buffers or stop > len(self._buffers[0]):
            resized_buffers = [np.empty((3 * stop, part.shape[1]), part.dtype) for part in parts]
            for new_buffer, old_buffer in zip(resized_buffers, self._buffers, strict=False):
                new_buffer[:start] = old_buffer[:start]
            self._buffers = resized_buffers
        for buffer, part in zip(self._buffers, parts, strict=True):
            buffer[start:stop] = part
        return sum(buffer[:stop].nbytes for buffer in self._buffers)

    def flush(self) -> None:
        counts, values, *sample_blocks = (buffer[: self._n_buffered] for buffer in self._buffers)
        self._n_buffered = 0
        self._add_batch(counts, values, sample_blocks)

    def compute_total(self) -> Array:
        if self._n_buffered:
            self.flush()
        self._buffers = []
        return self._finalize_tile()

    @abstractmethod
    def _add_batch(self, counts: Array, values: Array, sample_blocks: list[Array]) -> None: ...

    @abstractmethod
    def _finalize_tile(self) -> Array: ...


class GramTile(BufferedTile):
    """Accumulates `X[rows] @ X[columns].T`.

    A value is `center + deviation`, where the deviation is `step * (level - 1) + sparse entry`.
    Kernels sum the products of deviations; the centers add one term per row and per column.
    """

    BYTES_PER_PAIR = 40  # two halves, their total, and totals awaiting reduction
    _MISSING_DTYPE: type = np.float64

    def __init__(self, rows: range, columns: range, use_fast_kernels: bool) -> None:
        super().__init__(rows, columns, use_fast_kernels)
        # The tile is the first half plus the transpose of the last.
        widths = [32 * count_words(len(samples)) for samples in self._ranges]
        self._halves = [
            # padding avoids cache-set conflicts
            allocate_aligned((row_width, column_width + 8), np.float64)
            for row_width, column_width in zip(widths, widths[::-1], strict=True)
        ]
        self._margins = [
            ProductAccumulator(len(samples), 1, EXACT_LIMBS) for samples in self._ranges
        ]
        self._constant = 0.0

    def _add_batch(self, counts: Array, values: Array, sample_blocks: list[Array]) -> None:
        plan = EncodingPlan.from_values(counts, values, self._use_fast_kernels)
        weights, factored_weights = plan.step**2, None
        if len(weights) and np.ptp(weights) > 1e-13 * weights[0]:
            factored_weights = gram.FactoredWeights.from_weights(weights)
            plan = plan.rescale_steps(np.copysign(np.sqrt(factored_weights.rounded), plan.step))
        range_counts = [
            counts
            if size == blocks.count_samples(counts)
            else blocks.count_codes(sample_block, size)
            for sample_block, size in zip(sample_blocks, map(len, self._ranges), strict=True)
        ]
        operands = [
            EncodedBatch.from_packed(plan, *operand)
            for operand in zip(sample_blocks, range_counts, strict=True)
        ]

        levels = [
            np.ascontiguousarray(operand.levels[:, : count_words(operand.n_samples)])
            for operand in operands
        ]
        if factored_weights is not None:
            gram.add_weighted_products(levels[0], levels[-1], factored_weights, self._halves[0])
        elif len(weights):
            gram.add_uniform_products(
                levels[0], levels[-1], len(weights), weights[0], self._halves[0]
            )
        self._add_rare_variants(plan.select_rare(), sample_blocks, range_counts)
        self._add_missing_calls(plan, sample_blocks)
        self._add_unpacked(operands)

        centers = plan.base.copy()
        centers[plan.dense_rows] += plan.step
        self._constant -= centers @ centers
        for operand, margin in zip(operands, self._margins, strict=True):
            if centers.any():
                margin.add(operand.drop_unpacked(), centers[:, None])

    def _add_rare_variants(
        self, plan: EncodingPlan, sample_blocks: list[Array], counts: list[Array]
    ) -> None:
        if len(plan.sparse_rows):
            operands = [
                EncodedBatch.from_packed(plan, *operand)
                for operand in zip(sample_blocks, counts, strict=True)
            ]
            left, right = operands[0], operands[-1]
            sample_lists = sparse.transpose_entries(left.starts, left.entries, left.n_samples)
            sparse.add_pairs(
                *sample_lists,
                right.starts,
                right.entries,
                plan.deltas,
                self._symmetric,
                self._halves[0],
            )

    def _add_missing_calls(self, plan: EncodingPlan, sample_blocks: list[Array]) -> None:
        """Add each missing call times the other sample's deviation.

        A pair of missing calls is split evenly between the two halves.
        """
        rows = plan.sparse_rows[plan.dense_index[plan.sparse_rows] >= 0]
        deltas = plan.deltas[rows, MISSING, None]
        deviations = np.outer(plan.step[plan.dense_index[rows]], np.subtract(plan.pattern, 1))
        values = (deltas * np.hstack([deviations, deltas / 2])).astype(self._MISSING_DTYPE)
        for row_block, samples, column_block, half in zip(
            sample_blocks, self._ranges, sample_blocks[::-1], self._halves, strict=True
        ):
            sparse.add_missing_products(row_block, len(samples), column_block, rows, values, half)

    def _add_unpacked(self, operands: list[EncodedBatch]) -> None:
        """Add the unpacked variants in large blocks, since each block traverses the tile."""
        n_rows, n_columns = operands[0].n_samples, operands[-1].n_samples
        block_rows, product = max(_UNPACKED_ROWS, min(n_rows, n_columns) // 2), None
        for value_blocks in zip(
            *(operand.iter_unpacked(block_rows) for operand in operands), strict=True
        ):
            product = np.matmul(value_blocks[0][1].T, value_blocks[-1][1], out=product)
            gram.add_scaled(product, 0.5 if self._symmetric else 1.0, self._halves[0])

    def _finalize_tile(self) -> Array:
        n_rows, n_columns = len(self._ranges[0]), len(self._ranges[-1])
        margins = [margin.compute_total()[:, 0] + self._constant / 2 for margin in self._margins]
        tile = np.empty((n_rows, n_columns))
        gram.combine_halves(self._halves[0], self._halves[-1], margins[0], margins[-1], tile)
        return tile


class Float32GramTile(GramTile):
    """A tile for float32 results, so missing-call terms and GPU products need less precision."""

    _MISSING_DTYPE = np.float32


class KingTile(GramTile):
    """Accumulates `king.compute_shared_counts`, for values of -1, 0, 1 and 0 if missing."""

    BYTES_PER_PAIR = 76

    def __init__(self, rows: range, columns: range, use_fast_kernels: bool) -> None:
        super().__init__(rows, columns, use_fast_kernels)
        self._missing_counts = [
            np.zeros((len(row_range) + 1, 64 * packed.count_words(len(column_range))), np.int32)
            for row_range, column_range in zip(self._ranges, self._ranges[::-1], strict=True)
        ]

    def _add_batch(self, counts: Array, values: Array, sample_blocks: list[Array]) -> None:
        super()._add_batch(counts, values, sample_blocks)
        all_variant_entries = np.arange(0, 4 * len(counts), 4, dtype=np.uint32)
        for row_block, column_block, out in zip(
            sample_blocks, sample_blocks[::-1], self._missing_counts, strict=True
        ):
            starts, entries = sparse.list_missing_by_sample(row_block, len(out) - 1)
            starts = np.append(starts, len(entries) + len(counts))
            king.count_genotypes(starts, np.append(entries, all_variant_entries), column_block, out)

    def _finalize_tile(self) -> Array:
        products = super()._finalize_tile()
        out = np.empty((3, *products.shape), np.int32)
        king.compute_shared_counts(products, self._missing_counts[0], self._missing_counts[-1], out)
        return out
