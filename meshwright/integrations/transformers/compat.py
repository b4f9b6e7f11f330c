"""Every use of a private name of transformers, each with its reason."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch


def init_weights_method(model: torch.nn.Module) -> Callable[[torch.nn.Module], Any] | None:
    """Return the method with which transformers' models, and many like them, initialize each of their modules."""
    method = getattr(model, "_init_weights", None)
    return method if callable(method) and len(inspect.signature(method).parameters) == 1 else None


def attention_of(model: Any) -> tuple[str, bool]:
    """Return the name of a model's attention, and whether the model says that another can take its place."""
    able = any(getattr(model, f"_supports_{name}", False) for name in ("attention_backend", "sdpa", "flash_attn"))
    return model.config._attn_implementation or "eager", able and model._can_set_attn_implementation()


def set_attention(config: Any, name: str) -> None:
    """Set one config's attention. The public setter also changes the configs of parts that cannot take another."""
    config._attn_implementation_internal = name


def reported_keys(model: Any, missing: list[str], extra: list[str]) -> tuple[set[str], set[str]]:
    """Remove the keys that a model expects to miss or to find. Only this private method knows all of those."""
    report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(extra))
    model._adjust_missing_and_unexpected_keys(report)
    return report.missing_keys, report.unexpected_keys


def unsaved_keys(model: Any) -> set[str]:
    """Return the keys that `save_pretrained` leaves out. Nothing public lists them."""
    return set(model._keys_to_ignore_on_save or ())
