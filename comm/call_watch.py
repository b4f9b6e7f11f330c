"""Lets the watchdog prove that a long wait will never end, well before the timeout.

Two ranks start the calls that they have in common in one order, so each can number them alike. A rank that has waited
for some seconds asks a peer, through the store, for its calls around that number. Three answers are a proof:

- The peer made another call under the same number.
- It has not started the call, and waits for a rank that has not started its call, and so on back to the first rank.
- That chain ends in a collective of the program's own, such as `dist.barrier()`, which the first rank has not entered.

A peer that is only slow gives none of them.
"""

import json
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

import torch.distributed as dist

from meshwright.comm.communicator import Tag
from meshwright.comm.error_texts import different_calls, remedy_for
from meshwright.comm.fingerprint import digest

_KEPT = 4096
"""This many calls are remembered. The host runs less far ahead of its device."""

_COMPARED = 32


@dataclass(eq=False, slots=True)
class Call:
    peers: tuple[int, ...]
    tag: Tag
    is_check: bool = False
    """Checks compare their tags themselves, and those may differ by peer."""

    def fingerprint(self) -> str:
        return "check" if self.is_check else digest(map(str, self.tag))


class Blocked(NamedTuple):
    """Describes a rank whose host waits."""

    rank: int
    number: int
    """This identifies its wait: by the calls that it has started, or by the program's own collectives."""
    in_own_collective: bool
    text: str


class CallWatch:
    """Only `started` is for the main thread."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._new: deque[Call] = deque()
        self.started = self._new.append
        self._recent: deque[Call] = deque(maxlen=_KEPT)
        self._totals: Counter[tuple[int, ...]] = Counter()
        self._serials, self._answered = count(), b""
        self._awaited: Call | None = None
        self._turn = 0
        self._question: tuple[int, int, int] | None = None
        """This is the open question's serial number, its peer, and the number of the awaited call with that peer."""
        self._chain: list[Blocked] = []
        """The first of these ranks keeps the awaited call from ending, and each waits for the next."""

    def count(self) -> int:
        """Take in the calls that the main thread has started, and return how many there have been."""
        while self._new:
            self._recent.append(call := self._new.popleft())
            self._totals[call.peers] += 1
        return self._totals.total()

    def answer(
        self, store: dist.Store, state: Callable[[], tuple[Call | None, Blocked | None]], doing: Callable[[], str]
    ) -> None:
        """Answer the latest question to this rank. `state` gives the call that the host waits for, and how it waits."""
        key = f"calls/question/{self._rank}"
        if not store.check([key]) or (question := store.get(key)) == self._answered:
            return
        self._answered = question
        asker, serial, number = json.loads(question)
        awaited, blocked = state()
        total, calls = self._calls_with(asker, number)
        chain = [blocked, *(self._chain if awaited and awaited is self._awaited else ())] if blocked else []
        told = [(n, call.fingerprint(), [f"{part!s:.500}" for part in call.tag[:8]]) for n, call in calls]
        store.set(f"calls/answer/{asker}/{self._rank}", json.dumps([serial, total, told, chain, doing()]))

    def ask(
        self,
        store: dist.Store,
        awaited: Call,
        peers: Sequence[int],
        own: Blocked | None,
        own_collectives: int,
        doing: Callable[[], str],
    ) -> str | None:
        """Go on asking about a call for which this rank has long waited. Return the error once there is a proof.

        `own` describes the wait, unless only the device waits. `own_collectives` counts the program's own.
        """
        if awaited is not self._awaited:
            self._awaited, self._question, self._chain, self._turn = awaited, None, [], 0
        if self._question:
            serial, peer, number = self._question
            key = f"calls/answer/{self._rank}/{peer}"
            answer: Any = json.loads(store.get(key)) if store.check([key]) else [None]
            if answer[0] == serial:
                _, total, told, chain, peer_doing = answer
                calls = dict(self._calls_with(peer, number)[1])
                for n, fingerprint, tag in told:
                    if n in calls and calls[n].fingerprint() != fingerprint:
                        texts = [f"{part!s:.500}" for part in calls[n].tag]
                        return different_calls(self._rank, texts, peer, tag, sorted([doing(), peer_doing]))
                before, self._chain = self._chain, [Blocked(*x) for x in chain] if total < number else []
                if own and (cause := self._deadlock(own, own_collectives, before)):
                    return cause
                self._turn += not self._chain
                self._question = None
        if not self._question:
            peer = peers[(self._rank + self._turn) % len(peers)]
            if not (number := self._number_of(awaited, peer)):
                return None
            self._question = next(self._serials), peer, number
        # It is written each time, since another rank's question may have taken its place.
        serial, peer, number = self._question
        store.set(f"calls/question/{peer}", json.dumps([self._rank, serial, number]))
        return None

    def _deadlock(self, own: Blocked, own_collectives: int, before: Sequence[Blocked]) -> str | None:
        ranks = [blocked.rank for blocked in self._chain]
        if self._rank in ranks:
            again, self._chain = self._chain[ranks.index(self._rank)], self._chain[: ranks.index(self._rank)]
            stuck = again[:3] == own[:3]
        else:
            # Some collectives end without every rank, so the last rank must have been seen in this one twice.
            last = self._chain[-1] if self._chain else own
            stuck = last.in_own_collective and last.number > own_collectives and last[:3] in [x[:3] for x in before]
        texts = [blocked.text for blocked in (own, *self._chain[:7])]
        return "\n".join(["These ranks wait for each other.", *texts, remedy_for(texts)]) if stuck else None

    def _calls_with(self, peer: int, last: int) -> tuple[int, list[tuple[int, Call]]]:
        """Return how many calls this rank has started with a peer, and the latest of them up to the number `last`."""
        self.count()
        total = sum(times for peers, times in self._totals.items() if peer in peers)
        numbered = zip(count(total, -1), (call for call in reversed(self._recent) if peer in call.peers))
        return total, list(islice(((n, call) for n, call in numbered if n <= last), _COMPARED))[::-1]

    def _number_of(self, awaited: Call, peer: int) -> int:
        """Return a call's number among those with a peer, from 1 on, or 0 if it is no longer remembered."""
        total = self._calls_with(peer, 0)[0]
        numbered = zip(count(total, -1), (call for call in reversed(self._recent) if peer in call.peers))
        return next((n for n, call in numbered if call is awaited), 0)
