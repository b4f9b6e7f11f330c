"""Defines the edges of the planner's graph. A step is one round of messages between two shard tables."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import torch

from meshwright.placement.cost_model import round_latency, transfer_seconds
from meshwright.placement.layout import Layout
from meshwright.placement.runs import Numbers, compact
from meshwright.placement.topology import Topology, nominal
from meshwright.reshard.planner.collective import Collective, collective_between, native_receive_counts
from meshwright.reshard.planner.cost import (
    ReceiveCounts,
    kept,
    places,
    receive_counts,
    same_ranks,
    same_regions,
    same_spans,
    total_of,
)
from meshwright.reshard.planner.shard_table import ShardTable, grouped
from meshwright.reshard.planner.transfers import reduced

StepKind = Literal[
    "relabel", "slice", "defer", "all-gather", "all-to-all", "permute", "reduce-scatter", "all-reduce", "exchange"
]

_ONE_HOST = nominal(1)


class StepCost(NamedTuple):
    """Holds what the planner minimises, most important first. Each field adds up over a plan's steps."""

    busiest: int = 0
    """The busiest rank receives this many bytes."""
    total: int = 0
    rounds: int = 0
    """This counts the steps that communicate. A round's messages overlap, but each round waits for the one before."""
    messages: int = 0
    steps: int = 0
    exchanges: int = 0
    """This counts the steps that match no collective."""


def weight(*parts: int) -> int:
    """Return one integer that adds and compares as a tuple of these parts does."""
    number = 0
    for part in parts:
        number = (number << 128) + part
    return number


@dataclass(frozen=True, slots=True)
class Step:
    """Moves a tensor from one layout to the next. `kind` names the pattern that its transfers form.

    "defer" turns replicas or shards into the partial values of a Partial tensor, with no message.
    """

    kind: StepKind
    before: ShardTable = field(repr=False)
    after: ShardTable = field(repr=False)
    ranks_per_host: int | None = field(default=None, repr=False)
    cost: StepCost = field(default=StepCost(steps=1), compare=False, repr=False)
    received: Numbers | None = field(default=None, compare=False, repr=False)
    """Each rank of the destination mesh receives these bytes. It is None if the step sends nothing."""
    inter_node_bytes: int = field(default=0, compare=False, repr=False)
    """This many bytes pass between hosts."""
    seconds: float = field(default=0.0, compare=False, repr=False)
    latency: float = field(default=0.0, compare=False, repr=False)
    """No smaller tensor would save this part of `seconds`."""
    collective: Collective | None = None
    """This native call carries the step. Without one, it is sent point-to-point."""

    @property
    def src(self) -> Layout:
        return self.before.layout

    @property
    def dst(self) -> Layout:
        return self.after.layout

    @property
    def direct_axes(self) -> set[str]:
        """Return the axes along which the two ends of a point-to-point message may differ, within one mesh."""
        if self.collective or not self.cost.rounds:
            return set()
        src, dst = self.src, self.dst
        axes = {axis for dim, partition in src.dims if (dim, partition) not in dst.dims for axis in partition.axes}
        axes.update(axis for axis, _ in reduced(src, dst))
        # With hosts, a rank takes a region from whichever replica is nearest.
        axes.update(src.replicated_axes if self.ranks_per_host else ())
        return axes.union(*(table.intra_node.axes for table in (self.before, self.after) if table.intra_node))

    def __str__(self) -> str:
        return f'{self.kind} of {self.before.shape} from "{self.src}" to "{self.dst}"'


