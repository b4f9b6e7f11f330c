"""Switches on a transformers model's own activation checkpointing, without changing what the model computes."""

import inspect
import threading
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from meshwright.integrations.transformers import compat
from meshwright.parallel.forward_wrapper import Args, Kwargs, Method, wrap_method

_CACHES = ("cache", "past_key_values", "cache_params")


class _Calling(threading.local):
    inside = False
    """This thread is in a model's forward. What a model passes to its own parts says nothing of its caller's needs."""


_calling = _Calling()


def can_recompute(model: Any) -> bool:
    return bool(getattr(model, "supports_gradient_checkpointing", False) and _switch(model))


def enable_recompute(model: Any) -> None:
    """Make the model's layers recompute their activations in backward, in each call that allows it."""
    chosen_by_user, hooks = bool(_checkpointing(model)), compat.input_grad_hooks(model)
    _switch(model)({"use_reentrant": False})
    if compat.input_grad_hooks(model) is not hooks:
        # Only reentrant checkpointing needs them. With frozen embeddings they would prolong backward.
        model.disable_input_require_grads()
    for part in () if chosen_by_user else compat.pretrained_models(model):
        wrap_method(part, "forward", _UnlessCacheIsNeeded(part, [*inspect.signature(part.forward).parameters]))


@dataclass(eq=False)
class _UnlessCacheIsNeeded:
    """A wrapper of a model's forward. Checkpointing drops the KV cache, so a call that depends on it goes without."""

    model: Any
    names: list[str]
    """The names of the forward's positional arguments."""

    def __call__(self, forward: Method, args: Args, kwargs: Kwargs) -> Any:
        if _calling.inside or not (self.model.training and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        paused: list[Any] = []
        if reason := _need_for_cache(self.model.config, dict(zip(self.names, args, strict=False)) | kwargs):
            warnings.warn(f"recompute=True saves no memory in this call, since {reason}.", stacklevel=1)
            paused = _checkpointing(self.model)
        try:
            _calling.inside = True
            for module in paused:
                module.gradient_checkpointing = False
            return forward(*args, **kwargs)
        finally:
            _calling.inside = False
            for module in paused:
                module.gradient_checkpointing = True


def _switch(model: Any) -> Any:
    """Return the method that switches checkpointing on, under its new name or its old one, or None."""
    old = getattr(model, "gradient_checkpointing_enable", None)
    return getattr(model, "activation_checkpointing_enable", old)


def _checkpointing(model: Any) -> list[Any]:
    return [module for module in model.modules() if getattr(module, "gradient_checkpointing", False)]


def _need_for_cache(config: Any, given: Mapping[str, Any]) -> str | None:
    """Return why a call would give another result without a KV cache, or None if it would not."""
    if any(given.get(name) is not None for name in _CACHES):
        return "it is given a KV cache"
    if (use_cache := given.get("use_cache")) is not None:
        return "it asks for a KV cache with use_cache=True" if use_cache else None
    may_be_packed = given.get("position_ids") is not None and given.get("attention_mask") is None
    if may_be_packed and getattr(config.get_text_config(), "use_cache", False):
        return (
            "the config has use_cache=True, and only without a cache does transformers keep packed position_ids "
            "apart. Pass use_cache=False"
        )
    return None
