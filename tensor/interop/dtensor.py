"""Converts to and from torch's DTensor and DeviceMesh. They are slow to import, so each function imports them."""

from typing import TYPE_CHECKING, Any

import torch

from meshwright.base.errors import LayoutError, UnsupportedError
from meshwright.comm.distributed import TorchCommunicator
from meshwright.comm.world import check_mesh, communicator
from meshwright.placement.layout import Layout, Shape
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Partition, Split
from meshwright.placement.placements import REDUCTIONS, Partial, Placement, Shard
from meshwright.tensor.convert import from_local
from meshwright.tensor.dist_tensor import DistTensor, local_of
from meshwright.tensor.redistribute import copy_in

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


def from_device_mesh(device_mesh: "DeviceMesh") -> Mesh:
    """Return the `Mesh` that has a DeviceMesh's ranks and axes.

    Args:
        device_mesh: The DeviceMesh. Dims without names become the axes axis0, axis1 and so on.

    Example:
        >>> def program():
        ...     device_mesh = torch.distributed.init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
        ...     return mw.from_device_mesh(device_mesh) == mw.Mesh({"dp": 2})
        >>> mw.launch(program, 2)
        [True, True]
    """
    from torch.distributed.device_mesh import DeviceMesh

    if not isinstance(device_mesh, DeviceMesh):
        raise LayoutError(f"from_device_mesh takes a DeviceMesh, not {type(device_mesh).__name__}.")
    names = device_mesh.mesh_dim_names or [f"axis{i}" for i in range(device_mesh.ndim)]
    mesh = Mesh(dict(zip(names, device_mesh.shape, strict=True)), device_mesh.mesh.flatten().tolist())
    _known_meshes()[mesh, device_mesh.device_type] = device_mesh
    return mesh


def to_device_mesh(mesh: Mesh, device_type: str = "cpu") -> "DeviceMesh":
    """Return the DeviceMesh that `mesh` came from, or a new one. That makes process groups, so all ranks must call it.

    Args:
        mesh: The mesh. Its ranks must ascend along each axis.
        device_type: The DeviceMesh's device type, such as "cuda".

    Example:
        >>> mw.launch(lambda: mw.to_device_mesh(mw.Mesh({"dp": 2})).get_local_rank("dp"), 2)
        [0, 1]
    """
    from torch.distributed.device_mesh import DeviceMesh

    if not isinstance(mesh, Mesh):
        raise LayoutError(f"to_device_mesh takes a Mesh, not {type(mesh).__name__}.")
    check_mesh(mesh)
    known = _known_meshes()
    if (mesh, device_type) not in known:
        ranks = torch.tensor(mesh.ranks, device="cpu").view(mesh.shape)
        # torch orders a group by rank, whatever the mesh says, and DTensor would gather shards in the wrong order.
        if any(ranks.diff(dim=dim).lt(0).any() for dim in range(ranks.ndim)):
            raise UnsupportedError(f"A DeviceMesh needs ranks that ascend along each axis, unlike those of {mesh}.")
        known[mesh, device_type] = DeviceMesh(device_type, ranks, mesh_dim_names=mesh.axes)
    return known[mesh, device_type]


def from_dtensor(tensor: "DTensor") -> DistTensor:
    """Return the DistTensor that shares a DTensor's local shards. It is differentiable.

    Args:
        tensor: The DTensor.

    Example:
        >>> def program():
        ...     from torch.distributed.tensor import DTensor, Shard
        ...     dtensor = DTensor.from_local(torch.ones(2), mw.to_device_mesh(mw.Mesh({"dp": 2})), [Shard(0)])
        ...     return str(mw.from_dtensor(dtensor).layout)
        >>> mw.launch(program, 2)
        ['dp', 'dp']
    """
    from torch.distributed.tensor import DTensor

    if not isinstance(tensor, DTensor):
        raise LayoutError(f"from_dtensor takes a DTensor, not {type(tensor).__name__}.")
    return _FromDTensor.apply(tensor)


def to_dtensor(tensor: DistTensor) -> "DTensor":
    """Return the DTensor that shares a DistTensor's local shards. It is differentiable.

    Args:
        tensor: The DistTensor. If DTensor cannot express its layout, it is first resharded into even chunks.

    Example:
        >>> layout = mw.Layout(mw.Mesh({"tp": 2}), "_, tp")
        >>> mw.launch(lambda: mw.to_dtensor(mw.ones((4, 4), layout)).placements, 2)[0]
        (Shard(dim=1),)
    """
    if not isinstance(tensor, DistTensor):
        raise LayoutError(f"to_dtensor takes a DistTensor, not {type(tensor).__name__}.")
    return _ToDTensor.apply(tensor.reshard(_in_chunks(tensor.layout)))


