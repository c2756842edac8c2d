"""GPU accumulators for the Gram matrix and KING's counts between two ranges of samples."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from daskgen.engine import blocks
from daskgen.engine.gpu_encoding import HOMOZYGOUS_PLANE, SIGNED_PLANE, PlaneDecomposition
from daskgen.engine.gram_tiles import BufferedTile
from daskgen.kernels import gpu
from daskgen.kernels.gpu import ALIGNMENT, GpuArray, run_on_gpu
from daskgen.kernels.gpu_factors import (
    MAX_DIGITS,
    CodePlane,
    DigitVectors,
    VariantPlaneLookup,
    expand_calls,
    split_digits,
    to_sample_major,
    upload_variant_major,
)
from daskgen.typing import Array

GPU_BYTES_PER_PAIR = 20  # sums, and a product or a transposed copy
GPU_BYTES_PER_QUEUED_BYTE = 24
_MARGIN_DIGITS = 6
_HETEROZYGOUS_PLANE: CodePlane = (0, 1, 0, 0)
_CALLED_PLANE: CodePlane = (1, 1, 1, 0)


class GpuGramTile(BufferedTile):
    """The GPU counterpart of `GramTile`.

    A value is `center + deviation`, where the deviation is a weighted sum of planes. Each plane of
    the rows is multiplied by each digit of its weight times the columns' deviations.
    """

    BYTES_PER_PAIR = 20
    _ROUNDING_TOLERANCE = 1e-12  # maximum error in an entry, relative to the mean diagonal

    def __init__(self, rows: range, columns: range, use_fast_kernels: bool) -> None:
        super().__init__(rows, columns, use_fast_kernels)
        self._sums = gpu.allocate_zeros((len(rows), len(columns)))
        self._margins = [gpu.allocate_zeros((len(samples), 1)) for samples in (rows, columns)]

    def _add_batch(self, counts: Array, values: Array, sample_blocks: list[Array]) -> None:
        if blocks.is_dosage_block(sample_blocks[0]):
            self._add_unpacked(
                [
                    blocks.unpack_block(sample_block, values, sample_block.shape[1])
                    for sample_block in sample_blocks
                ]
            )
            return
        decomposition = PlaneDecomposition.from_values(counts, values)
        products = decomposition.weights[:, :, None] * (
            (values - decomposition.centers[:, None]) * (counts > 0)
        )
        diagonal = np.einsum("ij,ij,ij->", counts, values, values) / counts.sum()
        digits, scales = _quantize_to_digits(
            products, self._ROUNDING_TOLERANCE * diagonal / len(products)
        )
        centers = DigitVectors.from_matrices(
            (decomposition.weights * decomposition.centers)[:, None],
            _MARGIN_DIGITS,
            decomposition.weights,
        )
        self._add_calls(sample_blocks, decomposition, digits, scales, centers)

    @run_on_gpu
    def _add_unpacked(self, value_blocks: list[Array]) -> None:
        operands = list(map(gpu.load_cupy().asarray, value_blocks))
        self._sums += operands[0].T @ operands[-1]

    @run_on_gpu
    def _add_calls(
        self,
        sample_blocks: list[Array],
        decomposition: PlaneDecomposition,
        digits: Array,
        scales: Array,
        centers: DigitVectors,
    ) -> None:
        operands = [
            to_sample_major(upload_variant_major(sample_block)) for sample_block in sample_blocks
        ]
        centers.add_products(
            (expand_calls(operands[-1], plane) for plane in decomposition.planes), self._margins[1]
        )
        planes, lookup = (
            [expand_calls(operands[0], plane) for plane in decomposition.planes],
            VariantPlaneLookup(operands[-1]),
        )
        centers.add_products(planes, self._margins[0])
        self._margins[0] += float(decomposition.centers @ decomposition.centers)
        for tables, scale in zip(gpu.load_cupy().asarray(digits), scales, strict=True):
            _add_products(zip(planes, map(lookup, tables), strict=True), scale, self._sums)

    @run_on_gpu
    def _finalize_sums(self) -> None:
        tile = self._sums
        tile += self._margins[0]
        tile += self._margins[1].T
        if self._symmetric:
            tile += tile.T.copy()
            tile /= 2

    def _finalize_tile(self) -> Array:
        self._finalize_sums()
        return gpu.copy_to_host(self._sums)


class GpuFloat32GramTile(GpuGramTile):
    _ROUNDING_TOLERANCE = 4e-7


def _add_products(pairs: Iterable[tuple[GpuArray, GpuArray]], scale: Any, total: GpuArray) -> None:
    gpu.add_scaled(total, gpu.sum_products(pairs)[: total.shape[0], : total.shape[1]], scale)


def _quantize_to_digits(products: Array, tolerance: float) -> tuple[Array, Array]:
    """Return digits (digits x planes x padded variants x 4) and their scales.

    All-zero digits are omitted. The scales are powers of two, so integers need only one digit.
    """
    upper_bound = 2.0 ** math.ceil(math.log2(np.abs(products).max() or 1))
    bits = math.log2(upper_bound / tolerance) + 1 if tolerance else math.inf
    n_digits = math.ceil(min(max(bits / 8, 1), MAX_DIGITS))
    scales = upper_bound / 64 / 256.0 ** np.arange(n_digits)[::-1]
    integers = np.pad(
        np.rint(products / scales[0]), [(0, 0), (0, -products.shape[1] % ALIGNMENT), (0, 0)]
    )
    digits = np.moveaxis(split_digits(integers, n_digits), -1, 0)
    is_nonzero = digits.any(axis=(1, 2, 3))
    return np.ascontiguousarray(digits[is_nonzero]), scales[is_nonzero]


class GpuKingTile(BufferedTile):
    """The GPU counterpart of `KingTile`: distances and heterozygote counts over shared variants."""

    BYTES_PER_PAIR = 40
    # For each sum, planes of the rows and of the columns. The distance is xx + yy - 2xy.
    _PRODUCTS: tuple[list[tuple[CodePlane, CodePlane]], ...] = (
        [
            (HOMOZYGOUS_PLANE, _CALLED_PLANE),
            (_CALLED_PLANE, HOMOZYGOUS_PLANE),
            (SIGNED_PLANE, (2, 0, -2, 0)),
        ],
        [(_HETEROZYGOUS_PLANE, _CALLED_PLANE)],
        [(_CALLED_PLANE, _HETEROZYGOUS_PLANE)],
    )

    def __init__(self, rows: range, columns: range, use_fast_kernels: bool) -> None:
        super().__init__(rows, columns, use_fast_kernels)
        self._sums = gpu.allocate_zeros((3, len(rows), len(columns)), np.int32)

    @run_on_gpu
    def _add_batch(self, counts: Array, values: Array, sample_blocks: list[Array]) -> None:
        operands = [
            to_sample_major(upload_variant_major(sample_block)) for sample_block in sample_blocks
        ]
        for total, planes in zip(self._sums, self._PRODUCTS, strict=True):
            pairs = (
                (expand_calls(operands[0], left), expand_calls(operands[-1], right))
                for left, right in planes
            )
            _add_products(pairs, np.int32(1), total)

    def _finalize_tile(self) -> Array:
        return gpu.copy_to_host(self._sums)
