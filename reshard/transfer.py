"""Who sends what to whom between two layouts.

One scheme serves every step. A rank's new region is cut by the old layout's regions, and each cut comes from one
holder; under a reduction it comes from one holder of each term. So a rank receives only what it lacks.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import lru_cache
from math import prod

from meshwright.placement.layout import Layout, Pending, Shape
from meshwright.placement.region import Region, Span, overlap, volume


@dataclass(frozen=True, slots=True)
class Transfer:
    """A region that one rank sends to another, or keeps."""

    source: int
    target: int
    region: Region


@lru_cache(maxsize=1024)
def regions(layout: Layout, shape: Shape) -> dict[int, Region]:
    """Every rank's region under a bound layout."""
    mesh = layout.mesh
    dims = [(p.axes, p.spans(size, mesh)) for p, size in zip(layout.partitions(len(shape)), shape, strict=True)]
    return {rank: tuple(spans[mesh.index(axes, rank)] for axes, spans in dims) for rank in mesh.ranks}


def reduced(src: Layout, dst: Layout) -> Pending:
    """The pending reductions that a move from `src` to `dst` has to apply."""
    return tuple(pair for pair in src.pending if src.mesh != dst.mesh or pair not in dst.pending)


def incoming(shape: Shape, src: Layout, dst: Layout, rank: int) -> list[Transfer]:
    """What `rank` gets, from itself too. The terms of one region stand together, in the same order on every rank."""
    if rank not in dst.mesh:
        return []
    held, wanted = regions(src, shape), regions(dst, shape)[rank]
    transfers = (Transfer(source, rank, overlap(held[source], wanted)) for source in _suppliers(src, dst)[rank])
    return [transfer for transfer in transfers if volume(transfer.region)]


def outgoing(shape: Shape, src: Layout, dst: Layout, rank: int) -> list[Transfer]:
    """What `rank` sends to others."""
    if rank not in src.mesh:
        return []
    held, wanted = regions(src, shape)[rank], regions(dst, shape)
    targets = (target for target, sources in _suppliers(src, dst).items() if target != rank and rank in sources)
    transfers = (Transfer(rank, target, overlap(held, wanted[target])) for target in targets)
    return [transfer for transfer in transfers if volume(transfer.region)]


def demand(shape: Shape, src: Layout, dst: Layout) -> dict[int, tuple[int, int]]:
    """The elements and the messages that each rank of `dst` receives, found without listing every transfer."""
    terms = src.mesh.count(axis for axis, _ in reduced(src, dst))
    held = regions(src, shape)
    dims = [_Pieces(p.spans(size, src.mesh)) for p, size in zip(src.partitions(len(shape)), shape, strict=True)]
    counts = {}
    for rank, wanted in regions(dst, shape).items():
        own = volume(overlap(held[rank], wanted)) if rank in held else 0
        sources = prod(pieces.touching(span) for pieces, span in zip(dims, wanted, strict=True))
        counts[rank] = (terms * volume(wanted) - own, terms * sources - bool(own))
    return counts


@lru_cache(maxsize=1024)
def _suppliers(src: Layout, dst: Layout) -> dict[int, dict[int, None]]:
    """For each target, the ordered set of ranks that hold one whole copy of the tensor between them.

    A rank of the source mesh uses the copy that it is part of: that is the nearest, and the only right one where a
    reduction stays pending. Other ranks take the copies in turn, to spread the load.
    """
    mesh = src.mesh
    within = [*src.split_axes, *(axis for axis, _ in reduced(src, dst))]
    across = [axis for axis in mesh.axes if axis not in within]
    copies = [dict.fromkeys(mesh.group(within, rank)) for rank in mesh.group(across, mesh.ranks[0])]
    outsiders = [rank for rank in dst.mesh.ranks if rank not in mesh]
    chosen = {rank: turn % len(copies) for turn, rank in enumerate(outsiders)}
    return {rank: copies[mesh.index(across, rank) if rank in mesh else chosen[rank]] for rank in dst.mesh.ranks}


class _Pieces:
    """The pieces of one dim, sorted so that those which touch a span can be counted quickly."""

    def __init__(self, spans: tuple[Span, ...]) -> None:
        tiles = sorted((part.start, piece) for piece, span in enumerate(spans) for part in span)
        self.starts = [start for start, _ in tiles]
        self.owners = [piece for _, piece in tiles]
        self.known: dict[Span, int] = {}

    def touching(self, span: Span) -> int:
        if span not in self.known:
            owners: set[int] = set()
            for part in span:
                first, last = bisect_right(self.starts, part.start) - 1, bisect_left(self.starts, part.stop)
                owners.update(self.owners[first:last])
            self.known[span] = len(owners)
        return self.known[span]
