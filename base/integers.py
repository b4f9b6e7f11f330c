"""Checks the integers that users pass."""

import operator
from collections.abc import Iterable
from itertools import islice
from typing import Any

from meshwright.base import limits
from meshwright.base.errors import LayoutError


def integer(value: Any, what: str, least: int | None = None) -> int:
    """Return `value` as an int, or raise an error that says what it was meant to be."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise LayoutError(f"{what} must be an integer, not {value!r}.")
    number = operator.index(value)
    if least is not None and number < least:
        raise LayoutError(f"{what} must be at least {least}, not {number}.")
    return number


def integers(values: Any, what: str, least: int | None = None, count: limits.Limit | None = None) -> tuple[int, ...]:
    """Return `values` as ints. `count` limits how many there are, and an endless iterator is read only that far."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise LayoutError(f"{what} must be a list of integers, not {values!r}.")
    if count:
        values = list(islice(values, count.most + 1))
        count.check(len(values), f"The number of {what}, as far as they were read,")
    return tuple(integer(value, f"Each of {what}", least) for value in values)
