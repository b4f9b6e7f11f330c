"""What a rank hands to its back end."""

from contextlib import contextmanager
from typing import NamedTuple

from meshwright.comm.world import communicator


class BackendCall(NamedTuple):
    kind: str
    """A collective's name, "messages" for a batch of sends and receives, or "check"."""
    ranks: tuple
    channel: str
    title: str


@contextmanager
def calls_made():
    here, calls = communicator(), []
    own = type(here)

    def start(sends, receives, tag, group):
        calls.append(BackendCall("messages", group.ranks, group.channel.split()[0], tag[0]))
        return own._start(here, sends, receives, tag, group)

    def start_collective(call, tag, group, nbytes):
        calls.append(BackendCall(call.kind, group.ranks, group.channel.split()[0], tag[0]))
        return own._start_collective(here, call, tag, group, nbytes)

    def trade(targets, sources, ranks, *text):
        calls.append(BackendCall("check", tuple(ranks), "checks", next(iter(targets.values()))[0]))
        return own._trade(here, targets, sources, ranks, *text)

    vars(here).update(_start=start, _start_collective=start_collective, _trade=trade)
    try:
        yield calls
    finally:
        del here._start, here._start_collective, here._trade
