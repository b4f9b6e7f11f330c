"""Operators that make a new tensor like another without reading it."""

import torch

from meshwright.tensor.call import Call, Strategy
from meshwright.tensor.propagate import sized_kernel
from meshwright.tensor.registry import rule_for

aten = torch.ops.aten


@rule_for(aten.empty_like.default, aten.zeros_like.default, aten.ones_like.default, aten.full_like.default)
def _like(call: Call) -> Strategy:
    layout = call.operands[0].layout
    return Strategy([layout], [layout.with_pending()])


@rule_for(
    aten.new_empty.default,
    aten.new_zeros.default,
    aten.new_ones.default,
    aten.new_full.default,
    aten.new_empty_strided.default,
)
def _new(call: Call) -> Strategy:
    """A tensor of the same shape is laid out alike, as autograd needs for gradients. Any other is replicated."""
    [x] = call.operands
    layout, shape = x.layout.with_pending() if call.shape == x.shape else call.replicated, call.shape
    if call.op is not aten.new_empty_strided.default:
        return Strategy([x.layout], [layout], sized_kernel(call, layout, 1))
    return Strategy(
        [x.layout],
        [layout],
        lambda args, kwargs, rank: aten.new_empty(args[0], layout.local_shape(shape, rank), **kwargs),
    )
