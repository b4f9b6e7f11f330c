"""When a wrapped model's parameters and gradients travel.

A pass is one outermost forward call, or one backward. Its events are remembered, and while the next pass of its kind
repeats them, each gather starts one unit early. All ranks have seen the same passes, so they foresee the same. A
foreseen event may therefore send before its announcement is settled: a rank that does something else sends nothing
but its announcement, which the others read before they wait for anything later.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from meshwright.base import torch_compat
from meshwright.comm.buffers import Buffers
from meshwright.comm.world import communicator
from meshwright.parallel.events import Announcer, Event
from meshwright.parallel.first_step import FirstStep
from meshwright.parallel.fsdp.collectives import Gathering, Reduction
from meshwright.parallel.fsdp.param import Group, Sharded
from meshwright.placement.errors import UnsupportedError


@dataclass(eq=False)
class Traffic:
    name: str
    per_rank: bool
    announcer: Announcer
    lockstep: bool
    """Whether every event is announced. If no parameter is gathered and all see one batch, only whole passes are."""
    uneven: bool = False
    """Whether `uneven_calls` is active."""
    depth: int = 0
    """How many units are being called."""
    deferred: dict[Group, dict[int, Tensor | None]] | None = None
    """Sums of gradients that are not reduced yet, while reduction is deferred."""
    _places: list[int] = field(default_factory=list)
    """In autograd's order, the place before each unit that this pass has called."""
    _rounds: int = 1
    """The most that a reduction has taken."""
    _groups: dict[tuple[object, ...], Group] = field(default_factory=dict)
    _passes: dict[Event, list[Event]] = field(default_factory=dict)
    """The last pass that began with each event."""
    _seen: list[Event] = field(default_factory=list)
    _foreseen: Sequence[Event] = ()
    _early: Gathering | None = None
    _reductions: deque[Reduction] = field(default_factory=deque)
    _held: dict[Sharded, Tensor] = field(default_factory=dict)
    _buffers: Buffers = field(default_factory=Buffers)
    _in_backward: bool = False
    _following: bool = False

    def __post_init__(self) -> None:
        self._end = Event("ending a pass of", self.group(self.name, ()))
        self._first_step = FirstStep(self.announcer.mesh, self.name)

    def group(self, name: str, parameters: Sequence[Sharded]) -> Group:
        if (key := (name, *parameters)) not in self._groups:
            group = self._groups[key] = Group(name, tuple(parameters))
            self.announcer.learn(group)
        return self._groups[key]

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Around a unit's call. The outermost is a pass, unless backward is repeating it."""
        outermost = not self.depth and not torch_compat.in_backward()
        if outermost:
            with torch_compat.hidden_from_checkpoints():
                self._reset()
            if not self.uneven:
                self._first_step.starts_forward()
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1
        if outermost:
            with torch_compat.hidden_from_checkpoints():
                self._end_pass()

    def gather(self, group: Group) -> list[Tensor]:
        """This rank's piece of each parameter in use."""
        if group.parameters and all(parameter in self._held for parameter in group.parameters):
            return [self._held[parameter] for parameter in group.parameters]
        with self._event(Event("gathering", group)):
            early, self._early = self._early, None
            if early is None or early.group is not group or not early.current:
                self.announcer.settle()
                if early:
                    early.execution.finish()
                early = Gathering(group)
            elif early.execution.rounds_left:
                self.announcer.settle()
            pieces = early.execution.finish()
            del early
            self._prefetch()
        return pieces

    def hold(self, group: Group, pieces: Sequence[Tensor]) -> None:
        """Keep a unit's parameters through its backward, for the parts of it that checkpointing repeats."""
        self._enter_backward()
        self._held = dict(zip(group.parameters, pieces, strict=True))

    def start_backward(self, group: Group) -> None:
        with self._event(Event("starting the backward of", group)):
            self._prefetch()

    def put_off(self, node: object) -> None:
        """Move the node that waits for a unit's reduction before the units that ran before, one for each round.

        Backward takes nodes in the reverse of their order, so those units' backward then hides the messages.
        """
        earlier = self._places[-self._rounds :]
        self._places.append(torch_compat.reorder(node, earlier[0] if earlier else None))

    def reduce(self, group: Group, grads: Mapping[int, Tensor | None], *, defer: bool = False) -> Reduction | None:
        """Start to reduce a group's gradients, or add them to those that are deferred."""
        if any(grad is not None and grad.is_sparse for grad in grads.values()):
            raise UnsupportedError(f"{group.name} has a sparse gradient, which cannot be sharded. Set sparse=False.")
        if self._held.keys() == set(group.parameters):
            self._held = {}
        with self._event(Event("deferring" if defer else "reducing the gradients of", group)):
            if defer and self.deferred is not None:
                _accumulate(self.deferred.setdefault(group, {}), grads)
                return None
            # Earlier ones have had this unit's backward for their last round.
            while self._reductions and not self._reductions[0].execution.rounds_left:
                self._reductions.popleft().finish()
            for reduction in self._reductions:
                reduction.advance()
            self._reductions.append(Reduction(group, grads, self.per_rank))
            self._rounds = max(self._rounds, self._reductions[-1].execution.rounds_left + 1)
            return self._reductions[-1]

    def finish(self, reduction: Reduction) -> dict[int, Tensor]:
        """A reduction's gradients. Those before it end first, so that all ranks send in one order."""
        with self._buffers.in_use():
            while reduction in self._reductions:
                self.announcer.settle()
                self._reductions.popleft().finish()
        return reduction.take()

    def reduce_deferred(self, sums: Mapping[Group, Mapping[int, Tensor | None]]) -> None:
        """Reduce what was deferred, and add it to the parameters' gradients as a backward would."""
        self._reset()
        started = [self.reduce(group, grads) for group, grads in sums.items()]
        pairs = [
            (reduction.group.parameters[i].at_rest(), grad)
            for reduction in filter(None, started)
            for i, grad in self.finish(reduction).items()
        ]
        self._end_pass()
        if pairs:
            torch.autograd.backward([shard for shard, _ in pairs], [grad for _, grad in pairs])

    def follow(self) -> None:
        """Send this rank's shards to the ranks that still call the model, until none does."""
        self._following = True
        try:
            while self.lockstep:
                self.announcer.announce(None)
                if (event := self.announcer.settle()) is None:
                    return
                if event == self._end:
                    self._end_pass()
                else:
                    self.gather(event.group)
        finally:
            self._following = False

    @contextmanager
    def _event(self, event: Event) -> Iterator[None]:
        self._enter_backward()
        # A recomputation finds its parameters gathered already, or prefetches others, so it runs other operators.
        with torch_compat.hidden_from_checkpoints():
            self._note(event)
            with self._buffers.in_use():
                yield
        self._buffers.age()

    def _note(self, event: Event) -> None:
        if self.lockstep and not self._following:
            self.announcer.announce(event)
        place = len(self._seen)
        self._seen.append(event)
        if not place or list(self._foreseen[place : place + 1]) != [event]:
            self._foreseen = () if place else self._passes.get(event, ())
            self.announcer.settle()
        elif communicator().waits_to_check:
            self.announcer.settle()  # A foreseen event would wait for a rank that is doing something else.

    def _enter_backward(self) -> None:
        if torch_compat.in_backward() and not self._in_backward:
            self._in_backward = True
            torch_compat.after_backward(self._end_pass)

    def _prefetch(self) -> None:
        ahead = (self._foreseen[i] for i in range(len(self._seen), len(self._foreseen)))
        if self._early is None and (following := next((event for event in ahead if event.kind == "gathering"), None)):
            self._early = Gathering(following.group)

    def _end_pass(self) -> None:
        if self._seen:
            self._passes[self._seen[0]] = self._seen
        if not self.lockstep:
            self.announcer.compare([*self._seen, self._end])
        elif not self._following:
            self.announcer.announce(self._end)
        forward, reduced = not self._in_backward, any(event.kind == "reducing the gradients of" for event in self._seen)
        self._reset()
        self._first_step.ends_pass(forward=forward, reduced=reduced)

    def _reset(self) -> None:
        """Also ends what a pass that raised has left."""
        early, self._early = self._early, None
        self._seen, self._foreseen, self._held, self._in_backward, self._places = [], (), {}, False, []
        self.announcer.settle()
        if early:
            early.execution.finish()
        while self._reductions:
            self._reductions.popleft().finish()
        self._buffers.clear()


def _accumulate(sums: dict[int, Tensor | None], grads: Mapping[int, Tensor | None]) -> None:
    for i, grad in grads.items():
        if (total := sums.setdefault(i, None)) is not None and grad is not None:
            total += grad
        elif grad is not None:
            wide = torch.promote_types(grad.dtype, torch.float32)
            sums[i] = grad.to(wide, memory_format=torch.contiguous_format, copy=True)
