"""Rules for reductions. Either each rank's result is a partial value, or the reduced dims must be whole."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from meshwright.tensor.dispatch.call import OpCall
from meshwright.tensor.dispatch.registry import rule_for
from meshwright.tensor.dispatch.signature import Signature, whole_in

aten = torch.ops.aten

_PARTIAL_REDUCTIONS = {
    **dict.fromkeys([aten.sum.default, aten.sum.dim_IntList, aten.nansum.default], "sum"),
    **dict.fromkeys([aten.amax.default, aten.max.default, aten.any.default, aten.any.dim], "max"),
    **dict.fromkeys([aten.amin.default, aten.min.default, aten.all.default, aten.all.dim], "min"),
    **dict.fromkeys([aten.count_nonzero.default, aten.count_nonzero.dim_IntList], "sum"),
}


def reduced_dims(dim: int | Sequence[int] | None, ndim: int) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(ndim))


@rule_for(*_PARTIAL_REDUCTIONS)
def _to_partial(call: OpCall) -> Signature:
    linear_in = (0,) if call.op.overloadpacket is aten.sum else ()
    inputs = [range(call.operands[0].ndim)]
    return replace(_over_whole_dims(call), inputs=inputs, linear_in=linear_in, reduction=_PARTIAL_REDUCTIONS[call.op])


@rule_for(
    aten.mean.default,
    aten.mean.dim,
    aten.max.dim,
    aten.min.dim,
    aten.argmax.default,
    aten.argmin.default,
    aten.aminmax.default,
    aten.logsumexp.default,
    aten.var.correction,
    aten.std.correction,
    aten.var_mean.correction,
    aten.std_mean.correction,
    aten.linalg_vector_norm.default,
    aten.prod.dim_int,
    aten.median.dim,
    aten.nanmedian.dim,
    aten.kthvalue.default,
    aten.mode.default,
)
def _over_whole_dims(call: OpCall) -> Signature:
    """For most of these, `statistics` has a cheaper way where a reduced dim is split."""
    ndim = call.operands[0].ndim
    kept = whole_in(reduced_dims(call["dim"], ndim), ndim)
    result = kept if len(call.shape) == ndim else [dim for dim in kept if dim is not None]
    return Signature([kept], [result] * len(call.outputs))


@rule_for(aten.histc.default)
def _histogram(call: OpCall) -> Signature | None:
    """Without given ends, the bins depend on all the values."""
    return None if call["min"] == call["max"] else Signature([range(call.operands[0].ndim)], [[None]])
