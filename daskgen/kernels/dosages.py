"""Blocks of dosages: variants x samples float32 from 0 to 2, NaN where missing.

A dosage between two codes counts fractionally as each, and its value is interpolated linearly.
"""

import numpy as np

from daskgen.kernels.jit import fastmath_kernel, inline, kernel
from daskgen.kernels.products import allocate_aligned, round_up
from daskgen.typing import Array

# Dosages come with three or four decimals, or from PGEN or 8-bit BGEN: all multiples of one of
# these fractions, so that 16 bits hold them without loss.
SCALES = (16000, 10000, 16384, 16320)
Float4 = tuple[float, float, float, float]
_BLOCK_SAMPLES = 1024  # so that the vectors stay in cache
_MISSING = 0xFFFF
_RANGE_TOLERANCE = 0.01  # rounding may put a dosage a little outside 0 to 2


@fastmath_kernel
def count_codes(dosages: Array, counts: Array) -> bool:
    """Fill `counts` with each row's fractional code counts; False if a dosage is out of range."""
    n_outside = 0
    for row in range(len(dosages)):
        total = twos = 0.0
        n_called = 0
        for i in range(dosages.shape[1]):
            is_called = dosages[row, i] == dosages[row, i]
            dosage = np.float64(dosages[row, i]) if is_called else 0.0
            n_called += is_called
            n_outside += abs(dosage - 1) > 1 + _RANGE_TOLERANCE
            total += dosage
            twos += dosage - 1 if dosage > 1 else 0.0
        counts[row, 0], counts[row, 1] = n_called - total + twos, total - 2 * twos
        counts[row, 2], counts[row, 3] = twos, dosages.shape[1] - n_called
    return n_outside == 0


@inline
def _interpolate_value(dosage: float, zero: float, one: float, two: float, missing: float) -> float:
    value = one + (dosage - 1) * (two - one if dosage > 1 else one - zero)
    return value if dosage == dosage else missing


@kernel
def unpack_dosages(dosages: Array, values: Array, out: Array) -> None:
    for row in range(len(dosages)):
        zero, one, two, missing = values[row, 0], values[row, 1], values[row, 2], values[row, 3]
        for i in range(dosages.shape[1]):
            out[row, i] = _interpolate_value(np.float64(dosages[row, i]), zero, one, two, missing)


@fastmath_kernel
def sum_squares(dosages: Array, values: Array, out: Array) -> None:
    for row in range(len(dosages)):
        zero, one, two, missing = values[row, 0], values[row, 1], values[row, 2], values[row, 3]
        total = 0.0
        for i in range(dosages.shape[1]):
            total += _interpolate_value(np.float64(dosages[row, i]), zero, one, two, missing) ** 2
        out[row] = total


def transpose_padded(vectors: Array) -> Array:
    """Transpose `vectors` for `multiply_dosages`, padding with zero rows to a multiple of four."""
    columns = allocate_aligned(
        (round_up(vectors.shape[1], 4), round_up(len(vectors), 8)), np.float64
    )
    columns[: vectors.shape[1], : len(vectors)] = vectors.T
    return columns


def multiply_dosages(dosages: Array, values: Array, columns: Array) -> Array:
    """Multiply the decoded dosages by `columns.T`. For a few vectors this is faster than BLAS."""
    out = np.zeros((len(dosages) + 3, len(columns)))
    _multiply_dosages(
        dosages,
        np.ascontiguousarray(values),
        columns,
        allocate_aligned((4, _BLOCK_SAMPLES), np.float64),
        out,
    )
    return out[:-3]


@fastmath_kernel
def _multiply_dosages(
    dosages: Array, values: Array, columns: Array, tile: Array, out: Array
) -> None:
    for start in range(0, dosages.shape[1], _BLOCK_SAMPLES):
        count = min(_BLOCK_SAMPLES, dosages.shape[1] - start)
        for first_row in range(0, len(dosages), 4):
            for r in range(min(4, len(dosages) - first_row)):
                row, (zero, one, two, missing) = (
                    dosages[first_row + r, start:],
                    values[first_row + r],
                )
                for i in range(count):
                    tile[r, i] = _interpolate_value(np.float64(row[i]), zero, one, two, missing)
            for c in range(0, len(columns), 4):
                u, v = columns[c, start:], columns[c + 1, start:]
                w, x = columns[c + 2, start:], columns[c + 3, start:]
                a = b = d = e = (0.0, 0.0, 0.0, 0.0)
                for i in range(count):
                    column_values = u[i], v[i], w[i], x[i]
                    a, b = (
                        _add_scaled(a, tile[0, i], column_values),
                        _add_scaled(b, tile[1, i], column_values),
                    )
                    d, e = (
                        _add_scaled(d, tile[2, i], column_values),
                        _add_scaled(e, tile[3, i], column_values),
                    )
                for r, sums in enumerate((a, b, d, e)):
                    for k in range(4):
                        out[first_row + r, c + k] += sums[k]


@inline
def _add_scaled(sums: Float4, x: float, factors: Float4) -> Float4:
    return (
        sums[0] + x * factors[0],
        sums[1] + x * factors[1],
        sums[2] + x * factors[2],
        sums[3] + x * factors[3],
    )


def find_lossless_scales(dosages: Array, candidates: list[int]) -> list[int]:
    """Return the `candidates` at which `quantize_dosages` is lossless."""
    return [scale for scale in candidates if _is_lossless(dosages, scale)]


@kernel
def _is_lossless(dosages: Array, scale: int) -> bool:
    for row in range(len(dosages)):
        n_inexact = 0
        for i in range(dosages.shape[1]):
            units = np.float64(dosages[row, i]) * scale
            n_inexact += (
                (abs(units - np.rint(units)) > 0.005) | (units < 0) | (units > 2.02 * scale)
            )
        if n_inexact:
            return False
    return True


def quantize_dosages(dosages: Array, scale: int) -> Array:
    """Convert to 16-bit multiples of 1 / `scale`."""
    units = np.empty(dosages.shape, np.uint16)
    _quantize_dosages(dosages.ravel(), scale, units.ravel())
    return units


@kernel
def _quantize_dosages(dosages: Array, scale: int, units: Array) -> None:
    for i in range(len(dosages)):
        rounded = min(np.rint(np.float64(dosages[i]) * scale), _MISSING - 1)
        units[i] = np.uint16(rounded if dosages[i] == dosages[i] else _MISSING)


def dequantize_dosages(units: Array, scale: int) -> Array:
    dosages = np.empty(units.shape, np.float32)
    _dequantize_dosages(units.ravel(), 1 / scale, dosages.ravel())
    return dosages


@kernel
def _dequantize_dosages(units: Array, unit: float, dosages: Array) -> None:
    for i in range(len(units)):
        dosages[i] = np.nan if units[i] == _MISSING else np.int32(units[i]) * unit


@kernel
def fill_from_calls(dosages: Array, packed: Array) -> None:
    """Replace each missing dosage by its packed call's allele count, if that is not missing."""
    for row in range(len(dosages)):
        for i in range(dosages.shape[1]):
            if dosages[row, i] != dosages[row, i]:
                code = (packed[row, i >> 5] >> 2 * (i & 31)) & 3
                dosages[row, i] = code if code < 3 else np.nan
