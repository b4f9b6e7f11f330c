"""Who sends what to whom between two holdings.

One scheme serves every step. A rank's new region is cut by the old regions, and each cut comes from one holder;
under a reduction it comes from one holder of each term. So a rank receives only what it lacks.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product

import numpy as np

from meshwright.placement.layout import Layout, Partials
from meshwright.placement.mesh import Mesh
from meshwright.placement.region import Region, Span, intersect, overlap, volume
from meshwright.reshard.planner.shard_table import Numbers, ShardTable, Team, grouped, indices, shard_table

Cell = tuple[Region, dict[int, None]]
"""A region, and the ordered set of ranks that have its terms. The order is the same wherever it is reduced."""


def reduced(src: Layout, dst: Layout) -> Partials:
    """The pending reductions that a move from `src` to `dst` has to apply."""
    return tuple(pair for pair in src.partials if src.mesh != dst.mesh or pair not in dst.partials)


@lru_cache(maxsize=256)
def supplying_copies(src: Mesh, across: tuple[str, ...], dst: Mesh, ranks_per_host: int | None) -> Numbers:
    """For each rank of `dst`, the index along `across` of the ranks that supply it.

    A rank of `src` uses the copy that it is part of: that is the nearest, and the only right one where a reduction
    stays pending. Another rank uses that of a rank on its host; the rest take the copies in turn, to spread the load.
    """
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
    """The transfers of one step. Listing one rank's takes time in proportion to the mesh."""

    def __init__(self, src: ShardTable, dst: ShardTable, ranks_per_host: int | None) -> None:
        self.src, self.dst, self.ranks_per_host = src, dst, ranks_per_host
        self._unpooled = shard_table(src.shape, src.layout)
        layout, mesh = src.layout, src.mesh
        terms = [axis for axis, _ in reduced(layout, dst.layout)]
        across = tuple(axis for axis in mesh.axes if axis not in (*layout.split_axes, *terms))
        self._piece_of = indices(mesh, layout.split_axes)
        self._copy_for = supplying_copies(mesh, across, dst.mesh, ranks_per_host)
        self._ranks = grouped(mesh, [*layout.split_axes, *terms]).reshape(mesh.count(across), -1, mesh.count(terms))
        """By copy, piece and term."""
        self._cells_from: dict[tuple[int, int] | Team, list[Cell]] = {}

    def incoming(self, target: int) -> Iterator[Cell]:
        """What `target` gets, from itself too."""
        wanted = self.dst.region(target)
        if wanted is None:
            return
        for piece in np.unique(self._piece_of[self._unpooled.touching(wanted)]).tolist():
            for region, sources in self._cells(piece, target):
                if volume(part := overlap(region, wanted)):
                    yield part, sources

    def outgoing(self, source: int) -> Iterator[tuple[int, Region]]:
        """What `source` sends to others."""
        held = self.src.region(source)
        if held is None:
            return
        piece = int(self._piece_of[self.src.mesh.place(source)])
        for place in self.dst.touching(held).tolist():
            target = self.dst.mesh.ranks[place]
            for region, sources in self._cells(piece, target) if target != source else ():
                if source in sources and volume(part := overlap(region, self.dst.region(target) or ())):
                    yield target, part

    def _cells(self, piece: int, target: int) -> list[Cell]:
        """Where `target` would get one of the source layout's pieces."""
        if self.dst.pools_terms or (self.src.pool and not self.src.pools_terms):
            key: tuple[int, int] | Team = (self.dst if self.dst.pools_terms else self.src).teams.of[target]
            if key not in self._cells_from:
                self._cells_from[key] = self._cut([(rank,) for rank in key] if self.dst.pools_terms else [key])
            return self._cells_from[key]
        key = (self._nearest_copy(piece, target), piece)
        if key not in self._cells_from:
            group = self._ranks[key].tolist()
            self._cells_from[key] = self._cut(self.src.pool.teams(group) if self.src.pool else [(r,) for r in group])
        return self._cells_from[key]

    def _nearest_copy(self, piece: int, target: int) -> int:
        """The target's usual copy, unless that has the piece on another host and some copy has it on this one."""
        copy, per_host = int(self._copy_for[self.dst.mesh.place(target)]), self.ranks_per_host
        if per_host is None or self._ranks.shape[2] > 1:
            return copy
        holders = self._ranks[:, piece, 0]
        near = holders // per_host == target // per_host
        if near[copy]:
            return copy
        if self.dst.layout.partials:
            mesh, kept = self.dst.mesh, tuple(axis for axis, _ in self.dst.layout.partials)
            near &= indices(mesh, kept)[list(map(mesh.place, holders))] == mesh.index(kept, target)
        [copies] = near.nonzero()
        return int(copies[target % len(copies)]) if len(copies) else copy

    def _cut(self, terms: list[Team]) -> list[Cell]:
        """The region whose terms these teams have, cut wherever one of them passes from a member to the next."""
        region = self._unpooled.region(terms[0][0])
        assert region is not None
        if self.src.pool is None:
            return [(region, dict.fromkeys(rank for (rank,) in terms))]
        dim = self.src.pool.dim
        # Each cut, with the member that has it in a team of each size.
        cuts: list[tuple[Span, dict[int, int]]] = [(region[dim], {})]
        for size in sorted(set(map(len, terms))):
            pairs = product(cuts, enumerate(self.src.pool.shares(region[dim], size)))
            cuts = [(part, held | {size: i}) for (span, held), (i, share) in pairs if (part := intersect(span, share))]
        return [
            ((*region[:dim], span, *region[dim + 1 :]), dict.fromkeys(team[members[len(team)]] for team in terms))
            for span, members in cuts
        ]


transfers_between = lru_cache(maxsize=256)(Transfers)
