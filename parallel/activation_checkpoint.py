"""Activation checkpointing of a model's blocks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from meshwright.base import torch_compat
from meshwright.base.kept_results import Entry, Pass, current_pass, keeping_operators, running
from meshwright.parallel.forward_wrapper import Args, Kwargs
from meshwright.parallel.strategy import Recompute
from meshwright.tensor.dist_tensor import write_count


def checkpointed(
    module: nn.Module, how: Recompute, plain: bool, forward: Callable[[Args, Kwargs], Any], args: Args, kwargs: Kwargs
) -> Any:
    """Run a module's forward without keeping its activations, which backward then computes again.

    If the forward changes buffers, such as batch norm's statistics, the recomputation gets copies of their old values.
    `plain` says that the module computes on plain tensors.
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

    output = (
        checkpoint_selectively(plain, run, *args) if how == "selective" else checkpoint(run, *args, use_reentrant=False)
    )
    is_first = False
    if all(getattr(*slot) is x and write_count(x) == n for (slot, x), n in zip(buffers.items(), writes, strict=True)):
        before.clear()
    return output


def checkpoint_selectively(plain: bool, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Do what torch's `checkpoint` does, but keep the results of communication, attention and some matrix products.

    DistTensors tell when they attend or multiply. With `plain` tensors, every operator has to be watched.
    """
    # Inside another such checkpoint, this one's forward would run twice, and with it all communication.
    if current_pass() or not torch.is_grad_enabled():
        return function(*args, **kwargs)
    entries: list[Entry] = []
    runs, outer_hooks = count(), torch_compat.innermost_hooks()

    def run(*args: Any) -> Any:
        current = Pass(entries, is_repeat=next(runs) > 0)
        watching = keeping_operators if plain else nullcontext
        with running(current), _counting_saves(current), torch_compat.with_torch_function(), watching():
            output = function(*args, **kwargs)
        if not current.is_repeat:
            # A recomputation stops at the last tensor that autograd saves.
            entries[:] = [entry for entry in entries if entry.place[0] < current.saves]
        return output

    output = checkpoint(run, *args, use_reentrant=False)
    # Hooks that offload saved tensors get these too. Those of an outer checkpoint would only drop them.
    if outer_hooks and not innermost_checkpoint():
        for entry in entries:
            entry.pack(*outer_hooks)
    return output


def innermost_checkpoint() -> object:
    """Return an object that stands for the checkpoint that gets what autograd saves now, or None if none does."""
    hooks = torch_compat.innermost_hooks()
    return hooks[1] if hooks and getattr(hooks[1], "__module__", None) == checkpoint.__module__ else None


def _counting_saves(current: Pass) -> AbstractContextManager[Any]:
    hooks = torch_compat.innermost_hooks()
    assert hooks

    def pack(x: Tensor) -> Any:
        current.count_save()
        return hooks[0](x)

    return torch.autograd.graph.saved_tensors_hooks(pack, hooks[1])


def _buffers(module: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    return {(owner, name): x for owner in module.modules() for name, x in owner.named_buffers(recurse=False)}
