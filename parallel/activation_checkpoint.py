"""Activation checkpointing of a model's blocks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from meshwright.base import torch_compat
from meshwright.parallel.forward_wrapper import Args, Kwargs
from meshwright.tensor.dist_tensor import write_count


def checkpointed(module: nn.Module, forward: Callable[[Args, Kwargs], Any], args: Args, kwargs: Kwargs) -> Any:
    """Run a module's forward without keeping its activations, which backward then computes again.

    If the forward changes buffers, such as batch norm's statistics, the recomputation gets copies of their old values.
    """
    if not torch.is_grad_enabled():
        return forward(args, kwargs)
    buffers = _buffers(module)
    writes = [write_count(x) for x in buffers.values()]
    before = {slot: x.clone() for slot, x in buffers.items()}
    is_first = True

    def run(*args: Any) -> Any:
        if is_first:
            return forward(args, kwargs)
        current = {slot: getattr(*slot) for slot in before}
        # Backward runs with torch-function overrides off, and the recomputation must take the same path as the forward.
        with torch_compat.with_torch_function():
            try:
                for slot, x in before.items():
                    torch_compat.set_tensor(*slot, x.clone())
                return forward(args, kwargs)
            finally:
                for slot, x in current.items():
                    torch_compat.set_tensor(*slot, x)

    output = checkpoint(run, *args, use_reentrant=False)
    is_first = False
    if all(getattr(*slot) is x and write_count(x) == n for (slot, x), n in zip(buffers.items(), writes, strict=True)):
        before.clear()
    return output


def _buffers(module: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    return {(owner, name): x for owner in module.modules() for name, x in owner.named_buffers(recurse=False)}
