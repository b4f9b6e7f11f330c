"""Lets ranks report to rank 0 and hear its decisions through the job's store, which works if collectives do not."""

import json
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

import meshwright as mw

_POLL = 0.02

_GRACE = 0.1
"""The share of the time limit that the other ranks have left once one has raised the alarm."""


class StoreChannel:
    """Each rank posts once on a topic, and rank 0 broadcasts once. Values must be JSON-serializable."""

    def __init__(self, store: dist.Store, seconds: float) -> None:
        self.seconds = seconds
        """How long rank 0 waits for the posts on a topic. The others wait a little longer for its broadcast."""
        # The store outlives a restart by torchrun.
        run = store.add(f"selftest/runs/{mw.rank()}", 1)
        self._store = dist.PrefixStore(f"selftest/{run}", store).clone()
        self._outbox = self._store.clone()  # One thread posts while another blocks on its own connection.

    def post(self, topic: str, value: object, *, alarm: bool = False) -> None:
        """Send a value to rank 0. `alarm` says that this rank has left work unfinished, which others may wait for."""
        self._outbox.set(f"{topic}/{mw.rank()}", json.dumps(value))
        self._outbox.add(f"{topic}/posts", 1)
        if alarm:
            self._outbox.set(f"{topic}/alarm", "1")

    def collect(self, topic: str) -> dict[int, Any]:
        """On rank 0, return the posts that arrive in time, by rank."""
        deadline, ranks = time.monotonic() + self.seconds, range(mw.world_size())
        while not (complete := self._store.add(f"{topic}/posts", 0) == len(ranks)) and time.monotonic() < deadline:
            if self._store.check([f"{topic}/alarm"]):
                deadline = min(deadline, time.monotonic() + _GRACE * self.seconds)
            time.sleep(_POLL)
        keys = {rank: f"{topic}/{rank}" for rank in ranks if complete or self._store.check([f"{topic}/{rank}"])}
        return dict(zip(keys, map(json.loads, self._store.multi_get(list(keys.values()))), strict=True))

    def broadcast(self, topic: str, decide: Callable[[], object]) -> Any:
        """Return on all ranks what `decide` returns on rank 0."""
        key = f"{topic}/decision"
        if not mw.rank():
            self._store.set(key, text := json.dumps(decide()))
            return json.loads(text)
        self._store.wait([key], timedelta(seconds=1.5 * self.seconds))
        return json.loads(self._store.get(key))
