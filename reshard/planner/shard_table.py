"""Defines the nodes of the planner's graph, which say as arrays over a mesh's ranks which rank holds what.

Ranks differ along a dim in only a few ways, so each dim keeps its distinct spans once, and an index into them for
every rank. Questions about all ranks are then answered per distinct span, and spread with numpy.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod

import numpy as np
from numpy.typing import NDArray

from meshwright.placement.layout import Layout, Shape
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Partition, even_parts
from meshwright.placement.region import Region, Span, length, select, span_of

Numbers = NDArray[np.int64]
"""An array has one number for each rank of a mesh, in the mesh's order, unless its user says otherwise."""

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

    def shards(self, span: Span, members: int) -> list[Span]:
        """Divide a span among the members of one node group."""
        blocks = even_parts(length(span), self.blocks)
        dealt = [[block[part.start : part.stop] for part in even_parts(len(block), members)] for block in blocks]
        return [select(span, span_of(parts)) for parts in zip(*dealt, strict=True)]

    def node_groups(self, group: Sequence[int]) -> list[NodeGroup]:
        """Divide a group of ranks by host."""
        by_host: dict[int, list[int]] = {}
        for rank in group:
            by_host.setdefault(rank // self.ranks_per_host, []).append(rank)
        return list(map(tuple, by_host.values()))


class DimCut:
    """Describes one dim of a shard table. The rank at place i of the mesh holds `spans[index[i]]`."""

    def __init__(self, spans: Sequence[Span], index: Numbers, mesh: Mesh) -> None:
        self.spans, self.index, self.mesh = spans, index, mesh
        self.lengths: Numbers = np.array(list(map(length, spans)))[index]

    @cached_property
    def distinct(self) -> frozenset[Span]:
        return frozenset(self.spans)

    @cached_property
    def _runs(self) -> tuple[list[int], list[list[int]]]:
        """Return the indices at which the holders change, and the spans that hold the run that starts at each."""
        edges = sorted({edge for span in self.spans for part in span for edge in (part.start, part.stop)})
        owners: list[list[int]] = [[] for _ in edges]
        for number, span in enumerate(self.spans):
            for part in span:
                for run in range(bisect_left(edges, part.start), bisect_left(edges, part.stop)):
                    owners[run].append(number)
        return edges, owners

    @cached_property
    def ends(self) -> Numbers | None:
        """Return the start and stop of each span, if none has gaps."""
        if any(len(span) > 1 for span in self.spans):
            return None
        return np.array([(span[0].start, span[0].stop) if span else (0, 0) for span in self.spans], np.int64)

    def touching(self, span: Span) -> set[int]:
        """Return the numbers of the spans that share an index with `span`."""
        edges, owners = self._runs
        found: set[int] = set()
        for part in span:
            found.update(*owners[bisect_right(edges, part.start) - 1 : bisect_left(edges, part.stop)])
        return found

    @property
    def edges(self) -> list[int]:
        return self._runs[0]

    def owners(self, index: int) -> tuple[int, ...]:
        """Return the numbers of the spans that hold one index."""
        edges, owners = self._runs
        return tuple(owners[bisect_right(edges, index) - 1])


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
        partitions = self.layout.partitions(len(self.shape))
        cuts = [_cut(partition, size, self.mesh) for partition, size in zip(partitions, self.shape, strict=True)]
        if self.intra_node:
            cuts[self.intra_node.dim] = _sharded_in_nodes(cuts[self.intra_node.dim], self.intra_node, self.node_groups)
        return cuts

    @cached_property
    def volumes(self) -> Numbers:
        return prod((cut.lengths for cut in self.cuts), start=np.ones(self.mesh.size, np.int64))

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
            touches = np.zeros(len(cut.spans), np.bool_)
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
        self.of: dict[int, NodeGroup] = {}
        patterns = set()
        for group in grouped(mesh, intra_node.axes).tolist():
            node_groups = intra_node.node_groups(group)
            self.of.update((rank, node_group) for node_group in node_groups for rank in node_group)
            places = {rank: place for place, rank in enumerate(group)}
            patterns.add(tuple(places[self.of[rank][0]] for rank in group))
        self.sizes = {len(node_group) for node_group in self.of.values()}
        self.most = max(len(set(pattern)) for pattern in patterns)
        """One group of ranks spans at most this many hosts."""
        self.regular = len(patterns) == 1 == len(self.sizes)


_node_groups = lru_cache(maxsize=256)(NodeGroups)


@lru_cache(maxsize=1024)
def indices(mesh: Mesh, axes: tuple[str, ...]) -> Numbers:
    """Return `mesh.index(axes, rank)` for every rank."""
    places, index = np.arange(mesh.size), np.zeros(mesh.size, np.int64)
    for axis in axes:
        number = mesh.axes.index(axis)
        index = index * mesh.shape[number] + places // prod(mesh.shape[number + 1 :]) % mesh.shape[number]
    return index


def grouped(mesh: Mesh, axes: Sequence[str], values: Numbers | None = None) -> Numbers:
    """Return the ranks, or their `values`, with one row for each group of ranks that differ only along `axes`."""
    inner = [mesh.axes.index(axis) for axis in axes]
    order = [number for number in range(len(mesh.axes)) if number not in inner] + inner
    values = np.array(mesh.ranks) if values is None else values
    return values.reshape(mesh.shape).transpose(order).reshape(-1, mesh.count(axes))


@lru_cache(maxsize=2048)
def _cut(partition: Partition, size: int, mesh: Mesh) -> DimCut:
    return DimCut(partition.spans(size, mesh), indices(mesh, partition.axes), mesh)


def _sharded_in_nodes(cut: DimCut, intra_node: IntraNodeShard, node_groups: NodeGroups) -> DimCut:
    members = [(node_groups.of[rank], rank) for rank in cut.mesh.ranks]
    shards = [
        (number, len(node_group), node_group.index(rank))
        for number, (node_group, rank) in zip(cut.index, members, strict=True)
    ]
    numbers = {shard: number for number, shard in enumerate(dict.fromkeys(shards))}
    dealt = {(i, n): intra_node.shards(cut.spans[i], n) for i, n in {shard[:2] for shard in numbers}}
    spans = [dealt[i, n][j] for i, n, j in numbers]
    return DimCut(spans, np.array([numbers[shard] for shard in shards]), cut.mesh)
