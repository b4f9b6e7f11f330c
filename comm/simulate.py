"""Many ranks inside one process.

Each rank is a thread, but only one runs at a time, until it has to wait for a message. So a run is deterministic,
and a state in which no rank can go on is a deadlock that can be reported at once.
"""

import copy
import functools
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch

from meshwright.base.torch_compat import without_dispatch_modes
from meshwright.comm.communicator import Communicator, Message, Purpose, Wait, describe, disagreement
from meshwright.comm.process_group import timeout_of
from meshwright.comm.rank_state import RankState
from meshwright.comm.world import this_thread
from meshwright.placement.errors import CommunicationError, blame
from meshwright.placement.integers import integer
from meshwright.placement.limits import SIMULATED_RANKS

T = TypeVar("T")

_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")


def simulate(fn: Callable[..., T], world_size: int, *args: Any) -> list[T]:
    """Run `fn(*args)` as `world_size` ranks in this process, and return each rank's result, in order.

    Every rank gets its own copy of `args` and of the caller's random state. What `fn` reaches through a closure or
    a global is shared, so pass models and tensors that need gradients as arguments. The first error is raised here.
    """
    ranks: list[_Rank] = []
    for number in range(SIMULATED_RANKS.check(integer(world_size, "world_size", 1), "simulate's world_size")):
        ranks.append(_Rank(number, world_size, ranks, fn, copy.deepcopy(args)))
    caller, patience = RankState(), timeout_of(None).total_seconds()
    unlocked = _unlock_cached_properties()
    try:
        while live := [rank for rank in ranks if not rank.finished]:
            ready = [rank for rank in live if rank.awaited is None or rank.awaited.done]
            if not ready:
                raise CommunicationError(_deadlock(ranks))
            for rank in ready:
                rank.take_turn(patience)
                if rank.error:
                    raise blame(rank.error, rank.rank)
        return [rank.result for rank in ranks]
    finally:
        for rank in ranks:
            rank.cancel()
        caller.restore()
        if unlocked:
            delattr(functools.cached_property, "lock")


def _unlock_cached_properties() -> bool:
    """Before Python 3.12, all instances share a lock. A rank that waited in such a property would stop the others."""
    if sys.version_info >= (3, 12) or hasattr(functools.cached_property, "lock"):
        return False
    lock = property(lambda _: nullcontext(), lambda self, value: vars(self).update(lock=value))
    setattr(functools.cached_property, "lock", lock)  # noqa: B010
    return True


class _Cancelled(BaseException):
    """Unwinds a waiting rank after another has failed."""


class _Batch:
    """The messages of one `start` that have not met their other end yet, by peer."""

    def __init__(self, sends: Sequence[Message], receives: Sequence[Message], purpose: Purpose) -> None:
        self.purpose = purpose
        self.sends, self.receives = _by_peer(sends), _by_peer(receives)

    @property
    def done(self) -> bool:
        return not self.sends and not self.receives

    @property
    def peers(self) -> list[int]:
        return sorted({*self.sends, *self.receives})


