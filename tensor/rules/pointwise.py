"""Operators that work element by element, or along one dim."""

import torch

from meshwright.tensor.call import Call
from meshwright.tensor.registry import rule_for
from meshwright.tensor.signature import Linear, Signature, aligned
from meshwright.tensor.torch_private import Operator, is_composite, returns_only_tensors

aten = torch.ops.aten

_LINEAR: dict[Operator, Linear] = {
    **dict.fromkeys([aten.add.Tensor, aten.add_.Tensor, aten.sub.Tensor, aten.sub_.Tensor], ((0, 1),)),
    **dict.fromkeys([aten.mul.Tensor, aten.mul_.Tensor], (0, 1)),
    **dict.fromkeys([aten.mul.Scalar, aten.mul_.Scalar, aten.neg.default, aten.neg_.default], (0,)),
    **dict.fromkeys([aten.div.Tensor, aten.div_.Tensor, aten.div.Scalar, aten.div_.Scalar], (0,)),
    **dict.fromkeys([aten.clone.default, aten._to_copy.default, aten.zero_.default], (0,)),
    aten.copy_.default: ((0, 1),),
}

_UNTAGGED = {aten.fill_, aten.masked_fill, aten.masked_fill_, aten.floor_divide, aten.leaky_relu_backward}


def _is_pointwise(op: Operator) -> bool:
    tagged = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    # `equal` carries the tag too, but gives one bool for the whole tensor.
    return (tagged or op.overloadpacket in _UNTAGGED) and returns_only_tensors(op) and not is_composite(op)


@rule_for(_is_pointwise, *_LINEAR)
def _pointwise(call: Call) -> Signature | None:
    shapes = [operand.shape for operand in call.operands]
    if any(operand.written and operand.shape != torch.broadcast_shapes(*shapes) for operand in call.operands):
        return None
    inputs = [aligned(operand.ndim) for operand in call.operands]
    return Signature(inputs, [aligned(len(call.shape))] * len(call.outputs), _LINEAR.get(call.op, ()))


@rule_for(
    aten._softmax.default,
    aten._safe_softmax.default,
    aten._log_softmax.default,
    aten._softmax_backward_data.default,
    aten._log_softmax_backward_data.default,
    aten.cumsum.default,
)
def along_dim(call: Call, linear_in: Linear = ()) -> Signature:
    """All operands and results have the same dims, and each rank needs the one named `dim` whole."""
    labels = [None if dim == call.dim() else dim for dim in range(call.operands[0].ndim)]
    return Signature([labels] * len(call.operands), [labels] * len(call.outputs), linear_in)
