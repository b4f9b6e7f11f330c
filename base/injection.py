"""Lets a caller put a function of its own in the place of one of the library's, for one thread.

The dry run behind `advise` does that for the few functions that read values or whose work grows with the mesh. So the
code around them never has to ask whether it runs for real.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

Replacements = Mapping[Callable[..., Any], Callable[..., Any]]

_replacements: ContextVar[Replacements | None] = ContextVar("replacements", default=None)


def injectable(function: Callable[P, T]) -> Callable[P, T]:
    """Allow `injected` to replace this function. `inspect.unwrap` still gives the original."""

    @wraps(function)
    def chosen(*args: P.args, **kwargs: P.kwargs) -> T:
        replacements = _replacements.get()
        return (replacements.get(chosen, function) if replacements else function)(*args, **kwargs)

    return chosen


@contextmanager
def injected(replacements: Replacements) -> Iterator[None]:
    """Inside the block, this thread's calls of each injectable function go to the function that it maps to."""
    token = _replacements.set(replacements)
    try:
        yield
    finally:
        _replacements.reset(token)
