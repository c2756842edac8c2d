"""The kernels' disk cache, and every use of Numba's private names.

`tests/kernels/test_jit.py` reports each name that a release of Numba removes.
"""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache

from daskgen.log import logger

RUNTIME_OPTION = "_nrt"  # the option of `njit` that links Numba's runtime


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """A cache whose failures, such as a full disk or a truncated file, only cause compilation."""

    def __init__(self, function: Any, uses_runtime: bool) -> None:
        super().__init__(function)
        self.uses_runtime = uses_runtime

    def load_overload(self, signature: Any, context: Any) -> Any:
        if self.uses_runtime:
            context.refresh()  # imports the whole compiler, which takes 0.2 s
        try:
            compiled = self._load_overload(signature, context)
        except Exception:  # unpickling a corrupt file can raise any type
            compiled = None
            self.remove_index()
        if compiled is None:
            _announce_compiling()
        return compiled

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError:
            # Numba writes the index first, so it may now name machine code of an older source.
            self.remove_index()

    def remove_index(self) -> None:
        with suppress(OSError):
            Path(self._cache_file._index_path).unlink()


@cache
def _announce_compiling() -> None:
    logger.info("Compiling kernels for this processor. Later runs skip this.")


def attach_cache(dispatcher: Any, *, uses_runtime: bool) -> None:
    """Cache the machine code of `dispatcher` on disk, if any cache directory is writable."""
    with suppress(RuntimeError):
        dispatcher._cache = _KernelCache(dispatcher.py_func, uses_runtime)
