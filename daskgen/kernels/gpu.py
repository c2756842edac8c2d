"""GPU access: CuPy, the threads that call it, and integer matrix products on tensor cores."""

import importlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, wraps
from typing import Any

import numpy as np

from daskgen.errors import DaskgenError
from daskgen.typing import Array

type GpuArray = Any
ALIGNMENT = 32  # of both axes of a factor
_N_STREAMS = 4  # so that copies and products overlap
_CUDA_R_8I, _CUDA_R_32I = 3, 10  # of cudaDataType


@cache
def load_cupy() -> Any:
    """Import CuPy and verify that it can access a GPU."""
    try:
        cupy = importlib.import_module("cupy")
        cupy.cuda.runtime.memGetInfo()
    except (ImportError, RuntimeError) as error:
        raise DaskgenError(
            f"The GPU cannot be used: {str(error).strip().rstrip('.')}. Every worker needs an "
            "NVIDIA GPU and daskgen's extra `gpu`. Otherwise omit --gpu (the setting daskgen.gpu)."
        ) from None
    return cupy


# Dask's threads are short-lived, and each would initialize cuBLAS again. These start on demand.
_executor = ThreadPoolExecutor(_N_STREAMS, "daskgen-gpu")


def run_on_gpu[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate `function` to run on a per-thread stream and synchronize. Calls must not nest."""

    @wraps(function)
    def submit_call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        cupy = load_cupy()

        def run_on_stream() -> Result:
            with cupy.cuda.Stream.ptds:
                result = function(*arguments, **options)
                synchronize_stream()
            return result

        try:
            return _executor.submit(run_on_stream).result()
        except cupy.cuda.memory.OutOfMemoryError:
            raise DaskgenError(
                "The GPU is out of memory. Stop other programs that use it, or run one worker "
                "process for each GPU, with fewer threads."
            ) from None

    return submit_call


def synchronize_stream() -> None:
    """Wait until other streams can safely read this stream's arrays."""
    load_cupy().cuda.get_current_stream().synchronize()


def query_memory() -> tuple[int, int]:
    """Return the GPU bytes that this process can still allocate, and the GPU's total."""
    cupy = load_cupy()
    free_bytes, total_bytes = cupy.cuda.runtime.memGetInfo()
    return free_bytes + cupy.get_default_memory_pool().free_bytes(), total_bytes


@run_on_gpu
def allocate_zeros(shape: tuple[int, ...], dtype: type = np.float64) -> GpuArray:
    return load_cupy().zeros(shape, dtype)


def copy_to_host(array: GpuArray) -> Array:
    # Touch the output's pages here, so that page faults do not block a stream.
    return run_on_gpu(load_cupy().asnumpy)(array, out=np.ones(array.shape, array.dtype))


def sum_products(pairs: Iterable[tuple[GpuArray, GpuArray]]) -> GpuArray:
    """Sum `left @ right.T` over `pairs` as exact int32, for contiguous and aligned int8 factors."""
    cupy, total = load_cupy(), None
    cublas, alpha = cupy.cuda.cublas, np.ones(1, np.int32)
    for left, right in pairs:
        beta = np.array([total is not None], np.int32)
        total = cupy.empty((len(left), len(right)), np.int32) if total is None else total
        inner_size = left.shape[1]
        cublas.gemmEx(  # column-major, so it computes the transpose
            *(cupy.cuda.get_cublas_handle(), cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N),
            *(len(right), len(left), inner_size, alpha.ctypes.data),
            *(right.data.ptr, _CUDA_R_8I, inner_size),
            *(left.data.ptr, _CUDA_R_8I, inner_size),
            *(beta.ctypes.data, total.data.ptr, _CUDA_R_32I, len(right)),
            *(cublas.CUBLAS_COMPUTE_32I, cublas.CUBLAS_GEMM_DEFAULT),
        )
    return total


def add_scaled(total: GpuArray, addend: GpuArray, scale: GpuArray | float) -> None:
    """Compute `total += addend * scale` in one fused kernel."""
    _fuse_function(_add_scaled)(total, addend, scale)


def _add_scaled(total: GpuArray, addend: GpuArray, scale: GpuArray | float) -> None:
    total += addend * scale


@cache
def _fuse_function(function: Callable[..., None]) -> Callable[..., None]:
    return load_cupy().fuse(function)
