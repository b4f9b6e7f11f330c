"""Finds the rank at which a fault began.

A rank that loses a peer knows only of that peer, which may itself be waiting for another. So it raises an alarm in the
job's store. Every rank that can still answer then says what it is doing, and the chain of waits leads to the cause.
"""

import atexit
import json
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import torch.distributed as dist

from meshwright.comm.communicator import Purpose, describe
from meshwright.comm.deadline import within

T = TypeVar("T")

_POLL = 0.5
"""Seconds between a rank's looks at the alarm; more where thousands would load the store."""

_SHOWN = 8


class Waiting(NamedTuple):
    peers: Sequence[int]
    purpose: Purpose
    since: float


class _Answer(NamedTuple):
    text: str
    peers: Sequence[int] = ()
    """Those that the rank waits for."""
    call: Sequence[str] = ()
    seconds: float = 0.0
    ended: bool = False


class RollCall:
    """One rank's part. A store that rank 0 holds may go at any time, so only a `lasting` one is watched."""

    def __init__(self, store: dist.Store, rank: int, world_size: int, *, lasting: bool) -> None:
        self.waiting: Waiting | None = None
        """The communicator sets it around each wait, and leaves it set if that fails."""
        self._store, self._rank, self._lasting = store, rank, lasting
        self._poll = max(_POLL, world_size / 2000)
        self._patience = 2 + 2 * self._poll
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="meshwright roll call", daemon=True)
        if lasting:
            self._thread.start()
        atexit.register(self._leave)

    def first_said(self, subject: str, own: str) -> tuple[int, str]:
        """The first rank that spoke of a subject, and what it said."""
        said = json.dumps([self._rank, own])
        with suppress(RuntimeError):
            said = self._store.compare_set(subject, "", said).decode() if self._lasting else said
        rank, text = json.loads(said)
        return rank, text

    def cause(self) -> str:
        """Why the ranks that this one waits for do not come."""
        silent = "The job's store does not answer either, so the host that holds it is down or cut off."
        return self._in_time(self._inquire) or silent

    def call_of(self, peer: int) -> Sequence[str] | None:
        """The purpose of a peer that has found, like this rank, that their calls differ."""

        def ask() -> Sequence[str] | None:
            deadline = self._alarm()
            while not ((answer := self._read(peer)) and self._rank in answer.peers) and time.monotonic() < deadline:
                time.sleep(0.05)
            return answer.call if answer else None

        return self._in_time(ask)

    def close(self) -> None:
        atexit.unregister(self._leave)
        self._closed.set()
        if self._lasting:
            self._thread.join(self._patience)

    def _inquire(self) -> str:
        deadline = self._alarm()
        while True:
            chain = self._chain()
            ends = {rank: answer for rank, answer in chain.items() if not (answer and answer.peers)}
            if time.monotonic() > deadline or (ends and all(answer and answer.ended for answer in ends.values())):
                break
            time.sleep(0.1)
        texts = [answer.text if answer else self._silent(rank) for rank, answer in (ends or chain).items()]
        title = [] if ends else [_why_a_circle({rank: answer.seconds for rank, answer in chain.items() if answer})]
        return "\n".join([*title, *texts[:_SHOWN]])

    def _chain(self) -> dict[int, _Answer | None]:
        """This rank, those that it waits for, those that they wait for, and so on."""
        found: dict[int, _Answer | None] = {}
        ranks = [self._rank]
        while ranks:
            if (rank := ranks.pop()) not in found:
                answer = found[rank] = self._read(rank)
                ranks += answer.peers if answer else ()
        return found

    def _silent(self, rank: int) -> str:
        if not self._lasting:
            return f"Rank {rank} has stalled or ended. Under torchrun or mw.launch, this error would say which."
        return f"Rank {rank} does not answer: it was killed, is frozen or cut off, or has not yet called Meshwright."

    def _alarm(self) -> float:
        """Returns the time by which every live rank will have answered."""
        self._post(self._state())
        self._store.set("alarm", "1")
        return time.monotonic() + self._patience

    def _state(self) -> _Answer:
        if waiting := self.waiting:
            peers, purpose, since = waiting
            seconds = time.monotonic() - since
            text = f"Rank {self._rank} has waited {seconds:.0f} s for {named(peers)} in: {describe(purpose)}"
            return _Answer(text, peers, list(map(str, purpose)), seconds)
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        stack = "".join(traceback.format_stack(frame, limit=_SHOWN)).rstrip() if frame else ""
        return _Answer(f"Rank {self._rank} has stalled, or needs a longer MESHWRIGHT_TIMEOUT. It is at:\n{stack}")

    def _watch(self) -> None:
        with suppress(RuntimeError):
            store = self._store.clone()  # The main thread may block on its own connection.
            while not self._closed.wait(self._poll):
                if store.check(["alarm"]):
                    store.set(str(self._rank), json.dumps(self._state()))

    def _leave(self) -> None:
        """Say at exit how this rank ended. One that lost a peer is only a link in the chain."""
        self.close()
        if self._lasting and not self.waiting:
            error = getattr(sys, "last_value", None)
            trace = "".join(traceback.format_exception(error)).rstrip() if error else ""
            how = f"raised:\n{trace}" if error else "has ended without making that call."
            self._in_time(lambda: self._post(_Answer(f"Rank {self._rank} {how}", ended=True)))

    def _post(self, answer: _Answer) -> None:
        self._store.set(str(self._rank), json.dumps(answer))

    def _read(self, rank: int) -> _Answer | None:
        return _Answer(*json.loads(self._store.get(str(rank)))) if self._store.check([str(rank)]) else None

    def _in_time(self, work: Callable[[], T]) -> T | None:
        """None if the store fails. One behind a dead link would keep its caller for the whole timeout again."""
        with suppress(RuntimeError, TimeoutError):
            return within(self._patience + 2, work)
        return None


def _why_a_circle(waits: dict[int, float]) -> str:
    """A rank that was only slow finds the others' connections closed, and so seems to wait for them too."""
    last = min(waits, key=waits.__getitem__)
    if 2 * waits[last] < max(waits.values()):
        return f"Rank {last} came long after the others. If its call is right, it needs a longer MESHWRIGHT_TIMEOUT."
    return "These ranks wait for each other. All ranks of a mesh must make the same calls."


def named(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {list(ranks)}"
