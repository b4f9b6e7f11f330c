"""Finds peft's modules in a model, and tells the adapters' tensors from the base model's. It never imports peft."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn


def _is(module: object, source: str, name: str) -> bool:
    loaded = sys.modules.get(f"peft.{source}")
    return loaded is not None and isinstance(module, getattr(loaded, name))


def is_peft_model(module: object) -> bool:
    return _is(module, "peft_model", "PeftModel")


def is_tuner_layer(module: object) -> bool:
    """Return whether a module adds adapters to its `base_layer`."""
    return _is(module, "tuners.tuners_utils", "BaseTunerLayer")


def is_training_wrapper(module: object) -> bool:
    """Return whether a module stands for one of `modules_to_save`, or for an embedding with trainable tokens."""
    return _is(module, "utils.other", "AuxiliaryTrainingWrapper")


def has_adapters(model: Any) -> bool:
    """Return whether a model is a `PeftModel`, or has had adapters injected into it, as by `add_adapter`."""
    if is_peft_model(model):
        return hasattr(base_model(model), "peft_config") or model.active_peft_config.is_prompt_learning
    return bool(getattr(model, "peft_config", None)) and any(map(is_tuner_layer, model.modules()))


def base_model(model: Any) -> nn.Module:
    return model.get_base_model() if is_peft_model(model) else model


def base_modules(module: Any, name: str = "", path: str = "") -> Iterator[tuple[str, str, nn.Module]]:
    """Yield the modules that a model had before peft, each after the name that it had then and the one it has now."""
    if is_peft_model(module) or is_tuner_layer(module) or is_training_wrapper(module):
        inner = module.original_module if is_training_wrapper(module) else None
        inner = inner or (module.get_base_layer() if is_tuner_layer(module) else base_model(module))
        step = next(step for step, child in module.named_modules() if child is inner)
        yield from base_modules(inner, name, f"{path}.{step}".lstrip("."))
        return
    yield name, path, module
    for step, child in module.named_children():
        yield from base_modules(child, f"{name}.{step}".lstrip("."), f"{path}.{step}".lstrip("."))
