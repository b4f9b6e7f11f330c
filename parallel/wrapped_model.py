"""Shards a model's parameters and wraps its modules, at first and again whenever the model has changed."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from meshwright.base import torch_compat
from meshwright.base.errors import UnsupportedError
from meshwright.comm.agreement import require_same
from meshwright.comm.fingerprint import digest
from meshwright.parallel.expert_parallel.experts import run_local_experts
from meshwright.parallel.first_rank import take_first_ranks_buffers
from meshwright.parallel.forward_wrapper import Args, Kwargs, Method, wrap_method, wrappers_of
from meshwright.parallel.fsdp.attach import ModelUnits
from meshwright.parallel.fsdp.param import ShardedParam
from meshwright.parallel.fsdp.prefetch import Prefetcher
from meshwright.parallel.fsdp.shard import shard_parameters
from meshwright.parallel.fsdp.unit import Unit
from meshwright.parallel.infer import infer_changed
from meshwright.parallel.meta_init import RequireValues, device_for_meta_tensors, materialize, uninitialized_names
from meshwright.parallel.methods import makes_tensors, only_with_tensors
from meshwright.parallel.model_adapter import ModelAdapter
from meshwright.parallel.snapshot import Snapshot
from meshwright.parallel.split_input import ModelInputs, SplitInput, argument_names
from meshwright.parallel.strategy import Strategy
from meshwright.parallel.tensor_parallel.boundaries import column_parallel, row_parallel
from meshwright.tensor.dist_tensor import DistTensor


class WrappedModel:
    """All that `apply` keeps of one model. As a wrapper of the model's call, it first looks for changes."""

    def __init__(self, model: nn.Module, strategy: Strategy, adapter: ModelAdapter) -> None:
        self.model, self.strategy, self.adapter = model, strategy, adapter
        gathers = strategy.own_batches or any(x.sharded != x.unsharded for x in strategy.parameters())
        prefetcher = Prefetcher(type(model).__name__, strategy.mesh, strategy.own_batches, gathers)
        self.units = ModelUnits(prefetcher, self.adopt_changes)
        self.inputs = None if strategy.input_layout is None else ModelInputs(strategy.input_layout)
        self.parameters: list[ShardedParam] = []
        self._nested: list[WrappedModel] = []
        """These are the parts of the model that were wrapped on their own."""
        self._snapshot = Snapshot(model)

    def __call__(self, call: Method, args: Args, kwargs: Kwargs) -> Any:
        hooks_had_unit = (self.model, torch_compat.CALL_WITH_HOOKS) in self.units.by_method
        is_current = self.adopt_changes()
        if not hooks_had_unit and (unit := self.units.by_method.get((self.model, torch_compat.CALL_WITH_HOOKS))):
            return unit(call, args, kwargs)
        output = call(*args, **kwargs)
        if is_current and self.strategy.own_batches and torch.is_grad_enabled() and not self._snapshot.is_current():
            self._refuse_parameters_from_forward()
        return output

    def shard_and_wrap(self, device: torch.device, new: list[nn.Module]) -> None:
        """Carry out the strategy. Of the modules, only those that are `new` have not been through this before."""
        model, strategy = self.model, self.strategy
        take_first_ranks_buffers(new, strategy.mesh)
        self.parameters = shard_parameters(model, strategy, materialize(model, strategy, self.adapter, device))
        _wrap_parallel_layers(model, strategy)
        self._attach_units()
        names = [*(parameter.name for parameter in self.parameters), *dict(model.named_buffers())]
        if without_values := uninitialized_names(model, names):
            wrap_method(model, "forward", RequireValues(model, without_values))
        for module, method in self.units.by_method:
            self._wrap_entry(module, method)
        self._snapshot = Snapshot(model)

    def adopt_changes(self) -> bool:
        """Shard and wrap what has been added to the model or replaced in it. If anything has, all ranks must call it.

        It does nothing during a pass, or while the model holds substitutes for its parameters, and then returns False.
        """
        if self.units.prefetcher.depth or torch_compat.in_backward():
            return False
        if not self._snapshot.is_current():
            if torch_compat.in_functional_call() or not all(
                isinstance(x, nn.Parameter) for x in self.model.parameters()
            ):
                self._check_substitutes()
                return False
            with torch.inference_mode(False), torch_compat.hidden_from_checkpoints():
                self._adopt()
        for wrapped in (*self._nested, self):
            wrapped.units.follow_hooks()
            for module in wrapped.units.replaced_forwards():
                wrap_method(module, "forward", wrapped.units.by_method[module, "forward"])
                wrapped._wrap_entry(module, "forward")
        return True

    def _adopt(self) -> None:
        model, names = self.model, self._snapshot.names
        nested = [wrapped for wrapped in wrapped_models(model) if wrapped is not self]
        for wrapped in nested:
            if wrapped.model is not model:
                wrapped.adopt_changes()
        others = {x.shard for wrapped in nested for x in wrapped.parameters}
        strategy = infer_changed(model, self.strategy, names, others, self.adapter)
        new = [module for module in model.modules() if module not in names]
        require_same_model(model, strategy, new, "All must change the model in the same way, before the same call.")
        self.strategy = strategy
        if strategy.own_batches:
            _gather_derived_buffers(model)
        self.shard_and_wrap(device_for_meta_tensors(model, None), new)

    def _attach_units(self) -> None:
        """Attach the model's units. Parts that were wrapped on the same mesh share its prefetcher from now on."""
        prefetcher, names = self.units.prefetcher, {module: name for name, module in self.model.named_modules()}
        self._nested = [wrapped for wrapped in wrapped_models(self.model) if wrapped is not self]
        prefetcher.gathers |= any(x.sharded != x.unsharded for x in self.strategy.parameters())
        if self.units.prefix is None:
            prefetcher.forget_groups()
        for wrapped in self._nested:
            if wrapped.strategy.mesh == self.strategy.mesh:
                wrapped.units.prefetcher = prefetcher
                wrapped.units.prefix = ".".join(filter(None, [self.units.prefix, names[wrapped.model]]))
        joined = [wrapped for wrapped in self._nested if wrapped.units.prefetcher is prefetcher]
        for wrapped in (self, *joined):
            inner = {module for other in wrapped._nested for module in other.model.modules()}
            wrapped.units.attach(wrapped.model, wrapped.strategy, wrapped.parameters, inner)

    def _wrap_entry(self, module: nn.Module, method: str) -> None:
        """Make a method that has a unit split its main input, unless each rank has its own batch."""
        if method == torch_compat.CALL_WITH_HOOKS:
            return
        wrappers, unit = list(wrappers_of(module, method)), self.units.by_method[module, method]
        if split := next((x for x in wrappers if isinstance(x, SplitInput)), None):
            split.inputs, split.name = self.inputs or split.inputs, unit.name
        elif self.inputs:
            names = argument_names(getattr(module, method)), self.adapter.main_input_names(module)
            wrap_method(module, method, SplitInput(self.inputs, unit.name, *names, unit.is_root))
        if method != "forward" and wrappers[0] is unit and not split and not makes_tensors(module, method):
            wrap_method(module, method, only_with_tensors)

    def _check_substitutes(self) -> None:
        if not self._snapshot.has_same_names():
            raise UnsupportedError(
                "The model has new modules or parameters, which cannot be sharded while it holds substitutes, as in "
                "functional_call. Call it once with its own parameters first."
            )
        if self.strategy.model_recomputes and self.model.training and torch.is_grad_enabled():
            raise UnsupportedError(
                "With recompute=True, this model's backward would no longer find the tensors that stand in for its "
                "parameters, as in functional_call. Leave recompute off."
            )

    def _refuse_parameters_from_forward(self) -> None:
        for name, x in self.model.named_parameters():
            if x.requires_grad and not isinstance(x, DistTensor):
                raise UnsupportedError(
                    f'The forward has made the parameter "{name}", whose gradient would differ by rank. '
                    "Call the model once before fully_shard, or once under torch.no_grad()."
                )


