"""Finds the layout of a view, such that every rank keeps exactly the elements that it has."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from math import prod

from meshwright.placement.layout import Layout, Shape
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import WHOLE, Factor, Partition, Split, partition_with, partition_with_runs
from meshwright.placement.region import shift, union
from meshwright.placement.runs import Numbers, Runs

_Sized = tuple[int, tuple[Split, ...]]
"""This is a factor whose size is known, with its splits."""


@lru_cache(maxsize=4096)
def reshaped(layout: Layout, old: Shape, new: Shape) -> Layout | None:
    """Return the layout in which each rank's shard, reshaped, is its shard of the reshaped tensor, or else None.

    >>> layout = Layout(Mesh({"dp": 2, "cp": 2}), "dp, zigzag(cp), _")
    >>> print(merged := reshaped(layout, (4, 7, 8), (28, 8)))
    (4: dp, 7: zigzag(cp))
    >>> reshaped(merged, (28, 8), (4, 7, 8)) == layout
    True
    """
    if old == new:
        return layout
    if not layout.dims or 0 in old:
        return Layout.of(layout.mesh, (), layout.partials)
    queue = _tidy([factor for pair in zip(layout.partitions(len(old)), old, strict=True) for factor in _sized(*pair)])
    partitions = []
    for dim, size in enumerate(new):
        taken = _take(queue, size, layout.mesh)
        if taken is None:
            return None
        # A split factor of size 1 still says who holds the data. It waits for a dim of size 1, if one is next.
        if size == 1 and queue and queue[0][0] == 1:
            taken.append(queue.pop(0))
        while queue and queue[0][0] == 1 and new[dim + 1 : dim + 2] != (1,):
            taken.append(queue.pop(0))
        partitions.append(_joined(taken, layout.mesh))
    return None if queue else Layout.of(layout.mesh, partitions, layout.partials)


def split_again(layout: Layout, gathered: Layout, old: Shape, new: Shape) -> tuple[Layout, Layout] | None:
    """Return a layout that can be reshaped and splits the same dims as `layout`, with the result's layout.

    `gathered` is `layout` with one dim whole, and can be reshaped. Cutting that dim elsewhere sends less than gathering
    it, and the work that follows stays split. The result is None if it becomes dims that are all too short.

    >>> fused = Layout(Mesh({"tp": 2}), "(3: _, 8: tp)")
    >>> print(*split_again(fused, Layout.of(fused.mesh), (24,), (4, 6)))
    tp tp
    """
    freed, target = [pair for pair in layout.dims if pair not in gathered.dims], reshaped(gathered, old, new)
    if len(freed) != 1 or target is None:
        return None
    [(cut, partition)] = freed
    chunks, count = Partition.chunks(partition.axes), layout.mesh.count(partition.axes)
    options = []
    for dim, (size, own) in enumerate(zip(new, target.partitions(len(new)), strict=True)):
        result = target.with_partition(dim, chunks)
        source = None if own or size < count else reshaped(result, new, old)
        if source and source.with_partition(cut) == gathered:
            if dim < len(new) - 1 and (size % count == 0 or size >= 4 * count):
                return source, result  # It is the outermost that gives ranks about equal shares.
            options.append((source, result))
    return next(iter(options), None)


def sliced(partition: Partition, size: int, window: range, mesh: Mesh) -> Partition:
    """Return the partition of `window`, a run of a dim's indices, in which each index stays on its rank."""
    if not partition or len(window) == size:
        return partition
    if not window:
        return Partition.chunks(partition.axes)
    return partition_with_runs(partition.runs(size, mesh).between(window.start, window.stop), partition.axes, mesh)


def held_before(partition: Partition, size: int, index: int, mesh: Mesh, rank: int) -> int:
    """Return how many of a dim's indices below `index` a rank holds. That is where a slice starts in its shard."""
    starts, counts = _starts_and_counts(partition, size, mesh, rank)
    number = bisect_right(starts, index)
    return min(counts[number - 1] + index - starts[number - 1], counts[number]) if number else 0


@lru_cache(maxsize=1024)
def _starts_and_counts(partition: Partition, size: int, mesh: Mesh, rank: int) -> tuple[list[int], list[int]]:
    span = partition.span(size, mesh, rank)
    return [part.start for part in span], list(accumulate(map(len, span), initial=0))


