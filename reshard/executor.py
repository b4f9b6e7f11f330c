"""Runs plans on local tensors. It knows nothing of autograd or of DistTensor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.base.errors import UnsupportedError
from meshwright.base.injection import injectable
from meshwright.comm.buffers import is_plain, new_buffer
from meshwright.comm.collectives import post_collective
from meshwright.comm.communicator import ACTIVATIONS, CollectiveCall, Communicator, Group, Message, Wait
from meshwright.comm.p2p import FUSE_BELOW, post_round
from meshwright.comm.world import communicator
from meshwright.reshard.planner.local_slice import LocalSlice
from meshwright.reshard.planner.memory import scratch_bytes
from meshwright.reshard.planner.plan import Plan, Reach
from meshwright.reshard.planner.rank_schedule import Exchange, Fill, Route, rank_schedule
from meshwright.reshard.planner.search import plan_for
from meshwright.reshard.planner.step import Step
from meshwright.reshard.reduce_ops import combine, combine_rows, pad
from meshwright.reshard.slices import (
    dense_slice,
    dense_stack,
    get_slice,
    read_slice,
    read_stack,
    view_slice,
    write_slice,
    write_stack,
)
from meshwright.reshard.watcher import ReshardWatcher


class Round(NamedTuple):
    """A plan's part in a round: point-to-point messages, or a collective with its group's ranks."""

    step: Step
    sends: list[Message]
    receives: list[Message]
    collective: tuple[CollectiveCall, tuple[int, ...]] | None = None


class _Move(NamedTuple):
    """A plan's part in the tag of a call. Its text has all that ranks could disagree on."""

    plan: Plan
    step: Step

    def __str__(self) -> str:
        plan, ndim = self.plan, len(self.plan.shape)
        tensor = f"{plan.shape} {str(plan.dtype).removeprefix('torch.')}"
        origin = "" if plan.src.mesh == plan.dst.mesh else f" on {plan.src.mesh}"
        way = f'from "{plan.src.notation(ndim)}"{origin} to "{plan.dst.notation(ndim)}" on {plan.dst.mesh}'
        options = {"topology": plan.topology, "memory_limit": plan.memory_limit}
        given = "".join(f", {name}={value}" for name, value in options.items() if value is not None)
        return f"{self.step.kind} of {tensor} {way}{given}"


Rounds = Iterator[Round | None]
"""One plan under way. For each round it yields its messages, and then None once it has to wait for them."""


def execute(
    plans: Sequence[Plan], pieces: Sequence[Tensor], into: Sequence[Tensor] | None = None, tag: str = "reshard"
) -> list[Tensor]:
    """This rank's new piece of each tensor. The plans advance together, so they share their rounds of messages.

    A result is new memory, or its tensor in `into`. Only an empty plan or a relabel returns the piece itself.
    """
    return begin(plans, pieces, into, tag)()


def begin(
    plans: Sequence[Plan], pieces: Sequence[Tensor], into: Sequence[Tensor] | None = None, tag: str = "reshard"
) -> Callable[[], list[Tensor]]:
    """`execute`, up to the start of the last round. The function that it returns does the rest.

    That rest sends nothing. So ranks may call it at different times, and do other work with each other before.
    """
    execution = Execution(plans, pieces, into, tag)
    while execution.rounds_left:
        execution.advance()
    return execution.finish


