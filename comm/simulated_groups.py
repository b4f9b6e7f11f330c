"""Delivers the messages of `simulate`. As under NCCL, only a rank's oldest open call on a group is active."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch

from meshwright.base.errors import CommunicationError
from meshwright.base.torch_compat import without_dispatch_modes
from meshwright.comm.communicator import CollectiveCall, Group, Message, Tag
from meshwright.comm.error_texts import different_calls

_OPS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


class SimulatedCall:
    """Holds one rank's part in a call."""

    def __init__(self, rank: int, group: Group, tag: Tag) -> None:
        self.rank, self.group, self.tag, self.done = rank, group, tag, False
        self.stream = _current_stream(group.device)
        """This stream has produced the call's tensors, and will use them."""


class SimulatedBatch(SimulatedCall):
    """Holds, by peer, the sends and receives of a batch that have not met their other end yet."""

    def __init__(
        self, rank: int, group: Group, tag: Tag, sends: Sequence[Message], receives: Sequence[Message]
    ) -> None:
        super().__init__(rank, group, tag)
        self.sends, self.receives = _by_peer(sends), _by_peer(receives)

    @property
    def peers(self) -> list[int]:
        return sorted({*self.sends, *self.receives})


class SimulatedCollective(SimulatedCall):
    """Holds a call that needs all of its group at once: a collective, or `share_text`."""

    def __init__(self, rank: int, group: Group, tag: Tag, given: CollectiveCall | str) -> None:
        super().__init__(rank, group, tag)
        self.given: Any = given
        self.texts: dict[str, list[int]] = {}


class _GroupQueues:
    """Holds each member's open calls on one group, and the members whose oldest call is a collective."""

    def __init__(self) -> None:
        self.calls: dict[int, deque[SimulatedCall]] = {}
        self.joined: dict[int, SimulatedCollective] = {}

    def oldest(self, rank: int) -> SimulatedCall | None:
        return calls[0] if (calls := self.calls.get(rank)) else None


class SimulatedNetwork:
    """Holds all groups of one simulation."""

    def __init__(self) -> None:
        self._groups: dict[object, _GroupQueues] = {}

    def start(self, call: SimulatedCall) -> None:
        """Queue a call, and deliver all that can then be delivered."""
        queues = self._groups.get(call.group.key) or self._groups.setdefault(call.group.key, _GroupQueues())
        queues.calls.setdefault(call.rank, deque()).append(call)
        active = [call] if queues.oldest(call.rank) is call else []
        while active:
            for ended in _advance(active.pop(), queues):
                ended.done = True
                queues.calls[ended.rank].popleft()
                active += filter(None, [queues.oldest(ended.rank)])

    def oldest(self, call: SimulatedCall) -> SimulatedCall:
        """Return the call that an open one waits behind, or else that call itself."""
        return self._groups[call.group.key].calls[call.rank][0]

    def missing(self, call: SimulatedCall) -> list[int]:
        """Return the ranks that an active call waits for."""
        joined = self._groups[call.group.key].joined
        return (
            call.peers
            if isinstance(call, SimulatedBatch)
            else [rank for rank in call.group.ranks if rank not in joined]
        )


def _advance(call: SimulatedCall, queues: _GroupQueues) -> list[SimulatedCall]:
    """Do what an active call can do now. Returns the calls that this has ended."""
    if isinstance(call, SimulatedCollective):
        queues.joined[call.rank] = call
        if len(queues.joined) < len(call.group.ranks):
            return []
        members, queues.joined = [queues.joined[rank] for rank in call.group.ranks], {}
        _run_collective(members)
        return list(members)
    assert isinstance(call, SimulatedBatch)
    others = [other for peer in call.peers if isinstance(other := queues.oldest(peer), SimulatedBatch)]
    for other in others:
        _deliver(call, other)
        _deliver(other, call)
    return [batch for batch in (call, *others) if not (batch.done or batch.sends or batch.receives)]


def _deliver(sending: SimulatedBatch, receiving: SimulatedBatch) -> None:
    source, target = sending.rank, receiving.rank
    while target in sending.sends and source in receiving.receives:
        data, buffer = _pop(sending.sends, target), _pop(receiving.receives, source)
        if sending.tag != receiving.tag or data.numel() != buffer.numel():
            sent, wanted = (*sending.tag, f"{data.numel()} bytes"), (*receiving.tag, f"{buffer.numel()} bytes")
            raise CommunicationError(different_calls(source, sent, target, wanted))
        with _copying([sending, receiving]):
            buffer.copy_(data)


def _run_collective(members: list[SimulatedCollective]) -> None:
    """Compute every member's result. The members have compared their tags, so their calls are alike."""
    first = members[0].given
    if isinstance(first, str):
        texts: dict[str, list[int]] = {}
        for member in members:
            texts.setdefault(member.given, []).append(member.rank)
            member.texts = texts
        return
    with _copying(members):
        inputs = [member.given.input.to(first.input.device) for member in members]
        if first.kind == "all-gather":
            results = [torch.cat(inputs)] * len(members)
        elif first.kind == "all-to-all":
            results = list(torch.stack([x.view(len(members), -1) for x in inputs], 1).flatten(1))
        else:
            total = reduce(_OPS[first.op], inputs)
            results = [total] * len(members) if first.kind == "all-reduce" else list(total.view(len(members), -1))
        for member, result in zip(members, results, strict=True):
            member.given.output.copy_(result)


@contextmanager
def _copying(calls: Sequence[SimulatedCall]) -> Iterator[None]:
    """Any rank may be the running thread, so the copies must not depend on its modes or its stream.

    Only inference mode may write to both kinds of tensor.
    """
    own = _current_stream(calls[0].group.device)
    others = {call.stream for call in calls} - {own}
    for stream in others:
        own.wait_stream(stream)
    with torch.inference_mode(), without_dispatch_modes():
        yield
    for stream in others:
        stream.wait_stream(own)


def _current_stream(device: torch.device) -> Any:
    module = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
    return module.current_stream(device) if module and hasattr(module, "current_stream") else None


def _by_peer(messages: Sequence[Message]) -> dict[int, deque[torch.Tensor]]:
    queues: dict[int, deque[torch.Tensor]] = {}
    for peer, data in messages:
        queues.setdefault(peer, deque()).append(data)
    return queues


def _pop(queues: dict[int, deque[torch.Tensor]], peer: int) -> torch.Tensor:
    data = queues[peer].popleft()
    if not queues[peer]:
        del queues[peer]
    return data
