"""A fake CuPy backed by NumPy, to test the GPU arithmetic on machines without a GPU."""

from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace

import numpy as np

import daskgen as dg
from daskgen.kernels import gpu


class FakeGpuArray(np.ndarray):
    """An array that, like CuPy's, rejects arithmetic with NumPy arrays."""

    def __array_ufunc__(self, ufunc, method, *inputs, out=()):
        assert not any(type(array) is np.ndarray for array in (*inputs, *out))
        host_arrays = [
            np.asarray(array) if isinstance(array, FakeGpuArray) else array for array in inputs
        ]
        result = getattr(ufunc, method)(*host_arrays, out=tuple(map(np.asarray, out)) or None)
        return result.view(FakeGpuArray)


def _wrap_constructor(constructor):
    return lambda *arguments, blocking=False, **options: constructor(*arguments, **options).view(
        FakeGpuArray
    )


def _copy_to_host(array, out=None):
    assert isinstance(array, FakeGpuArray)
    return np.array(array)


def _sum_products(pairs):
    total = 0
    for left, right in pairs:
        for factor in (left, right):
            assert isinstance(factor, FakeGpuArray) and factor.dtype == np.int8
            assert factor.flags.c_contiguous and not np.mod(factor.shape, gpu.ALIGNMENT).any()
        total += left.astype(float) @ right.T.astype(float)
    return total.astype(np.int64).astype(np.int32)


FAKE_CUPY = SimpleNamespace(
    **{
        name: _wrap_constructor(getattr(np, name))
        for name in ("arange", "ascontiguousarray", "full", "zeros")
    },
    asarray=_wrap_constructor(np.array),
    asnumpy=_copy_to_host,
    fuse=lambda function: function,
    cuda=SimpleNamespace(
        Stream=SimpleNamespace(ptds=nullcontext()),
        memory=SimpleNamespace(OutOfMemoryError=MemoryError),
    ),
)


@cache
def has_gpu():
    try:
        gpu.load_cupy()
    except dg.DaskgenError:
        return False
    return True


def install_fake_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "load_cupy", lambda: FAKE_CUPY)
    monkeypatch.setattr(gpu, "sum_products", _sum_products)
    monkeypatch.setattr(gpu, "synchronize_stream", lambda: None)
    monkeypatch.setattr(gpu, "query_memory", lambda: (1 << 33, 1 << 33))
