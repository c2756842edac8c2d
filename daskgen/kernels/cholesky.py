"""In-place LAPACK calls on the lower triangle of a C-ordered matrix.

SciPy's wrappers hold the GIL, so only one of Dask's threads could factorize at a time.
"""

import ctypes

from numba.extending import get_cython_function_address

from daskgen.typing import Array


def _call_lapack(name: str, matrix: Array, *flags: bytes) -> int:
    """Call routine `name`. LAPACK sees the transpose, and so the upper triangle."""
    if not matrix.flags.c_contiguous or matrix.shape != (len(matrix),) * 2:
        raise ValueError(f"matrix must be square and C-contiguous; got shape {matrix.shape}.")
    prefix = {"float32": "s", "float64": "d"}[matrix.dtype.name]
    address = get_cython_function_address("scipy.linalg.cython_lapack", prefix + name)
    order, status = ctypes.byref(ctypes.c_int(len(matrix))), ctypes.c_int()
    arguments = b"U", *flags, order, matrix.ctypes.data, order, ctypes.byref(status)
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arguments))(address)(*arguments)
    return status.value


def factorize_cholesky(matrix: Array) -> bool:
    """Overwrite `matrix` with its lower Cholesky factor; False if not positive definite."""
    status = _call_lapack("potrf", matrix)
    for row in range(len(matrix)):
        matrix[row, row + 1 :] = 0
    return not status


def invert_triangular(factor: Array) -> None:
    _call_lapack("trtri", factor, b"N")
