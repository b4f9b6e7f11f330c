"""Matrix products, embeddings, normalisation and the loss."""

from collections.abc import Sequence
from typing import Any

import torch

from meshwright.tensor.call import Call
from meshwright.tensor.registry import handler_for, rule, rule_for
from meshwright.tensor.signature import Labels, Signature, read_signature
from meshwright.tensor.torch_private import Operator

aten = torch.ops.aten

rule(aten.mm.default, "m k, k n -> m n", linear_in=(0, 1))
rule(aten.bmm.default, "b m k, b k n -> b m n", linear_in=(0, 1))
rule(aten.mv.default, "m k, k -> m", linear_in=(0, 1))
rule(aten.dot.default, "k, k ->", linear_in=(0, 1))
# With k split, every rank would add the bias.
rule(aten.addmm.default, "m n, m _, _ n -> m n")
rule(aten.baddbmm.default, "b m n, b m _, b _ n -> b m n")
rule(aten.tril.default, "... _ _ -> ... _ _", linear_in=(0,))
rule(aten.triu.default, "... _ _ -> ... _ _", linear_in=(0,))
rule(aten.embedding.default, "_ h, ... -> ... h", linear_in=(0,))


@rule_for(aten.embedding_dense_backward.default)
def _embedding_backward(call: Call) -> Signature | None:
    # Scaling by frequency needs every rank's indices.
    return None if call["scale_grad_by_freq"] else read_signature("... h, ... -> _ h", call, linear_in=(0,))


@rule_for(
    aten.native_layer_norm.default,
    aten.native_layer_norm_backward.default,
    aten._fused_rms_norm.default,
    aten._fused_rms_norm_backward.default,
)
def _normalisation(call: Call) -> Signature:
    """Tensors with leading dims go row by row. The weight and bias have none, so their gradients sum over them."""
    inner = len(call["normalized_shape"])

    def labels(ndim: int) -> Labels:
        return [*range(ndim - inner), *[None] * inner]

    outputs = [() if out is None else labels(out.ndim) for out in call.outputs]
    return Signature([labels(operand.ndim) for operand in call.operands], outputs)


_NONE, _MEAN, _SUM = 0, 1, 2
_LOSSES = {
    aten.nll_loss_forward.default: ("n _", "n"),
    aten.nll_loss_backward.default: ("n _", "n"),
    aten.nll_loss2d_forward.default: ("n _ h w", "n h w"),
    aten.nll_loss2d_backward.default: ("n _ h w", "n h w"),
}


@rule_for(*_LOSSES)
def _nll_loss(call: Call) -> Signature | None:
    if call["self"].ndim == 1:
        return None
    scores, targets = _LOSSES[call.op]
    loss = targets if call["reduction"] == _NONE else ""
    if call["grad_output"] is None:
        return read_signature(f"{scores}, {targets}, _ -> {loss},", call)
    return read_signature(f"{loss}, {scores}, {targets}, _, -> {scores}", call)


@handler_for(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _mean_nll_loss(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The mean is over all ranks' targets that are not ignored, however many each rank has."""
    scores, targets, weight, reduction, ignore_index = args
    if reduction != _MEAN:
        return NotImplemented
    total, count = op(scores, targets, weight, _SUM, ignore_index)
    return aten.div.Tensor(total, count), count
