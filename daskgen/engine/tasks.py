"""Task construction and execution, with a progress bar."""

import ctypes
import operator
import platform
import sys
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import dask
from dask.delayed import Delayed
from dask.utils import funcname

from daskgen import config
from daskgen.engine.blas import limit_blas_threads
from daskgen.engine.resources import Workers, get_current_workers
from daskgen.errors import DaskgenError

_MALLOC_OPTIONS = {-1: 1 << 26, -3: 1 << 25}  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD


def create_task(function: Callable[..., Any], /, *inputs: Any, **constants: Any) -> Delayed:
    """Create a task that calls `function` on the results of `inputs`.

    `constants` are keyword arguments that Dask does not traverse.
    """
    call = dask.delayed(partial(_run_task, partial(function, **constants)), pure=False)
    return call(*inputs, dask_key_name=f"{funcname(function).strip('_')}-{uuid.uuid4().hex}")


def _run_task(function: Callable[..., Any], *inputs: Any) -> Any:
    setting = config.TUNE_MALLOC.get()
    if _is_worker_process() if setting is None else setting:
        _tune_malloc()
    return function(*inputs)


def _is_worker_process() -> bool:
    """Return whether this task runs on a Dask worker outside the client's process."""
    if "distributed" not in sys.modules:
        return False
    from distributed import get_worker

    try:
        return not get_worker().address.startswith("inproc://")
    except ValueError:  # a thread of the client
        return False


@cache
def _tune_malloc() -> None:
    """Make glibc retain freed blocks, for the rest of this process's life.

    A Dask nanny disables glibc's dynamic thresholds, so every batch would allocate new pages, and
    the page faults would double a task's time.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, size in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)


def broadcast_value(value: Any) -> Delayed:
    """Wrap a constant so that each worker receives it once, however many tasks use it."""
    return create_task(_return_value, value=value)


def _return_value(value: Any) -> Any:
    return value


def sum_pairwise(tasks: Sequence[Delayed]) -> Delayed:
    """Sum the results of `tasks` in a binary tree, so that few are in memory at once."""
    if len(tasks) == 1:
        return tasks[0]
    half = len(tasks) // 2
    return create_task(operator.add, sum_pairwise(tasks[:half]), sum_pairwise(tasks[half:]))


@contextmanager
def show_progress(label: str | None, total: int | None, unit: str = "task") -> Iterator[Any]:
    """Yield a progress bar in a terminal or notebook; elsewhere, or without a `label`, None."""
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    setting = config.PROGRESS.get()
    if label is None or not (is_interactive if setting is None else setting):
        yield None
        return
    from tqdm import tqdm

    with tqdm(desc=label, total=total, unit=unit, file=sys.stderr, dynamic_ncols=True) as bar:
        yield bar


def compute_tasks(
    tasks: Sequence[Any], label: str | None = None, workers: Workers | None = None
) -> list[Any]:
    """Run tasks or other Dask collections and return their results. NumPy arrays pass through."""
    workers = workers or get_current_workers()
    with show_progress(label, len(tasks)) as bar:
        if workers.client is not None:
            return _compute_on_cluster(tasks, workers.client, bar)
        return list(_run_locally(dask.compute, tasks, workers, bar))


def persist_tasks(tasks: Sequence[Delayed], workers: Workers) -> list[Delayed]:
    """Keep the results of `tasks` in worker memory for the lifetime of the returned list."""
    if workers.client is not None:
        with _suppress_large_graph_warning():
            return list(workers.client.persist(list(tasks)))
    return list(_run_locally(dask.persist, tasks, workers, None))


def _run_locally(
    execute: Callable[..., Any], tasks: Sequence[Any], workers: Workers, bar: Any
) -> Any:
    def reset_bar(_: Any, state: dict[str, Any]) -> None:
        bar.reset(len(state["ready"]) + len(state["waiting"]))

    options: dict[str, Any] = {"scheduler": workers.scheduler, "num_workers": workers.threads}
    if bar is not None:
        # The schedulers' documented form: (start, start_state, pretask, posttask, finish).
        options["callbacks"] = [(None, reset_bar, None, lambda *_: bar.update(), None)]
    with limit_blas_threads():
        if workers.scheduler is not dask.threaded.get:
            return execute(*tasks, **options)
        # A dedicated pool guarantees that no task is still writing after an error.
        with ThreadPoolExecutor(workers.threads) as pool:
            return execute(*tasks, pool=pool, **options)


@contextmanager
def _suppress_large_graph_warning() -> Iterator[None]:
    """Ignore Dask's advice to scatter: unlike graph data, it is lost with its worker."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        yield


def _compute_on_cluster(tasks: Sequence[Any], client: Any, bar: Any) -> list[Any]:
    from distributed import Future, KilledWorker, as_completed

    with _suppress_large_graph_warning():
        results = client.compute(list(tasks))
    futures = [result for result in results if isinstance(result, Future)]
    try:
        for future in as_completed(futures, loop=client.loop):
            if future.status != "finished":
                future.result()
            if bar is not None:
                bar.update()
        return client.gather(results)
    except KilledWorker:
        raise DaskgenError(
            "Workers died repeatedly on the same task, most likely for lack of memory. "
            "See their logs, and lower the budget (--memory) or give them more memory."
        ) from None
    finally:
        for future in futures:
            future.release()
