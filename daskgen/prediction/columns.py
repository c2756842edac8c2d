"""Dense and packed columns of a working set, and the matrix products that a fit needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from daskgen.batching import ceil_div, iter_slices
from daskgen.engine import blocks
from daskgen.engine.threaded_linalg import map_threaded
from daskgen.kernels import column_products as kernels
from daskgen.kernels.products import round_up
from daskgen.typing import Array

_SAMPLE_BLOCK_SIZE = 1024  # samples unpacked at a time, for dosages
_PARTITION_COUNT, _MIN_PARTITION_SIZE = 4, 8192  # sample partitions for threads


@dataclass(frozen=True)
class DenseColumns:
    """Unpacked columns, as columns x samples."""

    values: Array

    def __len__(self) -> int:
        return len(self.values)

    def take(self, indices: Array) -> DenseColumns:
        return (
            self
            if np.array_equal(indices, np.arange(len(self)))
            else DenseColumns(self.values[indices])
        )

    def to_dense(self) -> DenseColumns:
        return self

    def combine_columns(self, factors: Array) -> Array:
        """Return `factors @ columns`."""
        return factors @ self.values

    def compute_dot_products(self, vectors: Array) -> Array:
        """Return `vectors @ columns.T`."""
        return vectors @ self.values.T

    def compute_weighted_squares(self, weights: Array) -> Array:
        return np.einsum("ij,ij,j->i", self.values, self.values, weights)

    def compute_weighted_products(self, weights: Array, n_first: int) -> Array:
        """Return the weighted products of every column with the first `n_first`."""
        if n_first < len(self):
            return self.values @ (self.values[:n_first] * weights).T
        weighted = self.values * np.sqrt(weights)
        return weighted @ weighted.T


@dataclass(frozen=True)
class PackedColumns:
    """Dense columns followed by packed variants. Only methods that say so support dosages."""

    dense: Array  # columns x samples
    packed: Array
    values: Array  # the value of each genotype code, per variant

    def __len__(self) -> int:
        return len(self.dense) + len(self.packed)

    @property
    def _n_samples(self) -> int:
        return self.dense.shape[1]

    def take(self, indices: Array) -> PackedColumns:
        """Select columns. `indices` must list the dense columns first."""
        dense_indices, rows = (
            indices[indices < len(self.dense)],
            indices[indices >= len(self.dense)],
        )
        is_all, rows = np.array_equal(dense_indices, range(len(self.dense))), rows - len(self.dense)
        dense = self.dense if is_all else self.dense[dense_indices]
        return PackedColumns(dense, self.packed[rows], self.values[rows])

    def to_dense(self) -> DenseColumns:
        out = np.empty((len(self), self._n_samples))
        out[: len(self.dense)], variants = self.dense, out[len(self.dense) :]
        for rows in iter_slices(len(variants), 16):
            variants[rows] = blocks.unpack_block(
                self.packed[rows], self.values[rows], self._n_samples
            )
        return DenseColumns(out)

    def _iter_sample_blocks(self) -> Iterator[Array]:
        """Yield all columns unpacked, one block of samples at a time."""
        for sample_slice in iter_slices(self._n_samples, _SAMPLE_BLOCK_SIZE):
            samples = range(self._n_samples)[sample_slice]
            packed_block = blocks.slice_samples(self.packed, samples, self._n_samples)
            variants = blocks.unpack_block(packed_block, self.values, len(samples))
            yield np.concatenate([self.dense[:, sample_slice], variants])

    def combine_columns(self, factors: Array) -> Array:
        """Return `factors @ columns`, for calls or dosages."""
        if blocks.is_dosage_block(self.packed):
            return np.hstack([factors @ block for block in self._iter_sample_blocks()])
        out = factors[:, : len(self.dense)] @ self.dense
        for row, variant_factors in zip(out, factors[:, len(self.dense) :], strict=True):
            row += kernels.combine_variants(self.packed, self.values, variant_factors)[: len(row)]
        return out

    def compute_dot_products(self, vectors: Array) -> Array:
        """Return `vectors @ columns.T`."""
        return np.hstack(
            [vectors @ self.dense.T, kernels.dot_variants(self.packed, self.values, vectors)]
        )

    def compute_weighted_squares(self, weights: Array) -> Array:
        return PackedColumns(self.dense**2, self.packed, self.values**2).compute_dot_products(
            weights[None]
        )[0]

    def compute_weighted_products(self, weights: Array, n_first: int) -> Array:
        """Return every column's products with the first `n_first`, which include all dense ones."""
        n_dense, out = len(self.dense), np.zeros((len(self), n_first))
        out[:, :n_dense] = self.compute_dot_products(self.dense * weights).T
        counts = np.arange(1, len(self.packed) + 1).clip(max=n_first - n_dense)
        out[n_dense:, n_dense:] = kernels.compute_weighted_products(
            self.packed, self.values, weights, counts
        )
        out[:n_first] = _symmetrize_lower(out[:n_first])
        return out

    def extend_gram(self, cached_gram: Array) -> Array:
        """Extend `cached_gram`, of the leading columns, to all columns, for calls or dosages."""
        n_cached, n_samples = len(cached_gram), self._n_samples
        if n_cached == len(self):
            return cached_gram

        def compute_partition(samples: range) -> Array:
            packed = blocks.slice_samples(self.packed, samples, n_samples)
            partition_columns = PackedColumns(
                self.dense[:, samples.start : samples.stop], packed, self.values
            )
            return partition_columns._compute_gram_rows(n_cached)

        partition_size = round_up(
            max(ceil_div(n_samples, _PARTITION_COUNT), _MIN_PARTITION_SIZE), _SAMPLE_BLOCK_SIZE
        )
        partitions = [range(n_samples)[part] for part in iter_slices(n_samples, partition_size)]
        new_rows: Array = reduce(
            np.add, map_threaded(compute_partition, partitions, (len(self) - n_cached) * n_samples)
        )
        cross_block, new_block = np.split(new_rows, [n_cached], axis=1)
        return np.block([[cached_gram, cross_block.T], [cross_block, _symmetrize_lower(new_block)]])

    def _compute_gram_rows(self, first_row: int) -> Array:
        """Return the Gram matrix rows from `first_row` on; only the lower triangle is valid."""
        n_dense, out = len(self.dense), np.zeros((len(self) - first_row, len(self)))
        if blocks.is_dosage_block(self.packed):
            for block in self._iter_sample_blocks():
                old_columns, new_columns = block[:first_row], block[first_row:]
                out[:, :first_row] += new_columns @ old_columns.T
                out[:, first_row:] += new_columns @ new_columns.T
            return out
        start = max(first_row, n_dense)
        new_packed = self.take(np.r_[:n_dense, start : len(self)])
        out[:, :n_dense] = new_packed.compute_dot_products(self.dense).T[min(first_row, n_dense) :]
        out[start - first_row :, n_dense:] = kernels.compute_cross_products(
            self.packed, self.values, self._n_samples, start - n_dense
        )
        return out


