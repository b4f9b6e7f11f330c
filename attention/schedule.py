"""What a rank sends, receives and computes at each step: the mask cut by the ranks' regions.

At turn t of the ring, rank i works on the keys of rank i - t. Their owner sends them itself, so keys that a rank
does not need never travel to it, and their gradients come straight back.
"""

from dataclasses import dataclass
from functools import lru_cache

from meshwright.attention.mask import Block, Mask
from meshwright.placement.region import Span, length, select, span_of


@dataclass(frozen=True, slots=True)
class RingStep:
    """Ranks are given by their places in the ring. `sent` and `received` may be empty."""

    target: int
    sent: slice
    """The local keys that go to `target`."""
    source: int
    received: int
    """How many keys come from `source`."""
    blocks: tuple[Block, ...]
    """The work on the received keys."""


@dataclass(frozen=True, slots=True)
class Schedule:
    own: tuple[Block, ...]
    """The work on the rank's own keys."""
    steps: tuple[RingStep, ...]


@lru_cache(maxsize=1024)
def schedule_for(mask: Mask, queries: tuple[Span, ...], keys: tuple[Span, ...], place: int) -> Schedule:
    """The schedule of the rank at `place`, given the positions of every rank's queries and keys."""
    size = len(queries)
    # A rank holds its own keys, the parcel in use and the next. In a short ring that would be the whole sequence.
    parcels = {2: 3, 3: 2}.get(size, 1)

    def parcel(owner: int, user: int, number: int) -> range:
        needed = mask.reach(queries[user], keys[owner])
        return range(needed * number // parcels, needed * (number + 1) // parcels)

    steps = []
    for turn in range(1, size):
        target, source = (place + turn) % size, (place - turn) % size
        for number in range(parcels):
            sent = parcel(place, target, number)
            received = select(keys[source], span_of([parcel(source, place, number)]))
            blocks = tuple(mask.blocks(queries[place], received))
            steps.append(RingStep(target, slice(sent.start, sent.stop), source, length(received), blocks))
    return Schedule(tuple(mask.blocks(queries[place], keys[place])), tuple(steps))
