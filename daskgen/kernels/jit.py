"""Numba compilation options and decorators for all kernels.

Most kernels allocate nothing: their callers pass the outputs and the scratch space. They therefore
need no part of Numba's runtime, which halves their compile and load times.

Numba's cache misses an edit to a callee in another file, so kernels that call each other share a
file. The exceptions are `simd` and `register_tiles`: after editing one, delete
`kernels/__pycache__`.
"""

from collections.abc import Callable
from typing import Any

import numba

from daskgen.kernels.numba_internals import RUNTIME_OPTION, attach_cache

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, RUNTIME_OPTION: False}


def _compile_kernel[Function: Callable[..., Any]](
    function: Function, *, uses_runtime: bool = False, **options: Any
) -> Function:
    dispatcher = numba.njit(**_OPTIONS | {RUNTIME_OPTION: uses_runtime} | options)(function)
    attach_cache(dispatcher, uses_runtime=uses_runtime)
    return dispatcher


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile on first use, release the GIL, and cache the machine code on disk."""
    return _compile_kernel(function)


def fastmath_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a kernel whose floating-point sums may be reordered, so that they vectorize."""
    return _compile_kernel(function, fastmath={"reassoc", "contract", "nsz"})


def allocating_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a kernel that allocates arrays, and so needs Numba's runtime."""
    return _compile_kernel(function, uses_runtime=True)


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a helper into the kernels that call it."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)
