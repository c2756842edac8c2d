"""The memory budget of this process, and the error for work that exceeds it."""

import os
from contextlib import suppress
from pathlib import Path

from dask.utils import format_bytes, parse_bytes

from daskgen import config
from daskgen.batching import ceil_div
from daskgen.errors import DaskgenError

PROCESS_BYTES = 300 << 20  # an interpreter with the libraries and kernels loaded
MAX_RECORD_BYTES = 1 << 30
_MIN_AVAILABLE_BYTES = 32 << 20  # PROCESS_BYTES includes this margin


def get_machine_memory() -> int:
    """Return the minimum of the physical memory and this process's cgroup limits."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for path in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):
                    limits.append(
                        int(Path(f"/sys/fs/cgroup/{controllers}{path}", name).read_text())
                    )
    return min(limits)


def get_configured_memory() -> int | None:
    """Return the Dask setting `daskgen.memory`, in bytes."""
    setting = config.MEMORY.get()
    try:
        return None if setting is None else parse_bytes(setting)
    except ValueError:
        raise DaskgenError(
            f"The memory budget must be a size such as 8GB; got {setting!r}."
        ) from None


def get_memory_budget() -> int:
    """Return the bytes that this process and its local workers may use."""
    return get_configured_memory() or get_machine_memory()


def get_client_budget() -> int:
    """Return the bytes that this process may use."""
    return config.CLIENT_MEMORY.get() or get_memory_budget()


def get_available_bytes() -> int:
    """Return the bytes that this process may use for data."""
    return max(get_client_budget() - PROCESS_BYTES, _MIN_AVAILABLE_BYTES)


def get_max_record_bytes() -> int:
    """Return the maximum size of a line, record or chunk that a reader may decompress."""
    return min(get_available_bytes() // 8, MAX_RECORD_BYTES)


def check_memory(byte_count: int, description: str, hint: str) -> None:
    """Raise a DaskgenError unless `byte_count` bytes of data fit in the budget."""
    if byte_count > get_available_bytes():
        raise make_budget_error(description, byte_count + PROCESS_BYTES, get_client_budget(), hint)


def make_budget_error(
    description: str, required_bytes: float, budget_bytes: float, hint: str
) -> DaskgenError:
    """Return the error that names a sufficient budget, and `hint` as the alternative."""
    required = f"{ceil_div(int(required_bytes * 1.02), 10**8) / 10:g}GB"
    return DaskgenError(
        f"{description} needs {required} of memory, and the budget is "
        f"{format_bytes(int(budget_bytes))}. Allow that much (--memory {required}, or Dask's "
        f"setting daskgen.memory), or {hint}."
    )