class Execution:
    """Plans under way, a round at a time. All ranks must start their rounds in one order among their other messages."""

    def __init__(
        self,
        plans: Sequence[Plan],
        pieces: Sequence[Tensor],
        into: Sequence[Tensor] | None = None,
        tag: str = "reshard",
        channel: str = ACTIVATIONS,
    ) -> None:
        here = communicator()
        plans = [_for_back_end(plan, piece.device, here) for plan, piece in zip(plans, pieces, strict=True)]
        if here.watchers and (talking := [plan for plan in plans if plan.rounds]):
            for watcher in here.watchers:
                if isinstance(watcher, ReshardWatcher):
                    watcher.reshards(tag, talking)
        self._tag, self._channel, self.rounds_left = tag, channel, 0
        self._results: list[Tensor] = []
        self._jobs: list[tuple[Plan, torch.device, Rounds]] = []
        self._wait: Wait | None = None
        # Few pieces need a gradient, and turning autograd off takes longer than a small step's copies do.
        self._mode = torch.no_grad if any(x.requires_grad for x in (*pieces, *(into or ()))) else nullcontext
        with self._mode():
            for i, (plan, piece) in enumerate(zip(plans, pieces, strict=True)):
                home = into[i] if into else None
                result, job = rounds_for(plan, here.rank, piece, home)
                self._results.append(result)
                if plan.rounds:
                    self._jobs.append((plan, piece.device, job))
                    self.rounds_left = max(self.rounds_left, plan.rounds)
                else:
                    next(job, None)

    def advance(self) -> None:
        """Wait for the round that is under way, and start the next, if there is one."""
        if not self.rounds_left:
            return
        # Plans with fewer rounds start later, so that all end together.
        jobs = [job for job in self._jobs if job[0].rounds >= self.rounds_left]
        self.rounds_left -= 1
        with self._mode():
            if self._wait:
                self._wait()
                self._wait = None
            self._wait = _start_round(jobs, self._tag, self._channel)

    def finish(self) -> list[Tensor]:
        while self.rounds_left:
            self.advance()
        if self._wait:
            with self._mode():
                self._wait()
                for *_, job in self._jobs:
                    next(job, None)
            self._wait = None
        return self._results


def _for_back_end(plan: Plan, device: torch.device, here: Communicator) -> Plan:
    """Callers plan for direct sends on one host, since their caches do not know the communicator."""
    if (native := here.is_native(device)) == plan.native and (plan.topology or not here.topology):
        return plan
    return plan_for(
        plan.shape, plan.src, plan.dst, plan.dtype, plan.topology or here.topology, plan.memory_limit, native
    )


def _start_round(jobs: list[tuple[Plan, torch.device, Rounds]], tag: str, channel: str) -> Wait:
    """The steps that are collectives go in their plans' order, and then the point-to-point ones in one batch."""
    fused: dict[object, tuple[Group, list[_Move], list[CollectiveCall]]] = {}
    direct: dict[torch.device, tuple[list[_Move], list[Message], list[Message]]] = {}
    for number, (plan, device, job) in enumerate(jobs):
        part = next(job)
        assert part
        if part.collective:
            call, group = part.collective[0], Group(part.collective[1], device, channel)
            # Groups may differ in their sizes, but must fuse alike, or their calls would come in different orders.
            key = (group, call.kind, call.op, plan.dtype) if part.step.cost.busiest < FUSE_BELOW else number
            _, moves, calls = fused.setdefault(key, (group, [], []))
            moves.append(_Move(plan, part.step))
            calls.append(call)
        elif not part.step.collective:
            moves, sends, receives = direct.setdefault(device, ([], [], []))
            moves.append(_Move(plan, part.step))
            sends += part.sends
            receives += part.receives
    waits = [post_collective(calls, (tag, *moves), group) for group, moves, calls in fused.values()]
    for device, (moves, sends, receives) in direct.items():
        if covering := _covering(tuple([move.plan.reach for move in moves]), communicator().rank, device, channel):
            waits.append(post_round(sends, receives, (tag, *moves), covering, FUSE_BELOW * (len(moves) > 1)))
    for *_, job in jobs:
        next(job)

    def wait() -> None:
        for arrive in waits:
            arrive()

    return waits[0] if len(waits) == 1 else wait


@lru_cache(maxsize=4096)
def _covering(reaches: tuple[Reach, ...], rank: int, device: torch.device, channel: str) -> Group | None:
    """The smallest group that some plans' messages to and from this rank stay in; None if it takes no part."""
    meshes = {mesh for ends, _ in reaches for mesh in ends}
    if not any(rank in mesh for mesh in meshes):
        return None
    if len(meshes) > 1:
        return Group.of({member for mesh in meshes for member in mesh.ranks}, device, channel)
    return Group.of(meshes.pop().group(list({axis for _, axes in reaches for axis in axes}), rank), device, channel)


