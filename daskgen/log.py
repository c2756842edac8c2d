"""The `daskgen` logger, which reports an analysis's progress on stderr."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class _StderrHandler(logging.Handler):
    """Writes to the current stderr, unless the application has configured its own logging."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(self.format(record), file=sys.stderr)


_is_info_suppressed = ContextVar("is_info_suppressed", default=False)

logger = logging.getLogger("daskgen")
logger.addHandler(_StderrHandler())
logger.addFilter(lambda record: record.levelno >= logging.WARNING or not _is_info_suppressed.get())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


@contextmanager
def suppress_info_logs() -> Iterator[None]:
    """Suppress this thread's messages below WARNING, for a step that runs inside another."""
    with _is_info_suppressed.set(True):
        yield
