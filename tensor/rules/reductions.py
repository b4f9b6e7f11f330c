"""Operators that reduce dims."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from meshwright.placement.layout import Layout
from meshwright.reshard.executor import execute
from meshwright.reshard.planner import plan_for
from meshwright.reshard.world import communicator
from meshwright.tensor.call import Call, argument
from meshwright.tensor.dist_tensor import DistTensor, piece_of, wrap
from meshwright.tensor.functions import composite
from meshwright.tensor.registry import handler_for, rule_for
from meshwright.tensor.signature import Signature
from meshwright.tensor.spec import spec_for
from meshwright.tensor.torch_private import Operator

aten = torch.ops.aten


def _reduced_dims(dim: int | Sequence[int] | None, ndim: int) -> set[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(ndim)
    return {dim % ndim for dim in dims} if ndim else set()


def _signature(call: Call, *, splits: bool) -> Signature:
    """`splits` says whether the reduced dims may stay split, leaving a pending reduction."""
    ndim = call.operands[0].ndim
    dims = _reduced_dims(call["dim"], ndim)
    kept = [None if dim in dims else dim for dim in range(ndim)]
    result = kept if len(call.shape) == ndim else [dim for dim in kept if dim is not None]
    return Signature([range(ndim) if splits else kept], [result] * len(call.outputs))


@rule_for(aten.sum.default, aten.sum.dim_IntList)
def _sum(call: Call) -> Signature:
    return replace(_signature(call, splits=True), linear_in=(0,))


@rule_for(aten.any.default, aten.any.dim, aten.all.default, aten.all.dim)
def _any_or_all(call: Call) -> Signature:
    return replace(_signature(call, splits=True), reduction="max" if call.op.overloadpacket is aten.any else "min")


@rule_for(
    aten.mean.default,
    aten.mean.dim,
    aten.amax.default,
    aten.amin.default,
    aten.max.dim,
    aten.min.dim,
    aten.argmax.default,
    aten.argmin.default,
    aten.logsumexp.default,
    aten.var.correction,
    aten.linalg_vector_norm.default,
)
def _over_whole_dims(call: Call) -> Signature:
    return _signature(call, splits=False)


@handler_for(aten.mean.default, aten.mean.dim)
def _mean(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Over a split dim, the sum divided by the global count: a mean of the ranks' means is wrong for uneven pieces."""
    x, dim, keepdim, dtype = (argument(op, args, kwargs, name) for name in ("self", "dim", "keepdim", "dtype"))
    shape, dtype = x._spec.shape, dtype or x._piece.dtype
    dims = _reduced_dims(dim, len(shape))
    if dims.isdisjoint(dict(x.layout.dims)) or not (dtype.is_floating_point or dtype.is_complex):
        return NotImplemented
    total = aten.sum.dim_IntList(x, dim, bool(keepdim), dtype=torch.promote_types(dtype, torch.float32))
    mean = aten.div.Scalar(total, math.prod(shape[dim] for dim in dims))
    return mean if mean.dtype == dtype else aten._to_copy.default(mean, dtype=dtype)


@handler_for(aten.linalg_vector_norm.default)
def _norm(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if argument(op, args, kwargs, "dim") or argument(op, args, kwargs, "keepdim"):
        return NotImplemented
    found = _norms(op, [args[:1], *args[1:2]], kwargs)
    return found if found is NotImplemented else found[0]


@composite(torch.norm)
@composite(torch.Tensor.norm)
def _older_norm(
    input: torch.Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, **options: Any
) -> torch.Tensor:
    """torch reads `input.layout` here, and would take a DistTensor for a sparse tensor."""
    if p == "nuc":
        return torch.linalg.matrix_norm(input, p, (-2, -1) if dim is None else dim, keepdim, **options)
    return torch.linalg.vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, **options)


@handler_for(aten._foreach_norm.Scalar)
def _norms(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The norm of each whole tensor, in one round of messages. Gradient clipping runs this."""
    tensors, order, dtype = args[0], argument(op, args, kwargs, "ord"), argument(op, args, kwargs, "dtype")
    rank = communicator().rank
    if order <= 0 or not all(
        isinstance(x, DistTensor) and x.is_floating_point() and not x.layout.pending and rank in x.layout.mesh
        for x in tensors
    ):
        return NotImplemented
    power, reduction = (1, "max") if order == math.inf else (order, "sum")
    terms, plans = [], []
    for x in tensors:
        piece, mesh = piece_of(x), x.layout.mesh
        wide = torch.promote_types(dtype or piece.dtype, torch.float32)
        norm = torch.linalg.vector_norm(piece, order, dtype=wide) if piece.numel() else piece.new_zeros((), dtype=wide)
        terms.append(norm**power)
        pending = Layout.of(mesh, (), [(axis, reduction) for axis in x.layout.split_axes])
        plans.append(plan_for((), pending, Layout.of(mesh), wide))
    return [
        wrap((total ** (1 / power)).to(dtype or x.dtype), spec_for((), None, plan.dst, x._spec.guarded))
        for x, plan, total in zip(tensors, plans, execute(plans, terms, purpose=str(op)), strict=True)
    ]
