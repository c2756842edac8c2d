import errno
import runpy
from functools import reduce
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core import caching
from numba.core.cpu import CPUTargetOptions

from daskgen.kernels import jit
from daskgen.kernels.numba_internals import RUNTIME_OPTION


@pytest.fixture(params=["kernel", "allocating_kernel"])
def load_kernel(request, tmp_path, monkeypatch):
    """Return a new dispatcher for `x + increment`, as a new process would create it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    path = tmp_path / "source.py"

    def load(increment=1):
        source = f"def add(x):\n    return x + {increment}\n"
        if not path.exists() or path.read_text() != source:
            path.write_text(source)
        function = runpy.run_path(str(path), run_name=__name__)["add"]
        return getattr(jit, request.param)(function)

    return load


def increment(x):
    return x + 1


def test_private_numba_names_exist():
    objects = {
        "dispatcher": numba.njit(increment),
        "cache": caching.FunctionCache(increment),
        "options": CPUTargetOptions,
    }
    for name in (
        "dispatcher._cache",
        "cache._load_overload",
        "cache._cache_file._index_path",
        f"options.{RUNTIME_OPTION}",
    ):
        owner, *attributes = name.split(".")
        value = reduce(lambda parent, key: getattr(parent, key, None), attributes, objects[owner])
        assert value is not None, (
            f"Numba {numba.__version__} has no {name}; update daskgen/kernels/numba_internals.py"
        )


def test_runtime_option_controls_allocation():
    def allocate(length):
        return np.zeros(length)

    assert numba.njit(**{RUNTIME_OPTION: True})(allocate)(2).tolist() == [0, 0]
    with pytest.raises(numba.TypingError, match="Only accept returning of array passed"):
        numba.njit(**{RUNTIME_OPTION: False})(allocate)(2)


def test_kernel_is_loaded_from_cache(load_kernel):
    assert load_kernel()(1) == 2
    cached = load_kernel()
    assert cached(1) == 2 and cached.stats.cache_hits


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
def test_full_disk_leaves_kernel_uncached(suffix, load_kernel, monkeypatch):
    def open_on_full_disk(path, mode):
        if "w" in mode and suffix in path:
            raise OSError(errno.ENOSPC, "No space left on device")
        return Path(path).open(mode)

    assert load_kernel(1)(1) == 2
    with monkeypatch.context() as patch:
        patch.setattr(caching, "open", open_on_full_disk, raising=False)
        assert load_kernel(100)(1) == 101
    recompiled = load_kernel(100)
    assert recompiled(1) == 101 and not recompiled.stats.cache_hits


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
def test_truncated_cache_file_is_replaced(suffix, load_kernel, tmp_path):
    load_kernel()(1)
    (path,) = tmp_path.rglob(f"*{suffix}")
    path.write_bytes(path.read_bytes()[:40])
    assert load_kernel()(1) == 2
    cached = load_kernel()
    assert cached(1) == 2 and cached.stats.cache_hits
