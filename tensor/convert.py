"""Between plain tensors and DistTensors. Each way is differentiable, to any order."""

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
from meshwright.tensor.redistribute import Distribute, check_plain, copy_in
from meshwright.tensor.spec import Spec, spec_for


def distribute(tensor: torch.Tensor | None, layout: Layout, src: int | None = None) -> DistTensor:
    """Lay out a copy of a whole tensor.

    Every rank passes the same tensor, and nothing is sent. Or `src` names the rank whose tensor counts, and the
    others may pass None. Either way, each rank's tensor gets the whole gradient.
    """
    _check_target(layout)
    if src is None:
        whole = check_plain(tensor, "distribute")
        return Distribute.apply(whole, Layout.of(layout.mesh), layout)
    origin = Layout.of(Mesh({"src": 1}, [integer(src, "src", 0)]))
    check_mesh(origin.mesh)
    return Distribute.apply(_like_source(tensor, src, layout.mesh), origin, layout)


def from_local(local: torch.Tensor, layout: Layout, shape: Sequence[int] | None = None) -> DistTensor:
    """The DistTensor of which `local` is this rank's piece. It shares `local`'s memory.

    With no `shape`, the ranks tell each other their sizes, and uneven ones are kept.
    """
    _check_target(layout)
    check_plain(local, "from_local")
    rank = communicator().rank
    if shape is None:
        shape, layout = _infer_shape(local, layout, rank)
    spec = spec_for(check_shape(shape), None, layout, False)
    if local.shape != spec.local_shape(rank) and (rank in layout.mesh or local.numel()):
        raise LayoutError(
            f'from_local: under "{layout}", rank {rank} holds {spec.local_shape(rank)} of a tensor of shape '
            f"{spec.shape}, but its piece has shape {tuple(local.shape)}."
        )
    return _FromLocal.apply(local, spec)


def lift(tensor: torch.Tensor, replicated: Layout) -> DistTensor:
    """A plain tensor as a replicated DistTensor, without a copy."""
    lifted = _FromLocal.apply(tensor, spec_for(tuple(tensor.shape), None, replicated, False))
    lifted._aliases = PlainOperandAliases(lifted._local)
    return lifted


def to_local(tensor: DistTensor, grad_layout: Layout | None = None, own: bool = False) -> torch.Tensor:
    """With `own`, nothing else refers to `tensor`, so the result may be written to."""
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
    return to_local(copy_in(tensor, Layout.of(tensor.layout.mesh)), grad_layout, own=True)


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, spec: Spec) -> DistTensor:
        ctx.layout, ctx.shape = spec.layout, local.shape
        shape = spec.local_shape(communicator().rank)
        if _extreme(spec.layout):
            ctx.save_for_backward(local)
        shard = local.detach().resolve_conj().resolve_neg() if local.shape == shape else local.new_empty(shape)
        aliases = AliasSet()
        aliases.from_local_shard = shard
        aliases.add_plain_alias(shard)
        return wrap(shard, spec, aliases)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        # Every term gets this gradient and goes its own way with it, so in a second derivative the ways add up.
        summed = ctx.layout.with_partials((axis, "sum") for axis, _ in ctx.layout.partials)
        local = to_local(copy_in(grad, ctx.layout.with_partials()), summed, own=True)
        if communicator().rank not in ctx.layout.mesh:
            return local.new_zeros(ctx.shape), None
        if _extreme(ctx.layout):
            return local * _share_of_extreme(ctx.saved_tensors[0].detach(), ctx.layout, tuple(grad.shape)), None
        terms = averaged_terms(ctx.layout)
        return local if terms == 1 else local / terms, None


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DistTensor, grad_layout: Layout | None, own: bool) -> torch.Tensor:
        ctx.spec, ctx.grad_layout = tensor._spec, grad_layout
        piece = local_of(tensor)
        tensor._aliases.add_plain_alias(piece)
        # Autograd refuses writes to a view made here, which would change `tensor` behind its back.
        return piece.detach() if own else piece.view_as(piece)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        spec, layout = ctx.spec, ctx.grad_layout
        grad = full(grad) if isinstance(grad, DistTensor) else grad.clone()  # For the reason in `copy_in`.
        if layout is None:
            layout = spec.layout.with_partials()
            terms = averaged_terms(spec.layout)
            grad = grad if terms == 1 else grad * terms
        # The terms' gradients are equal and count once. For a second derivative, that is their average.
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
    return layout.with_partials([*layout.partials, *((axis, "avg") for axis in axes)])


def known_equal(tensor: DistTensor, left: Partials) -> DistTensor:
    """Apply pending averages, all but `left`, whose terms are known to be equal. That needs no message."""
    return tensor if tensor.layout.partials == left else _KnownEqual.apply(tensor, left)


def averaged_terms(layout: Layout) -> int:
    """The gradient of a piece is that of the tensor, divided by this."""
    if _extreme(layout):
        raise UnsupportedError(f'The pieces of "{layout}" give no gradient for the tensor. Reshard it first.')
    return layout.mesh.count(axis for axis, op in layout.partials if op == "avg")


def _extreme(layout: Layout) -> bool:
    return any(op in ("max", "min") for _, op in layout.partials)


def _share_of_extreme(term: torch.Tensor, layout: Layout, shape: Shape) -> torch.Tensor:
    """How much of each element's gradient this term gets. As in `torch.amax`, those that tie share it evenly."""
    settled, summed = layout.with_partials(), layout.with_partials((axis, "sum") for axis, _ in layout.partials)
    [extreme] = execute([plan_for(shape, layout, settled, term.dtype)], [term])
    wins = (term == extreme).int()
    [winners] = execute([plan_for(shape, summed, settled, wins.dtype)], [wins])
    return wins.to(term.dtype) / winners


def _check_target(layout: Layout) -> None:
    check_layout(layout, "layout")
    check_mesh(layout.mesh)


def _like_source(tensor: torch.Tensor | None, src: int, mesh: Mesh) -> torch.Tensor:
    """This rank's tensor, or a stand-in without memory, with the shape, dtype and need for a gradient of `src`'s."""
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
    """The global shape, and the layout that keeps the ranks' sizes. Any error is raised on all ranks."""
    mesh = layout.mesh
    if rank not in mesh:
        raise LayoutError(f"from_local: rank {rank} is outside {mesh}, so it must be given the shape.")
    records = all_values([local.shape, str(local.dtype)], mesh.ranks, "from_local").values()
    return joined_shape(tuple((tuple(shape), dtype) for shape, dtype in records), layout)


@lru_cache(maxsize=256)
def joined_shape(pieces: tuple[tuple[Shape, str], ...], layout: Layout) -> tuple[Shape, Layout]:
    """`_infer_shape`, given the shape and dtype of each rank's piece, in the mesh's order."""
    mesh, ndim = layout.mesh, len(pieces[0][0])
    records = dict(zip(mesh.ranks, pieces, strict=True))
    shapes = {peer: shape for peer, (shape, _) in records.items()}
    mismatch = LayoutError(
        f'from_local: these pieces do not form one tensor under "{layout}": '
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