@lru_cache(maxsize=4096)
def step_between(
    src: ShardTable, dst: ShardTable, dtype: torch.dtype, topology: Topology | None, native: bool
) -> Step | None:
    """Return the single step from one shard table to another, or None if there is none."""
    if not _intra_node_allows(src, dst):
        return None
    if (
        not (src.intra_node or dst.intra_node)
        and src.partial_count == dst.partial_count
        and same_regions(src, dst)
        and same_partials(src, dst)
    ):
        return Step("relabel", src, dst)
    if reduced(dst.layout, src.layout):
        return Step("defer", src, dst) if _can_defer(src, dst) else None
    ranks_per_host = topology.ranks_per_host if topology else None
    collective = collective_between(src, dst, dtype) if native else None
    needed = receive_counts(src, dst, None if collective and collective.kind != "all-to-all" else ranks_per_host)
    if not needed.elements.any():
        return Step("slice", src, dst, ranks_per_host)
    if collective:
        needed = native_receive_counts(collective, needed, dst, ranks_per_host)
    kind, itemsize = _kind(src, dst), dtype.itemsize
    busiest, total = int(needed.elements.max()) * itemsize, total_of(needed.elements) * itemsize
    cost = StepCost(busiest, total, 1, total_of(needed.messages), 1, not collective if native else kind == "exchange")
    inter_node_bytes = total_of(needed.inter_node) * itemsize if topology else 0
    times = _time(needed, int(np.count_nonzero(src.volumes)), itemsize, topology or _ONE_HOST)
    received = compact(needed.elements * itemsize)
    return Step(kind, src, dst, ranks_per_host, cost, received, inter_node_bytes, *times, collective)


def _intra_node_allows(src: ShardTable, dst: ShardTable) -> bool:
    """Return whether intra-node shards permit this step.

    Partial values are reduced inside hosts only from their own layout, and replicas are gathered inside hosts only into
    their own layout.
    """
    if dst.reduces_in_node or (src.intra_node and not src.reduces_in_node):
        return src.layout == dst.layout and not (src.intra_node and dst.intra_node)
    if src.intra_node is None:
        return True
    # Copies that hosts cut differently would add partial values in different orders, and replicas would drift apart.
    alike = src.node_groups.regular or src.copies == 1 or dst.copies == 1
    return alike and tuple(axis for axis, _ in reduced(src.layout, dst.layout)) == src.intra_node.axes


def same_partials(src: ShardTable, dst: ShardTable) -> bool:
    return src.partial_count == dst.partial_count == 1 or _reduction_structure(src) == _reduction_structure(dst)


def _reduction_structure(table: ShardTable) -> tuple[object, ...]:
    """Describe a table's Partial axes without their names: the operator, its groups of ranks, and the replicas."""
    mesh, partials = table.mesh, table.layout.partials
    ops = {"sum" if op == "avg" else op for _, op in partials}
    groups = (grouped(mesh, axes).tolist() for axes in ([axis for axis, _ in partials], table.layout.replicated_axes))
    return ops, mesh.count(axis for axis, op in partials if op == "avg"), *(set(map(frozenset, g)) for g in groups)


def _can_defer(src: ShardTable, dst: ShardTable) -> bool:
    if src.intra_node or dst.intra_node or reduced(src.layout, dst.layout) or src.mesh != dst.mesh:
        return False
    # A shard becomes a partial value when it is padded with the reduction's identity. An average has none.
    padded = {axis for axis, op in dst.layout.partials if op != "avg"}
    same_axes = set(src.layout.split_axes) - padded == set(dst.layout.split_axes)
    return same_axes and np.array_equal(kept(src, dst), src.volumes)


def _kind(src: ShardTable, dst: ShardTable) -> StepKind:
    """Name the pattern of a step's messages."""
    own, same = kept(src, dst), same_ranks(src.mesh, dst.mesh)
    keeps_all = same and np.array_equal(own, src.volumes[places(src.mesh, dst.mesh)])
    if src.partial_count > dst.partial_count or dst.reduces_in_node:
        return "exchange" if not np.array_equal(own, dst.volumes) else "all-reduce" if keeps_all else "reduce-scatter"
    if keeps_all:
        return "all-gather"
    if same and all(map(same_spans, src.cuts, dst.cuts)):
        return "permute"
    turned = src.mesh == dst.mesh and set(src.layout.split_axes) == set(dst.layout.split_axes)
    return "all-to-all" if turned else "exchange"


def _time(needed: ReceiveCounts, senders: int, itemsize: int, topology: Topology) -> tuple[float, float]:
    """Return a step's seconds, and the latency in them.

    A link takes as long as its busiest receiver does, or as the senders do if they share its bytes evenly.
    """
    intra_node, inter_node = (
        max(int(elements.max()), total_of(elements) / senders) * itemsize
        for elements in (needed.elements - needed.inter_node, needed.inter_node)
    )
    return transfer_seconds(topology, intra_node, inter_node), round_latency(topology, intra_node, inter_node)
