"""Multithreaded client-side algebra on samples x vectors, in cache-sized row blocks.

The blocks do not depend on the thread count, so neither do the sums.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from daskgen.batching import iter_slices
from daskgen.engine.blas import limit_blas_threads
from daskgen.engine.resources import count_local_threads
from daskgen.typing import Array

_BLOCK_VALUES = 1 << 16
_MIN_VALUES_PER_THREAD = 1 << 18  # fewer do not amortize starting a thread


def map_threaded[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], n_values: int
) -> list[Result]:
    """Map `function` over `items`, which cover `n_values` values in total. Serial inside a task."""
    threads = min(count_local_threads(), len(items), n_values // _MIN_VALUES_PER_THREAD)
    if threads < 2 or threading.current_thread() is not threading.main_thread():
        return list(map(function, items))
    with limit_blas_threads(), ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def map_row_blocks[Result](function: Callable[[slice], Result], *arrays: Array) -> list[Result]:
    """Call `function` on each slice of the arrays' rows."""
    n_rows, n_columns = len(arrays[0]), max(array.shape[1] for array in arrays)
    step = max(_BLOCK_VALUES // max(n_columns, 1), 2048)
    return map_threaded(
        function, list(iter_slices(n_rows, step)), sum(array.size for array in arrays)
    )


def dot_columns(a: Array, b: Array) -> Array:
    """Compute the dot products of corresponding columns."""
    return np.sum(
        map_row_blocks(lambda rows: np.einsum("ij,ij->j", a[rows], b[rows]), a, b), axis=0
    )


def compute_crossproduct(a: Array, b: Array) -> Array:
    """Compute `a.T @ b` in the precision of `a`."""

    def multiply_block(rows: slice) -> Array:
        # For a small result only `dot` releases the GIL, but it would copy a strided block.
        multiply = np.dot if a.flags.c_contiguous else np.matmul
        return multiply(a[rows].T, b[rows].astype(a.dtype, copy=False))

    return np.sum(map_row_blocks(multiply_block, a, b), axis=0)


def matmul_threaded(a: Array, b: Array) -> Array:
    """Compute `a @ b` as float64."""
    out = np.empty((len(a), b.shape[1]))
    map_row_blocks(lambda rows: np.matmul(a[rows], b, out=out[rows]), a, out)
    return out


def subtract_product(vectors: Array, a: Array, b: Array, out: Array | None = None) -> Array:
    """Compute `vectors - a @ b`."""
    result = np.empty(vectors.shape) if out is None else out
    map_row_blocks(
        lambda rows: np.subtract(vectors[rows], a[rows] @ b, out=result[rows]), vectors, a
    )
    return result
