"""Reshapes each rank's local shard into its shard of another tensor, without communication."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import torch

from meshwright.base.errors import LayoutError
from meshwright.base.integers import integers
from meshwright.comm.world import check_mesh, communicator
from meshwright.placement.layout import Layout, Shape, check_layout
from meshwright.reshard.planner.shard_table import grouped, shard_table
from meshwright.reshard.planner.step import same_partials
from meshwright.tensor.convert import averaged_count, from_local, to_local
from meshwright.tensor.dist_tensor import DistTensor, alias, local_of, wrap
from meshwright.tensor.redistribute import check_derivatives, copy_in
from meshwright.tensor.spec import Spec, spec_for


def local_reshape(tensor: DistTensor, shape: Sequence[int], layout: Layout) -> DistTensor:
    """Implement `DistTensor.local_reshape`."""
    check_layout(layout, "layout")
    check_mesh(layout.mesh)
    check_derivatives("local_reshape", tensor)
    spec, same_replicas = _result_spec(tensor._spec, integers(shape, "a shape's sizes", -1), layout)
    return _LocalReshape.apply(tensor, spec, same_replicas, torch.is_grad_enabled() and tensor.requires_grad)


@lru_cache(maxsize=1024)
def _result_spec(old: Spec, shape: Shape, layout: Layout) -> tuple[Spec, bool]:
    """Return the result's spec, and whether replicas stay replicas. Without messages, it raises on all ranks alike."""
    before = shard_table(old.shape, old.layout)
    if -1 in shape:
        held = sum(before.volumes.tolist())
        known = -prod(shape) * layout.mesh.size // layout.mesh.count(layout.split_axes)
        if shape.count(-1) > 1 or not known or held % known:
            raise LayoutError(f'local_reshape: the ranks hold {held} elements, and {shape} under "{layout}" cannot.')
        shape = tuple(held // known if size == -1 else size for size in shape)
    spec = spec_for(shape, None, layout, old.own_batches)
    after = shard_table(shape, spec.layout)
    has, needs = (dict(zip(h.mesh.ranks, h.volumes.tolist(), strict=True)) for h in (before, after))
    for rank in sorted({*has, *needs}):
        if has.get(rank, 0) != needs.get(rank, 0):
            raise LayoutError(
                f'local_reshape: rank {rank} holds {has.get(rank, 0)} elements of {old.shape} under "{old.layout}", '
                f'but would hold {needs.get(rank, 0)} of {shape} under "{layout}". Use reshard to move elements.'
            )
    if before.partial_count > 1 and not same_partials(before, after):
        raise LayoutError(
            f'local_reshape: "{layout}" must keep the Partial axes of "{old.layout}", over the same ranks, since '
            "partial values are not elements of the tensor. Reshard to reduce them first."
        )
    was, becomes = _first_replicas(old.layout), _first_replicas(spec.layout)
    for rank, first in becomes.items():
        if needs[rank] and was[rank] != was[first]:
            raise LayoutError(
                f'local_reshape: ranks {first} and {rank} would be replicas under "{layout}", but hold different '
                f'parts under "{old.layout}". If their values are equal, say so with from_local.'
            )
    return spec, all(becomes[rank] == becomes[was[rank]] for rank in becomes if needs[rank])


def _first_replicas(layout: Layout) -> dict[int, int]:
    """Map each rank to the first rank that holds the same values."""
    return {rank: group[0] for group in grouped(layout.mesh, layout.replicated_axes).tolist() for rank in group}


class _LocalReshape(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DistTensor, spec: Spec, same_replicas: bool, tracked: bool) -> DistTensor:
        old, shard = tensor._spec, local_of(tensor)
        ctx.old, ctx.new, ctx.same_replicas = old, spec, same_replicas
        shape = spec.local_shape(communicator().rank)
        # A write through the result must reach all old replicas alike, or else none.
        if same_replicas and tensor.is_contiguous() and prod(old.shape) == prod(spec.shape):
            return alias(tensor, shard.reshape(shape), spec.layout, spec.shape, tracked=tracked)
        return wrap(shard.clone(memory_format=torch.contiguous_format).view(shape), spec)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        old, new, rank = ctx.old.layout, ctx.new.layout, communicator().rank
        local = to_local(copy_in(grad, new.with_partials()), own=True).reshape(ctx.old.local_shape(rank))
        if old.mesh.count(dict(old.partials)) > 1:
            return from_local(local, old.with_partials(), ctx.old.shape), None, None, None
        # Replicas that went on to do different work have different gradients, which add up.
        layout, scale = old.with_partials(), 1 / averaged_count(new)
        if not ctx.same_replicas:
            layout = old.with_partials((axis, "sum") for axis in old.replicated_axes)
            counts = rank in new.mesh and new.mesh.index(new.replicated_axes, rank) == 0
            local = local.masked_fill(torch.tensor(not counts, device=local.device), 0)
        return from_local(local if scale == 1 else local * scale, layout, ctx.old.shape), None, None, None
