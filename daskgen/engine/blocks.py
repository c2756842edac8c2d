"""Operations on a block of variants, stored as either packed calls or dosages."""

import numpy as np

from daskgen.errors import DaskgenError
from daskgen.kernels import dosages, packed
from daskgen.typing import Array


def is_dosage_block(block: Array) -> bool:
    return block.dtype.kind == "f"


def count_codes(block: Array, n_samples: int) -> Array:
    """Count the samples with codes 0, 1, 2 and missing (variants x 4). Dosages give fractions."""
    if not is_dosage_block(block):
        return packed.count_codes(block, n_samples)
    counts = np.empty((len(block), 4))
    if not dosages.count_codes(block, counts):
        raise DaskgenError(
            "A dosage (DS) is outside 0 to 2, or outside 0 to 1 for a haploid call. Correct "
            'it, or use the hard calls with field="GT" (--field GT).'
        )
    return counts


def count_samples(counts: Array) -> int:
    """Return the number of samples that the genotype `counts` cover."""
    return round(float(counts[0].sum()))


def unpack_block(block: Array, values: Array, n_samples: int) -> Array:
    """Decode `block` to variants x samples, replacing each variant's codes by its four `values`."""
    if not is_dosage_block(block):
        return packed.unpack_codes(block, values, n_samples)
    out = np.empty(block.shape)
    dosages.unpack_dosages(block, np.ascontiguousarray(values, np.float64), out)
    return out


def sum_squares(block: Array, counts: Array, values: Array) -> Array:
    """Sum the squared values of each variant."""
    if not is_dosage_block(block):
        return np.einsum("ij,ij,ij->i", counts, values, values)
    out = np.empty(len(block))
    dosages.sum_squares(block, np.ascontiguousarray(values, np.float64), out)
    return out


def slice_samples(block: Array, samples: range, n_samples: int) -> Array:
    """Copy a range of samples, unless it is the full range.

    `samples` must start at a multiple of 32, and stop at one or at `n_samples`.
    """
    return block if len(samples) == n_samples else view_samples(block, samples).copy()


def view_samples(block: Array, samples: range) -> Array:
    """Return the same range as `slice_samples`, without copying."""
    if is_dosage_block(block):
        return block[:, samples.start : samples.stop]
    return block[:, samples.start // 32 : packed.count_words(samples.stop)]


class BlockSampleSelector(packed.SampleSelector):
    """Selects the samples in a mask from blocks of packed calls or dosages."""

    def __init__(self, mask: Array) -> None:
        super().__init__(mask)
        self._mask = mask

    def __call__(self, block: Array) -> Array:
        if is_dosage_block(block) and self.size < len(self._mask):
            return block.compress(self._mask, axis=1)
        return super().__call__(block)
