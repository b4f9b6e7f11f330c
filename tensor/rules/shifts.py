"""Rules for flips, rolls and circular padding. Only the elements that come to lie in another rank's shard travel."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from meshwright.base import torch_compat
from meshwright.base.torch_compat import Operator
from meshwright.placement.views import flipped, padded
from meshwright.tensor.dispatch.call import OpCall, OpStrategy, argument, splits
from meshwright.tensor.dispatch.registry import decomposition_for, rule_for
from meshwright.tensor.dispatch.torch_function import torch_function_override
from meshwright.tensor.redistribute import reshard_for
from meshwright.tensor.rules.joins import padded_dims

aten = torch.ops.aten


@rule_for(aten.flip.default)
def _flip(call: OpCall) -> OpStrategy:
    """Each rank reverses its own shard, and the layout is mirrored."""
    [x], shape = call.operands, call.shape
    target = x.layout
    for dim, partition in x.layout.dims:
        if dim in call["dims"] or dim - x.ndim in call["dims"]:
            target = target.with_partition(dim, flipped(partition, shape[dim], call.mesh))
    return OpStrategy([x.layout], [target])


@decomposition_for(aten.roll.default)
def _roll(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Swap the dim's two parts where they are, and then restore the layout."""
    x, shifts, dims = args[0], args[1], argument(op, args, kwargs, "dims")
    if not (dims and splits(x, *dims) and x.numel()):
        return NotImplemented
    op(torch.empty(x.shape, device="meta"), shifts, dims)  # A wrong call fails as it would on one device.
    layout = x.layout.with_partials()
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = torch.cat([aten.slice.Tensor(x, dim, cut), aten.slice.Tensor(x, dim, 0, cut)], dim)
    return reshard_for(op, x, layout)


@torch_function_override(F.pad)
@torch_function_override(torch_compat.native_pad)
def _pad_circularly(input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    """torch would write the parts to a new tensor, which knows nothing of the input's layout."""
    if mode != "circular" or not splits(input) or not input.numel() or min(pad, default=0) < 0:
        return NotImplemented
    if torch_compat.in_function_transform() or torch_compat.in_forward_mode():
        return NotImplemented
    shape = F.pad(torch.empty(input.shape, device="meta"), pad, mode, value).shape
    x, layout = input, input.layout.with_partials()
    for dim, before, after in padded_dims(pad, input.ndim):
        size = input.shape[dim]
        partition = padded(layout.partitions(x.ndim)[dim], shape[dim], range(before, before + size), layout.mesh)
        x, layout = _wrapped_around(x, dim, before, after), layout.with_partition(dim, partition)
    return reshard_for("circular padding", x, layout)


def _wrapped_around(x: Tensor, dim: int, before: int, after: int) -> Tensor:
    """The gradients of a split's parts are joined where they are, while those of slices are each padded with zeros."""
    size = x.shape[dim]
    bounds = list(pairwise(sorted({0, after, size - before, size})))
    parts = list(zip(bounds, x.split([stop - start for start, stop in bounds], dim), strict=True))
    last = [part for (start, _), part in parts if start >= size - before]
    first = [part for (_, stop), part in parts if stop <= after]
    return torch.cat([*last, *(part for _, part in parts), *first], dim)
