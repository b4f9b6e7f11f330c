"""Rules for matrix products. `einsum`, `matmul` and `linear` arrive as these."""

from collections.abc import Sequence
from typing import Any

import torch

from meshwright.base.torch_compat import Operator
from meshwright.placement.layout import Layout
from meshwright.tensor.dispatch.call import OpCall, OpStrategy, splits
from meshwright.tensor.dispatch.registry import decomposition_for, find_rule, rule, rule_for
from meshwright.tensor.dispatch.signature import Signature
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.redistribute import reshard_for

aten = torch.ops.aten

rule(aten.mm.default, "m k, k n -> m n", linear_in=(0, 1))
rule(aten.mv.default, "m k, k -> m", linear_in=(0, 1))
rule(aten.dot.default, "k, k ->", linear_in=(0, 1))
rule(aten.addr.default, "m n, m, n -> m n")
# With k split, every rank would add the bias.
rule(aten.addmm.default, "m n, m _, _ n -> m n")
rule(aten.addmv.default, "m, m _, _ -> m")


@rule_for(aten.mm.dtype, aten.bmm.dtype, aten.addmm.dtype, aten.baddbmm.dtype)
def _with_out_dtype(call: OpCall) -> Signature | OpStrategy | None:
    """These are sharded like the usual overloads. Some of their meta kernels take `out_dtype` for another argument."""
    usual = call.op.overloadpacket.default
    call.declare_result(usual(*(x.float() for x in call.meta_operands)).shape, call["out_dtype"])
    usual_rule = find_rule(usual)
    return usual_rule(call) if usual_rule else None


_WITHOUT_BIAS = {aten.addmm.default: aten.mm, aten.addmv.default: aten.mv, aten.baddbmm.default: aten.bmm}
_WITHOUT_BIAS |= {aten.addmm.dtype: aten.mm, aten.baddbmm.dtype: aten.bmm}


@decomposition_for(*_WITHOUT_BIAS)
def _add_bias_once(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """In a row-parallel layer the product stays Partial, and the bias is added to only one of its partial values."""
    bias, left, right, *out_dtype = args
    if not splits(right, max(right.ndim - 2, 0)) or bias.dtype not in (left.dtype, *out_dtype):
        return NotImplemented
    beta, alpha = kwargs.get("beta", 1), kwargs.get("alpha", 1)
    if (beta not in (0, 1) or alpha != 1) and left.is_floating_point() and (*out_dtype, left.dtype)[0].itemsize < 4:
        # torch keeps both factors and both terms in float32, and rounds once. The terms may nearly cancel, as in Muon.
        if left.shape[-1] <= max(left.shape[-2], right.shape[-1] if right.ndim > 1 else 1):
            return NotImplemented  # Gathering an operand costs no more than reducing the result would.
        return op.overloadpacket.default(bias.float(), left.float(), right.float(), **kwargs).to(left.dtype)
    product = _WITHOUT_BIAS[op](left, right, *out_dtype)
    own = bias.layout if isinstance(bias, DistTensor) else Layout.of(product.layout.mesh)
    if (
        own.mesh == product.layout.mesh
        and {*dict(product.layout.partials)} <= {*own.replicated_axes}
        and not own.partials
    ):
        bias = reshard_for(op, bias, own.with_partials(product.layout.partials))
    bias = bias.expand(product.shape)
    product = product if alpha == 1 else product * alpha
    return aten.add.Tensor(product, bias, alpha=beta) if beta else product
