"""Cuts a tensor into tiles that take a plan's steps one after another, which bounds the plan's memory.

Along each dim, the indices that travel together through the whole plan form a bundle. A tile takes the same
fraction of every bundle. So all messages shrink alike, and all ranks stay busy in every round.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from math import prod

import numpy as np

from meshwright.placement.dim_cut import DimCut
from meshwright.placement.region import Region, Span, length, select, span_of, union
from meshwright.placement.runs import Numbers, Runs, shared_indices, summed


@dataclass(frozen=True, slots=True)
class Tiling:
    """Holds, for each dim, its bundles and the number of fractions into which they are cut."""

    bundles: tuple[tuple[Span, ...], ...]
    counts: tuple[int, ...]

    @property
    def count(self) -> int:
        return prod(self.counts)

    @property
    def first(self) -> Region:
        """Return the largest tile. No other has more of any bundle."""
        return self._tile([0] * len(self.counts))

    def __iter__(self) -> Iterator[Region]:
        return map(self._tile, product(*map(range, self.counts)))

    def _tile(self, numbers: Sequence[int]) -> Region:
        return tuple(map(_fraction, self.bundles, numbers, self.counts))


def bundles_of(cuts: Sequence[DimCut]) -> Runs:
    """Group a dim's indices by the ranks that hold them in each of a plan's layouts. Each shard is one bundle."""
    divisions = [runs for cut in cuts for _, runs in cut.divisions]
    return reduce(Runs.crossed, divisions, Runs.whole(divisions[0].size))


def lengths_in_first_tile(cut: DimCut, bundles: Runs, count: int) -> Numbers:
    """Return how much of a dim each rank holds in the largest tile, if the bundles are cut into `count` fractions."""
    lengths = []
    for _, runs in cut.divisions:
        pairs = shared_indices(runs, bundles)
        lengths.append(summed(pairs.first, -(-pairs.counts // count), runs.count))
    return np.concatenate(lengths)[cut.index]


def _fraction(bundles: Sequence[Span], number: int, count: int) -> Span:
    parts = []
    for bundle in bundles:
        small, extra = divmod(length(bundle), count)
        start, stop = (i * small + min(i, extra) for i in (number, number + 1))
        parts.append(select(bundle, span_of([range(start, stop)])))
    return union(parts)
