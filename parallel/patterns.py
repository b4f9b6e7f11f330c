"""Selects parameters or modules by a pattern of their names."""

import difflib
from collections.abc import Collection
from fnmatch import fnmatchcase

from meshwright.base.errors import LayoutError


def matching(argument: str, pattern: object, names: Collection[str], what: str) -> list[str]:
    """Return the names that a shell-style pattern matches as a whole. Raise if there are none."""
    if not isinstance(pattern, str):
        raise LayoutError(f'{argument}: a pattern is a string such as "*.mlp.*", not {pattern!r}.')
    if found := [name for name in names if fnmatchcase(name, pattern)]:
        return found
    near = [name for name in names if pattern.strip("*") in name] or difflib.get_close_matches(pattern, names, 3, 0)
    raise LayoutError(
        f'{argument}: "{pattern}" matches no {what}. A pattern must match a whole name, with * for any part of it. '
        f"The nearest are {', '.join(near[:3]) or 'none'}."
    )
