"""Turns a model's parameters into DistTensors in their sharded layouts."""

import warnings
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.parallel.first_rank import from_first_rank
from meshwright.parallel.fsdp.param import ShardedParam
from meshwright.parallel.meta_init import is_uninitialized
from meshwright.parallel.strategy import Strategy
from meshwright.placement.layout import Layout
from meshwright.tensor.dist_tensor import DistTensor, local_of, wrap
from meshwright.tensor.redistribute import reshard
from meshwright.tensor.spec import spec_for


def shard_parameters(model: nn.Module, strategy: Strategy, materialized: dict[Tensor, Tensor]) -> list[ShardedParam]:
    """Replace each parameter of the strategy by its shard of the first rank's values.

    A parameter on the meta device takes its shard out of `materialized` instead.
    """
    slots = defaultdict(list)
    for module in model.modules():
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            slots[parameter].append((module, attribute))
    parameters, found = dict(model.named_parameters()), []
    for planned in strategy.parameters():
        parameter = parameters.pop(planned.name)
        value = materialized.pop(parameter, None)
        local = from_first_rank(parameter, planned.sharded) if value is None else local_of(value)
        if planned.compute_dtype and parameter.requires_grad:
            local = local.to(torch.promote_types(local.dtype, torch.float32))
        shard = wrap(local, spec_for(tuple(parameter.shape), None, planned.sharded, strategy.own_batches))
        shard._aliases.uninitialized = value is not None and is_uninitialized(value)
        found.append(ShardedParam(planned.name, slots.pop(parameter), planned.unsharded, planned.compute_dtype))
        found[-1].install(_swapped(parameter, shard))
    return found


def _swapped(parameter: Tensor, shard: DistTensor) -> Tensor:
    """Make `parameter` itself the shard if possible, so that an optimizer that already holds it goes on working."""
    layout, grad = shard.layout, None if parameter.is_meta else parameter.grad
    new: Any = nn.Parameter(shard, parameter.requires_grad)
    new._aliases.uninitialized = shard._aliases.uninitialized
    new.__dict__.update({name: value for name, value in parameter.__dict__.items() if name not in new.__dict__})
    try:
        torch.utils.swap_tensors(parameter, new)
        new = parameter
    except RuntimeError:
        warnings.warn(
            "A parameter is still referred to, as by the graph of an earlier forward, so a new one takes its place. "
            "Create the optimizer after wrapping the model.",
            stacklevel=5,
        )
    new.grad = None if grad is None else reshard(grad.detach().to(new.dtype), layout)
    if new.requires_grad:
        # A use outside its unit, as in a weight penalty, may give a gradient in any layout.
        new.register_hook(partial(_in_layout, layout=layout))
    return new


def _in_layout(grad: Tensor | None, layout: Layout) -> Tensor | None:
    if grad is None or (type(grad) is DistTensor and grad._spec.layout == layout):
        return None
    return reshard(grad, layout)
