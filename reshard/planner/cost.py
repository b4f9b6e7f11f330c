"""How much each rank receives in a step, counted without listing the transfers, of which there may be n squared."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from meshwright.placement.mesh import Mesh
from meshwright.placement.region import intersect, length, volume
from meshwright.reshard.planner.shard_table import Cut, Numbers, ShardTable, grouped, indices
from meshwright.reshard.planner.transfers import reduced, supplying_copies, transfers_between


class Demand(NamedTuple):
    """For each rank of the destination mesh."""

    elements: Numbers
    crossing: Numbers
    """Those of the elements that come from other hosts."""
    messages: Numbers


def demand(src: ShardTable, dst: ShardTable, ranks_per_host: int | None) -> Demand:
    own = kept(src, dst)
    nothing = np.zeros_like(own)
    if dst.pools_terms:
        teams = dst.teams.of
        mates = np.array([len(teams[rank]) - 1 for rank in dst.mesh.ranks])
        return Demand(mates * own, nothing, mates * (own > 0))
    if src.pool and not src.teams.regular:
        return _listed(src, dst, src.pool.ranks_per_host)
    terms = src.mesh.count(axis for axis, _ in reduced(src.layout, dst.layout))
    if src.pools_terms:
        terms //= max(src.teams.sizes)
    elements = terms * dst.volumes - own
    messages = prod(map(_touched, src.cuts, dst.cuts), start=nothing + terms) - (own > 0)
    if ranks_per_host is None or (src.pool and not src.pools_terms):
        return Demand(elements, nothing, messages)
    return Demand(elements, terms * dst.volumes - _on_host(src, dst, ranks_per_host), messages)


def kept(src: ShardTable, dst: ShardTable) -> Numbers:
    """For each rank of `dst`, the elements of its region that it has in `src` already."""
    return _common(src, dst, 1)[:, 0]


def same_regions(src: ShardTable, dst: ShardTable) -> bool:
    if not same_ranks(src.mesh, dst.mesh):
        return False
    order = places(src.mesh, dst.mesh)
    return all(
        np.array_equal(_shared(a, b, 1)[:, 0], b.lengths) and np.array_equal(a.lengths[order], b.lengths)
        for a, b in zip(src.cuts, dst.cuts, strict=True)
    )


@lru_cache(maxsize=256)
def same_ranks(first: Mesh, second: Mesh) -> bool:
    return set(first.ranks) == set(second.ranks)


def places(src: Mesh, dst: Mesh) -> Numbers:
    """For each rank of `dst`, its place in `src`, or -1."""
    return _mates(src, dst, 1)[:, 0]


def least_elements(src: ShardTable, dst: ShardTable) -> tuple[int, int]:
    """What no plan can beat: the elements that the busiest rank receives, and those that all receive together.

    An element with t terms and c copies takes t - 1 messages to be complete anywhere, and c - 1 more to be complete
    everywhere. It takes one more if none of those who want it has a term. At best, all ranks share that evenly.
    """
    own, applied = kept(src, dst), reduced(src.layout, dst.layout)
    deferred = [axis for axis, _ in reduced(dst.layout, src.layout)]
    terms, spread = src.mesh.count(axis for axis, _ in applied), dst.mesh.count(deferred)
    elements = prod(src.shape) * src.partial_count // terms
    if spread > 1:
        # Only one rank of a group has to end with an element, and each can keep a term.
        lacking = grouped(dst.mesh, deferred, dst.volumes)[:, 0] - grouped(dst.mesh, deferred, own).sum(1)
        busiest, total = -(-int(lacking.max()) // spread), elements * max(terms - spread, 0)
    elif terms == 1:
        return int((dst.volumes - own).max()), total_of(dst.volumes - own)
    else:
        busiest, total = int(dst.volumes.max()), elements * (terms + dst.copies - 2) + max(elements - total_of(own), 0)
    ranks = src.mesh.size + int((places(src.mesh, dst.mesh) < 0).sum())
    return max(busiest, -(-total // ranks)), total


def total_of(numbers: Numbers) -> int:
    """A sum that cannot overflow."""
    return sum(numbers.tolist())


def _on_host(src: ShardTable, dst: ShardTable, ranks_per_host: int) -> Numbers:
    """The elements that each rank gets from its own host, itself included. It mirrors the choices of `Transfers`."""
    mesh, layout = src.mesh, src.layout
    mates, terms = _mates(mesh, dst.mesh, ranks_per_host), [axis for axis, _ in reduced(layout, dst.layout)]
    if mesh.count(terms) > 1:
        across = tuple(axis for axis in mesh.axes if axis not in (*layout.split_axes, *terms))
        supplies = indices(mesh, across)[mates] == supplying_copies(mesh, across, dst.mesh, ranks_per_host)[:, None]
    else:
        # Any holder will do if it has the right pending term, but each piece counts once.
        partials = tuple(axis for axis, _ in dst.layout.partials)
        content = indices(mesh, (*layout.split_axes, *partials))
        hosts = np.array(mesh.ranks) // ranks_per_host
        first = np.zeros(mesh.size, np.bool_)
        first[np.unique(hosts * mesh.size + content, return_index=True)[1]] = True
        supplies = first[mates] & (indices(mesh, partials)[mates] == indices(dst.mesh, partials)[:, None])
    return (_common(src, dst, ranks_per_host) * supplies).sum(1)


def _listed(src: ShardTable, dst: ShardTable, ranks_per_host: int) -> Demand:
    """Where hosts cut groups unevenly there is no formula."""
    transfers, counts = transfers_between(src, dst, ranks_per_host), np.zeros((3, dst.mesh.size), np.int64)
    for place, rank in enumerate(dst.mesh.ranks):
        for region, sources in transfers.incoming(rank):
            remote = sum(source // ranks_per_host != rank // ranks_per_host for source in sources)
            others, size = len(sources) - (rank in sources), volume(region)
            counts[:, place] += (others * size, remote * size, others)
    return Demand(*counts)


def _common(src: ShardTable, dst: ShardTable, ranks_per_host: int) -> Numbers:
    """A row for each rank of `dst`: how many of its elements each rank of its host has in `src`."""
    present = (_mates(src.mesh, dst.mesh, ranks_per_host) >= 0).astype(np.int64)
    return prod((_shared(a, b, ranks_per_host) for a, b in zip(src.cuts, dst.cuts, strict=True)), start=present)


@lru_cache(maxsize=256)
def _mates(src: Mesh, dst: Mesh, ranks_per_host: int) -> Numbers:
    """A row for each rank of `dst`: the places in `src` of the ranks of its host, filled up with -1."""
    by_host: dict[int, list[int]] = {}
    for place, rank in enumerate(src.ranks):
        by_host.setdefault(rank // ranks_per_host, []).append(place)
    width = max(map(len, by_host.values()))
    rows = {host: row + [-1] * (width - len(row)) for host, row in by_host.items()}
    return np.array([rows.get(rank // ranks_per_host, [-1] * width) for rank in dst.ranks])


@lru_cache(maxsize=2048)
def _shared(src: Cut, dst: Cut, ranks_per_host: int) -> Numbers:
    """`_common` along one dim."""
    mates = _mates(src.mesh, dst.mesh, ranks_per_host)
    if len(src.spans) == 1:
        return np.broadcast_to(dst.lengths[:, None], mates.shape)
    if src.ends is not None and dst.ends is not None:
        old, new = src.ends[src.index[mates]], dst.ends[dst.index[:, None]]
        return np.maximum(np.minimum(old[..., 1], new[..., 1]) - np.maximum(old[..., 0], new[..., 0]), 0)
    pairs, which = np.unique(src.index[mates] * len(dst.spans) + dst.index[:, None], return_inverse=True)
    numbers = (divmod(pair, len(dst.spans)) for pair in pairs.tolist())
    return np.array([length(intersect(src.spans[a], dst.spans[b])) for a, b in numbers])[which.reshape(mates.shape)]


@lru_cache(maxsize=2048)
def _touched(src: Cut, dst: Cut) -> Numbers:
    """For each rank of `dst`, how many of the old pieces its span draws on."""
    return np.array([len(src.touching(span)) for span in dst.spans])[dst.index]
