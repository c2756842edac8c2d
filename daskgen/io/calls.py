"""Genotype calls as bit planes, the representation passed from readers to the store writer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from daskgen.kernels.packed import count_words, pack_bits
from daskgen.typing import Array


def pack_allele_planes(alleles: Array) -> tuple[Array, Array | None]:
    """Return the `low` and `negative` planes of `CallPlanes` for rows of `alleles`."""
    low = pack_bits(alleles != 0)
    if alleles.min(initial=0) >= 0:
        return low, None
    return low & ~pack_bits(alleles == -2), pack_bits(alleles < 0)


def _make_empty_high_alleles() -> Array:
    return np.empty((0, 3), np.int32)


def _unpack_bits(plane: Array, count: int) -> Array:
    return np.unpackbits(plane.view(np.uint8), axis=1, count=count, bitorder="little")


@dataclass(frozen=True)
class CallPlanes:
    """Calls as rows of 64-bit words, with bit `ploidy * sample + i` for a call's allele i.

    ========  ====  ========
    allele    low   negative
    ========  ====  ========
    REF       0     0
    an ALT    1     0
    missing   1     1
    padding   0     1
    ========  ====  ========

    These are the lowest and the sign bit of the stored value, except at an ALT after the first:
    `high` lists each such allele as (row, bit, allele), in order of rows.
    """

    n_samples: int
    ploidy: int
    low: Array
    negative: Array | None  # None if all bits are zero
    phased: Array | bool  # one bit per sample, or one value for all calls
    high: Array = field(default_factory=_make_empty_high_alleles)

    def __len__(self) -> int:
        return len(self.low)

    @staticmethod
    def from_alleles(alleles: Array, phased: Array | bool) -> CallPlanes:
        """Pack `alleles` (variants x samples x ploidy), where -1 is missing and -2 is padding."""
        n_variants, n_samples, ploidy = alleles.shape
        flat_alleles = alleles.reshape(n_variants, n_samples * ploidy)
        (low, negative), high = pack_allele_planes(flat_alleles), _make_empty_high_alleles()
        if flat_alleles.max(initial=0) > 1:
            high = np.column_stack(
                [*np.nonzero(flat_alleles > 1), flat_alleles[flat_alleles > 1]]
            ).astype(np.int32)
        return CallPlanes(n_samples, ploidy, low, negative, False, high).with_phase(phased)

    def with_phase(self, phased: Array | bool) -> CallPlanes:
        if not isinstance(phased, bool):
            phased = _pack_phase(phased) if phased.any() else False
        return replace(self, phased=phased)

    def to_alleles(self) -> Array:
        """Unpack to variants x samples x ploidy alleles; the inverse of `from_alleles`."""
        n_bits = self.n_samples * self.ploidy
        flat_alleles = _unpack_bits(self.low, n_bits).view(np.int8)
        if self.negative is not None:
            negative = _unpack_bits(self.negative, n_bits).view(np.int8)
            flat_alleles -= negative
            flat_alleles -= negative
        if len(self.high):
            flat_alleles = flat_alleles.astype(np.int32)
            flat_alleles[self.high[:, 0], self.high[:, 1]] = self.high[:, 2]
        return flat_alleles.reshape(len(flat_alleles), self.n_samples, self.ploidy)

    def unpack_phase(self) -> Array:
        """Return whether each call is phased."""
        if isinstance(self.phased, bool):
            return np.full((len(self), self.n_samples), self.phased)
        return _unpack_bits(self.phased, self.n_samples).view(bool)

    def take(self, rows: slice | Array) -> CallPlanes:
        """Select `rows`. `high` is preserved only if `rows` is a slice."""
        high = _make_empty_high_alleles()
        if isinstance(rows, slice):
            start, stop = np.searchsorted(self.high[:, 0], [rows.start, rows.stop])
            high = self.high[start:stop] - np.array([rows.start, 0, 0], np.int32)
        return replace(
            self,
            low=self.low[rows],
            negative=None if self.negative is None else self.negative[rows],
            phased=self.phased if isinstance(self.phased, bool) else self.phased[rows],
            high=high,
        )

    def rearrange(self, ploidy: int, order: Array | None = None) -> CallPlanes:
        """Pad or truncate every call to `ploidy`, and move sample `order[i]` to index i."""
        if ploidy == self.ploidy and order is None:
            return self
        order = np.arange(self.n_samples) if order is None else order
        slots = np.arange(ploidy)
        source_bits = (self.ploidy * order[:, None] + np.minimum(slots, self.ploidy - 1)).ravel()
        is_padding = np.tile(slots >= self.ploidy, self.n_samples)

        def permute_plane(plane: Array) -> Array:
            return pack_bits(
                _unpack_bits(plane, self.n_samples * self.ploidy).take(source_bits, axis=1)
            )

        low = permute_plane(self.low) & ~pack_bits(is_padding)
        negative = None if self.negative is None else permute_plane(self.negative)
        if is_padding.any():
            negative = (np.zeros_like(low) if negative is None else negative) | pack_bits(
                is_padding
            )
        phased = self.phased
        if not isinstance(phased, bool):
            phased = _pack_phase(_unpack_bits(phased, self.n_samples).take(order, axis=1))
        high = self.high.copy()
        sample, slot = np.divmod(high[:, 1], self.ploidy)
        high[:, 1] = ploidy * np.argsort(order)[sample] + slot
        return CallPlanes(self.n_samples, ploidy, low, negative, phased, high)

    def find_haploid(self) -> Array | np.bool_:
        """Return a mask of the haploid calls. The ploidy must be 2."""
        if self.negative is None or not (padding := self.negative & ~self.low).any():
            return np.False_
        return _unpack_bits(padding, 2 * self.n_samples)[:, 1::2].view(bool)

    def to_phase_plane(self) -> Array:
        if not isinstance(self.phased, bool):
            return self.phased
        row = _pack_phase(np.full((1, self.n_samples), self.phased))
        return np.broadcast_to(row, (len(self), row.shape[1]))

    @staticmethod
    def concatenate(parts: Sequence[CallPlanes]) -> CallPlanes:
        """Concatenate `parts`, which must have the same ploidy, along variants."""
        first_part, negative = parts[0], None
        if len(parts) == 1:
            return first_part
        if any(part.negative is not None for part in parts):
            negative = np.concatenate(
                [
                    np.zeros_like(part.low) if part.negative is None else part.negative
                    for part in parts
                ]
            )
        phased = first_part.phased
        if not isinstance(phased, bool) or any(part.phased is not phased for part in parts):
            phased = np.concatenate([part.to_phase_plane() for part in parts])
        starts = np.cumsum([0, *map(len, parts)])
        high = [
            part.high + np.array([first_row, 0, 0], np.int32)
            for part, first_row in zip(parts, starts, strict=False)
        ]
        low = np.concatenate([part.low for part in parts])
        return replace(
            first_part, low=low, negative=negative, phased=phased, high=np.concatenate(high)
        )


def _pack_phase(phased: Array) -> Array:
    return np.ascontiguousarray(
        pack_bits(phased).view(np.uint8)[:, : 4 * count_words(phased.shape[1])]
    )
