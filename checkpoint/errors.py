"""Defines the error that a save, a load or an export raises."""

from collections.abc import Iterable

from meshwright.base.errors import MeshwrightError
from meshwright.base.printable import printable


class CheckpointError(MeshwrightError, RuntimeError):
    """State cannot be stored, or files cannot be written, are damaged, or do not fit the model."""


def listed(names: Iterable[str]) -> str:
    """Quote the first few names, for a message."""
    quoted = [f'"{printable(name)}"' for name in names]
    return ", ".join(quoted[:5]) + (f" and {len(quoted) - 5} more" if len(quoted) > 5 else "")
