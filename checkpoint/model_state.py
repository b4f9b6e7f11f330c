"""Matches stored entries to a module's state dict."""

import copy
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from meshwright.base import torch_compat
from meshwright.base.printable import printable
from meshwright.checkpoint.errors import CheckpointError, listed
from meshwright.checkpoint.load_plan import ConvertedTensor, LoadPlan, TensorSource
from meshwright.checkpoint.stored_tensor import StoredTensor
from meshwright.tensor.dist_tensor import DistTensor


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` has wrapped, whose names have no prefix."""
    inner = torch_compat.compiled_module(module)
    return uncompiled(inner) if isinstance(inner, nn.Module) else module


def stored_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return each parameter once, under its first name in the state dict.

    Wrappers, as for activation checkpointing, remove their prefix only from those names.
    """
    names = {id(x): name for name, x in reversed(module.state_dict(keep_vars=True).items())}
    return {names.get(id(x), name): x for name, x in module.named_parameters()}


def prepare(
    module: nn.Module,
    entries: Mapping[str, TensorSource | Callable[[Any], Any]],
    plan: LoadPlan,
    where: str,
    strict: bool = True,
    reported_keys: Callable[[list[str], list[str]], tuple[Collection[str], Collection[str]]] | None = None,
) -> Callable[[], None]:
    """Add a module's tensors to `plan`, and return a function that loads its other state once the plan has run.

    An entry is a stored tensor, or a function that makes the new value from the present one. `reported_keys` takes the
    missing and the unexpected names, and returns those that matter.
    """
    state = module.state_dict(keep_vars=True)
    served = {id(value) for name, value in state.items() if name in entries and isinstance(value, Tensor)}
    missing = [name for name, value in state.items() if name not in entries and id(value) not in served]
    extra = [name for name in entries if name not in state]
    lacking, surplus = reported_keys(missing, extra) if reported_keys else (missing, extra)
    faults = [f"lacks {listed(sorted(lacking))}"] if lacking else []
    faults += [f"has {listed(sorted(surplus))}, which the model lacks"] if surplus else []
    if faults and strict:
        raise CheckpointError(f"{where} {', and '.join(faults)}. To load the rest of a model, pass strict=False.")
    if faults:
        warnings.warn(f"{printable(where)} {', and '.join(faults)}.", stacklevel=4)
    own = {id(x) for x in (*module.parameters(), *module.buffers())}
    others = copy.copy(state)  # It carries the modules' versions. Without them, they take their state for an old one.
    others.clear()
    for name, target in state.items():
        if name not in entries:
            continue
        source = entries[name]
        if id(target) in own:
            if not isinstance(source, StoredTensor | ConvertedTensor):
                raise CheckpointError(f'"{name}" is a tensor in the model, but not in {where}.')
            plan.add_in_place(target, source, name)
        elif isinstance(source, StoredTensor | ConvertedTensor):
            alike = isinstance(target, Tensor) and target.shape == source.shape
            layout = target.layout if alike and isinstance(target, DistTensor) else None
            others[name] = plan.add_new(source, name, source.dtype, layout, target if alike else None)
        else:
            others[name] = source(target)

    def install() -> None:
        # Extra state, and what a state-dict hook has computed, which only the module knows how to take back.
        if others:
            module.load_state_dict(others, strict=False)

    return install


class WithState(nn.Module):
    """Shows `mw.save` and `mw.load` a module's parameters with another state dict. What is loaded goes into that."""

    def __init__(self, module: nn.Module, state: dict[str, Any]) -> None:
        super().__init__()
        self.module, self.state = module, state

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return self.module.named_parameters(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return dict(self.state)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        self.state.update(state_dict)
