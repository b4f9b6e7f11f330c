"""Rules for operators that concatenate or stack tensors, or pad one."""

from collections.abc import Sequence
from typing import Any

import torch

from meshwright.base.torch_compat import Operator
from meshwright.placement.partition import Partition
from meshwright.placement.views import concatenated, padded
from meshwright.tensor.dispatch.call import OpCall, OpStrategy, splits
from meshwright.tensor.dispatch.registry import decomposition_for, rule_for
from meshwright.tensor.dispatch.signature import Signature
from meshwright.tensor.rules.views import with_dim

aten = torch.ops.aten


@rule_for(aten.stack.default)
def _stack(call: OpCall) -> Signature:
    larger, smaller = with_dim(len(call.shape), call["dim"])
    return Signature([smaller] * len(call.operands), [larger], linear_in=(0,))


@rule_for(aten.cat.default)
def _cat(call: OpCall) -> Signature | OpStrategy:
    ndim = len(call.shape)
    dim, (whole, _) = call["dim"] % ndim, with_dim(ndim, call["dim"])
    # torch skips a 1-d empty tensor whatever the others' shape. A key-value cache starts as one.
    joined = [x for x in call.operands if x.ndim == ndim]
    leader = max(joined, key=lambda x: x.shape[dim])
    if not (axes := leader.partitions[dim].axes):
        return Signature([whole if x.ndim == ndim else [None] for x in call.operands], [whole], linear_in=(0,))
    # Along a split dim each rank joins its own parts. Tensors that are split otherwise follow the longest.
    base = leader.layout.with_partials()
    partitions = [x.partitions[dim] if x.partitions[dim].axes == axes else Partition.chunks(axes) for x in joined]
    result = concatenated([(p, x.shape[dim]) for p, x in zip(partitions, joined, strict=True)], call.mesh)
    layouts = (base.with_partition(dim, partition) for partition in partitions)
    inputs = [next(layouts) if x.ndim == ndim else call.replicated for x in call.operands]
    return OpStrategy(inputs, [base.with_partition(dim, result)])


def padded_dims(amounts: Sequence[int], ndim: int) -> list[tuple[int, int, int]]:
    """Return each dim that torch's list of paddings names, last dim first, with the amounts before and after it."""
    return [(ndim - 1 - i, amounts[2 * i], amounts[2 * i + 1]) for i in range(len(amounts) // 2)]


@decomposition_for(aten.constant_pad_nd.default)
def _crop_by_slices(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Negative padding crops, and so does the gradient of positive padding. A slice does that without a message."""
    x, amounts, *value = args
    dims = padded_dims(amounts, x.ndim)
    if not any(splits(x, dim) and min(ends) < 0 for dim, *ends in dims):
        return NotImplemented
    op(torch.empty(x.shape, device="meta"), amounts)  # A wrong call fails as it would on one device.
    for dim, before, after in dims:
        x = aten.slice.Tensor(x, dim, max(-before, 0), x.shape[dim] + min(after, 0))
    return op(x, [max(amount, 0) for amount in amounts], *value, **kwargs)


@rule_for(aten.constant_pad_nd.default)
def _pad(call: OpCall) -> OpStrategy:
    """The ranks that hold a dim's two ends add its padding."""
    [x], op, mesh, shape = call.operands, call.op, call.mesh, call.shape
    dims = padded_dims(call["pad"], x.ndim)
    source = target = x.layout.with_partials()
    for dim, before, after in dims:
        if min(before, after) < 0 or not x.shape[dim]:
            source, target = source.with_partition(dim), target.with_partition(dim)
        else:
            window = range(before, before + x.shape[dim])
            target = target.with_partition(dim, padded(x.partitions[dim], shape[dim], window, mesh))

    def kernel(args: list[Any], kwargs: dict[str, Any], rank: int) -> torch.Tensor:
        region, local = source.region(x.shape, rank) or (), []
        for dim, before, after in dims:
            span, split = region[dim], source.partitions(x.ndim)[dim]
            first, last = (bool(span) and span[0].start == 0, bool(span) and span[-1].stop == x.shape[dim])
            local += [before * (first or not split), after * (last or not split)]
        if not args[0].numel():  # torch refuses to pad what stays empty.
            return args[0].new_full(target.local_shape(shape, rank), args[2] if len(args) > 2 else 0)
        return op(args[0], local, *args[2:], **kwargs)

    return OpStrategy([source], [target], kernel)
