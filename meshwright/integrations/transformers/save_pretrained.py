"""`save_pretrained` cannot store shards. It would fail only after it has deleted the folder's old weights."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from meshwright.base.errors import UnsupportedError
from meshwright.parallel.forward_wrapper import ForwardWrapper
from meshwright.tensor.dist_tensor import DistTensor


def guard_save_pretrained(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and "save_pretrained" not in vars(module):
            vars(module)["save_pretrained"] = _NeedsWholeTensors(getattr(module, "save_pretrained"), module)  # noqa: B009


@dataclass(eq=False)
class _NeedsWholeTensors(ForwardWrapper):
    """Lets a call through that brings its own, gathered `state_dict`."""

    module: nn.Module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = (inspect.signature(self.inner).bind(*args, **kwargs).arguments | kwargs).get("state_dict")
        state = given if isinstance(given, Mapping) else self.module.state_dict()
        if any(isinstance(value, DistTensor) for value in state.values()):
            raise UnsupportedError(
                "save_pretrained cannot store sharded parameters. Call mw.export(path, model) on all ranks instead."
            )
        return self.inner(*args, **kwargs)
