"""Runs the operators on lists of tensors that optimizers use: the foreach and the fused ones."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from meshwright.base.torch_compat import Operator, arguments
from meshwright.comm.world import communicator
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import WHOLE
from meshwright.reshard.executor import execute
from meshwright.reshard.planner.search import plan_for
from meshwright.tensor.debug import ImplicitTag
from meshwright.tensor.dispatch.call import tensors_in
from meshwright.tensor.dispatch.registry import decomposition_for
from meshwright.tensor.dist_tensor import DistTensor, local_of, record_write, with_layout, wrap
from meshwright.tensor.redistribute import reshard_for
from meshwright.tensor.rules.pointwise import is_pointwise

_OPTIMIZERS = re.compile(r"_fused_(adam|adamw|adagrad|sgd)_")


def _is_elementwise(op: Operator) -> bool:
    """Return whether `op` is the foreach form of a pointwise operator, or a fused optimizer."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or op.name().endswith("out"):
        return False
    if not name.startswith("_foreach_"):
        return bool(_OPTIMIZERS.fullmatch(name))
    name = name.removeprefix("_foreach_").removesuffix("_")
    single = getattr(torch.ops.aten, name, None)
    # `max` has a pointwise overload, but its foreach form is the reduction.
    overloads = [getattr(single, overload) for overload in single.overloads()] if single and name != "max" else []
    return name == "zero" or any(map(is_pointwise, overloads))


