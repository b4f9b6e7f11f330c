"""Converts between plain tensors and DistTensors. Every conversion is differentiable to any order."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from meshwright.base.errors import LayoutError, UnsupportedError
from meshwright.base.integers import integer
from meshwright.comm.agreement import all_values
from meshwright.comm.world import check_mesh, communicator
from meshwright.placement.layout import Layout, Partials, Shape, check_layout, check_shape
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Partition, partition_of_sizes
from meshwright.placement.region import length
from meshwright.reshard.executor import execute
from meshwright.reshard.planner.search import plan_for
from meshwright.tensor.aliasing import AliasSet, PlainOperandAliases
from meshwright.tensor.dist_tensor import DistTensor, local_of, with_layout, wrap
from meshwright.tensor.redistribute import Distribute, check_derivatives, check_plain, copy_in
from meshwright.tensor.spec import Spec, spec_for


def distribute(tensor: torch.Tensor | None, layout: Layout, src: int | None = None) -> DistTensor:
    """Shard a copy of a whole tensor over a mesh. Each rank's `tensor` gets the whole gradient.

    Args:
        tensor: The whole tensor. Without `src`, every rank passes the same values, and nothing is sent.
        layout: The layout of the result.
        src: The rank whose tensor is sent out. The other ranks may then pass None.

    Example:
        >>> def program():
        ...     whole = torch.arange(4) if mw.rank() == 0 else None
        ...     return mw.distribute(whole, mw.Layout(mw.Mesh({"dp": 2}), "dp"), src=0).to_local()
        >>> mw.simulate(program, 2)
        [tensor([0, 1]), tensor([2, 3])]
    """
    _check_target(layout)
    check_derivatives("distribute", *([tensor] if isinstance(tensor, torch.Tensor) else []))
    if src is None:
        whole = check_plain(tensor, "distribute")
        return Distribute.apply(whole, Layout.of(layout.mesh), layout)
    origin = Layout.of(Mesh({"src": 1}, [integer(src, "src", 0)]))
    check_mesh(origin.mesh)
    return Distribute.apply(_like_source(tensor, src, layout.mesh), origin, layout)


def from_local(local: torch.Tensor, layout: Layout, shape: Sequence[int] | None = None) -> DistTensor:
    """Join the ranks' local shards into a DistTensor, which shares their memory.

    Args:
        local: This rank's local shard. Under a Partial layout it is this rank's partial value.
        layout: How the shards form the whole tensor.
        shape: The global shape. Without it the ranks exchange their sizes, and uneven sizes are kept.

    Example:
        >>> def program():
        ...     x = mw.from_local(torch.ones([1, 4][mw.rank()]), mw.Layout(mw.Mesh({"dp": 2}), "dp"))
        ...     return tuple(x.shape), str(x.layout)
        >>> mw.simulate(program, 2)[0]
        ((5,), 'dp[1, 4]')
    """
    _check_target(layout)
    check_derivatives("from_local", check_plain(local, "from_local"))
    rank = communicator().rank
    if shape is None:
        shape, layout = _infer_shape(local, layout, rank)
    spec = spec_for(check_shape(shape), None, layout, False)
    if local.shape != spec.local_shape(rank) and (rank in layout.mesh or local.numel()):
        raise LayoutError(
            f'from_local: under "{layout}", rank {rank} holds {spec.local_shape(rank)} of a tensor of shape '
            f"{spec.shape}, but its local shard has shape {tuple(local.shape)}."
        )
    return _FromLocal.apply(local, spec)


def lift(tensor: torch.Tensor, replicated: Layout) -> DistTensor:
    """Wrap a plain operand as a replicated DistTensor, without a copy, so that its gradient comes back plain."""
    check_derivatives("An operator on a plain tensor that requires grad", tensor)
    lifted = _FromLocal.apply(tensor, spec_for(tuple(tensor.shape), None, replicated, False))
    lifted._aliases = PlainOperandAliases(lifted._local)
    return lifted


def to_local(tensor: DistTensor, grad_layout: Layout | None = None, own: bool = False) -> torch.Tensor:
    """Implement `DistTensor.to_local`. With `own`, nothing else refers to `tensor`, so the result may be written to."""
    check_derivatives("to_local", tensor)
    if grad_layout is not None:
        check_layout(grad_layout, "grad_layout")
        grad_layout = grad_layout.bind(tensor._spec.shape)
        if grad_layout.with_partials() != tensor.layout.with_partials():
            raise LayoutError(f"grad_layout is {grad_layout!r}, but must split the dims as {tensor.layout!r} does.")
    elif tensor._spec.own_batches and not tensor.layout.partials:
        # Under fully_shard, what each rank does with a plain tensor is its own, and gradients are averaged.
        grad_layout = tensor.layout.with_partials((axis, "avg") for axis in tensor.layout.replicated_axes)
    return _ToLocal.apply(tensor, grad_layout, own)


def full(tensor: DistTensor, grad_layout: Layout | None = None) -> torch.Tensor:
    """Implement `DistTensor.full`."""
    return to_local(copy_in(tensor, Layout.of(tensor.layout.mesh)), grad_layout, own=True)


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, spec: Spec) -> DistTensor:
        ctx.layout, ctx.shape = spec.layout, local.shape
        shape = spec.local_shape(communicator().rank)
        if _has_partial_max_or_min(spec.layout):
            ctx.save_for_backward(local)
        shard = local.detach().resolve_conj().resolve_neg() if local.shape == shape else local.new_empty(shape)
        aliases = AliasSet()
        aliases.from_local_shard = shard
        aliases.add_plain_alias(shard)
        return wrap(shard, spec, aliases)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        # Every partial value gets this gradient and uses it separately, so in a second derivative the uses add up.
        summed = ctx.layout.with_partials((axis, "sum") for axis, _ in ctx.layout.partials)
        local = to_local(copy_in(grad, ctx.layout.with_partials()), summed, own=True)
        if communicator().rank not in ctx.layout.mesh:
            return local.new_zeros(ctx.shape), None
        if _has_partial_max_or_min(ctx.layout):
            return local * _share_of_max_or_min(ctx.saved_tensors[0].detach(), ctx.layout, tuple(grad.shape)), None
        count = averaged_count(ctx.layout)
        return local if count == 1 else local / count, None


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DistTensor, grad_layout: Layout | None, own: bool) -> torch.Tensor:
        ctx.spec, ctx.grad_layout = tensor._spec, grad_layout
        shard = local_of(tensor)
        tensor._aliases.add_plain_alias(shard)
        # Autograd refuses writes to a view made here, which would change `tensor` behind its back.
        return shard.detach() if own else shard.view_as(shard)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        spec, layout = ctx.spec, ctx.grad_layout
        grad = full(grad) if isinstance(grad, DistTensor) else grad.clone()  # For the reason in `copy_in`.
        if layout is None:
            layout = spec.layout.with_partials()
            count = averaged_count(spec.layout)
            grad = grad if count == 1 else grad * count
        # The partial values' gradients are equal and count once. For a second derivative, that is their average.
        equal = [axis for axis, _ in spec.layout.partials if axis in layout.replicated_axes]
        whole = _FromLocal.apply(grad, spec_for(spec.shape, None, averaged(layout, equal), False))
        return known_equal(whole, layout.partials), None, None


class _KnownEqual(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DistTensor, left: Partials) -> DistTensor:
        return wrap(local_of(tensor), with_layout(tensor._spec, tensor.layout.with_partials(left)))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        return grad, None


def averaged(layout: Layout, axes: Sequence[str]) -> Layout:
    """Return `layout` with Partial("avg") on these axes too."""
    return layout.with_partials([*layout.partials, *((axis, "avg") for axis in axes)])


def known_equal(tensor: DistTensor, left: Partials) -> DistTensor:
    """Drop each Partial("avg") that is not in `left`, without a message. The caller knows its values to be equal."""
    return tensor if tensor.layout.partials == left else _KnownEqual.apply(tensor, left)


def averaged_count(layout: Layout) -> int:
    """Return the number of partial values that a layout averages. Each gets the tensor's gradient divided by it."""
    if _has_partial_max_or_min(layout):
        raise UnsupportedError(f'The partial values of "{layout}" give no gradient for the tensor. Reshard it first.')
    return layout.mesh.count(axis for axis, op in layout.partials if op == "avg")