@injectable
def rounds_for(plan: Plan, rank: int, piece: Tensor, into: Tensor | None) -> tuple[Tensor, Rounds]:
    """A plan's result, and the job that fills it."""
    if rank not in plan.routes:
        plan.routes[rank] = rank_schedule(plan.steps, rank, plan.tiling.first if plan.tiling else None)
    way = plan.routes[rank]
    if not way:
        return piece if into is None else into.copy_(piece), iter(())
    # A limit below what any tiling needs is met by sending straight from the piece.
    limit = None if plan.tiling or is_plain(piece) else plan.memory_limit
    if limit is not None and scratch_bytes(way, plan.dtype, contiguous=False) > limit:
        raise UnsupportedError(
            f"memory_limit={limit} leaves no room to stage anything, and rank {rank}'s piece is not contiguous. "
            "Give a larger limit."
        )
    result = new_buffer(piece, way[-1].shape) if into is None else into
    for route in way:
        if route.final:
            _prepare(route, result)

    def run() -> Rounds:
        for part in (rank_schedule(plan.steps, rank, tile) for tile in plan.tiling) if plan.tiling else [way]:
            source = piece
            for route in part:
                target = result if route.final else _prepare(route, new_buffer(piece, route.shape))
                if route.exchange:
                    yield from _take_collective(route, route.exchange, source, target)
                else:
                    yield from _take(route, source, target)
                source = target

    return result, run()


def _prepare(route: Route, target: Tensor) -> Tensor:
    """A deferring step fills only the rank's own part of its term."""
    return pad(target, route.step.dst.partials[0][1]) if route.step.kind == "defer" else target


def _take(route: Route, source: Tensor, target: Tensor) -> Rounds:
    """One step. `scratch_bytes` counts what is allocated here and in `_fill`."""
    outgoing: dict[LocalSlice, Tensor] = {}
    for _, window in route.sends:
        if window not in outgoing:
            dense = dense_slice(window, source)
            outgoing[window] = read_slice(window, source) if dense is None else dense
    receives: list[Message] = []
    awaited = []
    for fill in route.fills:
        if (lands := fill.lands) is not None:
            home, arriving = dense_slice(fill.window, target), {}
            for number, peer in enumerate(fill.terms):
                if isinstance(peer, int):
                    arriving[peer] = new_buffer(source, fill.window.shape) if home is None or number != lands else home
            receives += arriving.items()
            if home is None or len(fill.terms) > 1:
                awaited.append((fill, arriving))
    if route.step.cost.rounds:
        yield Round(route.step, [(peer, outgoing[window]) for peer, window in route.sends], receives)
    for fill in route.fills:
        if fill.lands is None:
            _fill(route, fill, {}, source, target)
    if route.step.cost.rounds:
        yield None
    for fill, arriving in awaited:
        _fill(route, fill, arriving, source, target)


def _take_collective(route: Route, exchange: Exchange, source: Tensor, target: Tensor) -> Rounds:
    """One step as a native collective. `scratch_bytes` counts what is allocated here."""
    kind, ranks, sent, received, unreduced = exchange
    home = None if unreduced else dense_stack(received, target)
    arrived = new_buffer(source, (received.size * (len(ranks) if unreduced else 1),)) if home is None else home
    if kind == "all-reduce":
        given = read_stack(sent, source, arrived)
    elif (dense := dense_stack(sent, source)) is not None:
        given = dense
    else:
        given = read_stack(sent, source, new_buffer(source, (sent.size,)))
    op = "sum" if route.op == "avg" else route.op
    yield Round(route.step, [], [], (CollectiveCall(kind, arrived, given, op), ranks))
    yield None
    if unreduced:
        arrived = combine_rows(route.op, route.divisor, arrived.view(len(ranks), -1))
    elif route.divisor != 1:
        arrived.div_(route.divisor)
    if arrived is not home:
        write_stack(received, target, arrived)


def _fill(route: Route, fill: Fill, arrived: dict[int, Tensor], source: Tensor, target: Tensor) -> None:
    window, home = fill.window, view_slice(fill.window, target)
    only_copies = len(fill.terms) == 1 and route.divisor == 1
    if only_copies and home is not None and isinstance(fill.terms[0], LocalSlice):
        read_slice(fill.terms[0], source, into=home)
        return
    terms = [arrived[term] if isinstance(term, int) else get_slice(term, source) for term in fill.terms]
    out = terms[fill.lands or 0] if home is None else home
    total = terms[0] if only_copies else combine(route.op, route.divisor, terms, out)
    if total is not home:
        write_slice(window, target, total)
