"""Orthonormalization of tall matrices."""

import numpy as np

from daskgen.typing import Array

_MIN_EIGENVALUE = 1e-3  # of the correlation matrix; the error is rounding divided by this


def orthonormalize_columns(columns: Array) -> Array:
    """Return the Q of QR, up to signs. Uses the much faster Cholesky QR when it is stable."""
    gram = np.dot(columns.T, columns)
    norms = np.sqrt(gram.diagonal()).clip(1e-150)
    correlations = gram / np.outer(norms, norms)
    if np.linalg.eigvalsh(correlations).min(initial=1) < _MIN_EIGENVALUE:
        return np.linalg.qr(columns)[0]
    return columns @ (np.linalg.inv(np.linalg.cholesky(correlations).T) / norms[:, None])
