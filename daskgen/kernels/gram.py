"""Weighted sums over variants of the product of two samples' (level - 1).

`left` and `right` hold the packed levels of two ranges of samples. Each function adds to `out`,
whose rows and columns are padded to multiples of 32. If the ranges are equal only half is added,
and the full result is `out + out.T`.
"""

from dataclasses import dataclass

import numpy as np

from daskgen.batching import ceil_div
from daskgen.kernels.jit import inline, kernel
from daskgen.kernels.products import allocate_aligned
from daskgen.kernels.register_tiles import (
    DOT_ROWS,
    LANES,
    POPCOUNT_ROWS,
    accumulate_dot_tile,
    accumulate_popcount_tile,
)
from daskgen.typing import Array

_WEIGHT_BITS = 22
_WEIGHT_TOLERANCE = 8e-7  # relative to the weight
_DOT_VARIANTS = 512  # this many weights below 2**22 sum within an int32
_POPCOUNT_VARIANTS = 4096
_BLOCK_STRIPS = 16  # of 32 KiB each, that stay in the second-level cache


@dataclass(frozen=True)
class FactoredWeights:
    """Weights rounded to sums of `a * b * unit`, with int16 factors and a power of two as the unit.

    Nearly every variant has one such term. The relative error is below 1e-6, and each weight is
    rounded independently.
    """

    rows: Array  # the variant of each term
    factors: Array
    units: Array

    @classmethod
    def from_weights(cls, weights: Array) -> FactoredWeights:
        fraction, exponent = np.frexp(weights)
        targets = np.ldexp(fraction, _WEIGHT_BITS)
        factors = np.empty((len(weights), 2), np.int64)
        _factor_weights(targets, factors)
        remainders = targets - factors.prod(axis=1)
        inexact_rows = np.flatnonzero(np.abs(remainders) > _WEIGHT_TOLERANCE * targets)
        remainder_factors = np.column_stack(
            [np.rint(remainders[inexact_rows]).astype(int), np.ones_like(inexact_rows)]
        )
        rows = np.r_[np.arange(len(weights)), inexact_rows]
        return cls(
            rows, np.r_[factors, remainder_factors], np.ldexp(1.0, exponent - _WEIGHT_BITS)[rows]
        )

    @property
    def rounded(self) -> Array:
        return np.bincount(self.rows, self.factors.prod(axis=1) * self.units)


@kernel
def _factor_weights(targets: Array, factors: Array) -> None:
    for k, target in enumerate(targets):
        for a in range(129, 2049):
            b = int(min(target * (1 + 0.999 * _WEIGHT_TOLERANCE), 2**_WEIGHT_BITS - 1) / a)
            factors[k, 0], factors[k, 1] = a, b
            if target - a * b <= _WEIGHT_TOLERANCE * target:
                break


