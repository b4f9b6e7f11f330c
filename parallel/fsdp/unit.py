"""A unit is a module that gathers the parameters below it, for as long as it is being called."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.base import torch_compat
from meshwright.parallel.containers import substituted, tensor_paths
from meshwright.parallel.forward_wrapper import ForwardWrapper
from meshwright.parallel.fsdp.autograd import Gathered
from meshwright.parallel.fsdp.param import Sharded
from meshwright.parallel.fsdp.prefetch import Prefetcher
from meshwright.parallel.fsdp.saved_tensors import SavedParameters
from meshwright.tensor.dist_tensor import local_of


@dataclass(eq=False)
class Unit(ForwardWrapper):
    name: str
    parameters: Sequence[Sharded]
    prefetcher: Prefetcher
    is_root: bool
    releases: bool
    """Whether its gathered parameters go after forward."""
    input_dtype: torch.dtype | None
    """What its float inputs are cast to. That must not depend on who gathers, or a recomputation would differ."""
    _called: bool = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.input_dtype:
            return self._gathering(args, kwargs)
        with ExitStack() as stack:
            for path, x in list(tensor_paths((args, kwargs))):
                if x.is_floating_point() and x.dtype != self.input_dtype:
                    args, kwargs = stack.enter_context(substituted((args, kwargs), path, x.to(self.input_dtype)))
            return self._gathering(args, kwargs)

    def _gathering(self, args: Any, kwargs: Any) -> Any:
        needed = [parameter for parameter in self.parameters if not parameter.in_use]
        if not needed and (self.prefetcher.depth or not self.is_root):
            return self.inner(*args, **kwargs)
        first, self._called = not self._called, True
        with self.prefetcher.calling():
            gathered = Gathered(self.prefetcher.group(self.name, needed), self.prefetcher)
            with gathered.installed(thorough=first) as wholes:
                if not self.prefetcher.gathers or not SavedParameters.can_apply():
                    return self.inner(*args, **kwargs)
                pieces = [local_of(x).detach() for x in wholes]
                with (saved := SavedParameters(gathered, pieces)):
                    output = self.inner(*args, **kwargs)
        # A recomputation is about to use its parameters, and backward starts at the root: neither gains by a release.
        if not torch_compat.in_backward():
            outputs = [tensor for _, tensor in tensor_paths(output)]
            if self.is_root:
                saved.start_backward_at(outputs)
            elif gathered.communicates:
                saved.set_aside_until(outputs, None if self.releases else pieces)
        return output


def attach_units(
    model: nn.Module,
    sharded: dict[Tensor, Sharded],
    blocks: Collection[nn.Module],
    prefetcher: Prefetcher,
    *,
    releases: bool,
    input_dtype: torch.dtype | None,
) -> None:
    """Make every module a unit for the parameters below it, leaving those of blocks to the blocks.

    Usually only the model and its blocks find anything left to gather. The others do when they are called alone,
    as by activation checkpointing.
    """

    def below(module: nn.Module) -> dict[Sharded, None]:
        found = dict.fromkeys(sharded[p] for p in module.parameters(recurse=False) if p in sharded)
        for child in module.children():
            found |= {} if child in blocks else below(child)
        return found

    # A parameter that is tied across blocks is the model's, so that it is gathered and reduced once.
    uses = Counter(parameter for block in blocks for parameter in below(block))
    roots = below(model) | dict.fromkeys(parameter for parameter, count in uses.items() if count > 1)
    for name, module in model.named_modules():
        label = f'{type(module).__name__} "{name}"' if name else type(module).__name__
        parameters, units = list(below(module) if name else roots), list(_adopted(module, label, prefetcher))
        for entry in torch_compat.entry_points(module) if (parameters or not name) and is_callable(module) else ():
            dtype = input_dtype if not name or module in blocks else None
            units.append(Unit(getattr(module, entry), label, parameters, prefetcher, not name, releases, dtype))
            setattr(module, entry, units[-1])
        # A rank must be able to name, and to serve, a gather that it has never made itself.
        for unit in units:
            prefetcher.group(label, unit.parameters)
            prefetcher.group(label, [parameter for parameter in unit.parameters if parameter not in roots])


def _adopted(module: nn.Module, name: str, prefetcher: Prefetcher) -> Iterator[Unit]:
    """The units of a part that was wrapped before, on the same mesh. They join the model's passes."""
    for unit in units_of(module):
        if unit.prefetcher.mesh == prefetcher.mesh:
            unit.name, unit.prefetcher, unit.is_root = name, prefetcher, False
            yield unit


def units_of(module: nn.Module) -> Iterator[Unit]:
    for entry in torch_compat.entry_points(module):
        method = vars(module).get(entry)
        while isinstance(method, ForwardWrapper):
            if isinstance(method, Unit):
                yield method
            method = method.inner


def repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of a ModuleList or Sequential that can be called."""
    for child in module.children():
        if isinstance(module, nn.ModuleList | nn.Sequential) and is_callable(child):
            yield child
        else:
            yield from repeated_blocks(child)


def is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward
