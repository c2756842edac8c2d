"""The wall time and peak memory of one command, and tables of them."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import count
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

DASKGEN = str(Path(sys.executable).with_name("daskgen"))
DEFAULT_CACHE = Path.home() / ".cache" / "daskgen-benchmarks"
BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
_POLL_SECONDS = 0.02
_POLLS_PER_TREE_REFRESH = 25  # listing descendants is slow enough to disturb the timing


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


def summarize_costs(costs: list[Cost]) -> Cost:
    """Return the median time and the highest peak memory."""
    return Cost(median(cost.seconds for cost in costs), max(cost.peak_bytes for cost in costs))


def format_cost_cells(cost: Cost, unit: str = "MB") -> list[str]:
    """Format the seconds, and the peak memory in `unit`: "MB" or "GB"."""
    memory = f"{cost.peak_bytes / 1e9:.2f}" if unit == "GB" else f"{cost.peak_bytes / 1e6:,.0f}"
    return [f"{cost.seconds:.2f}", memory]


def time_call[Result](function: Callable[[], Result]) -> tuple[Result, float]:
    """Return the result of `function`, and its wall time in seconds."""
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def print_cells(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_header(names: list[str]) -> None:
    print()
    print_cells(names)
    print_cells(["---"] * len(names))


def measure_command(arguments: Iterable[object]) -> Cost:
    """Run a command. Memory is the largest sampled sum of its processes' resident sets."""
    command = list(map(str, arguments))
    environment = {key: value for key, value in os.environ.items() if key not in BLAS_OVERRIDES}
    os.sync()  # or writing out an earlier command's files would slow this one
    start = time.perf_counter()
    process = subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    root = psutil.Process(process.pid)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(lambda: (process.communicate()[0], time.perf_counter()))
        peak_bytes = _poll_peak_memory(root, future)
    output, end = future.result()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command, output)
    return Cost(end - start, peak_bytes)


def _poll_peak_memory(root: psutil.Process, future: Future[tuple[str, float]]) -> int:
    peak, tree = 0, [root]
    for poll in count(1):
        if wait([future], _POLL_SECONDS).done:
            break
        if poll % _POLLS_PER_TREE_REFRESH == 0:
            with suppress(psutil.NoSuchProcess):
                tree = [root, *root.children(recursive=True)]
        peak = max(peak, sum(map(_read_resident_bytes, tree)))
    return peak


def _read_resident_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0
