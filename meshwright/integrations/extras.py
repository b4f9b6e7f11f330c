"""Checks that an optional library is installed, in a version that its integration supports."""

import importlib
import re
from importlib.util import find_spec

SUPPORTED_VERSIONS: dict[str, dict[str, tuple[str, str | None]]] = {
    "hf": {"transformers": ("5.27", None)},
    "trainer": {"transformers": ("5.27", "6"), "accelerate": ("1.16", "2")},
    "trl": {"transformers": ("5.27", "6"), "accelerate": ("1.16", "2"), "trl": ("1.21", "2")},
    "peft": {"transformers": ("5.27", None), "peft": ("0.22", None)},
    "lightning": {"lightning": ("2.6", "3")},
}
"""For each extra and library, the first version that is supported and the first later one that is not.

It repeats pyproject.toml, since a checkout that was never installed has no metadata to read. A test compares the two.
"""


def require_extra(extra: str, module: str) -> None:
    """Import the library `module`. If it is missing or too old or too new, raise an ImportError that names `extra`."""
    oldest, too_new = SUPPORTED_VERSIONS[extra][module]
    needed = f"{module}>={oldest}" + (f",<{too_new}" if too_new else "")
    remedy = f'Install it with: pip install "meshwright[{extra}]"'
    if find_spec(module) is None:
        raise ModuleNotFoundError(f"This needs {needed}, which is not installed. {remedy}", name=module)
    version = importlib.import_module(module).__version__
    if _release(version) < _release(oldest) or (too_new and _release(version) >= _release(too_new)):
        raise ImportError(f"This needs {needed}, but version {version} is installed. {remedy}", name=module)


def _release(version: str) -> tuple[int, ...]:
    """Return the major and minor version. A development version counts as the release that it leads to."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])
