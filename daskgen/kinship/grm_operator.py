"""A matrix-free GRM: each product with it is one pass over the genotypes."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial, reduce
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
from dask.delayed import Delayed

from daskgen.batching import iter_slices
from daskgen.engine.blocks import unpack_block
from daskgen.engine.encoding import AnyBatch, ProductAccumulator, TransposedProduct
from daskgen.engine.genotype_matrix import EncodedMatrix, EncodedRange, Encoder
from daskgen.engine.tasks import broadcast_value, compute_tasks, create_task
from daskgen.engine.threaded_linalg import map_threaded
from daskgen.kernels.products import EXACT_LIMBS
from daskgen.typing import Array

type _RangeData = Iterable[Array] | EncodedRange
LOW_PRECISION_MIN_GENOTYPES = 1 << 24  # from this size, 15-bit vectors: far below any tolerance
_UNPACKED_VALUES = 1 << 18


class ImplicitGrm:
    """K = X X' / M, for the M variants that the matrix's coding includes.

    Each variant belongs to one of `groups`, numbered from 0, and K is the sum of the groups'
    components. `EncodedMatrix.cache_batches` keeps encoded genotypes on the workers, according to
    `n_vectors` and `memory_fraction`.
    """

    def __init__(
        self, matrix: EncodedMatrix, groups: Array, n_vectors: int, memory_fraction: float = 1.0
    ) -> None:
        self.matrix, self._groups = matrix, groups
        self.totals = matrix.cache_batches(n_vectors, groups, memory_fraction)
        self.n_samples, self.n_groups = matrix.shape[0], int(groups.max()) + 1

    def _build_steps(
        self, function: Callable[..., Any], **constants: Any
    ) -> list[tuple[Callable[..., Any], Delayed]]:
        bound_function = partial(function, encoder=self.matrix.encoder, **constants)
        return [
            (
                partial(
                    bound_function, groups=self._groups[variant_range.start : variant_range.stop]
                ),
                range_task,
            )
            for variant_range, range_task in self.matrix.list_cached_ranges()
        ]

    @property
    def _n_limbs(self) -> int:
        return 1 if math.prod(self.matrix.shape) >= LOW_PRECISION_MIN_GENOTYPES else EXACT_LIMBS

    def _average_over_variants(self, function: Callable[..., Array], vectors: Array) -> Array:
        steps = self._build_steps(function, n_limbs=self._n_limbs)
        return self.matrix.sum_over_ranges(steps, vectors) / self.totals.n_variants

    @cached_property
    def _variant_counts(self) -> Array:
        """The number of included variants (variant ranges x groups)."""
        tasks = [
            create_task(*step)
            for step in self._build_steps(_count_group_variants, n_groups=self.n_groups)
        ]
        return np.array(compute_tasks(tasks, None, self.matrix.limit_workers(0)))

    @property
    def group_fractions(self) -> Array:
        """Each group's fraction of the included variants."""
        return self._variant_counts.sum(axis=0) / self.totals.n_variants

    def matmul(self, vectors: Array, group_weights: Array | None = None) -> Array:
        """Compute `K @ vectors`, scaling each group by `group_weights` (groups x vectors)."""
        group_weights = np.ones((self.n_groups, 1)) if group_weights is None else group_weights
        group_weights = group_weights / self.totals.n_variants
        steps = self._build_steps(
            _multiply_range, n_limbs=self._n_limbs, group_weights=group_weights
        )
        return self.matrix.sum_over_ranges(steps, vectors)

    def matmul_by_group(self, vectors: Array) -> list[Array]:
        """Multiply each group's component of K by `vectors`."""
        broadcast_vectors, steps = (
            broadcast_value(vectors),
            self._build_steps(_multiply_range_by_group, n_limbs=self._n_limbs),
        )
        workers = self.matrix.limit_workers(vectors.shape[1])
        results = compute_tasks(
            [create_task(*step, broadcast_vectors) for step in steps], None, workers
        )

        def sum_group(group: int) -> Array:
            parts = [
                range_products.pop(group) for range_products in results if group in range_products
            ] or [np.zeros(vectors.shape)]
            return reduce(np.add, parts) / self.totals.n_variants

        return map_threaded(sum_group, range(self.n_groups), self.n_groups * vectors.size)

    def compute_quadratic_forms(self, vectors: Array) -> Array:
        """Compute `v @ K @ v` for each column of `vectors`, at half the cost of `matmul`."""
        return self._average_over_variants(_sum_quadratic_forms, vectors)

    def compute_weighted_trace(self, weights: Array) -> float:
        """Compute `weights @ diag(K)`."""
        if (weights == 1).all():
            return self.totals.sum_of_squares / self.totals.n_variants
        return float(self._average_over_variants(_sum_weighted_squares, weights[:, None])[0])

    def compute_diagonal(self) -> Array:
        """Compute `diag(K)`, in one pass that rereads the genotypes."""
        step = partial(_sum_sample_squares, encoder=self.matrix.encoder)
        steps = [(step, self.matrix.source.read_range(rows)) for rows in self.matrix.split_ranges()]
        sums = self.matrix.sum_over_ranges(steps, np.zeros((self.n_samples, 1)))
        return sums / self.totals.n_variants

    def read_variants(self, indices: Array) -> tuple[Array, Array]:
        """Return the columns of X at ascending `indices` of included variants, and their groups."""
        counts = self._variant_counts.sum(axis=1)
        tasks = [
            create_task(function, range_task, indices=local_indices)
            for (function, range_task), start, count in zip(
                self._build_steps(_extract_variants), np.cumsum([0, *counts]), counts, strict=False
            )
            if len(local_indices := indices[(indices >= start) & (indices < start + count)] - start)
        ]
        results = compute_tasks(tasks, None, self.matrix.limit_workers(len(indices)))
        columns, groups = zip(*(pair for pairs in results for pair in pairs), strict=True)
        return np.column_stack(columns), np.array(groups)