def _symmetrize_lower(lower: Array) -> Array:
    return np.where(np.tri(len(lower), dtype=bool), lower, lower.T)


class WeightedGramCache:
    """Weighted Gram matrices of column subsets. The latest is cached with its weights."""

    def __init__(self, columns: DenseColumns | PackedColumns) -> None:
        self.columns = columns
        self._weights, self._indices, self._gram = np.empty(0), np.empty(0, int), np.empty((0, 0))

    def compute_gram(self, weights: Array, indices: Array, tolerance: float = 0.0) -> Array:
        """Return the Gram matrix of ascending `indices`.

        The cached weights are reused if their relative RMS difference is within `tolerance`.
        """
        if not (
            len(self._weights) and _compute_weight_distance(weights, self._weights) <= tolerance
        ):
            gram = self.columns.take(indices).compute_weighted_products(weights, len(indices))
            self._weights, self._indices, self._gram = weights, indices, gram
        elif len(new_indices := np.setdiff1d(indices, self._indices, assume_unique=True)):
            all_indices = np.union1d(self._indices, new_indices)
            old_positions, positions = (
                all_indices.searchsorted(self._indices),
                all_indices.searchsorted(new_indices),
            )
            weighted = self.columns.take(new_indices).to_dense().values * self._weights
            gram = np.empty((len(all_indices), len(all_indices)))
            gram[np.ix_(old_positions, old_positions)], gram[positions] = (
                self._gram,
                self.columns.take(all_indices).compute_dot_products(weighted),
            )
            gram[:, positions] = gram[positions].T
            self._indices, self._gram = all_indices, gram
        positions = self._indices.searchsorted(indices)
        return weights.sum() / self._weights.sum() * self._gram[positions][:, positions]


def _compute_weight_distance(weights: Array, reference_weights: Array) -> float:
    return float((weights / weights.mean() - reference_weights / reference_weights.mean()).std())


def factorize_gram(gram: Array) -> Array:
    """Return a square factor of `gram`: columns x pseudo-samples with the same cross-products."""
    try:
        return np.linalg.cholesky(gram)
    except np.linalg.LinAlgError:  # duplicate variants, or a trait without noise
        values, vectors = np.linalg.eigh(gram)
        return vectors * np.sqrt(values.clip(min=0))
