"""Split a sequence of rows into consecutive batches."""

from collections.abc import Iterator
from typing import Any


def ceil_div[Integer](numerator: Integer, denominator: Any) -> Integer:
    """Divide integers or integer arrays, rounding up."""
    return -(-numerator // denominator)  # type: ignore[operator]


def iter_slices(count: int, batch_size: int) -> Iterator[slice]:
    """Yield slices that cover `range(count)`, each of `batch_size` items but for the last.

    A `batch_size` below 1 counts as 1, so callers can pass a budget divided by an item's size.
    """
    batch_size = max(batch_size, 1)
    for start in range(0, count, batch_size):
        yield slice(start, min(start + batch_size, count))
