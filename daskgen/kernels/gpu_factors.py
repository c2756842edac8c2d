"""Packed calls and real numbers as the int8 factors that tensor cores multiply.

Calls are uploaded packed, and expanded on the GPU to *planes*: a small integer for each code. Real
numbers are split into signed 8-bit *digits*. The reduction axis comes last.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from daskgen.kernels import gpu
from daskgen.kernels.gpu import ALIGNMENT, GpuArray
from daskgen.kernels.packed import CODES_OF_BYTE
from daskgen.kernels.products import round_up
from daskgen.typing import Array

type CodePlane = tuple[int, int, int, int]  # the values for codes 0, 1, 2 and missing
MAX_DIGITS = 7
_BIAS = int.from_bytes(b"\x80" * MAX_DIGITS)


def upload_variant_major(packed: Array) -> GpuArray:
    """Upload `packed` as variants x bytes of four samples, padded with all-missing variants."""
    cupy = gpu.load_cupy()
    words = cupy.full((round_up(len(packed), ALIGNMENT), packed.shape[1]), -1, np.int64)
    words[: len(packed)] = cupy.asarray(packed)
    return words.view(np.uint8)


def to_sample_major(rows: GpuArray) -> GpuArray:
    """Transpose the result of `upload_variant_major` to samples x bytes of four variants."""
    interleaved = _upload_plane_table((0, 1, 2, 3)).take(rows[::4])
    for position in (1, 2, 3):
        interleaved |= _upload_plane_table(tuple(code << 2 * position for code in range(4))).take(
            rows[position::4]
        )
    return gpu.load_cupy().ascontiguousarray(interleaved.view(np.uint8).T)


@cache
def _upload_plane_table(plane: CodePlane) -> GpuArray:
    words = np.array(plane).astype(np.int8)[CODES_OF_BYTE].view(np.uint32).ravel()
    return gpu.load_cupy().asarray(words, blocking=True)  # every stream reads it


def expand_calls(calls: GpuArray, plane: CodePlane) -> GpuArray:
    """Expand each call to one byte, in either layout."""
    return _upload_plane_table(plane).take(calls).view(np.int8)


class VariantPlaneLookup:
    """Expands sample-major calls with a separate plane for each variant."""

    def __init__(self, calls: GpuArray) -> None:
        cupy = gpu.load_cupy()
        self._indices = calls + 256 * cupy.arange(calls.shape[1], dtype=np.int32)
        self._entries = cupy.asarray((CODES_OF_BYTE + np.arange(0, 16, 4)).astype(np.int32))

    def __call__(self, planes: GpuArray) -> GpuArray:
        """`planes` is int8: padded variants x 4."""
        tables = planes.reshape(-1, 16).take(self._entries, axis=1).view(np.uint32)
        return tables.ravel().take(self._indices).view(np.int8)


def split_digits(integers: Array, n_digits: int) -> Array:
    """Split `integers` into signed bytes along a new last axis, least significant first."""
    balanced = (integers.astype(np.int64, order="C") + _BIAS) ^ _BIAS
    return balanced[..., None].view(np.int8)[..., :n_digits]


@dataclass(frozen=True)
class DigitVectors:
    """The columns of one or more matrices of the same shape, as digits."""

    digits: Array  # matrices x padded (digits x columns) x padded rows
    scales: Array  # digits x columns
    sums: Array  # the weighted sum of each rounded column

    @classmethod
    def from_matrices(cls, matrices: Array, n_digits: int, weights: Array) -> DigitVectors:
        """Quantize `matrices` (matrices x columns x rows). `weights` is matrices x rows."""
        count, width, n_rows = matrices.shape
        max_magnitude = np.maximum(matrices.max(axis=(0, 2)), -matrices.min(axis=(0, 2)))
        powers = 256.0 ** np.arange(n_digits)
        units = np.where(max_magnitude > 0, max_magnitude, 1) / (127 * powers[-1])
        integers = np.rint(matrices / units[:, None])
        shape = count, round_up(n_digits * width, ALIGNMENT), round_up(n_rows, ALIGNMENT)
        digits = np.zeros(shape, np.int8)
        by_digit = digits[:, : n_digits * width].reshape(count, n_digits, width, -1)
        by_digit[..., :n_rows] = np.moveaxis(split_digits(integers, n_digits), 3, 1)
        sums = (integers @ weights[:, :, None]).sum(axis=(0, 2)) * units
        return cls(digits, np.outer(powers, units), sums)

    @cached_property
    def _device_arrays(self) -> list[GpuArray]:
        return [gpu.load_cupy().asarray(part, blocking=True) for part in (self.digits, self.scales)]

    def add_products(self, factors: Iterable[GpuArray], total: GpuArray) -> None:
        """Add each of `factors` times its matrix to `total`."""
        (digits, scales), width = self._device_arrays, total.shape[1]
        products = gpu.sum_products(zip(factors, digits, strict=True))
        for digit, scale in enumerate(scales):
            gpu.add_scaled(
                total, products[: len(total), digit * width : (digit + 1) * width], scale
            )
