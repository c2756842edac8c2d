"""Exceptions for invalid input, and shared argument validation."""

from collections.abc import Collection, Iterable
from itertools import islice
from numbers import Integral, Real


class DaskgenError(Exception):
    """Invalid input or options. The message says what to change.

    Examples
    --------
    >>> try:
    ...     dg.Coding(min_maf=0.7)
    ... except dg.DaskgenError as error:
    ...     print(error)
    min_maf must be a number between 0 and 0.5; got 0.7.
    """


class InvalidInputError(DaskgenError):
    """A file's content is invalid, so retrying would not help."""


def format_examples(values: Iterable[object], limit: int = 3) -> str:
    """Quote the first `limit` values for a message, with an ellipsis if there are more."""
    quoted = [repr(str(value)) for value in islice(values, limit + 1)]
    return ", ".join(quoted[:limit]) + (", ..." if len(quoted) > limit else "")


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    """Raise DaskgenError unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise DaskgenError(f"{option} must be one of {', '.join(choices)}; got {value!r}.")


def check_range(
    option: str, value: object, low: float, high: float, *, integer: bool = False
) -> None:
    """Raise DaskgenError unless `value` is a number (or `integer`) in [`low`, `high`]."""
    if not isinstance(value, Integral if integer else Real) or not low <= float(value) <= high:
        type_description = "a whole number" if integer else "a number"
        raise DaskgenError(
            f"{option} must be {type_description} between {low:g} and {high:g}; got {value!r}."
        )
