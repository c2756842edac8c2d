"""Every daskgen setting. They live in Dask's configuration, under the key `daskgen`.

Set one with `dask.config.set({"daskgen.memory": "8GB"})`, in a Dask YAML file, or in an
environment variable such as `DASK_DASKGEN__MEMORY`.
"""

from dataclasses import dataclass
from typing import Any

import dask

from daskgen.errors import check_choice


@dataclass(frozen=True)
class Setting:
    """A key of Dask's configuration, with its default and its allowed values, if limited."""

    key: str
    default: Any
    description: str
    choices: tuple[str, ...] = ()

    def get(self) -> Any:
        """Return the current value, or raise DaskgenError if it is not among `choices`."""
        value = dask.config.get(self.key, self.default)
        if self.choices:
            check_choice(self.key, value, self.choices)
        return value


MEMORY = Setting(
    "daskgen.memory", None, "The memory budget of a process, such as 8GB; by default its limit."
)
CLIENT_MEMORY = Setting(
    "daskgen.client-memory", None, "The client's budget on a cluster; by default daskgen.memory."
)
KERNELS = Setting(
    "daskgen.kernels",
    "auto",
    "Integer kernels (fast) or BLAS (portable); auto chooses by input size and processor.",
    ("auto", "fast", "portable"),
)
GPU = Setting("daskgen.gpu", False, "Whether to multiply genotypes on each worker's GPU.")
PROGRESS = Setting(
    "daskgen.progress",
    None,
    "Whether to show progress bars; by default in terminals and notebooks.",
)
TUNE_MALLOC = Setting(
    "daskgen.tune-malloc",
    None,
    "Whether glibc retains freed memory; by default in commands and on Dask worker processes.",
)
