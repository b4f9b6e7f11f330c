"""Sets of indices. A span is a set along one dim; a region is one span per dim.

A rank's local tensor is its region's ranges joined in order: the span (range(0, 2), range(6, 8)) puts global
indices 0, 1, 6, 7 at local positions 0, 1, 2, 3.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from math import prod
from operator import attrgetter

Span = tuple[range, ...]
"""Non-empty ranges that ascend and do not touch, so equal sets are equal tuples."""

Region = tuple[Span, ...]


def span_of(ranges: Iterable[range]) -> Span:
    """Join ascending ranges into a span."""
    joined: list[range] = []
    for part in ranges:
        if not part:
            continue
        if joined and joined[-1].stop == part.start:
            part = range(joined.pop().start, part.stop)
        joined.append(part)
    return tuple(joined)


def length(span: Span) -> int:
    return sum(map(len, span))


def extent(region: Region) -> tuple[int, ...]:
    """The shape of the tensor that holds a region."""
    return tuple(map(length, region))


def volume(region: Region) -> int:
    return prod(map(length, region))


def shift(span: Span, by: int) -> Span:
    return tuple(range(part.start + by, part.stop + by) for part in span)


def intersect(first: Span, second: Span) -> Span:
    return tuple(shared for _, shared in _overlaps(first, second))


def overlap(first: Region, second: Region) -> Region:
    return tuple(map(intersect, first, second))


def locate(span: Span, part: Span) -> Span:
    """The local positions at which the holder of `span` keeps the indices of `part`."""
    offsets = _offsets(span)
    return span_of(range(found.start - offsets[i], found.stop - offsets[i]) for i, found in _overlaps(span, part))


def select(span: Span, positions: Span) -> Span:
    """The indices that the holder of `span` keeps at these local positions: the inverse of `locate`."""
    offsets = _offsets(span)
    local = tuple(range(part.start - offset, part.stop - offset) for part, offset in zip(span, offsets, strict=True))
    return span_of(range(found.start + offsets[i], found.stop + offsets[i]) for i, found in _overlaps(local, positions))


def _offsets(span: Span) -> list[int]:
    """For each range, its global index minus its local position."""
    offsets, position = [], 0
    for part in span:
        offsets.append(part.start - position)
        position += len(part)
    return offsets


def _overlaps(first: Span, second: Span) -> Iterator[tuple[int, range]]:
    """Each shared range, with the number of the range of `first` that contains it."""
    i = j = 0
    if first and second and len(first) + len(second) > 8:
        i = bisect_right(first, second[0].start, key=attrgetter("stop"))
        j = bisect_right(second, first[0].start, key=attrgetter("stop"))
    while i < len(first) and j < len(second):
        a, b = first[i], second[j]
        if shared := range(max(a.start, b.start), min(a.stop, b.stop)):
            yield i, shared
        if a.stop <= b.stop:
            i += 1
        else:
            j += 1
