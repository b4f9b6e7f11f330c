"""Checks the arguments that `save`, `load` and `export` share."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from meshwright.checkpoint.errors import CheckpointError

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "://" in os.fspath(path):
        raise CheckpointError(f"path must name a folder on a mounted file system, not {path!r}.")
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError:
        raise CheckpointError(f"{path} begins with the home folder of a user who has none.") from None


def checked_extra(extra: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if extra is not None and not (isinstance(extra, Mapping) and all(isinstance(name, str) for name in extra)):
        raise CheckpointError('extra must be a dict with names as keys, as in extra={"step": 3}.')
    for name, value in (extra or {}).items():
        if isinstance(value, Optimizer):
            raise CheckpointError(f'extra["{name}"] is an optimizer. Pass a list of optimizers as `optimizer`.')
    return extra or {}
