"""One rank's part in a plan, in local positions. Pure: the executor follows a route, and `scratch` measures it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meshwright.placement.layout import Shape
from meshwright.placement.region import Region, extent, overlap, volume
from meshwright.reshard.planner.collective import CollectiveKind
from meshwright.reshard.planner.local_slice import LocalSlice, SliceStack
from meshwright.reshard.planner.shard_table import ShardTable
from meshwright.reshard.planner.step import Step
from meshwright.reshard.planner.transfers import reduced, transfers_between


class Fill(NamedTuple):
    """A window of the step's result, and its terms: each a peer that sends one, or the window of the rank's own."""

    window: LocalSlice
    terms: tuple[int | LocalSlice, ...]
    lands: int | None
    """The term that is received where it is reduced. It can be one of the first two, since those commute."""


class Exchange(NamedTuple):
    """A rank's part in a collective. Each side has one window for every member, or one for them all."""

    kind: CollectiveKind
    ranks: tuple[int, ...]
    sent: SliceStack
    received: SliceStack
    unreduced: bool
    """Whether a term arrives from every member, for this rank to reduce."""


@dataclass(frozen=True, slots=True)
class Route:
    """One step, on one rank."""

    step: Step
    sends: tuple[tuple[int, LocalSlice], ...]
    fills: tuple[Fill, ...]
    op: str
    divisor: int
    shape: Shape
    """Of the tensor that the step writes to."""
    final: bool
    """Whether that tensor is the plan's result."""
    exchange: Exchange | None = None
    """Set, in place of `sends` and `fills`, if the step is a collective in which this rank has something to do."""


def rank_schedule(steps: Sequence[Step], rank: int, tile: Region | None = None) -> list[Route]:
    """The routes that move the tensor, or its part in `tile`. There are none for a relabel."""
    steps = [step for step in steps if step.kind != "relabel"]
    if not steps:
        return []
    source, result = steps[0].before.region(rank), steps[-1].after.region(rank)
    found: list[Route] = []
    for step in steps:
        wanted = _within(step.after, rank, tile)
        # What the last step would only copy is put in its place at once.
        final = step is steps[-1] or (step is steps[-2] and _only_gathers(steps[-1]) and _inside(wanted, result))
        target = result if final else wanted
        frames = source or (), target or ()
        sends, fills = ((), ()) if step.collective else _moves(step, rank, tile, *frames)
        if found and found[-1].final:
            fills = tuple(fill for fill in fills if fill.lands is not None)
        shape = step.dst.local_shape(step.after.shape, rank) if target is None else extent(target)
        found.append(Route(step, sends, fills, *_reduction(step), shape, final, _exchange(step, rank, *frames)))
        source = target
    return found


def _moves(
    step: Step, rank: int, tile: Region | None, source: Region, target: Region
) -> tuple[tuple[tuple[int, LocalSlice], ...], tuple[Fill, ...]]:
    """`source` and `target` are the regions of the tensors that the step reads and writes."""
    src, dst, staged = step.src, step.dst, tile is not None
    outgoing: Iterable[tuple[int, Region]] = ()
    incoming: Iterable[tuple[Region, Iterable[int]]] = ()
    if step.kind != "defer":
        transfers = transfers_between(step.before, step.after, step.ranks_per_host)
        outgoing, incoming = transfers.outgoing(rank), transfers.incoming(rank)
    elif (held := step.before.region(rank)) is not None:
        # Of the replicas that become terms of a sum, the first keeps the value. That is exact; dividing is not.
        sums = [axis for axis, op in dst.partials if op == "sum" and axis in src.replicated_axes]
        incoming = [(held, [rank])] if src.mesh.index(sums, rank) == 0 else []

    windows: dict[Region, LocalSlice] = {}

    def own(part: Region) -> LocalSlice:
        """Peers that get the same part share a window, which is packed once."""
        return windows.get(part) or windows.setdefault(part, LocalSlice(source, part, staged))

    sends = [(peer, own(part)) for peer, region in outgoing if volume(part := _clipped(region, tile))]
    fills = []
    for region, peers in incoming:
        if volume(part := _clipped(region, tile)):
            terms = tuple(own(part) if peer == rank else peer for peer in peers)
            lands = next((number for number, term in enumerate(terms[:2]) if isinstance(term, int)), None)
            fills.append(Fill(LocalSlice(target, part, staged), terms, lands))
    return tuple(sends), tuple(fills)


def _exchange(step: Step, rank: int, source: Region, target: Region) -> Exchange | None:
    """The regions are as in `_moves`. A group whose parts are empty makes no call."""
    held, wanted = step.before.region(rank), step.after.region(rank)
    if not step.collective or held is None or wanted is None or not volume(own := overlap(held, wanted)):
        return None
    (kind, axes), mesh = step.collective, step.src.mesh
    ranks, sizes = mesh.group(axes, rank), [mesh.count([axis]) for axis in axes]
    reduces = step.before.partial_count > step.after.partial_count

    def windows(frame: Region, region: Region, others: ShardTable | None) -> SliceStack:
        if others is None:
            return SliceStack([LocalSlice(frame, own)], [])
        return SliceStack([LocalSlice(frame, overlap(region, others.region(peer) or ())) for peer in ranks], sizes)

    sent = windows(source, held, step.after if kind in ("reduce-scatter", "all-to-all") else None)
    received = windows(target, wanted, None if reduces else step.before)
    return Exchange(kind, ranks, sent, received, reduces and kind in ("all-gather", "all-to-all"))


def _reduction(step: Step) -> tuple[str, int]:
    """What combines a window's terms, and what divides the result."""
    applied = reduced(step.src, step.dst)
    if step.after.pool and step.after.pools_terms:
        applied = tuple(pair for pair in step.src.partials if pair[0] in step.after.pool.axes)
    # An average is divided when it is pooled, so that a low-precision sum cannot overflow on its way.
    divisor = 1 if step.before.pool else step.src.mesh.count(axis for axis, op in applied if op == "avg")
    return applied[0][1] if applied else "sum", divisor


def _within(held: ShardTable, rank: int, tile: Region | None) -> Region | None:
    region = held.region(rank)
    return None if region is None else _clipped(region, tile)


def _clipped(region: Region, tile: Region | None) -> Region:
    return region if tile is None else overlap(region, tile)


def _only_gathers(step: Step) -> bool:
    return step.kind != "defer" and not reduced(step.src, step.dst)


def _inside(inner: Region | None, outer: Region | None) -> bool:
    return inner is not None and outer is not None and volume(overlap(inner, outer)) == volume(inner)