def padded(partition: Partition, size: int, window: range, mesh: Mesh) -> Partition:
    """Undo `sliced`. The holders of the window's two ends take the indices beyond them."""
    if not partition or len(window) == size:
        return partition
    if not window:
        return Partition.chunks(partition.axes)

    def widen(part: range) -> range:
        return range(0 if part.start == window.start else part.start, size if part.stop == window.stop else part.stop)

    spans = [tuple(map(widen, shift(span, window.start))) for span in partition.spans(len(window), mesh)]
    return partition_with(spans, partition.axes, mesh)


def concatenated(parts: Sequence[tuple[Partition, int]], mesh: Mesh) -> Partition:
    """Return the partition of dims of these sizes, laid end to end, in which each index stays on its rank.

    All parts are split over the same axes.
    """
    starts = accumulate((size for _, size in parts), initial=0)
    moved = [
        [shift(span, start) for span in partition.spans(size, mesh)]
        for (partition, size), start in zip(parts, starts, strict=False)
    ]
    return partition_with(list(map(union, zip(*moved, strict=True))), parts[0][0].axes, mesh)


def resized(
    partition: Partition, size: int, new_size: int, move: Callable[[Numbers], Numbers], mesh: Mesh
) -> Partition:
    """Return the partition of another length in which the ranks follow each other as they do here.

    `move` says where the edges between their runs go. It must keep their order.
    """
    if not (partition and size):
        return Partition.chunks(partition.axes)
    runs = partition.runs(size, mesh)
    starts = move(runs.edges[:-1]).clip(0, new_size)
    starts[0] = 0
    if new_size == size and (starts == runs.edges[:-1]).all():
        return partition
    return partition_with_runs(Runs.of(starts, runs.shards, new_size, runs.count), partition.axes, mesh)


def flipped(partition: Partition, size: int, mesh: Mesh) -> Partition:
    """Return the partition of a reversed dim in which each element stays on its rank."""
    if not partition:
        return partition
    runs = partition.runs(size, mesh)
    return partition_with_runs(Runs(size - runs.edges[::-1], runs.shards[::-1], runs.count), partition.axes, mesh)


def coarsened(partition: Partition, size: int, block: int, mesh: Mesh) -> Partition | None:
    """Return the partition of a dim's blocks, or None if some block is divided between ranks."""
    spans = partition.spans(size, mesh)
    if any(part.start % block or part.stop % block for span in spans for part in span):
        return None
    blocks = [tuple(range(part.start // block, part.stop // block) for part in span) for span in spans]
    return partition_with(blocks, partition.axes, mesh)


def _sized(partition: Partition, size: int) -> list[_Sized]:
    return [(factor.size or size, factor.splits) for factor in partition.factors] or [(size, ())]


def _tidy(factors: Sequence[_Sized]) -> list[_Sized]:
    """Multiply neighbours that are not split, and drop those of size 1."""
    tidy: list[_Sized] = []
    for size, splits in factors:
        if not splits and tidy and not tidy[-1][1]:
            size *= tidy.pop()[0]
        if splits or size != 1:
            tidy.append((size, splits))
    return tidy


def _take(queue: list[_Sized], size: int, mesh: Mesh) -> list[_Sized] | None:
    """Remove factors whose sizes multiply to `size` from the front of the queue, dividing the last if need be."""
    taken = []
    while size > 1 and size % queue[0][0] == 0:
        taken.append(queue.pop(0))
        size //= taken[-1][0]
    if size == 1:
        return taken
    # The dim ends inside a factor. Join factors until it ends at a whole block of the joined one.
    joined = [queue.pop(0)]
    while (total := prod(factor_size for factor_size, _ in joined)) % size:
        joined.append(queue.pop(0))
    outer = coarsened(_joined(joined, mesh), total, total // size, mesh)
    if outer is None:
        return None
    queue[:] = _tidy([(total // size, ()), *queue])
    return taken + _sized(outer, size)


def _joined(factors: Sequence[_Sized], mesh: Mesh) -> Partition:
    factors = _tidy(factors)
    if len(factors) < 2:
        return Partition.of(*factors[0][1]) if factors else WHOLE
    merged = Partition(tuple(Factor(*factor) for factor in factors))
    # Equal chunks of rows are equal chunks of the flat tensor, which is the plainer way to say it.
    (rows, splits), (_, inner) = factors[:2]
    plain = Partition.chunks(merged.axes)
    even = len(factors) == 2 and not inner and Partition.of(*splits) == plain and rows % mesh.count(plain.axes) == 0
    return plain if even else merged
