"""Carries out a `Strategy` on a model, in place. It decides nothing."""

import inspect
from functools import partial

import torch
from torch import nn

from meshwright.base.errors import LayoutError
from meshwright.comm.agreement import require_same
from meshwright.comm.fingerprint import digest
from meshwright.comm.process_group import rank_device
from meshwright.parallel.activation_checkpoint import checkpointed
from meshwright.parallel.contexts import generate_unevenly
from meshwright.parallel.data import SplitInput
from meshwright.parallel.expert_parallel.experts import run_local_experts
from meshwright.parallel.first_rank import take_first_ranks_buffers, take_first_ranks_seed
from meshwright.parallel.forward_wrapper import wrap_method
from meshwright.parallel.fsdp.shard import shard_parameters
from meshwright.parallel.fsdp.unit import attach_units
from meshwright.parallel.meta_init import RequireValues, materialize, uninitialized_names
from meshwright.parallel.model_adapter import ModelAdapter
from meshwright.parallel.strategy import Strategy
from meshwright.parallel.tensor_parallel.boundaries import column_parallel, row_parallel
from meshwright.tensor.dist_tensor import DistTensor

Device = torch.device | str | int | None


def apply(model: nn.Module, strategy: Strategy, adapter: ModelAdapter, device: Device = None) -> None:
    """Shard the model's parameters and wrap its modules' forwards. All ranks of the strategy's mesh must call it.

    Tensors on the meta device get their memory on `device`. A wrapper that is added later runs outside an earlier one,
    so a call of the model meets them in the reverse of their order here.
    """
    device = _device_for_meta_tensors(model, device)
    adapter.check(model, strategy)
    _require_same_model(model, strategy)

    take_first_ranks_buffers(model, strategy.mesh)
    take_first_ranks_seed(strategy.mesh, [device if x.is_meta else x.device for x in _plain_parameters(model)])
    materialized = materialize(model, strategy, adapter, device)
    parameters = shard_parameters(model, strategy, materialized)

    _wrap_parallel_layers(model, strategy)
    for unit in strategy.units:
        if unit.recompute:
            wrap_method(model.get_submodule(unit.name), "forward", checkpointed)
    attach_units(model, strategy, parameters)
    adapter.prepare(model, strategy)
    names = [*(parameter.name for parameter in parameters), *dict(model.named_buffers())]
    if without_values := uninitialized_names(model, names):
        wrap_method(model, "forward", RequireValues(model, without_values))
    _wrap_entry_points(model, strategy, adapter)


def _wrap_parallel_layers(model: nn.Module, strategy: Strategy) -> None:
    """Make the tensor-parallel layers and the experts communicate."""
    for name, style in strategy.styles:
        module = model.get_submodule(name)
        match style:
            case "colwise":
                wrap_method(module, "forward", column_parallel)
            case "rowwise":
                wrap_method(module, "forward", partial(row_parallel, strategy.sequence_parallel))
            case "experts":
                meshes = strategy.expert_mesh or strategy.mesh, strategy.mesh
                wrap_method(module, "forward", partial(run_local_experts, module, *meshes))


def _wrap_entry_points(model: nn.Module, strategy: Strategy, adapter: ModelAdapter) -> None:
    """Make `forward` split its main input, unless each rank has its own batch, and make `generate` safe to call."""
    generate = getattr(model, "generate", None)
    generates = callable(generate) and not isinstance(generate, nn.Module)
    if strategy.input_layout is not None:
        names = [*adapter.main_input_names(model), *inspect.signature(model.forward).parameters]
        split_input = SplitInput(strategy.input_layout, names)
        wrap_method(model, "forward", split_input)
        if generates:
            wrap_method(model, "generate", partial(SplitInput.generate, split_input, model))
    elif generates:
        wrap_method(model, "generate", partial(generate_unevenly, model))


def _device_for_meta_tensors(model: nn.Module, device: Device) -> torch.device:
    """Return `device` if it is given, or else the device of the model's other tensors, or else the rank's."""
    real = [x.device for x in (*model.parameters(), *model.buffers()) if not x.is_meta]
    chosen = torch.device(device) if device is not None else real[0] if real else rank_device()
    if chosen.type == "meta" or (device is not None and any(found.type != chosen.type for found in real)):
        raise LayoutError(f"device={device!r} is where meta tensors get memory. Move the others there with model.to().")
    return chosen


def _require_same_model(model: nn.Module, strategy: Strategy) -> None:
    tensors = [(x.shape, x.dtype, x.requires_grad, x.device.type) for x in (*model.parameters(), *model.buffers())]
    subject = "the model's shapes, dtypes or frozen parameters, or the wrapper's options"
    require_same(digest([tensors, strategy]), strategy.mesh.ranks, subject, "All must build the same model.")


def _plain_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [x for x in model.parameters() if not isinstance(x, DistTensor)]