def wrapped_models(model: nn.Module) -> Iterator[WrappedModel]:
    """Yield what `apply` keeps of the model and of its parts, outer ones first."""
    for module in model.modules():
        yield from (x for x in wrappers_of(module, torch_compat.CALL_WITH_HOOKS) if isinstance(x, WrappedModel))


def adopt_changes(model: nn.Module) -> None:
    """Shard what has been added to a model since it was wrapped, without waiting for its next call."""
    for wrapped in list(wrapped_models(model)):
        wrapped.adopt_changes()


def _wrap_parallel_layers(model: nn.Module, strategy: Strategy) -> None:
    """Make the tensor-parallel layers and the experts communicate, unless they do already."""
    modules = dict(model.named_modules())
    for name, style in strategy.styles:
        module = modules[name]
        if any(isinstance(wrapper, Unit) for wrapper in wrappers_of(module, "forward")):
            continue
        match style:
            case "colwise":
                wrap_method(module, "forward", column_parallel)
            case "rowwise":
                wrap_method(module, "forward", partial(row_parallel, strategy.sequence_parallel))
            case "experts":
                meshes = strategy.expert_mesh or strategy.mesh, strategy.mesh
                wrap_method(module, "forward", partial(run_local_experts, module, *meshes))


def _gather_derived_buffers(model: nn.Module) -> None:
    """Make buffers plain that were computed from shards, such as a pruning mask, since they will meet plain tensors."""
    for module in model.modules():
        for name, x in list(module.named_buffers(recurse=False)):
            if isinstance(x, DistTensor) and x._spec.own_batches:
                torch_compat.set_tensor(module, name, x.full().detach())


def require_same_model(model: nn.Module, strategy: Strategy, new: Sequence[nn.Module], remedy: str) -> None:
    """Raise unless all ranks have the same strategy, alike parameters, and alike buffers in the `new` modules."""
    tensors = *model.parameters(), *(x for module in new for x in module.buffers(recurse=False))
    facts = [(x.shape, x.dtype, x.requires_grad, x.device.type) for x in tensors]
    subject = "the model's shapes, dtypes or frozen parameters, or the wrapper's options"
    require_same(digest([facts, strategy]), strategy.mesh.ranks, subject, remedy)