def add_weighted_products(left: Array, right: Array, weights: FactoredWeights, out: Array) -> None:
    """Add the products by integer dot products, for unequal weights."""
    shapes = ((operand.shape[1], _DOT_VARIANTS // 2, LANES) for operand in (left, right))
    panels = [allocate_aligned(shape, np.int32) for shape in shapes]
    targets = np.tile(np.arange(DOT_ROWS) * out.strides[0], 2)
    for unit in np.unique(weights.units):
        matching_terms, scales = (
            np.flatnonzero(weights.units == unit),
            np.repeat([unit, unit / 2], DOT_ROWS),
        )
        for terms in np.array_split(matching_terms, ceil_div(len(matching_terms), _DOT_VARIANTS)):
            for i, operand in enumerate((left, right)):
                _expand_levels(operand, weights.rows[terms], weights.factors[terms, i], panels[i])
            count = (len(terms) + 1) // 2
            _dot_panels(panels[0], panels[1], count, right is left, scales, targets, out)


@kernel
def _expand_levels(levels: Array, rows: Array, factors: Array, panel: Array) -> None:
    """Expand pairs of variants to int16: (level - 1) times the factor."""
    for first in range(0, len(panel), 8):
        for step in range((len(rows) + 1) // 2):
            last = min(2 * step + 1, len(rows) - 1)
            a, b = np.int32(factors[2 * step]), np.int32(factors[last] if last > 2 * step else 0)
            for strip in range(first, min(first + 8, len(panel))):
                even, odd = levels[rows[2 * step], strip], levels[rows[last], strip]
                for lane in range(LANES):
                    low = (((even >> 2 * lane) & 3) - 1) * a
                    high = (((odd >> 2 * lane) & 3) - 1) * b
                    panel[strip, step, lane] = (low & 0xFFFF) | high << 16


@inline
def _get_strip_range(first: int, row_strip: int, n_strips: int, symmetric: bool) -> range:
    return range(first, min(first + _BLOCK_STRIPS, row_strip + 1 if symmetric else n_strips))


@kernel
def _dot_panels(
    left: Array,
    right: Array,
    count: int,
    symmetric: bool,
    scales: Array,
    targets: Array,
    out: Array,
) -> None:
    strip_bytes, stride = left.strides[0], out.strides[0]
    for first in range(0, len(right), _BLOCK_STRIPS):
        for i in range(len(left)):
            for j in _get_strip_range(first, i, len(right), symmetric):
                scale_offset = DOT_ROWS if symmetric and i == j else 0
                for row in range(0, LANES, DOT_ROWS):
                    accumulate_dot_tile(
                        *(left, i * strip_bytes + 4 * row, 4 * LANES),
                        *(right, j * strip_bytes, count, 0, -1),
                        *(
                            scales,
                            targets,
                            scale_offset,
                            out,
                            (LANES * i + row) * stride + 8 * LANES * j,
                        ),
                    )


def add_uniform_products(
    left: Array, right: Array, n_variants: int, weight: float, out: Array
) -> None:
    """Add the products by popcounts, when all variants have the same `weight`."""
    steps = _POPCOUNT_VARIANTS // 32
    operands = (left,) if right is left else (left, right)
    panels = [
        allocate_aligned((operand.shape[1], steps, 2, LANES), np.uint32) for operand in operands
    ]
    for start in range(0, n_variants, _POPCOUNT_VARIANTS):
        count = min(_POPCOUNT_VARIANTS, n_variants - start)
        for operand, panel in zip(operands, panels, strict=True):
            _transpose_bits(operand, start, count, panel)
        _multiply_bit_panels(panels[0], panels[-1], ceil_div(count, 32), right is left, weight, out)


@kernel
def _transpose_bits(levels: Array, start: int, count: int, panel: Array) -> None:
    """Build two words per sample, one bit per variant: level is not 1, and level is 2."""
    for step in range(-(-count // 32)):
        n_bits = min(32, count - 32 * step)
        for strip in range(len(panel)):
            for lane in range(LANES):
                panel[strip, step, 0, lane] = (1 << n_bits) - 1
                panel[strip, step, 1, lane] = 0
            for bit in range(n_bits):
                word, flag = levels[start + 32 * step + bit, strip], np.uint32(1 << bit)
                for lane in range(LANES):
                    panel[strip, step, 0, lane] ^= flag if word & (1 << 2 * lane) else np.uint32(0)
                    panel[strip, step, 1, lane] |= flag if word & (2 << 2 * lane) else np.uint32(0)


@kernel
def _multiply_bit_panels(
    left: Array, right: Array, count: int, symmetric: bool, weight: float, out: Array
) -> None:
    strip_bytes, stride = left.strides[0], out.strides[0]
    for first in range(0, len(right), _BLOCK_STRIPS):
        for i in range(len(left)):
            for j in _get_strip_range(first, i, len(right), symmetric):
                scale = weight / 2 if symmetric and i == j else weight
                for row in range(0, LANES, POPCOUNT_ROWS):
                    accumulate_popcount_tile(
                        *(left, i * strip_bytes + 4 * row, right, j * strip_bytes, count, scale),
                        *(out, (LANES * i + row) * stride + 8 * LANES * j, stride),
                    )


@kernel
def add_scaled(product: Array, scale: float, out: Array) -> None:
    """Add `scale * product` to the top left corner of `out`."""
    for i in range(len(product)):
        for j in range(product.shape[1]):
            out[i, j] += scale * product[i, j]


@kernel
def combine_halves(
    first: Array, second: Array, row_terms: Array, column_terms: Array, out: Array
) -> None:
    """Set `out` to `first + second.T`, plus a term for each row and each column."""
    n_rows, n_columns = out.shape
    for start in range(0, n_rows, 32):  # a strip stays in cache, then is traversed in order
        stop = min(start + 32, n_rows)
        for j in range(n_columns):
            source, target = second[j, start:stop], out[start:stop, j]
            for i in range(len(source)):
                target[i] = source[i]
        for i in range(start, stop):
            for j in range(n_columns):
                out[i, j] = (first[i, j] + out[i, j]) + (row_terms[i] + column_terms[j])
