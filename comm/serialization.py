"""Pickles functions and values for a new process, from a script or from a notebook."""

import os
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

IMPORTABLE = (
    "Each rank imports the file that defines the function. So a script must call launch under "
    '`if __name__ == "__main__":`, and define the function outside that block. mw.simulate takes any function.'
)

_hiding = threading.Lock()


def dumps(value: Any) -> bytes:
    """Pickle a value. Functions and classes go by name if a new process can import them, and else with their code."""
    if _has_script():
        with suppress(pickle.PicklingError, AttributeError):
            return pickle.dumps(value)
    import cloudpickle

    return cloudpickle.dumps(value)


@contextmanager
def without_missing_script() -> Iterator[None]:
    """Hide the path of a main script that is no file, such as "<stdin>". A new process would try to run it."""
    with _hiding:
        names = vars(sys.modules["__main__"])
        hidden = {"__file__": names.pop("__file__")} if "__file__" in names and not _has_script() else {}
        try:
            yield
        finally:
            names.update(hidden)


def _has_script() -> bool:
    return os.path.isfile(getattr(sys.modules["__main__"], "__file__", None) or "")