def _known_meshes() -> dict[tuple[Mesh, str], Any]:
    here = communicator()
    if not isinstance(here, TorchCommunicator):
        raise UnsupportedError("DTensor needs torch.distributed, which mw.launch and torchrun start, but not simulate.")
    return here.device_meshes


def _in_chunks(layout: Layout) -> Layout:
    for dim, partition in layout.dims:
        layout = layout.with_partition(dim, Partition.chunks([a for a in layout.mesh.axes if a in partition.axes]))
    return layout


def _their_placement(placement: Placement) -> Any:
    from torch.distributed import tensor as dtensor

    if isinstance(placement, Shard):
        return dtensor.Shard(placement.dim)
    return dtensor.Partial(placement.op) if isinstance(placement, Partial) else dtensor.Replicate()


def _layout_of(tensor: "DTensor") -> Layout:
    from torch.distributed import tensor as dtensor

    mesh, shape, partials = from_device_mesh(tensor.device_mesh), tuple(tensor.shape), []
    cuts: list[list[tuple[str, int]]] = [[] for _ in shape]
    for axis, placement in zip(mesh.axes, tensor.placements, strict=True):
        if type(placement) is dtensor.Partial and placement.reduce_op in REDUCTIONS:
            partials.append((axis, placement.reduce_op))
        elif type(placement) is dtensor.Shard or hasattr(placement, "split_factor"):
            cuts[placement.dim].append((axis, getattr(placement, "split_factor", 1)))  # type: ignore[attr-defined]
        elif type(placement) is not dtensor.Replicate:
            raise UnsupportedError(f"from_dtensor has no layout for {placement!r}. Redistribute the DTensor first.")
    partitions = (_partition(along, mesh, shape, dim) for dim, along in enumerate(cuts))
    return Layout(mesh, Layout.of(mesh, partitions, partials).notation())


def _partition(cuts: list[tuple[str, int]], mesh: Mesh, shape: Shape, dim: int) -> Partition:
    """Return the partition of one dim, given each mesh axis that shards it and that axis's split factor.

    FSDP2 over tensor parallelism marks an axis with a split factor, the size of the later axes that cut the dim first.
    """
    order: list[str] = []
    for axis, factor in reversed(cuts):
        place = next((i for i in range(len(order) + 1) if mesh.count(order[:i]) == factor), None)
        if place is None and len(cuts) == 1 and shape[dim] % factor == 0:
            return Partition.of(Split("sections", (axis,), (shape[dim] // factor,) * factor))
        if place is None:
            raise UnsupportedError(f"from_dtensor has no layout for the strided shards of dim {dim} of {shape}.")
        order.insert(place, axis)
    return Partition.chunks(order)


class _FromDTensor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: "DTensor") -> DistTensor:
        from torch.distributed.tensor import Replicate

        ctx.device_mesh, layout = tensor.device_mesh, _layout_of(tensor)
        ctx.layout = layout.with_partials()
        ctx.placements = [Replicate() if p.is_partial() else p for p in tensor.placements]
        shard = tensor.to_local()
        shard = shard.wait() if hasattr(shard, "wait") else shard  # The result of a collective that is still running.
        shape = layout.local_shape(tensor.shape, communicator().rank)
        return from_local(shard if shard.numel() or 0 not in shape else shard.view(shape), layout, tensor.shape)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> "DTensor":
        return _ToDTensor.apply(copy_in(grad, ctx.layout), ctx.device_mesh, ctx.placements)


class _ToDTensor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DistTensor, device_mesh: Any = None, placements: Any = None) -> "DTensor":
        from torch.distributed import tensor as dtensor

        layout = tensor.layout
        ctx.layout = layout.with_partials()
        device_mesh = device_mesh or to_device_mesh(layout.mesh, tensor.device.type)
        placements = placements or list(map(_their_placement, layout.placements))
        shard, stride = local_of(tensor), tensor.stride()
        return dtensor.DTensor.from_local(shard, device_mesh, placements, shape=tensor.shape, stride=stride)

    @staticmethod
    def backward(ctx: Any, grad: "DTensor") -> tuple[Any, ...]:
        return copy_in(from_dtensor(grad), ctx.layout), None, None
