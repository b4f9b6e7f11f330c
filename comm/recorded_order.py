"""Records what one set of ranks has done as a sequence of events, and predicts the events to come.

All ranks of the set have the same record, so they predict the same. That serves prefetching, and it lets ranks check
their order without a message: those that do what was predicted agree, and one that does not knows it.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

_KEPT = 2**16
"""At least this many events are remembered. A step that has more is never predicted in full."""


class OrderEvent(NamedTuple):
    """Names something that all ranks must do in one order, such as all-gathering an FSDP unit."""

    text: str
    """An error calls the event by this text."""
    detail: str = ""
    """This tells apart events that have the same text."""
    priority: int = 0
    """If it is not 0, ranks that have come to other such events can take part in this one. The lowest goes first."""
    values: str = ""
    """These must be equal on all ranks too, but may change from step to step. It is JSON, as `with_values` writes it.

    They are predicted to be what they were at this event's last time.
    """

    def with_values(self, values: Mapping[str, str], remedy: str) -> "OrderEvent":
        """Return the event with some values, by what an error should call them, and with that error's last sentence."""
        return self._replace(values=json.dumps([values, remedy]))


class RecordedOrder:
    """Predicts that what followed the longest earlier repeat of the latest events will follow again.

    So a loop is predicted without a miss from its third round on, whatever it holds, and a plain one from its second.
    """

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = sorted(ranks)
        self.models = 0
        """This many models have been wrapped on these ranks."""
        self.passes = 0
        """Those models have ended this many passes."""
        self.position = 0
        """There have been this many events."""
        self.compared = -1
        """The ranks last told each other their events at this position."""
        self.was_predicted = False
        """This is true if the latest event was the predicted one."""
        self.comparing: OrderEvent | None = None
        """This rank is telling the others this event now, because it was not predicted."""
        # One character for each event, so that str's search finds the repeats.
        self._history, self._next = "", 0
        self._characters: dict[tuple[str, str, int], str] = {}
        self._events: list[OrderEvent] = []

    @property
    def predicted(self) -> OrderEvent | None:
        return self._events[ord(self._history[self._next])] if self._next else None

    def upcoming(self) -> Iterator[OrderEvent]:
        """Return the predicted events, for one round of the loop."""
        history = self._history
        return (self._events[ord(history[i])] for i in range(self._next or len(history), len(history)))

    def at(self, position: int) -> OrderEvent:
        """Return the event at an earlier position."""
        history, back = self._history, self.position - position
        return self._events[ord(history[-back])] if back <= len(history) else OrderEvent("gone on")

    def forget(self) -> None:
        """Predict nothing from what has been so far."""
        self._history, self._next, self._characters, self._events = "", 0, {}, []

    def append(self, event: OrderEvent) -> None:
        if len(self._events) >= _KEPT:
            self.forget()
        if (character := self._characters.get(event[:3])) is None:
            character = self._characters[event[:3]] = chr(len(self._events))
            self._events.append(event)
        self._events[ord(character)] = event
        self.was_predicted = self._next > 0 and self._history[self._next] == character
        self._history += character
        self.position += 1
        if full := len(self._history) > 2 * _KEPT:
            self._history = self._history[-_KEPT:]
        self._next = self._next + 1 if self.was_predicted and not full else self._after_longest_repeat()

    def _after_longest_repeat(self) -> int:
        """Find the longest suffix of the history that also occurs earlier, and return the index after that, or 0."""
        history, found = self._history, 0
        shortest, longest = 1, len(self._history) - 1
        while shortest <= longest:
            length = min(2 * shortest, (shortest + longest) // 2)
            if (start := history.rfind(history[-length:], 0, -1)) < 0:
                longest = length - 1
            else:
                found, shortest = start + length, length + 1
        return found
