"""The encoding of a batch of variants into the terms that the kernels multiply fastest.

    value[variant, sample] = base[variant] + step[variant] * level + sparse entry

A rare variant is a base plus a sparse list of carriers. A common variant has packed levels of 0, 1
or 2, plus a sparse list of missing calls. Other variants, and all dosages, are unpacked for BLAS:
the portable path.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskgen.batching import iter_slices
from daskgen.engine import blocks
from daskgen.engine.gpu_encoding import (
    GpuBatch,
    GpuProductAccumulator,
    GpuTransposedProduct,
    PlaneDecomposition,
)
from daskgen.kernels import dosages, sparse
from daskgen.kernels import packed as codes
from daskgen.kernels.products import (
    STRIP_SAMPLES,
    LevelProductAccumulator,
    LimbMatrix,
    SampleVectors,
    allocate_aligned,
    round_up,
)
from daskgen.kernels.register_tiles import HAS_INTEGER_DOT, LANES
from daskgen.typing import Array

_MAX_RARE_FRACTION = 1 / 24  # of samples; below it the sparse kernels are faster
_MAX_MISSING_FRACTION = 1 / 8  # above it BLAS is faster than sparse missing calls
_LEVEL_PATTERNS = ((0, 1, 2), (0, 1, 1), (0, 0, 1))
_MAX_DOSAGE_KERNEL_VECTORS = 64
_UNPACKED_VALUES = 1 << 18


@dataclass(frozen=True)
class EncodingPlan:
    """The encoding of each variant in a batch. It is valid for any range of the samples."""

    base: Array
    deltas: Array  # variants x 4: the value that a sparse entry adds
    sparse_rows: Array  # rows with sparse entries
    code: Array  # per sparse row: the stored code or, for a rare variant, the omitted code
    dense_rows: Array  # rows with packed levels
    step: Array  # per dense row
    pattern: tuple[int, int, int]  # the levels of codes 0, 1 and 2
    unpacked_rows: Array  # the remaining rows
    values: Array  # unpacked rows x 4
    is_linear: bool  # the unpacked rows are complete dosages, with values linear in the dosage

    @classmethod
    def from_values(cls, counts: Array, values: Array, use_fast_kernels: bool) -> EncodingPlan:
        """Choose the encodings. A row of NaN in `values` excludes the variant."""
        n_samples, are_calls = blocks.count_samples(counts), counts.dtype.kind == "i"
        is_included = ~np.isnan(values[:, 0])
        code = counts.argmax(axis=1)
        rows = np.arange(len(counts))
        is_rare = (
            are_calls & is_included & (counts[rows, code] >= n_samples * (1 - _MAX_RARE_FRACTION))
        )
        base = np.where(is_rare, values[rows, code], 0)
        deltas = values - base[:, None]

        nonrare_rows = np.flatnonzero(is_included & ~is_rare)
        has_few_missing = counts[:, codes.MISSING] <= n_samples * _MAX_MISSING_FRACTION
        if not has_few_missing.all():  # missing calls that equal level 1 need no sparse entries
            has_few_missing |= (values == (-1, 0, 1, 0)).all(axis=1)
        dense_rows = nonrare_rows[(use_fast_kernels and are_calls) & has_few_missing[nonrare_rows]]
        pattern, step, matches_pattern = _fit_levels(values.take(dense_rows, axis=0))
        dense_rows, step = dense_rows[matches_pattern], step[matches_pattern]
        base[dense_rows] = values[dense_rows, 0]
        deltas[dense_rows, codes.MISSING] -= base[dense_rows] + step  # a missing call has level 1
        code[dense_rows] = codes.MISSING
        is_sparse = is_rare & (counts[rows, code] < n_samples)
        is_sparse[dense_rows] = (counts[dense_rows, codes.MISSING] > 0) & (
            deltas[dense_rows, codes.MISSING] != 0
        )
        sparse_rows, unpacked_rows = np.flatnonzero(is_sparse), nonrare_rows[:0]
        if len(dense_rows) < len(nonrare_rows):
            unpacked_rows = np.setdiff1d(nonrare_rows, dense_rows, assume_unique=True)
        unpacked_values = values[unpacked_rows]
        is_linear = not (are_calls or counts[unpacked_rows, codes.MISSING].any()) and _is_linear(
            unpacked_values
        )
        return cls(
            base,
            deltas,
            sparse_rows,
            code[sparse_rows],
            dense_rows,
            step,
            pattern,
            unpacked_rows,
            unpacked_values,
            is_linear,
        )

    def rescale_steps(self, step: Array) -> EncodingPlan:
        """Rescale each common variant's values to the slightly different `step`."""
        ratio = np.ones(len(self.base))
        ratio[self.dense_rows] = step / self.step
        return replace(self, base=self.base * ratio, deltas=self.deltas * ratio[:, None], step=step)

    def select_rare(self) -> EncodingPlan:
        is_rare, empty_rows = self.dense_index[self.sparse_rows] < 0, self.dense_rows[:0]
        sparse_rows, code = self.sparse_rows[is_rare], self.code[is_rare]
        return replace(
            self,
            sparse_rows=sparse_rows,
            code=code,
            dense_rows=empty_rows,
            unpacked_rows=empty_rows,
        )

    @cached_property
    def dense_index(self) -> Array:
        """Each variant's index in `dense_rows`, or -1."""
        indices = np.full(len(self.base), -1)
        indices[self.dense_rows] = np.arange(len(self.dense_rows))
        return indices


