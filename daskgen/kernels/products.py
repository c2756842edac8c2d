"""Products of packed levels (0, 1 or 2) with vectors, as exact sums of 16-bit integers.

A vector is rounded to 1, 2 or 3 limbs of 15 bits, and each limb is a row of the register tile.
`levels` has a multiple of `LANES` rows, and rows of a multiple of `STRIP_SAMPLES` samples.
"""

from dataclasses import dataclass

import numpy as np

from daskgen.batching import ceil_div
from daskgen.kernels.jit import kernel
from daskgen.kernels.register_tiles import DOT_ROWS, LANES, PAIR_MASK, accumulate_dot_tile
from daskgen.kernels.simd import transpose_16x16
from daskgen.typing import Array

STRIP_SAMPLES = 8 * LANES
EXACT_LIMBS = 3  # 45 bits
_PANEL_ROWS = 256  # the rows of a panel that stays in the first-level cache


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


@dataclass(frozen=True)
class LimbMatrix:
    """The columns of a matrix, each a sum of scaled int16 columns."""

    digits: Array  # padded rows x limbs, in whole groups of DOT_ROWS
    scales: Array  # for each limb
    columns: Array  # for each limb, the column that it belongs to

    @classmethod
    def from_matrix(
        cls, matrix: Array, n_vectors: int, n_limbs: int, rows: Array, factors: Array, n_rows: int
    ) -> LimbMatrix:
        """Quantize `matrix[rows, :n_vectors]` times `factors`, rounding those rows in place."""
        count, max_magnitudes = round_up(n_limbs * n_vectors, DOT_ROWS), np.zeros(n_vectors)
        _find_max_magnitudes(matrix, rows, factors, max_magnitudes)
        units = np.where(max_magnitudes > 0, max_magnitudes, 1) / 32767
        scales, columns = np.zeros(count), np.zeros(count, np.int64)
        scales[: n_limbs * n_vectors] = np.outer(2.0 ** (-15 * np.arange(n_limbs)), units).ravel()
        columns[: n_limbs * n_vectors] = np.tile(np.arange(n_vectors), n_limbs)
        digits = np.zeros((n_rows, count), np.int16)
        _round_to_limbs(matrix, rows, factors, n_limbs, scales, digits, max_magnitudes)
        return cls(digits, scales, columns)


@kernel
def _find_max_magnitudes(matrix: Array, rows: Array, factors: Array, max_magnitudes: Array) -> None:
    for k, row in enumerate(rows):
        values, factor = matrix[row], factors[k]
        for column in range(len(max_magnitudes)):
            magnitude = abs(values[column] * factor)
            max_magnitudes[column] = (
                magnitude if magnitude > max_magnitudes[column] else max_magnitudes[column]
            )


@kernel
def _round_to_limbs(
    matrix: Array,
    rows: Array,
    factors: Array,
    n_limbs: int,
    scales: Array,
    digits: Array,
    remainders: Array,
) -> None:
    n_vectors = len(remainders)
    for k, row in enumerate(rows):
        values, factor = matrix[row], factors[k]
        for column in range(n_vectors):
            remainders[column] = values[column] * factor
        for limb in range(n_limbs):
            limb_scales, limb_digits = scales[limb * n_vectors :], digits[k, limb * n_vectors :]
            for column in range(n_vectors):
                digit = np.rint(remainders[column] / limb_scales[column])
                limb_digits[column] = digit
                remainders[column] -= digit * limb_scales[column]
        for column in range(n_vectors):
            values[column] -= remainders[column] / factor