def _iter_grouped_batches(
    blocks: _RangeData, encoder: Encoder, groups: Array
) -> Iterator[tuple[int, AnyBatch]]:
    if isinstance(blocks, EncodedRange):
        return zip(blocks.groups, blocks.batches, strict=True)
    return ((group, batch) for group, batch, _ in encoder.iter_grouped_encoded(blocks, groups))


def _multiply_range(
    blocks: _RangeData,
    vectors: Array,
    encoder: Encoder,
    groups: Array,
    n_limbs: int,
    group_weights: Array,
) -> Array:
    transposed_product = TransposedProduct(vectors, n_limbs)
    sums = ProductAccumulator(encoder.n_samples, vectors.shape[1], n_limbs)
    for group, batch in _iter_grouped_batches(blocks, encoder, groups):
        sums.add(batch, transposed_product(batch) * group_weights[group])
    return sums.compute_total()


def _multiply_range_by_group(
    blocks: _RangeData, vectors: Array, encoder: Encoder, groups: Array, n_limbs: int
) -> dict[int, Array]:
    transposed_product = TransposedProduct(vectors, n_limbs)
    group_products: dict[int, Array] = {}
    for group, batches in groupby(_iter_grouped_batches(blocks, encoder, groups), itemgetter(0)):
        sums = ProductAccumulator(encoder.n_samples, vectors.shape[1], n_limbs)
        for _, batch in batches:
            sums.add(batch, transposed_product(batch))
        group_products[group] = (
            group_products[group] + sums.compute_total()
            if group in group_products
            else sums.compute_total()
        )
    return group_products


def _sum_quadratic_forms(
    blocks: _RangeData, vectors: Array, encoder: Encoder, groups: Array, n_limbs: int
) -> Array:
    transposed_product = TransposedProduct(vectors, n_limbs)
    sums = (
        np.square(transposed_product(batch)).sum(axis=0)
        for _, batch in _iter_grouped_batches(blocks, encoder, groups)
    )
    return sum(sums, np.zeros(vectors.shape[1]))


def _sum_weighted_squares(
    blocks: _RangeData, vectors: Array, encoder: Encoder, groups: Array, n_limbs: int
) -> Array:
    # weights span many orders of magnitude
    transposed_product = TransposedProduct(vectors, max(n_limbs, 2))
    sums = (
        transposed_product.multiply_squared(batch).sum()
        for _, batch in _iter_grouped_batches(blocks, encoder, groups)
    )
    return np.array([sum(sums, 0.0)])


def _sum_sample_squares(blocks: Iterable[Array], vectors: Array, encoder: Encoder) -> Array:
    sums, block_rows = np.zeros(len(vectors)), max(_UNPACKED_VALUES // len(vectors), 1)
    for packed, _, values, _ in encoder.iter_included(blocks):
        for rows in iter_slices(len(packed), block_rows):
            unpacked = unpack_block(packed[rows], values[rows], encoder.n_samples)
            sums += np.einsum("vi,vi->i", unpacked, unpacked)
    return sums


def _count_group_variants(
    blocks: _RangeData, encoder: Encoder, groups: Array, n_groups: int
) -> Array:
    sizes = np.zeros(n_groups, int)
    for group, batch in _iter_grouped_batches(blocks, encoder, groups):
        sizes[group] += len(batch)
    return sizes


def _extract_variants(
    blocks: _RangeData, indices: Array, encoder: Encoder, groups: Array
) -> list[tuple[Array, int]]:
    results = []
    for group, batch in _iter_grouped_batches(blocks, encoder, groups):
        if len(batch_indices := indices[(indices >= 0) & (indices < len(batch))]):
            sums = ProductAccumulator(encoder.n_samples, len(batch_indices), EXACT_LIMBS)
            sums.add(batch, np.equal.outer(np.arange(len(batch)), batch_indices).astype(float))
            results += [(column, group) for column in sums.compute_total().T]
        indices = indices - len(batch)
    return results
