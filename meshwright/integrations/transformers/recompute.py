"""Switches on a transformers model's own activation checkpointing, without changing what the model computes."""

import inspect
import threading
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from meshwright.base.errors import LayoutError
from meshwright.integrations.transformers import compat
from meshwright.parallel.activation_checkpoint import checkpoint_selectively
from meshwright.parallel.forward_wrapper import Args, Kwargs, Method, wrap_method
from meshwright.parallel.strategy import Recompute, Strategy

_CACHES = ("cache", "past_key_values", "cache_params")


class _Calling(threading.local):
    inside = False
    """This thread is in a model's forward. What a model passes to its own parts says nothing of its caller's needs."""


_calling = _Calling()


def can_recompute(model: Any) -> bool:
    return bool(getattr(model, "supports_gradient_checkpointing", False) and _switch(model))


def choices_of(model: Any, wrapped: nn.Module, strategy: Strategy) -> dict[nn.Module, Recompute]:
    """Return what the units ask of each module that can checkpoint in `model`, which is `wrapped` or a part of it."""
    modules = dict(wrapped.named_modules())
    units = {modules[unit.name]: unit.model_recompute for unit in strategy.units}
    around: dict[nn.Module, Recompute] = {}
    for unit, how in units.items():  # Outer ones come first.
        around |= dict.fromkeys(unit.modules(), how)
    found = {}
    for module in filter(_can_checkpoint, model.modules()):
        inside = {units[x] for x in module.modules() if x in units and x is not wrapped}
        if module in units and module is not wrapped:
            inside = {units[module]}
        if len(inside) > 1 and not any(map(_can_checkpoint, list(module.modules())[1:])):
            raise LayoutError(
                f"recompute: {type(module).__name__} does its own activation checkpointing, in one way for all the "
                "units in it. Give them the same value."
            )
        found[module] = "selective" if "selective" in inside else any(inside) if inside else around[module]
    return found


def enable_recompute(model: Any, wrapped: nn.Module, strategy: Strategy) -> None:
    """Make the model's layers recompute their activations in backward, in each call that allows it."""
    choices = choices_of(model, wrapped, strategy)
    if choices and not any(choices.values()):
        return
    chosen_by_user, hooks = bool(_checkpointing(model)), compat.input_grad_hooks(model)
    _switch(model)({"use_reentrant": False})
    if compat.input_grad_hooks(model) is not hooks:
        # Only reentrant checkpointing needs them. With frozen embeddings they would prolong backward.
        model.disable_input_require_grads()
    parts = compat.pretrained_models(model)
    for part in () if chosen_by_user else parts:
        wrap_method(part, "forward", _UnlessCacheIsNeeded(part, [*inspect.signature(part.forward).parameters]))
    if others := {module: how for module, how in choices.items() if how is not True}:
        _set_choices(others, strategy.own_batches)
        for part in parts or [model]:
            own = {module: others[module] for module in part.modules() if module in others}
            wrap_method(part, "forward", partial(_with_choices, own, strategy.own_batches))


def _with_choices(choices: Mapping[Any, Recompute], plain: bool, forward: Method, args: Args, kwargs: Kwargs) -> Any:
    """Set the choices before each call, since trainers switch checkpointing on again, which resets all layers."""
    _set_choices(choices, plain)
    return forward(*args, **kwargs)


def _set_choices(choices: Mapping[Any, Recompute], plain: bool) -> None:
    for module, how in choices.items():
        if how:
            compat.checkpoint_with(module, partial(checkpoint_selectively, plain))
        elif module.gradient_checkpointing:
            module.gradient_checkpointing = False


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


def _can_checkpoint(module: nn.Module) -> bool:
    return hasattr(module, "gradient_checkpointing")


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