@decomposition_for(_is_elementwise)
def _foreach(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run on the shards if each tensor is laid out like its partners in the other lists."""
    lists = [arg for arg in args if isinstance(arg, list) and arg and isinstance(arg[0], torch.Tensor)]
    singles = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)]
    # A plain 1-D tensor holds one factor per entry of the lists.
    if not all(_is_scalar(x) or not isinstance(x, DistTensor) for x in singles):
        return NotImplemented
    # Each write to a copied view must reach its base before the next view of that base is read.
    if len(lists[0]) > 1 and op.overloadpacket.__name__.startswith("_foreach_") and _writes_to_copies(op, lists[0]):
        return _one_at_a_time(op, args, kwargs)
    fused = op.name().startswith("aten::_fused")
    if not all(_aligned(*row, broadcasts=not fused) for row in zip(*lists, strict=True)):
        return _realigned(op, args, kwargs, lists, broadcasts=not fused)

    # For offloaded gradients, GradScaler copies its scale and its flag to the host, and does not wait for the copies.
    if op.name().startswith(("aten::_fused", "aten::_amp")) and any(
        type(x) is torch.Tensor and x.is_cpu and x.is_pinned() for x in singles
    ):
        torch.accelerator.synchronize()

    # Fused kernels walk raw memory, but the shards of tensors with equal global strides need not have equal ones.
    copies: dict[int, torch.Tensor] = {}

    def local(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(local, value))
        shard = local_of(value)
        if fused and isinstance(value, DistTensor) and not shard.is_contiguous():
            return copies.setdefault(id(value), shard.contiguous())
        return shard

    result = op(*map(local, args), **{name: local(value) for name, value in kwargs.items()})
    for parameter, value in zip(arguments(op), args, strict=False):
        for tensor in tensors_in(value) if parameter.written else ():
            if isinstance(tensor, DistTensor):
                if id(tensor) in copies:
                    tensor._local.copy_(copies[id(tensor)])
                record_write(tensor, op)
    if result is None:
        return None
    pairs = zip(lists[0], result, strict=True)
    return [wrap(out, with_layout(x._spec, x.layout)) if isinstance(x, DistTensor) else out for x, out in pairs]


@decomposition_for(torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default)
def _unscale(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Unscale gradients for `GradScaler`. Each rank checks its shards, and all learn if any found an inf or NaN."""
    grads, found_inf, _ = args
    meshes = {x.layout.mesh for x in (*grads, found_inf) if isinstance(x, DistTensor)}
    ranks = sorted({rank for mesh in meshes for rank in mesh.ranks})
    if communicator().rank not in ranks or _foreach(op, args, kwargs) is NotImplemented:
        return NotImplemented
    flag, everywhere = local_of(found_inf), Layout.of(Mesh({"all": len(ranks)}, ranks))
    plan = plan_for(tuple(flag.shape), everywhere.with_partials([("all", "max")]), everywhere, flag.dtype)
    flag.copy_(execute([plan], [flag], tag=ImplicitTag(op))[0])
    return None


def _writes_to_copies(op: Operator, targets: list[Any]) -> bool:
    return arguments(op)[0].written and any(type(x) is DistTensor and x._aliases.copied_view for x in targets)


def _one_at_a_time(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    for i in range(len(args[0])):
        per_entry = (isinstance(arg, list) or (isinstance(arg, torch.Tensor) and arg.ndim == 1) for arg in args)
        op(*(arg[i : i + 1] if cut else arg for arg, cut in zip(args, per_entry, strict=True)), **kwargs)


def _realigned(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any], lists: list[list[Any]], *, broadcasts: bool
) -> Any:
    """Run on copies that are laid out like the first list. Gradients that are still Partial need this, for example."""
    for first, *others in zip(*lists, strict=True):
        meshes = {x.layout.mesh for x in (first, *others) if isinstance(x, DistTensor)}
        if meshes and not (isinstance(first, DistTensor) and len(meshes) == 1):
            return NotImplemented
        if meshes and not all(_is_scalar(x) or _layout_beside(first, x, broadcasts) for x in others):
            return NotImplemented

    # A tensor that is listed twice has one copy, which gets both updates.
    copies: dict[tuple[int, Layout | None], torch.Tensor] = {}

    def aligned(tensors: list[Any]) -> list[Any]:
        keys = [
            (id(x), _layout_beside(first, x, broadcasts) if isinstance(first, DistTensor) else None)
            for x, first in zip(tensors, lists[0], strict=True)
        ]
        for x, key in zip(tensors, keys, strict=True):
            if key not in copies:
                copies[key] = x if key[1] is None or _is_scalar(x) else reshard_for(op, x, key[1])
        return [copies[key] for key in keys]

    moved = [aligned(arg) if any(arg is tensors for tensors in lists) else arg for arg in args]
    result = _foreach(op, moved, kwargs)
    for parameter, given, used in zip(arguments(op), args, moved, strict=False):
        for x, copy in zip(given, used, strict=True) if parameter.written and isinstance(given, list) else ():
            if x is not copy:
                x.copy_(copy)
                torch.autograd.graph.increment_version(x)
    return result


def _aligned(first: torch.Tensor, *others: torch.Tensor, broadcasts: bool) -> bool:
    if not isinstance(first, DistTensor):
        return not any(isinstance(other, DistTensor) for other in others)
    shape, layout = first._spec.shape, first._spec.layout
    return not layout.partials and all(
        (isinstance(other, DistTensor) and (other._spec.shape, other._spec.layout) == (shape, layout))
        or _is_scalar(other)
        or (isinstance(other, DistTensor) and other._spec.layout == _layout_beside(first, other, broadcasts))
        for other in others
    )


def _layout_beside(first: DistTensor, other: torch.Tensor, broadcasts: bool) -> Layout | None:
    """Return the layout in which the shards of `other` fit those of `first`, or None if its shape does not."""
    layout, added = first.layout.with_partials(), first.ndim - other.ndim
    if other.shape == first.shape:
        return layout
    if not broadcasts or added < 0 or not other.ndim:
        return None
    dims = list(zip(other.shape, first.shape[added:], layout.partitions(first.ndim)[added:], strict=True))
    if any(size not in (1, wanted) for size, wanted, _ in dims):
        return None
    return Layout.of(layout.mesh, [partition if size == wanted else WHOLE for size, wanted, partition in dims])


def _is_scalar(x: torch.Tensor) -> bool:
    """Return whether `x` is a 0-d tensor whose whole value this rank holds."""
    if isinstance(x, DistTensor):
        return not x._spec.shape and not x.layout.partials and communicator().rank in x.layout.mesh
    return x.ndim == 0
