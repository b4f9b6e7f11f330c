"""Activation checkpointing of a model's blocks."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from meshwright.base import torch_compat
from meshwright.parallel.forward_wrapper import ForwardWrapper


def own_switch(model: nn.Module) -> Callable[[], Any] | None:
    """A model of transformers must do it itself, since a recomputation would write to its cache again."""
    if not getattr(model, "supports_gradient_checkpointing", False):
        return None
    switch: Any = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    return partial(switch, {"use_reentrant": False})


def recomputed(blocks: Collection[nn.Module]) -> list[tuple[nn.Module, Callable[..., ForwardWrapper]]]:
    """Blocks without parameters, such as an activation in a Sequential, have nothing to save by it."""
    return [(block, _Recomputed) for block in blocks if next(block.parameters(), None) is not None]


@dataclass(eq=False)
class _Recomputed(ForwardWrapper):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.inner(*args, **kwargs)
        return checkpoint(partial(self._run, **kwargs), *args, use_reentrant=False)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        with torch_compat.with_torch_function():
            return self.inner(*args, **kwargs)
