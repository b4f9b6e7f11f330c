"""Computes with sets of indices. A span is a set along one dim, and a region has one span for each dim.

A rank's local tensor is its region's ranges joined in order: the span (range(0, 2), range(6, 8)) puts global
indices 0, 1, 6, 7 at local positions 0, 1, 2, 3.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from math import prod
from operator import attrgetter

Span = tuple[range, ...]
"""A span's ranges are not empty, ascend and do not touch, so equal sets are equal tuples."""

Region = tuple[Span, ...]

_STOP = attrgetter("stop")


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


def union(spans: Iterable[Span]) -> Span:
    """Join spans that share no index. Where some do, the result equals no span."""
    return span_of(sorted((part for span in spans for part in span), key=attrgetter("start")))


def length(span: Span) -> int:
    return sum(map(len, span))


def extent(region: Region) -> tuple[int, ...]:
    """Return the shape of the tensor that holds a region."""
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
    """Return the local positions at which the holder of `span` keeps the indices of `part`."""
    offsets = _offsets(span)
    return span_of(range(found.start - offsets[i], found.stop - offsets[i]) for i, found in _overlaps(span, part))


def select(span: Span, positions: Span) -> Span:
    """Return the indices that the holder of `span` keeps at these local positions. This is the inverse of `locate`."""
    offsets = _offsets(span)
    local = tuple(range(part.start - offset, part.stop - offset) for part, offset in zip(span, offsets, strict=True))
    return span_of(range(found.start + offsets[i], found.stop + offsets[i]) for i, found in _overlaps(local, positions))


def _offsets(span: Span) -> list[int]:
    """Return, for each range, its global index minus its local position."""
    offsets, position = [], 0
    for part in span:
        offsets.append(part.start - position)
        position += len(part)
    return offsets


def _overlaps(first: Span, second: Span) -> Iterator[tuple[int, range]]:
    """Yield each shared range, with the number of the range of `first` that contains it."""
    i = j = 0
    while i < len(first) and j < len(second):
        a, b = first[i], second[j]
        # Ranges that meet nothing are skipped by bisection, so a short span costs little against a long one.
        if a.stop <= b.start:
            i = bisect_right(first, b.start, i + 1, key=_STOP)
        elif b.stop <= a.start:
            j = bisect_right(second, a.start, j + 1, key=_STOP)
        else:
            if shared := range(max(a.start, b.start), min(a.stop, b.stop)):
                yield i, shared
            if a.stop <= b.stop:
                i += 1
            else:
                j += 1