def _is_linear(values: Array) -> bool:
    return np.allclose(values[:, 2] - values[:, 1], values[:, 1] - values[:, 0], 1e-10, 0)


def _fit_levels(values: Array) -> tuple[tuple[int, int, int], Array, Array]:
    """Return the first pattern that half the rows match, their steps, and the mask of matches."""
    for pattern in _LEVEL_PATTERNS:
        step = (values[:, 2] - values[:, 0]) / pattern[2]
        matches_pattern = np.abs(values[:, 0] + pattern[1] * step - values[:, 1]) < 1e-13 * np.abs(
            step
        )
        if 2 * np.count_nonzero(matches_pattern) >= len(matches_pattern):
            break
    return pattern, step, matches_pattern


@dataclass(frozen=True)
class EncodedBatch:
    """An encoding plan, with the genotypes in the representations that it specifies."""

    plan: EncodingPlan
    n_samples: int
    levels: Array
    starts: Array
    entries: Array
    packed: Array  # the rows to unpack

    @classmethod
    def from_packed(cls, plan: EncodingPlan, packed: Array, counts: Array) -> EncodedBatch:
        n_samples = blocks.count_samples(counts)
        shape = round_up(len(plan.dense_rows), LANES), round_up(n_samples, STRIP_SAMPLES) // 32
        levels = np.zeros(shape, np.int64)
        if len(plan.dense_rows):
            codes.copy_levels(packed, plan.dense_rows, plan.pattern, levels)
        is_rare, code_counts = (
            plan.dense_index[plan.sparse_rows] < 0,
            counts[plan.sparse_rows, plan.code],
        )
        starts = np.zeros(len(counts) + 1, np.int64)
        starts[plan.sparse_rows + 1] = np.where(is_rare, n_samples - code_counts, code_counts)
        np.cumsum(starts, out=starts)
        entries = np.empty(starts[-1], np.uint32)
        if len(entries):
            codes.list_entries(packed, plan.sparse_rows, plan.code, is_rare, n_samples, entries)
        unpacked_block = (
            packed if len(plan.unpacked_rows) == len(packed) else packed[plan.unpacked_rows]
        )
        return cls(plan, n_samples, levels, starts, entries, unpacked_block)

    def __len__(self) -> int:
        return len(self.plan.base)

    @property
    def nbytes(self) -> int:
        arrays = [*vars(self).values(), *vars(self.plan).values()]
        return sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))

    def drop_unpacked(self) -> EncodedBatch:
        return replace(self, plan=replace(self.plan, unpacked_rows=self.plan.unpacked_rows[:0]))

    def iter_unpacked(self, block_rows: int | None = None) -> Iterator[tuple[Array, Array]]:
        """Yield the row indices and values of the unpacked variants, one block at a time."""
        plan, size = self.plan, block_rows or max(_UNPACKED_VALUES // self.n_samples, 8)
        for row_slice in iter_slices(len(plan.unpacked_rows), size):
            yield (
                plan.unpacked_rows[row_slice],
                blocks.unpack_block(self.packed[row_slice], plan.values[row_slice], self.n_samples),
            )


type AnyBatch = EncodedBatch | GpuBatch


def to_cpu_batch(batch: AnyBatch) -> EncodedBatch:
    if isinstance(batch, EncodedBatch):
        return batch
    plan = EncodingPlan.from_values(batch.counts, batch.values, HAS_INTEGER_DOT)
    return EncodedBatch.from_packed(plan, batch.packed, batch.counts)


class TransposedProduct:
    """Computes `X.T @ vectors` for each batch, for vectors over the samples."""

    def __init__(self, vectors: Array, n_limbs: int) -> None:
        self._padded, self._n_limbs = sparse.pad_rows(vectors), n_limbs
        self._vectors = self._padded[:, : vectors.shape[1]]
        self._sums = np.ones(len(vectors)) @ self._vectors

    @cached_property
    def _rounded(self) -> tuple[SampleVectors, Array]:
        vectors = SampleVectors(self._vectors, self._n_limbs)
        return vectors, np.ones(len(self._vectors)) @ vectors.rounded

    @cached_property
    def _columns(self) -> Array:
        return dosages.transpose_padded(self._vectors)

    @cached_property
    def _float32_rows(self) -> tuple[Array, Array]:
        """The vectors as float32 rows, which are more precise than one limb, and their sums."""
        rows = np.ascontiguousarray(self._vectors.T, np.float32)
        return rows, rows.sum(axis=1, dtype=np.float64)

    @cached_property
    def _gpu_product(self) -> GpuTransposedProduct:
        return GpuTransposedProduct(self._vectors, self._sums, self._n_limbs)

    def __call__(self, batch: AnyBatch) -> Array:
        if isinstance(batch, GpuBatch):
            return self._gpu_product(batch, batch.decomposition)
        plan = batch.plan
        padded_out = allocate_aligned((len(batch), self._padded.shape[1]), np.float64)
        out = padded_out[:, : len(self._sums)]
        if len(plan.dense_rows) < len(batch):
            out[:] = np.outer(plan.base, self._sums)
        if len(plan.dense_rows):
            vectors, sums = self._rounded
            vectors.multiply_into(
                batch.levels, plan.dense_rows, plan.step, plan.base, sums, padded_out
            )
        if len(batch.entries):
            sparse.add_products(
                batch.starts, batch.entries, plan.deltas, True, self._padded, padded_out
            )
        if not len(plan.unpacked_rows):
            return out
        if plan.is_linear and self._n_limbs == 1:
            float32_rows, sums = self._float32_rows
            zero, one = plan.values.T[:2]
            products = (one - zero) * (float32_rows @ batch.packed.T) + np.outer(sums, zero)
            out[plan.unpacked_rows] = products.T
            return out
        if blocks.is_dosage_block(batch.packed) and len(self._sums) <= _MAX_DOSAGE_KERNEL_VECTORS:
            products = dosages.multiply_dosages(batch.packed, plan.values, self._columns)
            out[plan.unpacked_rows] = products[:, : len(self._sums)]
            return out
        for rows, values in batch.iter_unpacked():
            out[rows] = values @ self._vectors
        return out

    def multiply_squared(self, batch: AnyBatch) -> Array:
        """Compute `(X ** 2).T @ vectors`."""
        if isinstance(batch, GpuBatch):
            return self._gpu_product(
                batch, PlaneDecomposition.from_values(batch.counts, batch.values**2)
            )
        plan, step = batch.plan, batch.plan.step
        sparse_base = plan.base.copy()
        sparse_base[plan.dense_rows] += step
        squared_plan = replace(
            plan,
            base=plan.base**2,
            step=step * (2 * plan.base[plan.dense_rows] + step),
            deltas=plan.deltas * (plan.deltas + 2 * sparse_base[:, None]),
        )
        out = self(replace(batch, plan=squared_plan).drop_unpacked())
        for rows, values in batch.iter_unpacked():
            out[rows] = np.square(values, out=values) @ self._vectors
        if len(plan.dense_rows):  # level squared is level, plus 2 where the level is 2
            level_two_products = self._rounded[0].multiply((batch.levels >> 1) & codes.LOW_BITS)
            out[plan.dense_rows] += 2 * step[:, None] ** 2 * level_two_products[: len(step)]
        return out


class ProductAccumulator:
    """Accumulates `X @ vectors` over batches, for vectors over the variants."""

    def __init__(self, n_samples: int, n_vectors: int, n_limbs: int) -> None:
        self._n_limbs, self._bases = n_limbs, np.zeros(n_vectors)
        self._levels = LevelProductAccumulator(n_samples, n_vectors)
        self._padded = allocate_aligned((n_samples, round_up(n_vectors, 8)), np.float64)
        self._unpacked: Array | None = None  # transposed, which BLAS multiplies faster
        self._gpu_accumulator: GpuProductAccumulator | None = None

    def add(self, batch: AnyBatch, vectors: Array) -> None:
        """Add one batch's product. Either all batches are `GpuBatch` objects or none is."""
        if isinstance(batch, GpuBatch):
            shape = len(self._padded), len(self._bases)
            self._gpu_accumulator = self._gpu_accumulator or GpuProductAccumulator(
                *shape, self._n_limbs
            )
            self._gpu_accumulator.add(batch, vectors)
            return
        plan, padded_vectors = batch.plan, sparse.pad_rows(vectors)
        vectors = padded_vectors[:, : len(self._bases)]
        if len(plan.dense_rows):
            # The vectors are rounded in place, so that centering stays exact.
            dense_arguments = plan.dense_rows, plan.step, len(batch.levels)
            limbs = LimbMatrix.from_matrix(
                padded_vectors, len(self._bases), self._n_limbs, *dense_arguments
            )
            self._levels.add(batch.levels, limbs)
        self._bases += plan.base @ vectors
        if len(batch.entries):
            sparse.add_products(
                batch.starts, batch.entries, plan.deltas, False, padded_vectors, self._padded
            )
        if not len(plan.unpacked_rows):
            return
        if self._unpacked is None:
            self._unpacked = np.zeros((len(self._bases), batch.n_samples))
        if plan.is_linear and self._n_limbs == 1:
            (zero, one), unpacked_vectors = plan.values.T[:2], vectors[plan.unpacked_rows]
            self._unpacked += ((one - zero) * unpacked_vectors.T).astype(np.float32) @ batch.packed
            self._bases += zero @ unpacked_vectors
            return
        for rows, values in batch.iter_unpacked():
            self._unpacked += vectors[rows].T @ values

    def compute_total(self) -> Array:
        if self._gpu_accumulator is not None:
            return self._gpu_accumulator.compute_total()
        total: Array = (
            self._levels.compute_total() + self._padded[:, : len(self._bases)] + self._bases
        )
        if self._unpacked is not None:
            total += self._unpacked.T
        return total
