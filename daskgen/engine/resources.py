"""Scheduler selection, thread counts and the memory budget.

A cluster started here listens only on the loopback interface.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import dask
import dask.threaded
from dask.system import CPU_COUNT
from dask.utils import format_bytes

from daskgen import config
from daskgen.errors import DaskgenError
from daskgen.io.memory_budget import (
    PROCESS_BYTES,
    get_client_budget,
    get_configured_memory,
    get_machine_memory,
    get_memory_budget,
    make_budget_error,
)

_MIN_WORKER_BYTES = 800 << 20
_WORKER_MEMORY_FRACTION = 0.7  # of the memory limit; above it a Dask worker spills, then pauses
_WORKER_TIMEOUT_SECONDS = 600
_MISSING_CERTIFICATE_MESSAGE = (
    "it uses TLS, and no certificate is set. Point DASK_CONFIG at a file that sets "
    "distributed.comm.tls (ca-file, client.cert and client.key)."
)


@contextmanager
def use_scheduler(
    scheduler: str, threads: int | None, memory: str | None, gpu: bool = False
) -> Iterator[None]:
    """Run a command on `scheduler`: "threads", "processes", an address or a scheduler file."""
    settings = {
        "num_workers": threads,
        config.MEMORY.key: memory,
        config.GPU.key: gpu or None,
        config.TUNE_MALLOC.key: config.TUNE_MALLOC.get() in (None, True),
    }
    with ExitStack() as stack:
        stack.enter_context(dask.config.set({k: v for k, v in settings.items() if v is not None}))
        budget = get_memory_budget()
        if scheduler == "threads":
            stack.enter_context(dask.config.set(scheduler=dask.threaded.get))
        elif scheduler == "processes":
            stack.enter_context(dask.config.set({"distributed.worker.profile.enabled": False}))
            cluster = stack.enter_context(_start_local_cluster(threads or CPU_COUNT, budget))
            stack.enter_context(cluster.get_client())
            total_worker_bytes = sum(
                spec["options"]["memory_limit"] for spec in cluster.worker_spec.values()
            )
            stack.enter_context(
                dask.config.set({config.CLIENT_MEMORY.key: budget - total_worker_bytes})
            )
        else:
            stack.enter_context(_connect_client(scheduler))
        yield


def _start_local_cluster(threads: int, budget: int) -> Any:
    from distributed import LocalCluster

    worker_budget = budget - max(budget // 4, 2 * PROCESS_BYTES)
    n_workers = min(threads, worker_budget // _MIN_WORKER_BYTES)
    if n_workers < 1:
        raise DaskgenError(
            f"--scheduler processes needs --memory 1.5GB or more; got {format_bytes(budget)}. "
            "Raise --memory, or use --scheduler threads."
        )
    return LocalCluster(
        n_workers=n_workers,
        threads_per_worker=1,
        memory_limit=worker_budget // n_workers,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,
    )


def _connect_client(scheduler: str) -> Any:
    from distributed import Client

    is_file = Path(scheduler).is_file()
    if not is_file and ":" not in scheduler:
        raise DaskgenError(
            "--scheduler takes threads, processes, an address such as tls://host:8786, or a "
            f"scheduler file that exists; got {scheduler!r}."
        )
    try:
        return Client(scheduler_file=scheduler) if is_file else Client(scheduler)
    except (OSError, TypeError, ValueError, RuntimeError) as error:
        reason = _MISSING_CERTIFICATE_MESSAGE if "ssl_context" in str(error) else error
        raise DaskgenError(f"Cannot connect to the Dask scheduler {scheduler}: {reason}") from None


@dataclass(frozen=True)
class Workers:
    """The threads and memory of the current scheduler."""

    scheduler: Any  # a Dask `get` function
    client: Any  # the distributed.Client, if there is one
    n_processes: int
    threads: int  # total over all processes
    memory: int  # bytes for the tasks of all threads
    client_memory: int  # bytes for results

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}"
        if self.client is None:
            return f"{threads} of this process"
        return f"{self.n_processes} worker{'s' * (self.n_processes != 1)} ({threads})"

    @property
    def task_memory(self) -> int:
        return self.memory // self.threads

    def reserve_client_memory(self, byte_count: int, description: str, hint: str) -> Workers:
        """Reserve `byte_count` bytes of client memory; raise DaskgenError if over budget."""
        if byte_count > self.client_memory:
            raise make_budget_error(
                description, byte_count + PROCESS_BYTES, self.client_memory + PROCESS_BYTES, hint
            )
        memory = self.memory if self.client else self.memory - byte_count
        return replace(self, memory=memory, client_memory=self.client_memory - byte_count)

    def limit_threads(
        self, task_bytes: int, description: str, hint: str = "select fewer samples"
    ) -> Workers:
        """Limit the thread count so that each thread has `task_bytes`, or raise DaskgenError."""
        if task_bytes <= self.task_memory:
            return self
        if self.client is not None:
            required_bytes = (
                task_bytes * self.threads // self.n_processes + PROCESS_BYTES
            ) / _WORKER_MEMORY_FRACTION
            limit = (self.memory // self.n_processes + PROCESS_BYTES) / _WORKER_MEMORY_FRACTION
            raise make_budget_error(
                f"{description}, on each worker,",
                required_bytes,
                limit,
                "run fewer threads per worker",
            )
        budget = get_memory_budget()
        if task_bytes > self.memory:
            raise make_budget_error(description, budget + task_bytes - self.memory, budget, hint)
        return replace(self, threads=self.memory // task_bytes)


def count_local_threads() -> int:
    return dask.config.get("num_workers", None) or CPU_COUNT


def get_local_workers() -> Workers:
    """Describe this process's threads, regardless of the current scheduler."""
    budget = get_client_budget()
    threads, memory = count_local_threads(), budget - PROCESS_BYTES
    return Workers(dask.threaded.get, None, 1, threads, memory, memory)


def get_current_workers() -> Workers:
    """Describe the current `distributed.Client` or Dask scheduler; by default, Dask's threads."""
    scheduler = None
    # `get_scheduler` imports `distributed`, which takes longer than a small analysis.
    if "distributed" in sys.modules or dask.config.get("scheduler", None):
        scheduler = dask.base.get_scheduler()
    local_workers, client = get_local_workers(), getattr(scheduler, "__self__", None)
    if client is None or not hasattr(client, "nthreads"):
        threads = 1 if scheduler is dask.local.get_sync else local_workers.threads
        return replace(
            local_workers, scheduler=scheduler or local_workers.scheduler, threads=threads
        )
    workers = _list_cluster_workers(client)
    threads = sum(worker["nthreads"] for worker in workers)
    bytes_per_thread = min(
        _compute_worker_memory(worker) // worker["nthreads"] for worker in workers
    )
    return Workers(
        scheduler, client, len(workers), threads, bytes_per_thread * threads, local_workers.memory
    )


def _list_cluster_workers(client: Any) -> list[dict[str, Any]]:
    try:
        client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        raise DaskgenError(
            f"No worker joined the cluster in {_WORKER_TIMEOUT_SECONDS} seconds."
        ) from None
    # `client.scheduler_info()` may be stale, and in newer releases lists only five workers.
    return list(client.sync(client.scheduler.identity)["workers"].values())


def _compute_worker_memory(worker: dict[str, Any]) -> int:
    limit = int((worker["memory_limit"] or get_machine_memory()) * _WORKER_MEMORY_FRACTION)
    return max(min(limit, get_configured_memory() or limit) - PROCESS_BYTES, 0)
