"""The genotype columns of a batch of variant sets, and their matrix products."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskgen.batching import ceil_div, iter_slices
from daskgen.engine.blocks import is_dosage_block
from daskgen.kernels import set_products
from daskgen.kernels.packed import list_entries
from daskgen.kernels.products import allocate_aligned, round_up
from daskgen.typing import Array

BLOCK_ELEMENTS = 1 << 21
_SAMPLE_BLOCK_SIZE = 512  # samples unpacked at a time for dense columns

# One variant of a set: its row in the block, its column, and the value of each genotype code.
MEMBER_DTYPE = np.dtype(
    [("row", "i8"), ("column", "i8"), ("values", "f8", 4), ("n_listed", "i8"), ("flipped", "?")],
    align=True,
)


@dataclass(frozen=True, repr=False)
class SetColumns:
    """A batch of sets with equal column counts. Column 0 holds any collapsed variants.

    Columns are allele counts, so that scores stay on their lattice; weights are stored separately.
    """

    block: Array
    n_samples: int
    is_dense: bool  # BLAS is then faster than carrier lists
    members: Array  # sorted by set, then by column
    n_variants: Array
    n_collapsed: Array
    mac: Array
    weights: Array  # sets x columns
    allele_variances: Array  # per column, the weighted sum of p(1 - p) over its variants

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def size(self) -> int:
        """The number of columns per set."""
        return self.weights.shape[1]

    def take(self, set_mask: Array) -> SetColumns:
        names = "n_variants", "n_collapsed", "mac", "weights", "allele_variances"
        members = self.members[np.repeat(set_mask, self.n_variants)]
        return replace(self, members=members, **{n: getattr(self, n)[set_mask] for n in names})

    def __iter__(self) -> Iterator[SetColumns]:
        """Yield each set as a batch of one."""
        return (self.take(np.arange(len(self)) == index) for index in range(len(self)))

    def multiply(self, vectors: Array, dtype: type = np.float64) -> Array:
        """Return products as sets x columns x vectors. `vectors` must be padded by `pad_rows`."""
        out = np.zeros((*self.weights.shape, vectors.shape[1]))
        if self.is_dense:
            for samples, dense_block in self._iter_sample_blocks(dtype):
                vector_block: Array = vectors[samples].astype(dtype, copy=False)
                out += (dense_block.reshape(self.weights.size, -1) @ vector_block).reshape(
                    out.shape
                )
        elif out.size:  # an empty array still has a stride
            set_products.add_products(self._carrier_lists, 0, len(self.members), vectors, out)
        return out

    def compute_products_and_gram(self, vectors: Array, weights: Array) -> tuple[Array, Array]:
        """Return `multiply(vectors)` and G'WG per set, with rounding independent of the batch."""
        n_sets, size = self.weights.shape
        if not self.is_dense:
            blocks = np.zeros((ceil_div(size, 8), n_sets * size, 8))
            scratch = allocate_aligned((self.n_samples, 8), np.float64)
            set_products.add_grams(self._carrier_lists, size, weights, scratch, blocks)
            upper = blocks.transpose(1, 0, 2).reshape(n_sets, size, -1)[:, :, :size]
            return self.multiply(vectors), np.where(np.tri(size, dtype=bool), upper.mT, upper)
        products, gram = np.zeros((n_sets, size, vectors.shape[1])), np.zeros((n_sets, size, size))
        for samples, dense_block in self._iter_sample_blocks(np.float64):
            products += dense_block @ vectors[samples]
            if (weights[samples] != 1).any():
                dense_block *= np.sqrt(weights[samples])
            gram += dense_block @ dense_block.mT
        return products, gram

    def to_dense(self, column_indices: Array | None = None) -> Array:
        """Return `column_indices` (default all; numbered across sets) as rows over the samples."""
        column_indices = np.arange(self.weights.size) if column_indices is None else column_indices
        return self._sum_columns(column_indices[:, None], np.ones((len(column_indices), 1)))

    def combine_columns(self, set_indices: Array, factors: Array) -> Array:
        """Return one row per set in `set_indices`: the sum of its columns weighted by `factors`."""
        return self._sum_columns(set_indices[:, None] * self.size + np.arange(self.size), factors)

    def _sum_columns(self, columns: Array, factors: Array) -> Array:
        """Return one sample-length weighted sum per row of `columns` and `factors`."""
        indices = np.full(self.weights.size, -1)
        indices[columns.ravel()] = np.arange(columns.size)
        indices = indices[self._member_columns]
        members, indices = self.members[indices >= 0], indices[indices >= 0]
        values = members["values"] * factors.ravel()[indices, None]
        variants = members["row"].copy(), values, indices // columns.shape[1]
        return self._unpack_rows(variants, len(columns), slice(0, self.n_samples), np.float64)

    def _iter_sample_blocks(self, dtype: type) -> Iterator[tuple[slice, Array]]:
        """Yield each sample slice and its dense block, of shape sets x columns x samples."""
        variants = self.members["row"].copy(), self.members["values"].copy(), self._member_columns
        block_size = round_up(self.size, _SAMPLE_BLOCK_SIZE)
        for samples in iter_slices(self.n_samples, block_size):
            dense_block = self._unpack_rows(variants, self.weights.size, samples, dtype)
            yield samples, dense_block.reshape(*self.weights.shape, -1)

    def _unpack_rows(
        self, variants: tuple[Array, Array, Array], n_rows: int, samples: slice, dtype: type
    ) -> Array:
        count = samples.stop - samples.start
        out: Array = np.zeros((n_rows, round_up(count, 32)), dtype)
        add_kernel = (
            set_products.add_dosages if is_dosage_block(self.block) else set_products.add_calls
        )
        add_kernel(self.block, *variants, samples.start, out)
        return out[:, :count]

    @cached_property
    def _member_columns(self) -> Array:
        return self.members["column"] + np.repeat(np.arange(len(self)) * self.size, self.n_variants)

    @cached_property
    def _carrier_lists(self) -> set_products.CarrierLists:
        members, starts = self.members, np.r_[0, np.cumsum(self.members["n_listed"])]
        entries, inverted = np.empty(starts[-1], np.uint32), np.ones(len(members), bool)
        rows, major_codes = members["row"].copy(), 2 * members["flipped"]
        list_entries(self.block, rows, major_codes, inverted, self.n_samples, entries)
        return starts, entries, members["values"].copy(), self._member_columns


def split_into_blocks(indices: Array, n_samples: int) -> list[Array]:
    """Split column `indices` into blocks small enough to unpack densely."""
    return [indices[rows] for rows in iter_slices(len(indices), BLOCK_ELEMENTS // n_samples)]
