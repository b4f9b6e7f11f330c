"""Finds peft's modules in a model, and tells the adapters' tensors from the base model's. It never imports peft."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn


def _is(module: object, source: str, name: str) -> bool:
    return isinstance(module, getattr(sys.modules.get(f"peft.{source}"), name, ()))


def is_peft_model(module: object) -> bool:
    return _is(module, "peft_model", "PeftModel")


def is_tuner_layer(module: object) -> bool:
    """Return whether a module adds adapters to its `base_layer`."""
    return _is(module, "tuners.tuners_utils", "BaseTunerLayer")


def is_lora_layer(module: object) -> bool:
    return _is(module, "tuners.lora.layer", "LoraLayer")


def is_parameter_wrapper(module: object) -> bool:
    """Return whether a module adds LoRA to one parameter of its base layer, as `target_parameters` asks."""
    return _is(module, "tuners.lora.layer", "ParamWrapper")


def is_attention_layer(module: object) -> bool:
    """Return whether a module adds LoRA to an `nn.MultiheadAttention`."""
    return _is(module, "tuners.lora.layer", "MultiheadAttention")


def is_token_layer(module: object) -> bool:
    """Return whether a module trains some rows of an embedding."""
    return _is(module, "tuners.trainable_tokens.layer", "TrainableTokensLayer")


def is_training_wrapper(module: object) -> bool:
    """Return whether a module stands for one of `modules_to_save`, or for an embedding with trainable tokens."""
    return _is(module, "utils.other", "AuxiliaryTrainingWrapper")


def trained_copies(wrapper: nn.Module) -> list[nn.Module]:
    """Return the copies that the adapters train in place of one of `modules_to_save`."""
    return list(dict(wrapper.named_children()).get("modules_to_save", nn.ModuleDict()).children())


def with_configs(
    module: nn.Module, configs: Mapping[str, Any] | None = None
) -> Iterator[tuple[Any, Mapping[str, Any]]]:
    """Yield each module of a model, with the configs of the adapters that it may have, by their names."""
    yield module, (configs := vars(module).get("peft_config") or configs or {})
    for child in module.children():
        yield from with_configs(child, configs)


def has_adapters(model: Any) -> bool:
    """Return whether a model is a `PeftModel`, or has had adapters injected into it, as by `add_adapter`."""
    injected = bool(vars(model).get("peft_config")) and any(map(is_tuner_layer, model.modules()))
    return injected or is_peft_model(model)


def is_unloaded(model: Any) -> bool:
    """Return whether a model is what is left of a `PeftModel` after `unload` or `merge_and_unload`."""
    has_layers = is_peft_model(model) and not model.active_peft_config.is_prompt_learning
    return has_layers and _wrapped_by(model.base_model) is not None and "peft_config" not in vars(base_model(model))


def base_model(model: Any) -> nn.Module:
    return model.get_base_model() if is_peft_model(model) else model


def base_modules(module: Any, name: str = "", path: str = "") -> Iterator[tuple[str, str, nn.Module]]:
    """Yield the modules that a model had before peft, each after the name that it had then and the one it has now."""
    if (inner := _wrapped_by(module)) is not None:
        step = next(step for step, child in module.named_modules() if child is inner)
        yield from base_modules(inner, name, f"{path}.{step}".lstrip("."))
        return
    yield name, path, module
    # `named_children` would leave out a child's second name, which the state dict has too.
    for step, child in module.named_modules(remove_duplicate=False):
        if step and "." not in step:
            yield from base_modules(child, f"{name}.{step}".lstrip("."), f"{path}.{step}".lstrip("."))


def _wrapped_by(module: Any) -> nn.Module | None:
    if is_training_wrapper(module):
        return module.original_module
    if is_tuner_layer(module):
        return dict(module.named_children()).get("base_layer")
    if is_peft_model(module):
        return module.base_model
    return module.model if _is(module, "tuners.tuners_utils", "BaseTuner") else None
