"""Defines the nodes of the planner's graph, which say as arrays over a mesh's ranks which rank holds what.

An intra-node shard is such a node but no layout, because hosts may have different numbers of the ranks that share it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from math import prod

import numpy as np

from meshwright.placement.dim_cut import DimCut, ranks_of
from meshwright.placement.layout import Layout, Shape
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import even_starts
from meshwright.placement.region import Region, Span, length, select
from meshwright.placement.runs import Numbers, Runs, compact

NodeGroup = tuple[int, ...]
"""A node group is the ranks of one host that differ only along some mesh axes."""


@dataclass(frozen=True, slots=True)
class IntraNodeShard:
    """Shards `dim` further among the ranks of a host that differ only along `axes`. Those ranks form a node group.

    A node group together holds what one rank would: one partial value if the axes are Partial, and one replica if they
    are not. This is how a plan reduce-scatters inside hosts first, or all-gathers inside them last.
    """

    axes: tuple[str, ...]
    dim: int
    ranks_per_host: int
    blocks: int = 1
    """The dim is dealt out in this many blocks. With one block per host, every member has an equal part of each."""

    def cut(self, size: int, members: int) -> Runs:
        """Divide a length among the members of one node group."""
        edges, numbers = even_starts(size, self.blocks, np.arange(min(self.blocks, size) + 1)), np.arange(members)
        starts = edges[:-1, None] + even_starts(np.diff(edges)[:, None], members, numbers)
        return Runs.of(starts.ravel(), np.tile(numbers, len(starts)), size, members)

    def shards(self, span: Span, members: int) -> list[Span]:
        """Divide a span as `cut` does its length."""
        return [select(span, positions) for positions in self.cut(length(span), members).spans]

    def node_groups(self, group: Sequence[int]) -> list[NodeGroup]:
        """Divide a group of ranks by host."""
        by_host: dict[int, list[int]] = {}
        for rank in group:
            by_host.setdefault(rank // self.ranks_per_host, []).append(rank)
        return list(map(tuple, by_host.values()))


@dataclass(frozen=True)
class ShardTable:
    """Says which region of a tensor each rank holds. Get one from `shard_table`, which caches them.

    `layout` is bound to `shape`. If `intra_node` is set, the layout's shards are divided further inside each host.
    """

    shape: Shape
    layout: Layout
    intra_node: IntraNodeShard | None

    @property
    def mesh(self) -> Mesh:
        return self.layout.mesh

    @cached_property
    def cuts(self) -> list[DimCut]:
        cuts = self.layout.cuts(self.shape)
        if self.intra_node:
            cuts[self.intra_node.dim] = _sharded_in_nodes(cuts[self.intra_node.dim], self.intra_node, self.node_groups)
        return cuts

    @cached_property
    def volumes(self) -> Numbers:
        return compact(prod((cut.lengths for cut in self.cuts), start=np.ones(self.mesh.size, np.int64)))

    @cached_property
    def range_count(self) -> int:
        return sum(len(runs.shards) for cut in self.cuts for _, runs in cut.divisions)

    @cached_property
    def partial_count(self) -> int:
        return self.mesh.count(axis for axis, _ in self.layout.partials)

    @cached_property
    def copies(self) -> int:
        return self.mesh.count(self.layout.replicated_axes)

    @property
    def node_groups(self) -> "NodeGroups":
        assert self.intra_node
        return _node_groups(self.mesh, IntraNodeShard(self.intra_node.axes, 0, self.intra_node.ranks_per_host))

    @property
    def reduces_in_node(self) -> bool:
        """Return whether the intra-node shards hold partial values that have been reduced inside each host."""
        return self.intra_node is not None and self.intra_node.axes[0] in dict(self.layout.partials)

    def region(self, rank: int) -> Region | None:
        if rank not in self.mesh:
            return None
        place = self.mesh.place(rank)
        return tuple(cut.spans[cut.index[place]] for cut in self.cuts)

    def touching(self, region: Region) -> Numbers:
        """Return the places of the ranks that hold some of `region`."""
        found = np.ones(self.mesh.size, np.bool_)
        for cut, span in zip(self.cuts, region, strict=True):
            touches = np.zeros(cut.count, np.bool_)
            touches[list(cut.touching(span))] = True
            found &= touches[cut.index]
        return found.nonzero()[0]

    @cached_property
    def _hash(self) -> int:
        return hash((self.shape, self.layout, self.intra_node))

    def __hash__(self) -> int:
        return self._hash


@lru_cache(maxsize=2048)
def shard_table(shape: Shape, layout: Layout, intra_node: IntraNodeShard | None = None) -> ShardTable:
    return ShardTable(shape, layout, intra_node)


class NodeGroups:
    """Lists the node groups of a mesh. They are `regular` if hosts cut every group alike, and into equal parts."""

    def __init__(self, mesh: Mesh, intra_node: IntraNodeShard) -> None:
        self._mesh, self._intra_node = mesh, intra_node
        places = grouped(mesh, intra_node.axes, np.arange(mesh.size))
        hosts = ranks_of(mesh)[places] // intra_node.ranks_per_host
        keys = (np.arange(len(places))[:, None] * (hosts.max() + 1) + hosts).ravel()
        _, firsts, numbers, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        order = numbers.argsort(kind="stable")
        self.members: Numbers = np.empty(mesh.size, np.int64)
        """It has the size of each rank's node group, and `positions` has the rank's place in that."""
        self.positions: Numbers = np.empty(mesh.size, np.int64)
        self.members[places.ravel()] = sizes[numbers]
        self.positions[places.ravel()[order]] = np.arange(mesh.size) - (sizes.cumsum() - sizes).repeat(sizes)
        self.sizes: set[int] = set(sizes.tolist())
        self.most = int((self.positions[places] == 0).sum(1).max())
        """One group of ranks spans at most this many hosts."""
        patterns = firsts[numbers].reshape(places.shape) % places.shape[1]
        self.regular = len(self.sizes) == 1 and bool((patterns == patterns[0]).all())

    @cached_property
    def of(self) -> dict[int, NodeGroup]:
        """Return each rank's node group."""
        groups = map(self._intra_node.node_groups, grouped(self._mesh, self._intra_node.axes).tolist())
        return {rank: node_group for group in groups for node_group in group for rank in node_group}


