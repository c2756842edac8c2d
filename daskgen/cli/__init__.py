"""The `daskgen` command line."""

import atexit
import gc
import os
import signal
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from daskgen.cli import commands
from daskgen.cli.group import main

__all__ = ["main", "run"]

for _module in iter_modules(commands.__path__, f"{commands.__name__}."):
    import_module(_module.name)  # its decorators register its commands with `main`


def _exit_on_signal(number: int, _: Any) -> None:
    """Unwind the stack, so that temporary files are removed. A second signal kills at once."""
    signal.signal(number, signal.SIG_DFL)
    raise SystemExit(128 + number)


def run() -> None:
    """Run the command line as a program."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Dask provides the parallelism
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores SIGHUP
            signal.signal(number, _exit_on_signal)
    atexit.register(gc.freeze)  # or Python's shutdown traces every imported object several times
    main()