class SampleVectors:
    """Vectors over samples, laid out for `levels @ vectors`."""

    def __init__(self, vectors: Array, n_limbs: int) -> None:
        n_samples, n_vectors = vectors.shape
        self.rounded, n_padded = (
            np.array(vectors, np.float64, order="C"),
            round_up(n_samples, STRIP_SAMPLES),
        )
        rows = np.arange(n_samples), np.ones(n_samples), n_padded
        self.limbs = LimbMatrix.from_matrix(self.rounded, n_vectors, n_limbs, *rows)
        # Shift s of a 32-bit word of levels gives its samples s and s + 8.
        digits = self.limbs.digits.reshape(n_padded // 16, 2, 8, -1)
        self._pairs = _interleave_digits(*digits.transpose(1, 2, 0, 3))

    def multiply(self, levels: Array) -> Array:
        """Compute `levels @ vectors`, as variants x vectors."""
        return self._multiply_transposed(levels)[:, : len(levels)].T

    def _multiply_transposed(self, levels: Array) -> Array:
        limbs = self.limbs
        out = np.zeros((self.rounded.shape[1], len(levels) + 8))
        panel = _allocate_panel()
        _sum_over_samples(
            levels, self._pairs, limbs.scales, limbs.columns * out.strides[0], panel, out
        )
        return out

    def multiply_into(
        self, levels: Array, rows: Array, steps: Array, bases: Array, sums: Array, out: Array
    ) -> None:
        """Set `out[rows]` to `(bases[rows] + steps * levels) @ vectors`, given their `sums`."""
        _scatter_products(self._multiply_transposed(levels), rows, steps, bases, sums, out)


@kernel
def _scatter_products(
    products: Array, rows: Array, steps: Array, bases: Array, sums: Array, out: Array
) -> None:
    for k, row in enumerate(rows):
        values, step, base = out[row], steps[k], bases[row]
        for column in range(len(sums)):
            values[column] = step * products[column, k] + base * sums[column]


def _interleave_digits(first: Array, second: Array) -> Array:
    """Interleave two arrays of digits as groups x ... x DOT_ROWS words of two digits."""
    words = np.left_shift(second.view(np.uint16), 16, dtype=np.uint32, order="C")
    words |= first.view(np.uint16)
    groups = np.moveaxis(words.view(f"V{4 * DOT_ROWS}"), -1, 0)
    return np.ascontiguousarray(groups)[..., None].view(np.uint32)


def _allocate_panel() -> Array:
    return allocate_aligned((_PANEL_ROWS, LANES), np.uint32)


def allocate_aligned(shape: tuple[int, ...], dtype: type) -> Array:
    """Allocate zeros aligned to a cache line."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + size].view(dtype).reshape(shape)


@kernel
def _sum_over_samples(
    levels: Array, pairs: Array, scales: Array, targets: Array, panel: Array, out: Array
) -> None:
    n_groups, _, n_steps = pairs.shape[:3]
    row_bytes, pair_bytes = 8 * levels.shape[1], 4 * DOT_ROWS
    block_steps = 16 * _PANEL_ROWS  # the steps whose pairs stay in the second-level cache
    for block_start in range(0, n_steps, block_steps):
        for variant in range(0, len(levels), LANES):
            for first in range(block_start, min(block_start + block_steps, n_steps), _PANEL_ROWS):
                count = min(_PANEL_ROWS, n_steps - first)
                for lane in range(0, LANES, 16):
                    for step in range(0, count, 16):
                        source = (variant + lane) * row_bytes + 4 * (first + step)
                        target = 4 * (step * LANES + lane)
                        transpose_16x16(levels, source, row_bytes, panel, target, 4 * LANES)
                for group in range(n_groups):
                    for shift in range(8):
                        byte_offset = ((8 * group + shift) * n_steps + first) * pair_bytes
                        accumulate_dot_tile(
                            *(pairs, byte_offset, pair_bytes),
                            *(panel, 0, count, 2 * shift, PAIR_MASK),
                            *(scales, targets, DOT_ROWS * group, out, 8 * variant),
                        )


class LevelProductAccumulator:
    """Accumulates `levels.T @ vectors` over batches of variants."""

    def __init__(self, n_samples: int, n_vectors: int) -> None:
        self.n_samples = n_samples
        # In a strip, sample 8j + s is summed in lane j of tile s.
        self._sums = allocate_aligned(
            (round_up(n_samples, STRIP_SAMPLES) // STRIP_SAMPLES, 8, n_vectors, LANES), np.float64
        )

    def add(self, levels: Array, limbs: LimbMatrix) -> None:
        pairs = _interleave_digits(limbs.digits[::2], limbs.digits[1::2])
        targets = limbs.columns * self._sums.strides[2]
        half_words = levels.view(np.uint16).reshape(len(levels) // 2, 2, -1, LANES)
        panels = allocate_aligned((8, _PANEL_ROWS, LANES), np.uint32)
        _sum_over_variants(half_words, pairs, limbs.scales, targets, panels, self._sums)

    def compute_total(self) -> Array:
        """Return the sums as samples x vectors."""
        return self._sums.transpose(0, 3, 1, 2).reshape(-1, self._sums.shape[2])[: self.n_samples]


@kernel
def _sum_over_variants(
    half_words: Array, pairs: Array, scales: Array, targets: Array, panels: Array, sums: Array
) -> None:
    n_groups, n_steps = pairs.shape[:2]
    pair_bytes, tile_bytes = 4 * DOT_ROWS, sums.strides[1]
    for first in range(0, n_steps, _PANEL_ROWS):
        count = min(_PANEL_ROWS, n_steps - first)
        for first_strip in range(0, len(sums), len(panels)):
            n_strips = min(len(panels), len(sums) - first_strip)
            for step in range(count):
                for i in range(n_strips):
                    even = half_words[first + step, 0, first_strip + i]
                    odd = half_words[first + step, 1, first_strip + i]
                    for lane in range(LANES):
                        panels[i, step, lane] = np.uint32(even[lane]) | np.uint32(odd[lane]) << 16
            for i in range(n_strips):
                for group in range(n_groups):
                    for shift in range(8):
                        tile = 8 * (first_strip + i) + shift
                        accumulate_dot_tile(
                            *(pairs, (group * n_steps + first) * pair_bytes, pair_bytes),
                            *(panels, i * panels.strides[0], count, 2 * shift, PAIR_MASK),
                            *(scales, targets, DOT_ROWS * group, sums, tile * tile_bytes),
                        )
