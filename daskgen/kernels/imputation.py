"""Imputation kernels on haplotype bit planes, and on dosages in hundredths (uint8, 0 to 200)."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from daskgen.batching import ceil_div
from daskgen.kernels.jit import kernel
from daskgen.kernels.packed import LOW_BITS, MISSING
from daskgen.kernels.simd import (
    I8,
    I32,
    I64,
    build_constant,
    count_trailing_zeros,
    define_intrinsic,
    emit_load,
    popcount,
)
from daskgen.typing import Array

HET_THRESHOLD, HOM_THRESHOLD = 51, 150  # the minimum hundredths of each hard call


@kernel
def gather_words(
    plane: Array, rows: Array, edges: Array, haplotype_indices: Array, out: Array
) -> None:
    """Gather one word of alleles per segment of `rows` and haplotype, at `haplotype_indices`."""
    for segment in range(len(out)):
        for lane in range(edges[segment + 1] - edges[segment]):
            for i, word in enumerate(plane[rows[edges[segment] + lane]]):
                while word:
                    out[segment, haplotype_indices[64 * i + count_trailing_zeros(word)]] |= (
                        1 << lane
                    )
                    word &= word - 1


def count_bits(plane: Array) -> Array:
    return np.bitwise_count(plane.view(np.uint64)).sum(axis=-1, dtype=np.int64)


@kernel
def compute_tapered_covariance(
    plane: Array,
    rows: Array,
    columns: Array,
    n_alleles: int,
    is_phased: bool,
    terms: tuple[Array, Array, Array],
    counts: Array,
    out: Array,
) -> None:
    """Compute the covariance of `rows` of `plane` with `columns` (words x variants).

    `terms` holds the rows' frequencies and taper weights, then the columns' with the weights'
    reciprocals. The taper is the smaller weight over the larger. Without phase, the result is half
    the genotypes' covariance.
    """
    frequency, taper_weights, column_terms = terms
    for i, row in enumerate(rows):
        for j in range(len(counts)):
            counts[j] = 0
        for k, word in enumerate(plane[row]):
            swapped_word = 0 if is_phased else (word & LOW_BITS) << 1 | (word >> 1) & LOW_BITS
            for j in range(len(counts) if word else 0):
                counts[j] += popcount(word & columns[k, j]) + popcount(swapped_word & columns[k, j])
        mean, row_weight, row_reciprocal = (
            frequency[row] * (2 - is_phased),
            taper_weights[row],
            1 / taper_weights[row],
        )
        for j in range(len(counts)):
            taper = min(row_weight * column_terms[2, j], row_reciprocal * column_terms[1, j])
            out[i, j] = (np.int32(counts[j]) * (1 / n_alleles) - mean * column_terms[0, j]) * taper


def to_hundredths(codes: Array, dosages: Array) -> Array:
    """Convert the calls to hundredths, using `dosages` where a call is missing."""
    units = np.empty(codes.shape, np.uint8)
    _fill_hundredths(codes, dosages, units)
    return units


@kernel
def _fill_hundredths(codes: Array, dosages: Array, units: Array) -> None:
    for row in range(len(codes)):
        for i in range(codes.shape[1]):
            dosage = dosages[row, i] if codes[row, i] == MISSING else np.float32(codes[row, i])
            units[row, i] = np.int32(np.rint(np.float32(100) * dosage))


@kernel
def blend_dosages(
    units: Array, rows: Array, deviations: Array, means: Array, fraction: float
) -> None:
    """Move `rows` of `units` toward the dosages `means + deviations` by `fraction`."""
    new_weight, old_weight = np.float32(100 * fraction), np.float32(1 - fraction)
    for k, row in enumerate(rows):
        for i in range(units.shape[1]):
            dosage = min(max(means[k] + deviations[k, i], np.float32(0)), np.float32(2))
            units[row, i] = np.int32(
                new_weight * dosage + old_weight * units[row, i] + np.float32(0.5)
            )


def _emit_round_to_calls(builder: Any, units: Any, byte_offset: Any) -> Any:
    values = emit_load(builder, units, byte_offset, ir.VectorType(I8, 32))
    duplicated = builder.shuffle_vector(
        values, values, build_constant(I32, (i // 2 for i in range(64)))
    )
    thresholds = build_constant(I8, [HOM_THRESHOLD, HET_THRESHOLD] * 32)
    return builder.bitcast(builder.icmp_unsigned(">=", duplicated, thresholds), I64)


# round_to_calls(units, offset) gives the bit plane of the calls nearest to 32 dosages.
round_to_calls = define_intrinsic(types.int64, _emit_round_to_calls)


def compute_hard_calls(units: Array) -> tuple[Array, Array]:
    """Return the ALT bit plane of the nearest calls, and each row's sum and sum of squares."""
    plane = np.empty((len(units), ceil_div(units.shape[1], 32)), np.int64)
    sums = np.empty((len(units), 2))
    _compute_hard_calls(np.ascontiguousarray(units), np.zeros(32, np.uint8), plane, sums)
    return plane, sums


@kernel
def _compute_hard_calls(units: Array, tail_buffer: Array, plane: Array, sums: Array) -> None:
    n_full_words = units.shape[1] // 32
    for row in range(len(units)):
        values, total, squares = units[row], 0, 0
        for i in range(len(values)):
            total += values[i]
            squares += int(np.uint16(np.int64(values[i]) * np.int64(values[i])))
        sums[row, 0], sums[row, 1] = total / 100, squares / 100**2
        for i in range(n_full_words):
            plane[row, i] = round_to_calls(values, 32 * i)
        if n_full_words < plane.shape[1]:
            for i in range(len(values) - 32 * n_full_words):
                tail_buffer[i] = values[32 * n_full_words + i]
            plane[row, n_full_words] = round_to_calls(tail_buffer, 0)
