"""Runs plans on local tensors. It knows nothing of autograd or of DistTensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby

import torch

from meshwright.placement.layout import Shape
from meshwright.placement.region import volume
from meshwright.reshard.communicator import Message
from meshwright.reshard.messages import post
from meshwright.reshard.plan import Plan
from meshwright.reshard.step import Step
from meshwright.reshard.transfer import incoming, outgoing, reduced, regions
from meshwright.reshard.window import Window
from meshwright.reshard.world import communicator

_COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


def execute(
    plans: Sequence[Plan],
    pieces: Sequence[torch.Tensor],
    into: Sequence[torch.Tensor] | None = None,
    purpose: str = "reshard",
) -> list[torch.Tensor]:
    """This rank's new piece of each tensor. The plans advance together, so they share their rounds of messages.

    A result is new memory, or its tensor in `into`. Only an empty plan or a relabel returns the piece itself.
    """
    rank = communicator().rank
    pieces = list(pieces)
    with torch.no_grad():
        for number in range(max((len(plan.steps) for plan in plans), default=0)):
            batch, steps = _Round(), []
            for i, plan in enumerate(plans):
                if number < len(plan.steps) and (step := plan.steps[number]).kind != "relabel":
                    out = into[i] if into and number == len(plan.steps) - 1 else None
                    pieces[i] = batch.add(_route(step, rank), pieces[i], out)
                    steps += [step] if step.cost.messages else []
            batch.run((purpose, *steps))
        for piece, out in zip(pieces, into or (), strict=False):
            if piece is not out:
                out.copy_(piece)
    return list(into or pieces)


@dataclass(frozen=True, slots=True)
class _Route:
    """One rank's part in a step, in local positions."""

    shape: Shape
    sends: tuple[tuple[int, Window], ...] = ()
    fills: tuple[tuple[Window, tuple[int | Window, ...]], ...] = ()
    """Each window of the result, with its terms: a peer that sends one, or the window of the rank's own."""
    op: str = "sum"
    divisor: int = 1
    zeros: bool = False


@lru_cache(maxsize=8192)
def _route(step: Step, rank: int) -> _Route:
    shape, src, dst = step.shape, step.src, step.dst
    held, wanted = regions(src, shape).get(rank, ()), regions(dst, shape).get(rank, ())
    local_shape = dst.local_shape(shape, rank)
    if step.kind == "defer":
        # Of the replicas that become terms of a sum, the first keeps the value. That is exact; dividing is not.
        sums = [axis for axis, op in dst.pending if op == "sum" and axis in src.replicated_axes]
        if rank in src.mesh and volume(held) and src.mesh.index(sums, rank) == 0:
            return _Route(local_shape, fills=((Window(wanted, held), (Window(held, held),)),), zeros=held != wanted)
        return _Route(local_shape, zeros=True)
    sends = tuple((t.target, Window(held, t.region)) for t in outgoing(shape, src, dst, rank))
    fills = tuple(
        (Window(wanted, region), tuple(Window(held, region) if t.source == rank else t.source for t in terms))
        for region, terms in groupby(incoming(shape, src, dst, rank), key=lambda t: t.region)
    )
    applied = reduced(src, dst)
    divisor = src.mesh.count(axis for axis, op in applied if op == "avg")
    return _Route(local_shape, sends, fills, applied[0][1] if applied else "sum", divisor)


class _Round:
    """The messages of several steps, and the local work to do while they travel and after."""

    def __init__(self) -> None:
        self.sends: list[Message] = []
        self.receives: list[Message] = []
        self.meanwhile: list[Callable[[], None]] = []
        self.afterwards: list[Callable[[], None]] = []

    def add(self, route: _Route, piece: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        """Join one step in. Its result is returned at once, and is filled by `run`."""
        if out is None:
            out = piece.new_empty(route.shape)
        if route.zeros:
            out.zero_()
        self.sends += [(peer, window.read(piece)) for peer, window in route.sends]
        for window, sources in route.fills:
            # The result itself can take in one of the first two terms, since those two commute.
            home = window.view(out)
            terms = []
            for number, source in enumerate(sources):
                if isinstance(source, Window):
                    terms.append(source.read(piece))
                    continue
                if home is not None and number < 2:
                    terms.append(home)
                    home = None
                else:
                    terms.append(piece.new_empty(window.shape))
                self.receives.append((source, terms[-1]))
            arriving = not all(isinstance(source, Window) for source in sources)
            (self.afterwards if arriving else self.meanwhile).append(partial(_fill, route, window, out, terms))
        return out

    def run(self, purpose: tuple[object, ...]) -> None:
        wait = post(self.sends, self.receives, purpose)
        for work in (*self.meanwhile, wait, *self.afterwards):
            work()


def _fill(route: _Route, window: Window, out: torch.Tensor, terms: list[torch.Tensor]) -> None:
    """Reduce the terms in order, so that all replicas get the same bits, and write the result."""
    total, home = terms[0], window.view(out)
    if len(terms) > 1:
        if out.is_floating_point() and out.itemsize < 4:
            terms, home = [term.float() for term in terms], None
        total = _COMBINE[route.op](terms[0], terms[1], out=home)
        for term in terms[2:]:
            _COMBINE[route.op](total, term, out=total)
        if route.divisor != 1:
            total.div_(route.divisor)
    if home is None or total.data_ptr() != home.data_ptr():
        window.write(out, total.to(out.dtype))
