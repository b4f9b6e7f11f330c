"""A unit is a module that gathers the parameters below it, for as long as it is being called."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.base import torch_compat
from meshwright.parallel.blocks import is_callable, parameters_below
from meshwright.parallel.containers import substituted, tensor_paths
from meshwright.parallel.forward_wrapper import Args, Kwargs, Method, wrap_method, wrappers_of
from meshwright.parallel.fsdp.autograd import UnshardedParams
from meshwright.parallel.fsdp.param import ShardedParam
from meshwright.parallel.fsdp.prefetch import Prefetcher
from meshwright.parallel.fsdp.saved_tensors import SavedParameters
from meshwright.parallel.strategy import Strategy
from meshwright.tensor.dist_tensor import local_of


@dataclass(eq=False)
class Unit:
    """A wrapper of a module's forward that all-gathers those of its parameters that are still sharded."""

    name: str
    parameters: Sequence[ShardedParam]
    prefetcher: Prefetcher
    is_root: bool
    reshard_after_forward: bool
    input_dtype: torch.dtype | None
    """The dtype for float inputs. It must not depend on which unit gathers, or a recomputation would differ."""
    _called: bool = False

    def __call__(self, forward: Method, args: Args, kwargs: Kwargs) -> Any:
        if not self.input_dtype:
            return self._run_unsharded(forward, args, kwargs)
        with ExitStack() as stack:
            for path, x in list(tensor_paths((args, kwargs))):
                if x.is_floating_point() and x.dtype != self.input_dtype:
                    args, kwargs = stack.enter_context(substituted((args, kwargs), path, x.to(self.input_dtype)))
            return self._run_unsharded(forward, args, kwargs)

    def _run_unsharded(self, forward: Method, args: Args, kwargs: Kwargs) -> Any:
        needed = [parameter for parameter in self.parameters if not parameter.is_unsharded]
        if not needed and (self.prefetcher.depth or not self.is_root):
            return forward(*args, **kwargs)
        first, self._called = not self._called, True
        with self.prefetcher.calling():
            params = UnshardedParams(self.prefetcher.group(self.name, needed), self.prefetcher)
            with params.installed(thorough=first) as unsharded:
                if not self.prefetcher.gathers or not SavedParameters.can_apply():
                    return forward(*args, **kwargs)
                local_tensors = [local_of(x).detach() for x in unsharded]
                with (saved := SavedParameters(params, local_tensors)):
                    output = forward(*args, **kwargs)
        # A recomputation is about to use its parameters, and backward starts at the root, so neither reshards.
        if not torch_compat.in_backward():
            outputs = [tensor for _, tensor in tensor_paths(output)]
            if self.is_root:
                saved.start_backward_at(outputs)
            elif params.communicates:
                saved.reshard_until(outputs, None if self.reshard_after_forward else local_tensors)
        return output


def attach_units(model: nn.Module, strategy: Strategy, sharded: Sequence[ShardedParam]) -> None:
    """Wrap the forward of every module that has parameters below it in a `Unit`.

    Usually only the strategy's units find anything left to gather. The other modules do when they are called alone,
    as by activation checkpointing.
    """
    gathers = strategy.own_batches or any(x.sharded != x.unsharded for x in strategy.parameters())
    prefetcher = Prefetcher(type(model).__name__, strategy.mesh, strategy.own_batches, gathers)
    planned = {model.get_submodule(unit.name): unit for unit in strategy.units}
    root = planned[model]
    by_name = {parameter.name: parameter for parameter in sharded}
    by_tensor: dict[Tensor, ShardedParam] = {parameter.shard(): parameter for parameter in sharded}
    roots = dict.fromkeys(by_name[parameter.name] for parameter in root.parameters)
    for name, module in model.named_modules():
        label = f'{type(module).__name__} "{name}"' if name else type(module).__name__
        parameters = [by_tensor[x] for x in parameters_below(module, planned) if x in by_tensor] if name else [*roots]
        units = list(_adopted(module, label, prefetcher))
        reshards = planned.get(module, root).reshard_after_forward
        input_dtype = strategy.compute_dtype if module in planned else None
        for entry in torch_compat.entry_points(module) if (parameters or not name) and is_callable(module) else ():
            units.append(Unit(label, parameters, prefetcher, not name, reshards, input_dtype))
            wrap_method(module, entry, units[-1])
        # A rank must be able to name, and to serve, a gather that it has never made itself.
        for unit in units:
            prefetcher.group(label, unit.parameters)
            prefetcher.group(label, [parameter for parameter in unit.parameters if parameter not in roots])


def _adopted(module: nn.Module, name: str, prefetcher: Prefetcher) -> Iterator[Unit]:
    """Make the units that an earlier `fully_shard` on the same mesh gave this module part of the model. Yield them."""
    for unit in units_of(module):
        if unit.prefetcher.mesh == prefetcher.mesh:
            unit.name, unit.prefetcher, unit.is_root = name, prefetcher, False
            yield unit


def units_of(module: nn.Module) -> Iterator[Unit]:
    """Yield the units that wrap the module itself, not those of its children."""
    for entry in torch_compat.entry_points(module):
        yield from (wrapper for wrapper in wrappers_of(module, entry) if isinstance(wrapper, Unit))
