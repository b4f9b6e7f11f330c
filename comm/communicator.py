"""The one thing that the library asks of a transport: a batch of sends and receives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING, Protocol

import torch

from meshwright.placement.mesh import Mesh
from meshwright.placement.topology import Topology

if TYPE_CHECKING:
    from meshwright.reshard.executor import Job
    from meshwright.reshard.planner.plan import Plan

Message = tuple[int, torch.Tensor]
"""A peer, and the tensor that goes to it or is filled from it."""

Purpose = tuple[object, ...]
"""What a batch is for, equal on all ranks that take part. Checks compare it, also as text, and errors print it."""

Wait = Callable[[], None]


@dataclass(frozen=True, slots=True)
class Counters:
    """One rank's traffic. Subtract an earlier reading to get the traffic since."""

    bytes_sent: int = 0
    bytes_received: int = 0
    messages_sent: int = 0
    messages_received: int = 0

    def __sub__(self, earlier: "Counters") -> "Counters":
        return Counters(
            self.bytes_sent - earlier.bytes_sent,
            self.bytes_received - earlier.bytes_received,
            self.messages_sent - earlier.messages_sent,
            self.messages_received - earlier.messages_received,
        )


class Watcher:
    """Is told of a rank's communication before it starts, and may refuse it."""

    def reshards(self, purpose: str, plans: Sequence["Plan"]) -> None:
        """Plans that need messages, though maybe none of this rank."""

    def messages(self, purpose: str, bytes_received: int) -> None:
        """A batch that belongs to no plan."""

    def attends(self, strategy: str) -> None:
        """Attention over a split sequence, by "ring", "ulysses" or "hybrid"."""


class Understudy(Protocol):
    """Stands in for the work that grows with the mesh, while `advise` rehearses a step on tensors without values."""

    def job(self, plan: "Plan", piece: torch.Tensor, into: torch.Tensor | None) -> tuple[torch.Tensor, "Job"]: ...

    def share(self, own: torch.Tensor, ranks: Sequence[int]) -> torch.Tensor: ...


class Communicator(ABC):
    """One rank's connection to the others.

    Callers keep to NCCL's rules, the strictest among the backends. There are no tags: messages between two ranks
    match in order. A rank's batches run in order, so sends and receives that depend on each other share a batch.
    """

    def __init__(self, rank: int, world_size: int, device: torch.device) -> None:
        self.rank = rank
        self.world_size = world_size
        self.device = device
        """Where to put a message that has no device of its own, such as a shape."""
        self.counters = Counters()
        self.watchers: tuple[Watcher, ...] = ()
        self.topology: Topology | None = None
        """What reshards are planned for, unless they are given one."""
        self.understudy: Understudy | None = None
        self.checked: dict[frozenset[int], int] = {}
        """Ranks among which real processes compare every call, each with the forward passes for which they will."""

    @property
    def has_values(self) -> bool:
        """False in a rehearsal, whose tensors may have only shapes."""
        return self.understudy is None

    @property
    def waits_to_check(self) -> bool:
        """Whether `start` may wait until its peers have started their batches."""
        return False

    def compare(self, mesh: Mesh, purpose: Purpose) -> None:
        """Where calls are checked, check one that all ranks of a mesh make, and that sends nothing itself."""
        if self.rank not in mesh:
            return
        place = mesh.place(self.rank)
        if peers := {mesh.ranks[(place + step) % mesh.size] for step in (-1, 1)} - {self.rank}:
            self._compare(peers, purpose)

    def start(self, sends: Sequence[Message], receives: Sequence[Message], purpose: Purpose) -> Wait:
        """Start a batch of flat, non-empty uint8 tensors. Leave them alone until the returned wait has ended."""
        if not sends and not receives:
            return lambda: None
        before = self.counters
        self.counters = Counters(
            before.bytes_sent + sum(data.numel() for _, data in sends),
            before.bytes_received + sum(data.numel() for _, data in receives),
            before.messages_sent + len(sends),
            before.messages_received + len(receives),
        )
        return self._start(sends, receives, purpose)

    @abstractmethod
    def _start(self, sends: Sequence[Message], receives: Sequence[Message], purpose: Purpose) -> Wait: ...

    def _compare(self, peers: set[int], purpose: Purpose) -> None:  # noqa: B027
        """With no peers, as in a rehearsal, there is nothing to compare."""


def describe(purpose: Sequence[object]) -> str:
    """A purpose in words; a long one is cut short."""
    more = f" and {len(purpose) - 3} more" if len(purpose) > 3 else ""
    return "; ".join(f"{part!s:.500}" for part in purpose[:3]) + more


def disagreement(first: int, call: Sequence[object], second: int, other: Sequence[object]) -> str:
    """Two ranks' purposes, each by its title and the first part in which they differ."""
    place = next((i for i, (a, b) in enumerate(zip_longest(call[1:], other[1:]), 1) if a != b), 1)
    calls = sorted([(first, call), (second, other)], key=lambda pair: pair[0])
    lines = [f"  rank {rank}: {describe([parts[0], *parts[place : place + 1]])}" for rank, parts in calls]
    return "\n".join([f"Ranks {calls[0][0]} and {calls[1][0]} are not making the same call.", *lines])
