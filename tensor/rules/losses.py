"""Rules for losses. Their means are over the whole tensor, however many elements or targets each rank has."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from meshwright.base.torch_compat import Operator, arguments
from meshwright.tensor.dispatch.call import Kernel, OpCall, OpStrategy, argument
from meshwright.tensor.dispatch.registry import decomposition_for, rule_for
from meshwright.tensor.dispatch.signature import Signature, aligned, read_signature
from meshwright.tensor.rules.indexing import local_positions
from meshwright.tensor.rules.statistics import widened

aten = torch.ops.aten

_NONE, _MEAN, _SUM = 0, 1, 2

_BY_CLASS = {
    aten.nll_loss_forward.default: ("n c", "n"),
    aten.nll_loss_backward.default: ("n c", "n"),
    aten.nll_loss2d_forward.default: ("n c h w", "n h w"),
    aten.nll_loss2d_backward.default: ("n c h w", "n h w"),
}


@rule_for(*_BY_CLASS)
def _nll_loss(call: OpCall) -> Signature | None:
    if call["self"].ndim == 1:
        return None
    scores, targets = _BY_CLASS[call.op]
    loss = targets if call["reduction"] == _NONE else ""
    forward = f"{scores}, {targets}, c -> {loss},"
    notation = forward if call["grad_output"] is None else f"{loss}, {scores}, {targets}, c, -> {scores}"
    return replace(read_signature(notation, call), kernel=_local_classes_kernel)


def _local_classes_kernel(call: OpCall, strategy: OpStrategy) -> Kernel | None:
    """Over a split vocabulary, a rank ignores the targets whose classes it does not hold."""
    op, mesh, first, shape = call.op, call.mesh, int(call["grad_output"] is not None), call["self"].shape
    classes = strategy.inputs[first].partitions(len(shape))[1]

    def kernel(args: list[Any], kwargs: dict[str, Any], rank: int) -> Any:
        ignored = args[first + 1] == args[first + 4]
        targets = args[first + 1].masked_fill(ignored, 0).long()
        args[first + 1] = local_positions(targets, classes.span(shape[1], mesh, rank), shape[1]).masked_fill(
            ignored, -1
        )
        args[first + 4] = -1
        return op(*args, **kwargs)

    return kernel if classes else None


@decomposition_for(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _mean_nll_loss(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    scores, targets, weight, reduction, ignore_index = args
    if reduction != _MEAN:
        return NotImplemented
    if scores.dtype.itemsize >= 4 or scores.ndim == 1:
        total, count = op(scores, targets, weight, _SUM, ignore_index)
        return aten.div.Tensor(total, count), count
    # In 16 bits, the sum and the count would be rounded on the way to the mean, and might overflow.
    total = op(scores, targets, weight, _NONE, ignore_index)[0].sum(dtype=torch.float32)
    counted = targets != ignore_index
    count = (counted if weight is None else weight[targets.long() * counted] * counted).sum(dtype=torch.float32)
    return (total / count).to(scores.dtype), (torch.zeros_like(total) + count).to(scores.dtype)


_NAMES = ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy")
_BACKWARDS = [getattr(aten, f"{name}_backward").default for name in _NAMES]
_BY_ELEMENT = [*_BACKWARDS, *(getattr(aten, name).default for name in (*_NAMES, "binary_cross_entropy_with_logits"))]


@rule_for(*_BY_ELEMENT)
def _unreduced(call: OpCall) -> Signature | None:
    if call["reduction"] == _MEAN:
        return None
    return Signature([aligned(operand.ndim) for operand in call.operands], [aligned(len(call.shape))])


@decomposition_for(*_BY_ELEMENT)
def _mean_of_elements(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    values = {parameter.name: argument(op, args, kwargs, parameter.name) for parameter in arguments(op)}
    if values["reduction"] != _MEAN:
        return NotImplemented
    if op not in _BACKWARDS:
        return op(*(values | {"reduction": _NONE}).values()).mean()
    # The sum's gradient may overflow in half precision where the mean's does not.
    wide = {name: widened(value) for name, value in values.items() if isinstance(value, torch.Tensor)}
    return (op(*(values | wide | {"reduction": _SUM}).values()) / values["self"].numel()).to(values["self"].dtype)
