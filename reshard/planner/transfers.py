"""Lists which rank sends which region to which, between two shard tables.

One scheme serves every step. A rank's new region is cut by the old regions, and each cut comes from one holder. Under a
reduction it comes from one holder of each partial value. So a rank receives only what it lacks.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product

import numpy as np

from meshwright.placement.dim_cut import indices
from meshwright.placement.layout import Layout, Partials
from meshwright.placement.mesh import Mesh
from meshwright.placement.region import Region, Span, intersect, overlap, volume
from meshwright.placement.runs import Numbers
from meshwright.reshard.planner.shard_table import NodeGroup, ShardTable, grouped, shard_table

SourcedRegion = tuple[Region, dict[int, None]]
"""This pairs a region with the ranks that supply it, in an order that is the same wherever the region is reduced."""


def reduced(src: Layout, dst: Layout) -> Partials:
    """Return the (axis, reduction) pairs that a move from `src` to `dst` has to apply."""
    return tuple(pair for pair in src.partials if src.mesh != dst.mesh or pair not in dst.partials)


@lru_cache(maxsize=256)
def supplying_copies(src: Mesh, across: tuple[str, ...], dst: Mesh, ranks_per_host: int | None) -> Numbers:
    """Return, for each rank of `dst`, the index along `across` of the ranks that supply it.

    A rank of `src` uses the copy that it is part of. That is the nearest, and the only right one if an axis stays
    Partial. Another rank uses the copy of a rank on its host. The rest take the copies in turn, to spread the load.
    """
    if src == dst:
        return indices(src, across)
    own = dict(zip(src.ranks, indices(src, across).tolist(), strict=True))
    by_host: dict[int, list[int]] = {}
    for rank, copy in own.items():
        by_host.setdefault(rank // (ranks_per_host or 1), []).append(copy)
    every = range(src.count(across))
    for turn, rank in enumerate([rank for rank in dst.ranks if rank not in src]):
        near = by_host.get(rank // (ranks_per_host or 1), every)
        own[rank] = near[turn % len(near)]
    return np.array([own[rank] for rank in dst.ranks])


class Transfers:
    """Lists the transfers of one step. Listing those of one rank takes time in proportion to the mesh's size."""

    def __init__(self, src: ShardTable, dst: ShardTable, ranks_per_host: int | None) -> None:
        self.src, self.dst, self.ranks_per_host = src, dst, ranks_per_host
        self._plain_src = shard_table(src.shape, src.layout)
        layout, mesh = src.layout, src.mesh
        reduced_axes = [axis for axis, _ in reduced(layout, dst.layout)]
        across = tuple(axis for axis in mesh.axes if axis not in (*layout.split_axes, *reduced_axes))
        self._shard_of = indices(mesh, layout.split_axes)
        self._copy_for = supplying_copies(mesh, across, dst.mesh, ranks_per_host)
        self._ranks = grouped(mesh, [*layout.split_axes, *reduced_axes]).reshape(
            mesh.count(across), -1, mesh.count(reduced_axes)
        )
        """The source ranks are indexed here by copy, shard and partial value."""
        self._source_cache: dict[tuple[int, int] | NodeGroup, list[SourcedRegion]] = {}

    def incoming(self, target: int) -> Iterator[SourcedRegion]:
        """Yield the regions that `target` gets, also from itself."""
        wanted = self.dst.region(target)
        if wanted is None:
            return
        for shard in np.unique(self._shard_of[self._plain_src.touching(wanted)]).tolist():
            for region, sources in self._sources(shard, target):
                if volume(part := overlap(region, wanted)):
                    yield part, sources

    def outgoing(self, source: int) -> Iterator[tuple[int, Region]]:
        """Yield each rank that `source` sends to, with the region that it gets."""
        held = self.src.region(source)
        if held is None:
            return
        shard = int(self._shard_of[self.src.mesh.place(source)])
        for place in self.dst.touching(held).tolist():
            target = self.dst.mesh.ranks[place]
            for region, sources in self._sources(shard, target) if target != source else ():
                if source in sources and volume(part := overlap(region, self.dst.region(target) or ())):
                    yield target, part

    def _sources(self, shard: int, target: int) -> list[SourcedRegion]:
        """Return the ranks from which `target` would get one of the source layout's shards."""
        if self.dst.reduces_in_node or (self.src.intra_node and not self.src.reduces_in_node):
            sharded = self.dst if self.dst.reduces_in_node else self.src
            key: tuple[int, int] | NodeGroup = sharded.node_groups.of[target]
            if key not in self._source_cache:
                self._source_cache[key] = self._cut([(rank,) for rank in key] if self.dst.reduces_in_node else [key])
            return self._source_cache[key]
        key = (self._nearest_copy(shard, target), shard)
        if key not in self._source_cache:
            group = self._ranks[key].tolist()
            self._source_cache[key] = self._cut(
                self.src.intra_node.node_groups(group) if self.src.intra_node else [(r,) for r in group]
            )
        return self._source_cache[key]

    def _nearest_copy(self, shard: int, target: int) -> int:
        """Return the target's usual copy, unless that has the shard on another host and some copy has it here."""
        copy, per_host = int(self._copy_for[self.dst.mesh.place(target)]), self.ranks_per_host
        if per_host is None or self._ranks.shape[2] > 1:
            return copy
        holders = self._ranks[:, shard, 0]
        near = holders // per_host == target // per_host
        if near[copy]:
            return copy
        if self.dst.layout.partials:
            mesh, kept = self.dst.mesh, tuple(axis for axis, _ in self.dst.layout.partials)
            near &= indices(mesh, kept)[list(map(mesh.place, holders))] == mesh.index(kept, target)
        [copies] = near.nonzero()
        return int(copies[target % len(copies)]) if len(copies) else copy

    def _cut(self, node_groups: list[NodeGroup]) -> list[SourcedRegion]:
        """Cut the region that these node groups hold, wherever one of them passes from one member to the next."""
        region = self._plain_src.region(node_groups[0][0])
        assert region is not None
        if self.src.intra_node is None:
            return [(region, dict.fromkeys(rank for (rank,) in node_groups))]
        dim = self.src.intra_node.dim
        # Each cut is paired with the member that has it in a node group of each size.
        cuts: list[tuple[Span, dict[int, int]]] = [(region[dim], {})]
        for size in sorted(set(map(len, node_groups))):
            pairs = product(cuts, enumerate(self.src.intra_node.shards(region[dim], size)))
            cuts = [(part, held | {size: i}) for (span, held), (i, shard) in pairs if (part := intersect(span, shard))]
        return [
            (
                (*region[:dim], span, *region[dim + 1 :]),
                dict.fromkeys(node_group[members[len(node_group)]] for node_group in node_groups),
            )
            for span, members in cuts
        ]


transfers_between = lru_cache(maxsize=256)(Transfers)
