"""Eigenvalues of a symmetric matrix, and a few vectors rotated into its eigenbasis.

The eigenvectors are never formed, which saves most of the operations. Reducing to a band first
(Bischof, Lang and Sun, 2000) turns nearly all the rest into matrix products.
"""

import numpy as np
from scipy.linalg import blas, lapack

from daskgen.kernels.band import BANDWIDTH, diagonalize_tridiagonal, reduce_to_tridiagonal
from daskgen.typing import Array

_DEFLATION_TOLERANCE = 1e-10  # relative to the largest entry; far below float32 rounding


def rotate_to_eigenbasis(matrix: Array, columns: Array) -> tuple[Array, Array]:
    """Return the eigenvalues and U' `columns`, to float32 precision. Copies `matrix` twice."""
    order, scale = len(matrix), float(np.abs(matrix.diagonal()).max()) or 1.0
    vectors = np.zeros((columns.shape[1], order + 2 * BANDWIDTH))
    vectors[:, :order] = columns.T
    band = _reduce_to_band(matrix, scale, vectors[:, :order])
    reduce_to_tridiagonal(band, order, vectors, *np.zeros((2, 2 * BANDWIDTH), np.float32))
    diagonal, subdiagonal = band[:order, BANDWIDTH : BANDWIDTH + 2].T.astype(np.float64, order="C")
    rotated, subdiagonal[-1] = vectors[:, :order].T.copy(), 0
    if not diagonalize_tridiagonal(
        diagonal, subdiagonal, rotated, _DEFLATION_TOLERANCE * np.abs(diagonal).max()
    ):
        raise np.linalg.LinAlgError("The eigenvalues did not converge.")
    return diagonal * scale, rotated


def _reduce_to_band(matrix: Array, scale: float, vectors: Array) -> Array:
    """Apply Householder reflections by panel, with only SciPy's BLAS and so one thread pool."""
    order = len(matrix)
    band = np.zeros((order + 2 * BANDWIDTH, 3 * BANDWIDTH), np.float32)
    trailing = np.divide(matrix, scale, dtype=np.float32, order="C").T
    n_reduced = 0  # the finished rows and columns of `trailing`
    for panel_start in range(0, order, BANDWIDTH):
        panel, n_reduced = (
            trailing[n_reduced:, n_reduced : n_reduced + BANDWIDTH].copy("F"),
            n_reduced + BANDWIDTH,
        )
        if width := min(max(len(panel) - BANDWIDTH, 0), BANDWIDTH):
            panel[BANDWIDTH:], triangle, _ = lapack.sgeqrt(width, panel[BANDWIDTH:])
            # BLAS takes no views, and a copy at every step costs more
            if 32 * n_reduced > len(trailing):
                trailing, n_reduced = np.asfortranarray(trailing[n_reduced:, n_reduced:]), 0
            v = np.zeros((len(trailing), width), np.float32, order="F")
            v[n_reduced:] = np.tril(panel[BANDWIDTH:, :width], -1) + np.eye(
                len(v) - n_reduced, width
            )
            scaled_reflectors = blas.strmm(1, triangle, v, side=1)
            w = blas.ssymm(1, trailing, scaled_reflectors, lower=1)
            w = blas.sgemm(-0.5, v, blas.sgemm(1, scaled_reflectors, w, trans_a=1), 1, w)
            trailing = blas.ssyr2k(-1, v, w, 1, trailing, lower=1, overwrite_c=1)
            projections = blas.dgemm(
                1, vectors[:, panel_start + BANDWIDTH :], scaled_reflectors[n_reduced:]
            )
            vectors[:, panel_start + BANDWIDTH :] -= blas.dgemm(
                1, projections, v[n_reduced:], trans_b=1
            )
        for c in range(panel.shape[1]):
            column = panel[c : c + BANDWIDTH + 1, c]
            band[panel_start + c, BANDWIDTH : BANDWIDTH + len(column)] = column
    return band