def _has_partial_max_or_min(layout: Layout) -> bool:
    return any(op in ("max", "min") for _, op in layout.partials)


def _share_of_max_or_min(partial_value: torch.Tensor, layout: Layout, shape: Shape) -> torch.Tensor:
    """Return this rank's share of each element's gradient. As in `torch.amax`, ranks that tie share it evenly."""
    reduced, summed = layout.with_partials(), layout.with_partials((axis, "sum") for axis, _ in layout.partials)
    [extreme] = execute([plan_for(shape, layout, reduced, partial_value.dtype)], [partial_value])
    wins = (partial_value == extreme).int()
    [winners] = execute([plan_for(shape, summed, reduced, wins.dtype)], [wins])
    return wins.to(partial_value.dtype) / winners


def _check_target(layout: Layout) -> None:
    check_layout(layout, "layout")
    check_mesh(layout.mesh)


def _like_source(tensor: torch.Tensor | None, src: int, mesh: Mesh) -> torch.Tensor:
    """Return this rank's tensor if it has the shape, dtype and `requires_grad` of the one on rank `src`.

    Otherwise return a placeholder that has those, and one element of memory.
    """
    rank, ranks = communicator().rank, sorted({src, *mesh.ranks})
    if rank not in ranks:
        return check_plain(tensor, f"distribute, on rank {rank} outside the mesh,")
    record = None
    if tensor is not None:
        record = [check_plain(tensor, "distribute").shape, str(tensor.dtype), tensor.requires_grad, tensor.device.type]
    if (source := all_values(record, ranks, "distribute")[src]) is None:
        raise LayoutError(f"distribute: rank {src} is src, but passed None.")
    shape, dtype_name, requires_grad, device = source
    dtype = getattr(torch, dtype_name.removeprefix("torch."))
    if tensor is not None and (list(tensor.shape), tensor.dtype, tensor.requires_grad) == (shape, dtype, requires_grad):
        return tensor
    return torch.empty((), dtype=dtype, device=device, requires_grad=requires_grad).expand(shape)


