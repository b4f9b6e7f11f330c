"""Every use of a private name of diffusers, each with its reason."""

import re
from collections.abc import Mapping
from typing import Any


def with_current_names(model: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Rename the attention weights of old checkpoints, as `from_pretrained` does. Nothing public has that table."""
    model._fix_state_dict_keys_on_load(renamed := dict(tensors))
    return renamed


def is_ignored_key(model: Any, name: str) -> bool:
    """Return whether a model expects a stored tensor that it has no use for. Nothing public lists those."""
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected or ())
