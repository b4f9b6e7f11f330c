"""Lets the watchdog find ranks that wait to compare an event with others that have already gone on.

A rank whose event was not predicted waits to compare it. If that takes long, it writes its position to the store. A
rank that has passed this position without comparing did the predicted event there, so the two differ. It says so, all
ranks then add their events, and the first few word the whole disagreement.
"""

import json
import time

import torch.distributed as dist

from meshwright.comm.error_texts import different_events
from meshwright.comm.fingerprint import digest
from meshwright.comm.main_thread import program_place
from meshwright.comm.recorded_order import OrderEvent, RecordedOrder

READERS = 8
"""This many ranks read what all have written, and tell the rest. If all did, they would overload the store."""


class OrderWatch:
    def __init__(self, rank: int, patience: float) -> None:
        self._rank, self._patience = rank, patience
        self._reported: dict[str, tuple[int, float]] = {}
        """For each key under which this rank has added its event, this has its place among the writers, and the time.
        """

    @property
    def has_found(self) -> bool:
        """This is true once the ranks are known to differ, even if the error is not worded yet."""
        return bool(self._reported)

    def look(self, store: dist.Store, order: RecordedOrder, *, held_up: bool) -> str | None:
        """Return the error once the ranks are known to differ. `held_up` says that this rank has waited for a while."""
        # The main thread moves on meanwhile, and it sets `compared` before `position`.
        position, comparing, compared = order.position, order.comparing, order.compared
        key = f"order/{digest([order.ranks])}"
        asked = int(store.get(key)) if store.check([key]) else -1
        if comparing and held_up and not compared < asked <= position:
            store.set(key, str(asked := position))
        if not compared < asked <= position or (asked == position and not comparing):
            return None
        key = f"{key}/{asked}"
        if asked == position and not store.check([key]):
            return None  # No rank has gone on. The others may only be slow.
        if key not in self._reported:
            place = program_place(self._rank) if asked == position else ""
            line = json.dumps([self._rank, comparing if asked == position else order.at(asked), place]) + "\n"
            store.append(key, line)  # type: ignore[attr-defined]
            self._reported[key] = store.add(f"{key}/count", 1), time.monotonic()
        turn, since = self._reported[key]
        complete = store.add(f"{key}/count", 0) == len(order.ranks) or time.monotonic() > since + self._patience
        if complete and turn <= READERS:
            ranks_by_event: dict[OrderEvent, list[int]] = {}
            places: dict[OrderEvent, str] = {}
            for rank, event, place in sorted(map(json.loads, store.get(key).decode().splitlines())):
                ranks_by_event.setdefault(OrderEvent(*event), []).append(rank)
                places.setdefault(OrderEvent(*event), place)
            lines = [different_events(ranks_by_event.items()), *filter(None, list(places.values())[:READERS])]
            store.compare_set(f"{key}/error", "", "\n".join(lines))
        return store.get(f"{key}/error").decode() if store.check([f"{key}/error"]) else None