class _Rank(Communicator):
    def __init__(self, rank: int, size: int, ranks: list["_Rank"], fn: Callable[..., Any], args: Any) -> None:
        super().__init__(rank, size, torch.device("cpu"))
        self.ranks = ranks
        self.batches: deque[_Batch] = deque()
        self.awaited: _Batch | None = None
        self.finished = self.cancelled = False
        self.result: Any = None
        self.error: BaseException | None = None
        self._state = RankState()
        self._resume, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = threading.Thread(target=self._main, args=(fn, args), name=f"rank {rank}", daemon=True)

    def take_turn(self, patience: float) -> None:
        """Let the rank run until it waits or ends."""
        self._state.restore()
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._resume.release()
        while not self._paused.acquire(timeout=patience):
            self._check_stall(patience)
        self._state = RankState()

    def _check_stall(self, patience: float) -> None:
        frame = sys._current_frames().get(self._thread.ident or 0)
        frames = [frame for frame, _ in traceback.walk_stack(frame)] if frame else []
        debugging = any(frame.f_trace or frame.f_globals.get("__name__") == "bdb" for frame in frames)
        if frames and not debugging and any(rank.awaited for rank in self.ranks):
            raise CommunicationError(
                f"Rank {self.rank} has kept the others waiting for {patience:g} s (MESHWRIGHT_TIMEOUT). Ranks share "
                "this process, so it may need a lock that a waiting rank holds. It is at:\n"
                + "".join(traceback.format_stack(frame, limit=4))
            )

    def cancel(self) -> None:
        self.cancelled = True
        self._resume.release()
        # A rank that Ctrl-C caught in mid-turn stops at its next wait; do not hold the caller up for it.
        if self._thread.ident is not None and (self.awaited or self.finished):
            self._thread.join()

    def _main(self, fn: Callable[..., Any], args: Any) -> None:
        this_thread.simulated = self
        try:
            # On an accelerator, backward would otherwise move to a thread that all ranks share.
            with torch.autograd.set_multithreading_enabled(False):
                self.result = fn(*args)
        except BaseException as error:
            self.error = error
        self.finished = True
        self._paused.release()

    def _start(self, sends: Sequence[Message], receives: Sequence[Message], purpose: Purpose) -> Wait:
        batch = _Batch(sends, receives, purpose)
        for peer in batch.peers:
            if peer == self.rank or not 0 <= peer < self.world_size:
                raise CommunicationError(f"Rank {self.rank} of {self.world_size} cannot talk to rank {peer}.")
        self.batches.append(batch)
        if len(self.batches) == 1:
            _advance(self)

        def wait() -> None:
            if not batch.done and not self.cancelled:
                self.awaited = batch
                self._paused.release()
                self._resume.acquire()
                self.awaited = None
            if self.cancelled:
                raise _Cancelled

        return wait

    def _compare(self, peers: set[int], purpose: Purpose) -> None:
        """Nobody needs to wait for this batch: the rank that comes second finds a difference."""
        messages = [(peer, _NOTHING) for peer in peers]
        self._start(messages, messages, purpose)


def _by_peer(messages: Sequence[Message]) -> dict[int, deque[torch.Tensor]]:
    queues: dict[int, deque[torch.Tensor]] = {}
    for peer, data in messages:
        queues.setdefault(peer, deque()).append(data)
    return queues


def _advance(first: _Rank) -> None:
    """Deliver all that can be delivered. As on an NCCL stream, only a rank's oldest open batch is active."""
    changed = [first]
    while changed:
        rank = changed.pop()
        for peer in [rank.ranks[peer] for peer in rank.batches[0].peers] if rank.batches else ():
            if peer.batches:
                _deliver(rank, peer)
                _deliver(peer, rank)
                if peer.batches[0].done:
                    peer.batches.popleft()
                    changed.append(peer)
        if rank.batches and rank.batches[0].done:
            rank.batches.popleft()
            changed.append(rank)


def _deliver(source: _Rank, target: _Rank) -> None:
    sending, receiving = source.batches[0], target.batches[0]
    while target.rank in sending.sends and source.rank in receiving.receives:
        data, room = _pop(sending.sends, target.rank), _pop(receiving.receives, source.rank)
        if sending.purpose != receiving.purpose or data.numel() != room.numel():
            sent, wanted = (*sending.purpose, f"{data.numel()} bytes"), (*receiving.purpose, f"{room.numel()} bytes")
            raise CommunicationError(disagreement(source.rank, sent, target.rank, wanted))
        if data is not _NOTHING:
            # Any rank may be the running thread. Its dispatch modes must not see the copy, and only inference mode may
            # write to both kinds of tensor.
            with torch.inference_mode(), without_dispatch_modes():
                room.copy_(data)


def _pop(queues: dict[int, deque[torch.Tensor]], peer: int) -> torch.Tensor:
    data = queues[peer].popleft()
    if not queues[peer]:
        del queues[peer]
    return data


def _deadlock(ranks: list[_Rank]) -> str:
    lines = [
        f"  rank {rank.rank} waits for ranks {rank.batches[0].peers} in: {describe(rank.batches[0].purpose)}"
        for rank in ranks
        if not rank.finished
    ]
    if finished := [rank.rank for rank in ranks if rank.finished]:
        lines.append(f"  ranks {finished} have returned")
    return "\n".join(["Deadlock: no rank can go on. All ranks of a mesh must make the same calls.", *lines])
