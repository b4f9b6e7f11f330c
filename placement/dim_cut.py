"""Says as arrays over a mesh's ranks which part of one tensor dim each of them holds.

Ranks differ along a dim in only a few ways, so a dim keeps its distinct spans once, and an index into them for every
rank. Questions about all ranks are then answered per distinct span, and spread with numpy.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, chain
from math import prod

import numpy as np

from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Partition
from meshwright.placement.region import Span
from meshwright.placement.runs import Numbers, Runs, compact


class DimCut:
    """Describes one dim. The rank at place i of the mesh holds `spans[index[i]]`, which has `lengths[i]` indices.

    The spans are the shards of each of `divisions` in turn. A layout has one division. A plan has several where hosts
    of different sizes each share out the dim.
    """

    def __init__(self, divisions: Sequence[Runs], index: Numbers, mesh: Mesh) -> None:
        *offsets, self.count = accumulate((runs.count for runs in divisions), initial=0)
        self.divisions = list(zip(offsets, divisions, strict=True))
        """Each division comes with the number of its first span."""
        self.index, self.mesh = index, mesh
        self.span_lengths: Numbers = np.concatenate([runs.lengths for runs in divisions])
        self.lengths: Numbers = compact(self.span_lengths[index])

    @cached_property
    def has_empty(self) -> bool:
        """Return whether some rank holds nothing of the dim."""
        return not self.lengths.all()

    @cached_property
    def spans(self) -> Sequence[Span]:
        return tuple(chain.from_iterable(runs.spans for _, runs in self.divisions))

    @cached_property
    def _listed(self) -> list[tuple[list[int], list[int]]]:
        """Return each division's edges and span numbers as lists, in which one lookup is quicker."""
        return [(runs.edges.tolist(), (runs.shards + offset).tolist()) for offset, runs in self.divisions]

    def touching(self, span: Span) -> set[int]:
        """Return the numbers of the spans that share an index with `span`."""
        found: set[int] = set()
        for edges, numbers in self._listed:
            for part in span:
                found.update(numbers[bisect_right(edges, part.start) - 1 : bisect_left(edges, part.stop)])
        return found


@lru_cache(maxsize=2048)
def dim_cut(partition: Partition, size: int, mesh: Mesh) -> DimCut:
    return DimCut([partition.runs(size, mesh)], indices(mesh, partition.axes), mesh)


@lru_cache(maxsize=1024)
def indices(mesh: Mesh, axes: tuple[str, ...]) -> Numbers:
    """Return `mesh.index(axes, rank)` for every rank."""
    places, index = np.arange(mesh.size), np.zeros(mesh.size, np.int64)
    for axis in axes:
        number = mesh.axes.index(axis)
        index = index * mesh.shape[number] + places // prod(mesh.shape[number + 1 :]) % mesh.shape[number]
    return index


@lru_cache(maxsize=256)
def group_places(mesh: Mesh, axes: tuple[str, ...], rank: int) -> Numbers:
    """Return the place of each rank of `mesh.group(axes, rank)`."""
    return np.array(list(map(mesh.place, mesh.group(axes, rank))), np.int64)


@lru_cache(maxsize=256)
def ranks_of(mesh: Mesh) -> Numbers:
    return np.array(mesh.ranks, np.int64)
