"""Refuses the libraries' own ways to save a sharded model.

`save_pretrained` would fail only after deleting the folder's old weights. diffusers' `save_lora_adapter` would blame
sparse tensors, or pickle one rank's shards.
"""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from meshwright.base.errors import UnsupportedError
from meshwright.parallel.forward_wrapper import Args, Kwargs, Method, wrap_method, wrappers_of
from meshwright.tensor.dist_tensor import DistTensor


def guard_save_pretrained(model: nn.Module) -> None:
    for module in model.modules():
        for name, guard in (("save_pretrained", _save_if_unsharded), ("save_lora_adapter", _save_lora_if_unsharded)):
            if hasattr(type(module), name) and not any(isinstance(x, partial) for x in wrappers_of(module, name)):
                wrap_method(module, name, partial(guard, module))


def _save_if_unsharded(module: nn.Module, save_pretrained: Method, args: Args, kwargs: Kwargs) -> Any:
    """Let a call through only if what it would store is not sharded, as when it brings a gathered `state_dict`."""
    given = (inspect.signature(save_pretrained).bind(*args, **kwargs).arguments | kwargs).get("state_dict")
    state = given if isinstance(given, Mapping) else module.state_dict()
    if any(isinstance(value, DistTensor) for value in state.values()):
        raise UnsupportedError(
            "save_pretrained cannot store sharded parameters. Call mw.export(path, model) on all ranks instead, or "
            "pass state_dict=mw.full_state_dict(model), which all ranks must call too."
        )
    return save_pretrained(*args, **kwargs)


def _save_lora_if_unsharded(module: nn.Module, save_lora_adapter: Method, args: Args, kwargs: Kwargs) -> Any:
    if any(isinstance(x, DistTensor) for name, x in module.named_parameters() if "lora_" in name):
        raise UnsupportedError(
            "save_lora_adapter cannot store sharded parameters. Call mw.export(path, model) on all ranks instead. "
            "After PeftModel.from_pretrained(base, path) in one process, base.save_lora_adapter writes diffusers' file."
        )
    return save_lora_adapter(*args, **kwargs)