_node_groups = lru_cache(maxsize=256)(NodeGroups)


def grouped(mesh: Mesh, axes: Sequence[str], values: Numbers | None = None) -> Numbers:
    """Return the ranks, or their `values`, with one row for each group of ranks that differ only along `axes`."""
    inner = [mesh.axes.index(axis) for axis in axes]
    order = [number for number in range(len(mesh.axes)) if number not in inner] + inner
    values = ranks_of(mesh) if values is None else values
    return values.reshape(mesh.shape).transpose(order).reshape(-1, mesh.count(axes))


def _sharded_in_nodes(cut: DimCut, intra_node: IntraNodeShard, node_groups: NodeGroups) -> DimCut:
    [(_, runs)], sizes, members = cut.divisions, sorted(node_groups.sizes), node_groups.members
    numbers, divisions = cut.index * members + node_groups.positions, []
    for size in sizes:
        dealt = runs.cut_again(partial(intra_node.cut, members=size))
        held = np.bincount(numbers[members == size], minlength=dealt.count) > 0
        # The spans that no node group of this size has are lumped into one shard, which no rank holds.
        shards = np.where(held[dealt.shards], dealt.shards, held.argmin())
        divisions.append(Runs.of(dealt.edges[:-1], shards, dealt.size, dealt.count))
    firsts = (np.cumsum(sizes) - sizes)[np.searchsorted(sizes, members)] * runs.count
    return DimCut(divisions, firsts + numbers, cut.mesh)
