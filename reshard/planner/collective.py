"""Decides which steps are regular enough to run as one of a back end's collectives, and counts what they then cost."""

from typing import Literal, NamedTuple

import numpy as np
import torch

from meshwright.placement.dim_cut import indices, ranks_of
from meshwright.reshard.planner.cost import ReceiveCounts, kept
from meshwright.reshard.planner.shard_table import ShardTable, grouped
from meshwright.reshard.planner.transfers import reduced

CollectiveKind = Literal["all-gather", "reduce-scatter", "all-reduce", "all-to-all"]


class Collective(NamedTuple):
    """Names the call that carries a step. Each group of ranks that differ only along `axes` makes it, in that order."""

    kind: CollectiveKind
    axes: tuple[str, ...]


def collective_between(src: ShardTable, dst: ShardTable, dtype: torch.dtype) -> Collective | None:
    """Return the collective for a step, if the members of each of its groups send each other parts of one shape.

    A reduction that back ends would get wrong travels unreduced, and each rank then reduces what it has received. A
    reduce-scatter thus becomes an all-to-all, and an all-reduce an all-gather.
    """
    if src.intra_node or dst.intra_node or src.mesh != dst.mesh or (moved := _moved_axes(src, dst)) is None:
        return None
    (gathered, scattered), mesh = moved, src.mesh
    applied = {axis: op for axis, op in reduced(src.layout, dst.layout) if mesh.count([axis]) > 1}
    axes = gathered or tuple(applied)
    turned = tuple(axis for axis in scattered if axis in axes)
    if not axes or (gathered and applied) or len(turned) not in (0, len(axes)):
        return None
    lengths = (grouped(mesh, axes, cut.lengths) for cut in (*src.cuts, *dst.cuts))
    if not all((sizes == sizes[:, :1]).all() for sizes in lengths):
        return None
    if gathered:
        return Collective("all-to-all" if turned else "all-gather", axes)
    if all(reduces_natively(dtype, op, mesh.count(axes)) for op in applied.values()):
        return Collective("reduce-scatter" if turned else "all-reduce", turned or axes)
    return Collective("all-to-all" if turned else "all-gather", turned or axes)


def reduces_natively(dtype: torch.dtype, op: str, operands: int) -> bool:
    """Return whether NCCL and gloo reduce as exactly as `reduce_ops.combine` does.

    They round 16-bit floats after every addition, may drop a NaN from a maximum, and lack or mistreat other dtypes.
    """
    if dtype in (torch.float16, torch.bfloat16):
        return (op, operands) == ("sum", 2)
    return dtype in (torch.int32, torch.int64) or (dtype in (torch.float32, torch.float64) and op in ("sum", "avg"))


def native_receive_counts(
    collective: Collective, direct: ReceiveCounts, dst: ShardTable, ranks_per_host: int | None
) -> ReceiveCounts:
    """Count what each rank receives in a collective, given what it would if the step were sent point-to-point.

    All but an all-to-all are costed as a ring that visits each host once. A call counts as one message.
    """
    size, elements, inter_node = dst.mesh.count(collective.axes), direct.elements, direct.inter_node
    if collective.kind == "all-reduce":
        each, extra = np.divmod(2 * (size - 1) * dst.volumes, size)
        elements = each + (indices(dst.mesh, collective.axes) < extra)
    if ranks_per_host and collective.kind != "all-to-all":
        places = grouped(dst.mesh, collective.axes, np.arange(dst.mesh.size))
        hosts = np.sort(ranks_of(dst.mesh)[places] // ranks_per_host)
        other_hosts = np.count_nonzero(np.diff(hosts), axis=1)[:, None]
        # Rounded so that a group's members add up to its total.
        running = np.cumsum(elements[places], axis=1)
        running = running // (size - 1) * other_hosts + running % (size - 1) * other_hosts // (size - 1)
        inter_node = np.empty_like(elements)
        inter_node[places] = np.diff(running, prepend=0)
    return ReceiveCounts(elements, inter_node, (elements > 0).astype(np.int64))


def _moved_axes(src: ShardTable, dst: ShardTable) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """Return the axes that stop splitting a dim and those that start to, or None if a dim both grows and shrinks."""
    mesh, ndim = src.mesh, len(src.shape)
    gathered: list[str] = []
    scattered: list[str] = []
    smaller = np.ones(mesh.size, np.int64)
    dims = zip(src.layout.partitions(ndim), dst.layout.partitions(ndim), src.cuts, dst.cuts, strict=True)
    for before, after, old, new in dims:
        lost = [axis for axis in before.axes if axis not in after.axes and mesh.count([axis]) > 1]
        gained = [axis for axis in after.axes if axis not in before.axes and mesh.count([axis]) > 1]
        if (lost and gained) or not (gained or np.array_equal(old.lengths * mesh.count(lost), new.lengths)):
            return None
        gathered += lost
        scattered += gained
        smaller = smaller * (new.lengths if gained else old.lengths)
    return (tuple(gathered), tuple(scattered)) if np.array_equal(kept(src, dst), smaller) else None
