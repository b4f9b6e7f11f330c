"""What a wrapped model does next, and the check that all ranks do the same.

Each rank's own data may steer its control flow, and blocks of one size could be mixed up unnoticed. So each event is
announced to all ranks, ahead of its messages.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

import torch

from meshwright.comm.p2p import share
from meshwright.comm.world import communicator
from meshwright.parallel.agreement import digest
from meshwright.parallel.fsdp.param import Group
from meshwright.placement.errors import CommunicationError
from meshwright.placement.mesh import Mesh

Kind = Literal["gathering", "reducing the gradients of", "deferring", "starting the backward of", "ending a pass of"]

_IDLE = 0


class Event(NamedTuple):
    kind: Kind
    group: Group

    def __str__(self) -> str:
        return f"{self.kind} {self.group.name}"


@dataclass(eq=False)
class Announcer:
    mesh: Mesh
    _codes: dict[Event, int] = field(default_factory=dict)
    _events: dict[int, Event] = field(default_factory=dict)
    _open: Callable[[], torch.Tensor] | None = None
    _fault: str = ""
    """After a disagreement, messages may be left without a partner, so the model cannot be used again."""

    def learn(self, group: Group) -> None:
        """Give each of a group's events a number, which is the same on all ranks."""
        first = int(digest([group.name, *(parameter.name for parameter in group.parameters)]), 16) * 8 + 1
        for number, kind in enumerate(get_args(Kind), first):
            self._codes[Event(kind, group)], self._events[number] = number, Event(kind, group)

    def announce(self, event: Event | None) -> None:
        """Start telling the others, once the event before is settled. None says that this rank only follows them."""
        self.settle()
        self._open = self._share([_IDLE if event is None else self._codes[event]])

    def compare(self, events: Sequence[Event]) -> None:
        """Raise on every rank unless all have had these events. It takes one small round if they have."""
        self.settle()
        own = [self._codes[event] for event in events]
        summaries = self._share([len(own), int(digest(own), 16)])()
        if (summaries != summaries[0]).any():
            codes = self._share(own + own[-1:] * (int(summaries[:, 0].max()) - len(own)))()
            self._agreed(next(column for column in codes.T if (column != column[0]).any()))

    def settle(self) -> Event | None:
        """The event that was announced last, unless all ranks only follow. It raises on every rank if they differ."""
        if self._fault:
            raise CommunicationError(self._fault)
        if self._open is None:
            return None
        shared, self._open = self._open, None
        return self._agreed(shared()[:, 0])

    def _share(self, numbers: list[int]) -> Callable[[], torch.Tensor]:
        own = torch.tensor(numbers, device=communicator().device)
        return share(own, self.mesh.ranks, ("comparing what comes next",))

    def _agreed(self, given: torch.Tensor) -> Event | None:
        codes = given.cpu().numpy()
        if (codes == codes[0]).all():
            return self._events.get(int(codes[0]))
        ranks_by_code = defaultdict(list)
        for rank, code in zip(self.mesh.ranks, codes.tolist(), strict=True):
            ranks_by_code[code].append(rank)
        events = [self._events.get(code) for code in ranks_by_code if code != _IDLE]
        followable = events[0] and events[0].kind in ("gathering", "ending a pass of")
        if len(events) == 1 and followable:
            return events[0]
        groups = "; ".join(f"ranks {ranks} have {self._named(code)}" for code, ranks in ranks_by_code.items())
        self._fault = (
            f"The ranks disagree on what comes next: {groups}. All must run the same blocks in the same order, forward "
            "and backward. Where some make more forward calls than others, use mw.uneven_calls(model)."
        )
        raise CommunicationError(self._fault)

    def _named(self, code: int) -> str:
        return "finished" if code == _IDLE else repr(str(self._events.get(code, "a part of another model")))
