"""Build the columns of variant sets: code minor alleles, then mask, weight and collapse."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special

from daskgen.batching import ceil_div
from daskgen.dataset.contigs import ContigKind
from daskgen.dataset.ploidy import AlleleCounter, compute_frequencies
from daskgen.dataset.variant_sets import VariantSets, concatenate_ranges
from daskgen.engine.blocks import count_codes, is_dosage_block
from daskgen.engine.coding import compute_alt_frequency
from daskgen.errors import DaskgenError, check_range
from daskgen.set_tests.columns import MEMBER_DTYPE, SetColumns
from daskgen.typing import Array

_MIN_MAC = 0.5  # a smaller dosage sum counts as monomorphic
_DENSE_MIN_FRACTION = 1 / 5  # fraction of nonzero values in a set's columns
MAX_SET_COLUMNS = 5_000
BATCH_COLUMNS, BATCH_SETS = 2_048, 128  # upper bounds; a larger set forms its own batch


@dataclass(frozen=True)
class ColumnOptions:
    """The options that define every set's columns."""

    maf_weights: tuple[float, float]
    collapse_mac: float
    max_missing: float

    def __post_init__(self) -> None:
        if np.shape(self.maf_weights) != (2,):
            raise DaskgenError(
                f"maf_weights must be two numbers, such as (1, 25); got {self.maf_weights!r}."
            )
        for shape in self.maf_weights:
            check_range("Each of maf_weights", shape, 0.01, 200)
        check_range("collapse_mac", self.collapse_mac, 0, 1e9)
        check_range("max_missing", self.max_missing, 0, 1)

    def compute_weights(self, maf: Array) -> Array:
        a, b = self.maf_weights
        return np.exp((a - 1) * np.log(maf) + (b - 1) * np.log1p(-maf) - special.betaln(a, b))


class SetGenotypes:
    """The variants of a partition of sets, restricted to the analyzed samples."""

    def __init__(
        self, block: Array, kinds: Array | None, sex: Array, options: ColumnOptions
    ) -> None:
        self._block, self._n_samples, self._options = block, len(sex), options
        counts = count_codes(block, len(sex))
        alleles, missing_rate = 2.0 * counts[:, [0, 2]] + counts[:, [1]], counts[:, 3] / len(sex)
        for kind in () if kinds is None else np.unique(kinds[kinds != ContigKind.AUTOSOME]):
            # haploid male calls count once
            rows, ploidy = kinds == kind, AlleleCounter(ContigKind(kind), sex)
            codes = ploidy.counter(block[rows])
            alleles[rows] = ploidy.count_alleles(block[rows], codes)
            missing_rate[rows] = codes[:, 3] / max(ploidy.counter.size, 1)
        self._mac, self._flipped = alleles.min(axis=1), alleles[:, 1] > alleles[:, 0]
        is_usable = (self._mac >= _MIN_MAC) & (missing_rate <= options.max_missing)
        self._maf = np.where(is_usable, compute_frequencies(alleles).min(axis=1), np.nan)
        self._weights = options.compute_weights(self._maf)
        self._values = np.column_stack(
            [np.tile([0, 1, 2], (len(block), 1)), 2 * compute_alt_frequency(counts)]
        )
        self._values[self._flipped] = 2 - self._values[self._flipped]
        self._n_listed = len(sex) - np.where(self._flipped, counts[:, 2], counts[:, 0])

    def iter_batches(self, sets: VariantSets, max_maf: Array) -> Iterator[tuple[Array, SetColumns]]:
        """Yield set indices and their columns, omitting sets with no variant after masking."""
        weights = self._weights[sets.rows] * (1 if sets.weights is None else sets.weights)
        rows, set_indices = sets.rows, sets.set_indices
        member_indices = np.flatnonzero(
            (self._maf[rows] <= max_maf[set_indices] + 1e-12) & (weights != 0)
        )
        member_indices = member_indices[
            np.lexsort((self._mac[rows[member_indices]], set_indices[member_indices]))
        ]  # denser columns last, where they are read least often
        rows, set_indices, weights = (
            rows[member_indices],
            set_indices[member_indices],
            weights[member_indices],
        )
        mac, maf = self._mac[rows], self._maf[rows]

        n_variants = np.bincount(set_indices, minlength=len(sets))
        n_collapsed = np.bincount(
            set_indices[mac <= self._options.collapse_mac], minlength=len(sets)
        )
        n_collapsed[n_collapsed == 1] = 0
        n_merged, starts = np.maximum(n_collapsed - 1, 0), np.cumsum(n_variants) - n_variants
        sizes, positions = n_variants - n_merged, np.arange(len(rows)) - starts[set_indices]
        if sizes.max() > MAX_SET_COLUMNS:
            raise DaskgenError(
                f"The set {sets.names[sizes.argmax()]!r} has {sizes.max():,} variants after "
                f"masking and collapsing, and the limit is {MAX_SET_COLUMNS:,}. Split it, lower "
                "max_maf or raise collapse_mac."
            )

        # The collapsed column takes the largest weight of its variants.
        is_collapsed, max_weights = positions < n_collapsed[set_indices], np.zeros(len(sets))
        np.maximum.at(max_weights, set_indices[is_collapsed], np.abs(weights[is_collapsed]))
        column_weights = np.where(is_collapsed, max_weights[set_indices], weights)
        factors, members = weights / column_weights, np.empty(len(rows), MEMBER_DTYPE)
        members["row"], members["column"] = rows, np.maximum(positions - n_merged[set_indices], 0)
        members["values"] = self._values[rows] * factors[:, None]
        members["n_listed"], members["flipped"] = self._n_listed[rows], self._flipped[rows]

        columns = (np.cumsum(sizes) - sizes)[set_indices] + members["column"]
        column_variances = np.bincount(columns, factors**2 * maf * (1 - maf))
        n_listed, total_mac = (
            np.bincount(set_indices, x, len(sets)) for x in (members["n_listed"], mac)
        )
        is_dense = (n_listed > _DENSE_MIN_FRACTION * sizes * self._n_samples) | is_dosage_block(
            self._block
        )
        for batch_sets in _iter_uniform_batches(sizes, is_dense):
            # The index in `members` of each column's last variant.
            last_members = (starts + n_merged)[batch_sets, None] + np.arange(sizes[batch_sets[0]])
            yield (
                batch_sets,
                SetColumns(
                    self._block,
                    self._n_samples,
                    is_dense[batch_sets[0]],
                    members.take(concatenate_ranges(starts[batch_sets], n_variants[batch_sets])),
                    n_variants[batch_sets],
                    n_collapsed[batch_sets],
                    total_mac[batch_sets],
                    column_weights[last_members],
                    column_variances[columns[last_members]],
                ),
            )


def _iter_uniform_batches(sizes: Array, is_dense: Array) -> Iterator[Array]:
    """Yield batches of nonempty sets that share a column count and a dense or sparse format."""
    batch_keys = 2 * sizes + is_dense
    for batch_key in np.unique(batch_keys[sizes > 0]):
        set_indices = np.flatnonzero(batch_keys == batch_key)
        batch_size = np.clip(BATCH_COLUMNS // sizes[set_indices[0]], 1, BATCH_SETS)
        yield from np.array_split(set_indices, ceil_div(len(set_indices), batch_size))
