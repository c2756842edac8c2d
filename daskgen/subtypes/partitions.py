"""Column partitions of the factor matrix Z under one labeling: variant ranges or dense columns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

import numpy as np

from daskgen.batching import iter_slices
from daskgen.engine.blocks import BlockSampleSelector, count_codes, unpack_block
from daskgen.engine.counts import MaskedCodeCounter
from daskgen.engine.encoding import (
    EncodedBatch,
    EncodingPlan,
    ProductAccumulator,
    TransposedProduct,
)
from daskgen.engine.genotype_matrix import Encoder
from daskgen.engine.sources import iter_batches
from daskgen.subtypes.bayes_factors import CASE, UNKNOWN, LbfOptions
from daskgen.typing import Array

_BLOCK_ROWS = 512


class ColumnPartition(Protocol):
    """A subset of the columns of Z. Vectors and Gram matrices are over the fitted samples."""

    def compute_totals(self) -> Array:
        """Return the number of non-constant columns, and their sum of squares."""

    def compute_gram(self) -> Array:
        """Return `Z @ Z.T`."""

    def apply_gram(self, vectors: Array, n_limbs: int) -> Array:
        """Return `Z @ Z.T @ vectors`."""

    def compute_weights(self, vectors: Array, n_limbs: int) -> Array:
        """Return `Z.T @ vectors`."""

    def project_unlabeled(self, vectors: Array, n_limbs: int) -> Array:
        """Return `Z_unlabeled @ Z.T @ vectors`, for the samples outside the fit."""


@dataclass(frozen=True, repr=False)
class DensePartition:
    """Dense columns x samples, stored separately for labeled and unlabeled samples."""

    labeled_values: Array
    unlabeled_values: Array

    @classmethod
    def from_factors(cls, factors: Array, labels: Array, lbf_options: LbfOptions) -> DensePartition:
        fit_mask = labels != UNKNOWN
        lbf_options.standardize_rows(factors, fit_mask)
        labeled_values = factors if fit_mask.all() else factors.compress(fit_mask, axis=1)
        return cls(labeled_values, factors.compress(~fit_mask, axis=1))

    def __sizeof__(self) -> int:
        return self.labeled_values.nbytes + self.unlabeled_values.nbytes

    def compute_totals(self) -> Array:
        squares = np.einsum("ij,ij->i", self.labeled_values, self.labeled_values)
        return np.array([np.count_nonzero(squares), squares.sum()])

    def compute_gram(self) -> Array:
        return self.labeled_values.T @ self.labeled_values

    def apply_gram(self, vectors: Array, n_limbs: int) -> Array:
        return (self.compute_weights(vectors, n_limbs).T @ self.labeled_values).T

    def compute_weights(self, vectors: Array, n_limbs: int) -> Array:
        return self.labeled_values @ vectors

    def project_unlabeled(self, vectors: Array, n_limbs: int) -> Array:
        return self.unlabeled_values.T @ self.compute_weights(vectors, n_limbs)


class VariantPartition:
    """A range of genotypes, with a table of four values per variant.

    With `cache`, the fitted samples' encoded batches stay in memory; otherwise each pass rereads.
    """

    def __init__(
        self,
        blocks: Iterable[Array],
        labels: Array,
        lbf_options: LbfOptions,
        encoder: Encoder,
        cache: bool,
    ) -> None:
        self._blocks, self._encoder, self._is_fitted = blocks, encoder, labels != UNKNOWN
        self._tables, self._cached_batches, self._totals = [], [], np.zeros(2)
        for packed, counts, values in _iter_coded_batches(blocks, labels, lbf_options, encoder):
            self._tables.append(values)
            squares = np.einsum("ij,ij,ij->i", counts, values, values)
            self._totals += np.isfinite(squares).sum(), np.nansum(squares)
            if cache:
                self._cached_batches.append(
                    _encode_batch(packed, counts, values, encoder.use_fast_kernels)
                )

    def __sizeof__(self) -> int:
        cached_bytes = sum(
            encoded_batch.nbytes for batch in self._cached_batches for encoded_batch in batch
        )
        return cached_bytes + sum(values.nbytes for values in self._tables)

    def _iter_batches(self, samples: Array) -> Iterator[tuple[Array, Array]]:
        blocks = map(
            BlockSampleSelector(samples), iter_batches(self._blocks, self._encoder.batch_rows)
        )
        return zip(blocks, self._tables, strict=True)

    def _iter_encoded_batches(self, samples: Array) -> Iterator[list[EncodedBatch]]:
        for packed, values in self._iter_batches(samples):
            counts = count_codes(packed, int(samples.sum()))
            yield _encode_batch(packed, counts, values, self._encoder.use_fast_kernels)

    def compute_totals(self) -> Array:
        return self._totals

    def compute_gram(self) -> Array:
        size = int(self._is_fitted.sum())
        gram = np.zeros((size, size))
        for packed, values in self._iter_batches(self._is_fitted):
            for rows in iter_slices(len(packed), _BLOCK_ROWS):
                block = unpack_block(packed[rows], np.nan_to_num(values[rows]), size)
                gram += block.T @ block
        return gram

    def _iter_projections(
        self, vectors: Array, n_limbs: int
    ) -> Iterator[tuple[list[EncodedBatch], Array]]:
        project = TransposedProduct(vectors, n_limbs)
        for batch in self._cached_batches or self._iter_encoded_batches(self._is_fitted):
            yield batch, reduce(np.add, map(project, batch))

    def apply_gram(self, vectors: Array, n_limbs: int) -> Array:
        sums = ProductAccumulator(len(vectors), vectors.shape[1], n_limbs)
        for batch, weights in self._iter_projections(vectors, n_limbs):
            for encoded_batch in batch:
                sums.add(encoded_batch, weights)
        return sums.compute_total()

    def compute_weights(self, vectors: Array, n_limbs: int) -> Array:
        return np.concatenate([weights for _, weights in self._iter_projections(vectors, n_limbs)])

    def project_unlabeled(self, vectors: Array, n_limbs: int) -> Array:
        is_unlabeled = ~self._is_fitted
        sums = ProductAccumulator(int(is_unlabeled.sum()), vectors.shape[1], n_limbs)
        projections = self._iter_projections(vectors, n_limbs)
        for batch, (_, weights) in zip(
            self._iter_encoded_batches(is_unlabeled), projections, strict=True
        ):
            for encoded_batch in batch:
                sums.add(encoded_batch, weights)
        return sums.compute_total()


def compute_passive_weights(
    blocks: Iterable[Array],
    vectors: Array,
    labels: Array,
    lbf_options: LbfOptions,
    encoder: Encoder,
    n_limbs: int,
) -> Array:
    """Return `Z.T @ vectors` in a single read, for variants that are not decomposed."""
    project = TransposedProduct(vectors, n_limbs)
    encoded_batches = (
        _encode_batch(*batch, encoder.use_fast_kernels)
        for batch in _iter_coded_batches(blocks, labels, lbf_options, encoder)
    )
    return np.concatenate([reduce(np.add, map(project, batch)) for batch in encoded_batches])


def _iter_coded_batches(
    blocks: Iterable[Array], labels: Array, lbf_options: LbfOptions, encoder: Encoder
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield, per batch, the fitted samples' calls, their counts and the value of each code."""
    fit_mask = labels != UNKNOWN
    count_cases = MaskedCodeCounter(labels[fit_mask] == CASE)
    for packed in map(BlockSampleSelector(fit_mask), iter_batches(blocks, encoder.batch_rows)):
        counts, case_counts = count_codes(packed, len(count_cases.samples)), count_cases(packed)
        yield packed, counts, lbf_options.compute_genotype_values(case_counts, counts - case_counts)


def _encode_batch(packed: Array, counts: Array, values: Array, fast: bool) -> list[EncodedBatch]:
    """Encode `values` as an additive plus a recessive table, both of which have integer kernels."""
    excess = values[:, 2] - 2 * values[:, 1] + values[:, 0]
    # The kernels give a missing call the value of level 1, so only the first table lists them.
    recessive = excess[:, None] * np.array([0.0, 0.0, 1.0, 1.0])
    tables = [values - recessive, recessive] if fast else [values]
    return [
        EncodedBatch.from_packed(EncodingPlan.from_values(counts, table, fast), packed, counts)
        for table in tables
    ]
