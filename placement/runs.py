"""Defines `Runs`, which says as arrays which shard holds each index of a dim.

Arrays keep the work quick where a dim has millions of stripes, or a mesh many ranks.

The planner and pictures work on these arrays, and Python's ranges are made from them only on request.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshwright.placement.region import Span

Numbers = NDArray[np.int64]
"""An array has one number for each rank of a mesh, in the mesh's order, unless its user says otherwise."""

_AT_ONCE = 2**17
"""Two divisions are compared in stretches of up to this many runs each, which bounds the temporary arrays."""


@dataclass(frozen=True, eq=False)
class Runs:
    """Divides a length among `count` shards. The indices from `edges[i]` to `edges[i + 1]` belong to `shards[i]`.

    No run is empty, and neighbours belong to different shards. A zigzag of 8 indices over 2 ranks has the edges
    0, 2, 6, 8 and the shards 0, 1, 0.
    """

    edges: Numbers
    shards: Numbers
    count: int

    @staticmethod
    def of(starts: Any, shards: Any, size: int, count: int) -> "Runs":
        """Make runs from starts that do not decrease. Empty runs are dropped, and neighbours of one shard joined."""
        edges, shards = np.empty(len(starts) + 1, np.int64), np.asarray(shards, np.int64)
        edges[:-1], edges[-1] = starts, size
        kept = np.ones(len(edges), np.bool_)
        kept[:-1] = edges[:-1] < edges[1:]
        if not kept.all():
            edges, shards = edges[kept], shards[kept[:-1]]
            kept = kept[kept]
        kept[1:-1] = shards[1:] != shards[:-1]
        return Runs(edges, shards, count) if kept.all() else Runs(edges[kept], shards[kept[:-1]], count)

    @staticmethod
    def whole(size: int) -> "Runs":
        return Runs(np.array([0, size] if size else [0], np.int64), np.zeros(min(size, 1), np.int64), 1)

    @property
    def size(self) -> int:
        return int(self.edges[-1])

    @cached_property
    def lengths(self) -> Numbers:
        """Return the number of indices in each shard."""
        # Sums that overflow do so alike, and their difference is right.
        return summed(self.shards, self.edges[1:], self.count) - summed(self.shards, self.edges[:-1], self.count)

    @cached_property
    def spans(self) -> tuple[Span, ...]:
        order, counts = self.shards.argsort(kind="stable"), np.bincount(self.shards)
        ranges = tuple(map(range, self.edges[order].tolist(), self.edges[order + 1].tolist()))
        spans: list[Span] = [()] * self.count
        [held], start = counts.nonzero(), 0
        for shard, stop in zip(held.tolist(), counts[held].cumsum().tolist(), strict=True):
            spans[shard], start = ranges[start:stop], stop
        return tuple(spans)

    def between(self, start: int, stop: int) -> "Runs":
        """Return the runs of range(start, stop), counted from `start`."""
        first, last = self.edges.searchsorted(start, "right") - 1, self.edges.searchsorted(stop)
        return Runs(self.edges[first : last + 1].clip(start, stop) - start, self.shards[first:last], self.count)

    def among(self, shards: Numbers) -> "Runs":
        """Return the runs that are left if only these shards are kept. They are numbered anew, in this order."""
        numbers = np.full(self.count, -1)
        numbers[shards] = np.arange(len(shards))
        kept = numbers[self.shards] >= 0
        widths = np.diff(self.edges)[kept]
        return Runs.of(widths.cumsum() - widths, numbers[self.shards[kept]], int(widths.sum()), len(shards))

    def cut_again(self, cut: Callable[[int], "Runs"]) -> "Runs":
        """Cut each shard as `cut` does a length. If that makes n parts, part j of shard i becomes shard i * n + j."""
        if self.count == 1:
            return cut(self.size)
        # The shards are laid end to end, shortest first. There, all that have one length are cut by one sum of arrays.
        by_length = self.lengths.argsort(kind="stable")
        sizes, firsts = np.unique(self.lengths[by_length], return_index=True)
        starts, shards, offset = [], [], 0
        for size, group in zip(sizes.tolist(), np.split(by_length, firsts[1:]), strict=True):
            local = cut(size)
            starts.append((offset + size * np.arange(len(group))[:, None] + local.edges[:-1]).ravel())
            shards.append((group[:, None] * local.count + local.shards).ravel())
            offset += size * len(group)
        order = by_length.argsort()[self.shards].argsort(kind="stable")
        widths = (self.edges[1:] - self.edges[:-1])[order]
        old_starts = widths.cumsum() - widths
        pieces, old, new = _pieces(old_starts, np.concatenate(starts))
        pieces += (self.edges[order] - old_starts)[old]
        order = pieces.argsort(kind="stable")
        return Runs.of(pieces[order], np.concatenate(shards)[new[order]], self.size, self.count * local.count)

    def merged(self, inner: "Runs") -> "Runs":
        """Return the runs of the flat indices i * inner.size + j, where i is one of these and j one of `inner`."""
        size, count = self.size * inner.size, self.count * inner.count
        if len(inner.shards) == 1:
            return Runs(self.edges * inner.size, self.shards * inner.count + inner.shards, count)
        outer = self.shards.repeat(np.diff(self.edges) * (size > 0))[:, None]
        starts = np.arange(len(outer))[:, None] * inner.size + inner.edges[:-1]
        return Runs.of(starts.ravel(), (outer * inner.count + inner.shards).ravel(), size, count)

    def crossed(self, other: "Runs") -> "Runs":
        """Return runs whose shards are the intersections of these shards with the other's, except the empty ones."""
        starts, mine, theirs = _pieces(self.edges[:-1], other.edges[:-1])
        pairs, shards = np.unique(self.shards[mine] * other.count + other.shards[theirs], return_inverse=True)
        return Runs.of(starts, shards, self.size, len(pairs))


