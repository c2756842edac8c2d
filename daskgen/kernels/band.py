"""Diagonalization of a symmetric band matrix, rotating given vectors instead of eigenvectors."""

import math

import numpy as np

from daskgen.kernels.jit import fastmath_kernel
from daskgen.typing import Array

BANDWIDTH = 64  # subdiagonals. Every loop has a fixed length, so it vectorizes.
_MAX_SWEEPS = 100


@fastmath_kernel
def reduce_to_tridiagonal(band: Array, order: int, vectors: Array, v: Array, w: Array) -> None:
    """Apply Lang's (1993) bulge-chasing reduction to tridiagonal form.

    Entry (r, c) is `band[c, BANDWIDTH + r - c]`. `band` is 3 BANDWIDTH wide and, like each row of
    `vectors`, ends in 2 BANDWIDTH zeros. `v` and `w` are scratch: 2 BANDWIDTH zeros each.
    """
    zero = np.float32(0)
    for sweep in range(order - 2):
        pivot_column = sweep
        for first_row in range(sweep + 1, order - 1, BANDWIDTH):
            column, squares = band[pivot_column, BANDWIDTH + first_row - pivot_column :], 0.0
            for k in range(BANDWIDTH):
                squares += np.float64(column[k]) ** 2
            if squares > 1e-60:
                # The reflection is I - v v'.
                new_subdiagonal = -math.copysign(math.sqrt(squares), column[0])
                scale = 1 / math.sqrt(squares - new_subdiagonal * column[0])
                column[0] -= new_subdiagonal
                for k in range(BANDWIDTH):
                    v[k], column[k] = column[k] * scale, zero
                column[0] = new_subdiagonal
                for c in range(pivot_column + 1, first_row):
                    column, projection = band[c, BANDWIDTH + first_row - c :], zero
                    for k in range(BANDWIDTH):
                        projection += column[k] * v[k]
                    for k in range(BANDWIDTH):
                        column[k] -= projection * v[k]
                for c in range(len(vectors)):
                    part, vector_projection = vectors[c, first_row:], 0.0
                    for k in range(BANDWIDTH):
                        vector_projection += part[k] * v[k]
                    for k in range(BANDWIDTH):
                        part[k] -= vector_projection * v[k]
                _reflect_both_sides(band[first_row:], v, w)
            pivot_column = first_row


@fastmath_kernel
def _reflect_both_sides(band: Array, v: Array, w: Array) -> None:
    """Reflect the first BANDWIDTH columns. The upper triangle is written but never read."""
    zero = np.float32(0)
    for k in range(2 * BANDWIDTH):
        w[k] = zero
    for c in range(BANDWIDTH):
        column, weight, projection = band[c, BANDWIDTH - c :], v[c], zero
        for k in range(BANDWIDTH):
            value = column[k] * np.float32(k > c)
            projection += value * v[k]
            w[k] += value * weight
        for k in range(BANDWIDTH, 2 * BANDWIDTH):
            w[k] += column[k] * weight
        w[c] += projection + column[c] * weight
    projection = zero
    for k in range(BANDWIDTH):
        projection += w[k] * v[k]
    for k in range(BANDWIDTH):
        w[k] -= projection * np.float32(0.5) * v[k]
    for c in range(BANDWIDTH):
        column, weight, w_entry = band[c, BANDWIDTH - c :], v[c], w[c]
        for k in range(2 * BANDWIDTH):
            column[k] -= w[k] * weight + v[k] * w_entry


@fastmath_kernel
def diagonalize_tridiagonal(
    diagonal: Array, subdiagonal: Array, vectors: Array, tolerance: float
) -> bool:
    """Run the implicit QL method and return whether it converged.

    `subdiagonal` ends in a zero, and the vectors are the columns of `vectors`.
    """
    for start in range(len(diagonal)):
        for sweep in range(_MAX_SWEEPS + 1):
            end = start
            while abs(subdiagonal[end]) > tolerance:
                end += 1
            if end == start:
                break
            if sweep == _MAX_SWEEPS:
                return False
            gap = (diagonal[start + 1] - diagonal[start]) / (2 * subdiagonal[start])
            shift = diagonal[start] - subdiagonal[start] / (
                gap + math.copysign(math.sqrt(gap**2 + 1), gap)
            )
            pivot, sine, cosine, correction = diagonal[end] - shift, 1.0, 1.0, 0.0
            for i in range(end - 1, start - 1, -1):
                bulge, cosine_term = sine * subdiagonal[i], cosine * subdiagonal[i]
                subdiagonal[i + 1] = norm = math.sqrt(bulge**2 + pivot**2)
                sine, cosine = (bulge / norm, pivot / norm) if norm > 0 else (0.0, 1.0)
                lower = diagonal[i + 1] - correction
                rotation_term = (diagonal[i] - lower) * sine + 2 * cosine * cosine_term
                correction, pivot = sine * rotation_term, cosine * rotation_term - cosine_term
                diagonal[i + 1] = lower + correction
                for c in range(vectors.shape[1]):
                    a, b = vectors[i, c], vectors[i + 1, c]
                    vectors[i, c], vectors[i + 1, c] = cosine * a - sine * b, sine * a + cosine * b
            diagonal[start] -= correction
            subdiagonal[start], subdiagonal[end] = pivot, 0.0
    return True
