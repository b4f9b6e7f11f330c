"""Refuses `save_pretrained` on a sharded model, where it would fail only after deleting the folder's old weights."""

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
        wrappers = wrappers_of(module, "save_pretrained")
        if hasattr(type(module), "save_pretrained") and not any(isinstance(x, partial) for x in wrappers):
            wrap_method(module, "save_pretrained", partial(_save_if_unsharded, module))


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