def _infer_shape(local: torch.Tensor, layout: Layout, rank: int) -> tuple[Shape, Layout]:
    """Exchange the shards' shapes, and return the global shape and a layout that keeps their sizes.

    Any error is raised on all ranks.
    """
    mesh = layout.mesh
    if rank not in mesh:
        raise LayoutError(f"from_local: rank {rank} is outside {mesh}, so it must be given the shape.")
    records = all_values([local.shape, str(local.dtype)], mesh.ranks, "from_local").values()
    return joined_shape(tuple((tuple(shape), dtype) for shape, dtype in records), layout)


@lru_cache(maxsize=256)
def joined_shape(shards: tuple[tuple[Shape, str], ...], layout: Layout) -> tuple[Shape, Layout]:
    """Return what `_infer_shape` does, given the shape and dtype of each rank's shard in the mesh's order."""
    mesh, ndim = layout.mesh, len(shards[0][0])
    records = dict(zip(mesh.ranks, shards, strict=True))
    shapes = {peer: shape for peer, (shape, _) in records.items()}
    mismatch = LayoutError(
        f'from_local: these shards do not form one tensor under "{layout}": '
        + ", ".join(f"rank {peer} has {shapes[peer]} {dtype}" for peer, (_, dtype) in records.items())
    )
    if len({(len(shape), dtype) for shape, dtype in records.values()}) > 1:
        raise mismatch
    layout = layout.resolve(ndim)
    shape = []
    for dim, partition in enumerate(layout.partitions(ndim)):
        sizes = [shapes[peer][dim] for peer in mesh.group(partition.axes, mesh.ranks[0])]
        shape.append(sum(sizes))
        is_shard = partition == Partition.chunks(partition.axes)
        if is_shard and list(map(length, partition.spans(sum(sizes), mesh))) != sizes:
            layout = layout.with_partition(dim, partition_of_sizes(sizes, partition.axes, mesh))
    if any(layout.local_shape(shape, peer) != shapes[peer] for peer in mesh.ranks):
        raise mismatch
    return tuple(shape), layout
