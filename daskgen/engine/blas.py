"""Limits on BLAS threads. Each is a context that restores the previous limit on exit."""

import sys
import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from daskgen.engine.resources import count_local_threads

_MIN_THREADED_ORDER = 1500


@cache
def _get_controller(is_scipy_loaded: bool) -> ThreadpoolController:
    """A controller finds only loaded libraries, and scipy.linalg loads a second BLAS."""
    return ThreadpoolController()


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Limit BLAS to one thread, leaving the cores to Dask."""
    return _get_controller("scipy.linalg" in sys.modules).limit(limits=1)


def use_all_blas_threads(order: int) -> AbstractContextManager[Any]:
    """Give BLAS all configured threads for a matrix of large `order`, except inside a task."""
    if order < _MIN_THREADED_ORDER or threading.current_thread() is not threading.main_thread():
        return nullcontext()
    import scipy.linalg  # noqa: F401

    return _get_controller(True).limit(limits=count_local_threads(), user_api="blas")
