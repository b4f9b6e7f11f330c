"""Rules for operators that make a new tensor like another without reading it."""

import torch

from meshwright.placement.layout import Layout
from meshwright.placement.partition import WHOLE
from meshwright.tensor.dispatch.call import OpCall, OpStrategy
from meshwright.tensor.dispatch.propagate import sized
from meshwright.tensor.dispatch.registry import rule_for

aten = torch.ops.aten


@rule_for(aten.empty_like.default, aten.zeros_like.default, aten.ones_like.default, aten.full_like.default)
def _like(call: OpCall) -> OpStrategy:
    layout = call.operands[0].layout
    return OpStrategy([layout], [layout.with_partials()])


@rule_for(
    aten.new_empty.default,
    aten.new_zeros.default,
    aten.new_ones.default,
    aten.new_full.default,
    aten.new_empty_strided.default,
)
def _new(call: OpCall) -> OpStrategy:
    """If the result has as many dims, those that keep their size keep their sharding. Autograd makes zeros this way."""
    [x], shape = call.operands, call.shape
    dims = zip(x.partitions, x.shape, shape, strict=True) if x.ndim == len(shape) else ()
    layout = Layout.of(call.mesh, [partition if old == new else WHOLE for partition, old, new in dims])
    if call.op is not aten.new_empty_strided.default:
        return OpStrategy([x.layout], [layout], sized(1)(call, OpStrategy([x.layout], [layout])))
    return OpStrategy(
        [x.layout],
        [layout],
        lambda args, kwargs, rank: aten.new_empty(args[0], layout.local_shape(shape, rank), **kwargs),
    )