class SharedIndices(NamedTuple):
    """Lists the pairs of shards that share indices, in ascending order, with how many they share."""

    first: Numbers
    second: Numbers
    counts: Numbers


@lru_cache(maxsize=2048)
def shared_indices(first: Runs, second: Runs) -> SharedIndices:
    """Compare two divisions of one length, in time that is linear in their runs."""
    if first.count == 1 or second.count == 1 or first is second:
        lengths = (second if first.count == 1 else first).lengths
        [held] = lengths.nonzero()
        return SharedIndices(held * (first.count > 1), held * (second.count > 1), lengths[held])
    if max(len(first.shards), len(second.shards)) <= _AT_ONCE:
        pairs, counts = _shared_by_pair(first, second)
    else:
        bounds = sorted({*first.edges[::_AT_ONCE].tolist(), *second.edges[::_AT_ONCE].tolist(), first.size})
        found = [_shared_by_pair(first.between(*ends), second.between(*ends)) for ends in pairwise(bounds)]
        pairs, counts = _totals(np.concatenate([x for x, _ in found]), np.concatenate([x for _, x in found]))
    return SharedIndices(pairs // second.count, pairs % second.count, counts)


def _shared_by_pair(first: Runs, second: Runs) -> tuple[Numbers, Numbers]:
    starts, mine, theirs = _pieces(first.edges[:-1], second.edges[:-1])
    widths = np.concatenate([starts[1:], first.edges[-1:]]) - starts
    return _totals(first.shards[mine] * second.count + second.shards[theirs], widths)


def _totals(keys: Numbers, values: Numbers) -> tuple[Numbers, Numbers]:
    """Return the distinct keys in ascending order, and the sum of the positive values that each comes with."""
    if (count := int(keys.max(initial=0)) + 1) > max(len(keys), 4096):
        distinct, groups = np.unique(keys, return_inverse=True)
        return distinct, summed(groups, values, len(distinct))
    sums = summed(keys, values, count)
    [distinct] = sums.nonzero()
    return distinct, sums[distinct]


def summed(groups: Numbers, values: Numbers, count: int) -> Numbers:
    """Return the sum of the values in each of `count` groups. `np.bincount` would round large ones."""
    sums = np.zeros(count, np.int64)
    np.add.at(sums, groups, values)
    return sums


def compact(numbers: Numbers) -> Numbers:
    """Return the same numbers for a cache to keep. If there are many and all are equal, they take no memory."""
    if len(numbers) > 1024 and (numbers == numbers[0]).all():
        return np.broadcast_to(numbers[0], numbers.shape)
    return numbers


def _pieces(first: Numbers, second: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """Cut a length at both lists of starts. Return where each piece starts, and in which run of each list it lies."""
    starts = np.concatenate([first, second])
    starts.sort(kind="stable")
    new = np.ones(len(starts), np.bool_)
    new[1:] = starts[1:] != starts[:-1]
    starts = starts[new]
    return starts, first[1:].searchsorted(starts, "right"), second[1:].searchsorted(starts, "right")
