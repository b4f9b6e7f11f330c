"""Every use of a private name of transformers, each with its reason."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch


def weight_rule(model: torch.nn.Module) -> Callable[[torch.nn.Module], Any] | None:
    """The method by which transformers' models, and many written like them, set up each of their modules."""
    rule = getattr(model, "_init_weights", None)
    return rule if callable(rule) and len(inspect.signature(rule).parameters) == 1 else None


def attention_of(model: Any) -> tuple[str, bool]:
    """The name of a transformers model's attention, and whether the model says that another can take its place."""
    able = any(getattr(model, f"_supports_{name}", False) for name in ("attention_backend", "sdpa", "flash_attn"))
    return model.config._attn_implementation or "eager", able and model._can_set_attn_implementation()


def set_attention(config: Any, name: str) -> None:
    """The public setter also changes the configs of parts that cannot take another attention."""
    config._attn_implementation_internal = name


def reported_keys(model: Any, missing: list[str], extra: list[str]) -> tuple[set[str], set[str]]:
    """Without the keys that a transformers model expects to miss or to find. Only this method knows all of those."""
    report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(extra))
    model._adjust_missing_and_unexpected_keys(report)
    return report.missing_keys, report.unexpected_keys


def unsaved_keys(model: Any) -> set[str]:
    """What `save_pretrained` leaves out; nothing public lists it."""
    return set(model._keys_to_ignore_on_save or ())
