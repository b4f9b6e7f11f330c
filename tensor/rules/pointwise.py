"""The rule for operators that work element by element."""

from collections.abc import Sequence
from typing import Any

import torch

from meshwright.base.torch_compat import Operator, is_composite, returns_only_tensors
from meshwright.tensor.dispatch.call import OpCall
from meshwright.tensor.dispatch.registry import decomposition_for, rule_for
from meshwright.tensor.dispatch.signature import LinearIn, Signature, aligned

aten = torch.ops.aten

_LINEAR: dict[Operator, LinearIn] = {
    **dict.fromkeys([aten.add.Tensor, aten.add_.Tensor, aten.sub.Tensor, aten.sub_.Tensor], ((0, 1),)),
    **dict.fromkeys([aten.mul.Tensor, aten.mul_.Tensor], (0, 1)),
    **dict.fromkeys([aten.mul.Scalar, aten.mul_.Scalar, aten.neg.default, aten.neg_.default], (0,)),
    **dict.fromkeys([aten.div.Tensor, aten.div_.Tensor, aten.div.Scalar, aten.div_.Scalar], (0,)),
    **dict.fromkeys([aten.clone.default, aten._to_copy.default, aten.zero_.default], (0,)),
    aten.native_dropout_backward.default: (0,),
    aten.copy_.default: ((0, 1),),
}

# These work element by element too, but lack torch's tag for that. Their in-place forms are included.
_UNTAGGED = """
    _conj_physical _prelu_kernel _prelu_kernel_backward celu complex conj_physical copy elu elu_backward fill
    floor_divide gelu hardshrink hardshrink_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward
    hardtanh hardtanh_backward heaviside leaky_relu leaky_relu_backward masked_fill mish mish_backward
    native_dropout_backward polar rsub softplus softplus_backward softshrink softshrink_backward threshold
""".split()  # noqa: SIM905


def is_pointwise(op: Operator) -> bool:
    tagged = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    # `equal` carries the tag too, but gives one bool for the whole tensor.
    listed = op.namespace == "aten" and op.overloadpacket.__name__.removesuffix("_") in _UNTAGGED
    return (tagged or listed) and returns_only_tensors(op) and not is_composite(op)


# These two count as composite, but each device has a kernel for them, which rounds once and not at every step.
@rule_for(is_pointwise, *_LINEAR, aten.silu_backward.default, aten.mish_backward.default)
def _pointwise(call: OpCall) -> Signature | None:
    shapes = [operand.shape for operand in call.operands if not operand.written or operand.slot == 0]
    # A target of another shape is resized or refused, which the fallback leaves to torch.
    if any(operand.written and operand.shape != torch.broadcast_shapes(*shapes) for operand in call.operands):
        return None
    inputs = [aligned(operand.ndim) for operand in call.operands]
    return Signature(inputs, [aligned(len(call.shape))] * len(call.outputs), _LINEAR.get(call.op, ()))


@decomposition_for(aten.log_sigmoid_forward.default)
def _log_sigmoid(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The second result is scratch memory for torch's own backward, in a shape that depends on the device."""
    return -aten.softplus(-args[0], 1, _EXACT_SOFTPLUS), torch.empty(0, dtype=args[0].dtype, device=args[0].device)


@decomposition_for(aten.log_sigmoid_backward.default)
def _log_sigmoid_backward(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return aten.softplus_backward(args[0], -args[1], 1, _EXACT_SOFTPLUS)


_EXACT_SOFTPLUS = 40
"""Above this, softplus is its input in float64 too."""
