"""Works out one rank's part in a plan, in local positions. The executor runs it, and `memory` measures it."""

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


class SliceFill(NamedTuple):
    """Describes a slice of a step's result. Each operand is a peer that sends it, or a slice of this rank's shard."""

    where: LocalSlice
    operands: tuple[int | LocalSlice, ...]
    in_place: int | None
    """This operand is received straight into the result. It can be either of the first two, since those commute."""


class ScheduledCollective(NamedTuple):
    """Describes a rank's part in a collective. Each side has one slice for every member, or one for them all."""

    kind: CollectiveKind
    ranks: tuple[int, ...]
    sent: SliceStack
    received: SliceStack
    unreduced: bool
    """This is true if a partial value arrives from every member, for this rank to reduce."""


@dataclass(frozen=True, slots=True)
class ScheduledStep:
    """Describes what one rank does in one step."""

    step: Step
    sends: tuple[tuple[int, LocalSlice], ...]
    fills: tuple[SliceFill, ...]
    op: str
    divisor: int
    shape: Shape
    """The step writes to a tensor of this shape."""
    final: bool
    """This is true if that tensor is the plan's result."""
    collective: ScheduledCollective | None = None
    """It replaces `sends` and `fills` if the step is a collective in which this rank has something to do."""


def rank_schedule(steps: Sequence[Step], rank: int, tile: Region | None = None) -> list[ScheduledStep]:
    """Return what a rank does to move the tensor, or the part of it in `tile`. A relabel needs nothing done."""
    steps = [step for step in steps if step.kind != "relabel"]
    if not steps:
        return []
    source, result = steps[0].before.region(rank), steps[-1].after.region(rank)
    schedule: list[ScheduledStep] = []
    for step in steps:
        wanted = _within(step.after, rank, tile)
        # What the last step would only copy is put in its place at once.
        final = step is steps[-1] or (step is steps[-2] and _only_gathers(steps[-1]) and _inside(wanted, result))
        target = result if final else wanted
        frames = source or (), target or ()
        sends, fills = ((), ()) if step.collective else _sends_and_fills(step, rank, tile, *frames)
        if schedule and schedule[-1].final:
            fills = tuple(fill for fill in fills if fill.in_place is not None)
        shape = step.dst.local_shape(step.after.shape, rank) if target is None else extent(target)
        schedule.append(
            ScheduledStep(step, sends, fills, *_reduction(step), shape, final, _collective(step, rank, *frames))
        )
        source = target
    return schedule


def _sends_and_fills(
    step: Step, rank: int, tile: Region | None, source: Region, target: Region
) -> tuple[tuple[tuple[int, LocalSlice], ...], tuple[SliceFill, ...]]:
    """List a point-to-point step. `source` and `target` are the regions of the tensors that it reads and writes."""
    src, dst, staged = step.src, step.dst, tile is not None
    outgoing: Iterable[tuple[int, Region]] = ()
    incoming: Iterable[tuple[Region, Iterable[int]]] = ()
    if step.kind != "defer":
        transfers = transfers_between(step.before, step.after, step.ranks_per_host)
        outgoing, incoming = transfers.outgoing(rank) if step.cost.rounds else (), transfers.incoming(rank)
    elif (held := step.before.region(rank)) is not None:
        # Of the replicas that become a partial sum, the first keeps the value. That is exact; dividing is not.
        sums = [axis for axis, op in dst.partials if op == "sum" and axis in src.replicated_axes]
        incoming = [(held, [rank])] if src.mesh.index(sums, rank) == 0 else []

    slices: dict[Region, LocalSlice] = {}

    def own(part: Region) -> LocalSlice:
        """Locate a part of the rank's shard. Peers that get the same part share a slice, which is packed once."""
        return slices.get(part) or slices.setdefault(part, LocalSlice(source, part, staged))

    sends = [(peer, own(part)) for peer, region in outgoing if volume(part := _clipped(region, tile))]
    fills = []
    for region, peers in incoming:
        if volume(part := _clipped(region, tile)):
            operands = tuple(own(part) if peer == rank else peer for peer in peers)
            in_place = next((number for number, operand in enumerate(operands[:2]) if isinstance(operand, int)), None)
            fills.append(SliceFill(LocalSlice(target, part, staged), operands, in_place))
    return tuple(sends), tuple(fills)


def _collective(step: Step, rank: int, source: Region, target: Region) -> ScheduledCollective | None:
    """Describe a collective step, with regions as in `_sends_and_fills`. A group with empty parts makes no call."""
    held, wanted = step.before.region(rank), step.after.region(rank)
    if not step.collective or held is None or wanted is None or not volume(own := overlap(held, wanted)):
        return None
    (kind, axes), mesh = step.collective, step.src.mesh
    ranks, sizes = mesh.group(axes, rank), [mesh.count([axis]) for axis in axes]
    reduces = step.before.partial_count > step.after.partial_count

    def slices(frame: Region, region: Region, others: ShardTable | None) -> SliceStack:
        if others is None:
            return SliceStack([LocalSlice(frame, own)], [])
        return SliceStack([LocalSlice(frame, overlap(region, others.region(peer) or ())) for peer in ranks], sizes)

    sent = slices(source, held, step.after if kind in ("reduce-scatter", "all-to-all") else None)
    received = slices(target, wanted, None if reduces else step.before)
    return ScheduledCollective(kind, ranks, sent, received, reduces and kind in ("all-gather", "all-to-all"))


def _reduction(step: Step) -> tuple[str, int]:
    """Return the operator that combines a slice's operands, and the number that divides the result."""
    applied = reduced(step.src, step.dst)
    if step.after.intra_node and step.after.reduces_in_node:
        applied = tuple(pair for pair in step.src.partials if pair[0] in step.after.intra_node.axes)
    # An average is divided in its intra-node step, so that a low-precision sum cannot overflow on its way.
    divisor = 1 if step.before.intra_node else step.src.mesh.count(axis for axis, op in applied if op == "avg")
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
