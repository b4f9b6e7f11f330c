"""The layouts at which a plan may stop on its way.

An exchange joins any two layouts at the lower bound on bytes, so a stop pays only around a reduction or a slow link:

    start -> its terms pooled -> partly reduced -> reduced -> replicas pooled -> ready to defer -> deferred -> goal

Each of these is a layer of candidates, and a path may skip any layer. A reduction that is pending in both layouts
stays pending in all layers, so its terms move one by one.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, islice, permutations, product
from typing import Literal

from meshwright.placement.layout import Layout, Shape
from meshwright.placement.partition import WHOLE, Partition
from meshwright.placement.region import length
from meshwright.reshard.planner.shard_table import Pool, ShardTable, shard_table
from meshwright.reshard.planner.transfers import reduced

Breadth = Literal["usual", "staged", "all"]
"""The usual stops suit sizes that divide. "staged" adds reductions by one axis after another."""

MOST_STOPS = 256
"""A search of all layouts is tried if there are fewer than this. Its time grows with their square."""

MOST_UNEVEN = 256
"""On more ranks, groups that hosts cut unevenly are not pooled: costing that takes the square of the ranks."""


def layers(
    shape: Shape, start: Layout, goal: Layout, breadth: Breadth, ranks_per_host: int | None
) -> list[list[ShardTable]]:
    applied = reduced(start, goal)
    kept = [pair for pair in start.partials if pair not in applied]
    target = goal.with_partials(kept)

    def held(layouts: Iterable[Layout]) -> list[ShardTable]:
        return [shard_table(shape, layout) for layout in dict.fromkeys(layouts)]

    found = [held([start])]
    if applied:
        found.append(_pools(shape, start, tuple(axis for axis, _ in applied), ranks_per_host))
        for count in reversed(range(len(applied) if breadth != "usual" else 1)):
            choices = combinations(applied, count) if breadth == "all" else [applied[:count]]
            stages = [start.with_partials([*kept, *left]) for left in choices]
            found.append(held(stop for stage in stages for stop in _reduced(shape, start, stage, target, breadth)))
    ready = held(_ready(shape, start, target, goal, breadth) if target != goal else [goal])
    found.append([pool for r in ready for pool in _pools(shape, r.layout, r.layout.replicated_axes, ranks_per_host)])
    deferred = held(_deferred(shape, start, goal, breadth) if target != goal else [])
    return [*found, ready, deferred, held([goal])]


def few_layouts(ndim: int, start: Layout, goal: Layout) -> bool:
    """Whether a search of all layouts is affordable."""
    axes = [axis for axis, _ in reduced(start, goal)]
    stages = (stage for count in range(len(axes) + 1) for stage in combinations(axes, count))
    free = [[axis for axis in start.mesh.axes if axis not in stage] for stage in islice(stages, MOST_STOPS)]
    every = (cut for axes in (*free, goal.mesh.axes) for cut in _assignments(axes, ndim))
    return len(list(islice(every, MOST_STOPS))) < MOST_STOPS


def _reduced(shape: Shape, start: Layout, stage: Layout, target: Layout, breadth: Breadth) -> Iterator[Layout]:
    """Where the reductions that `stage` lacks may be applied: close to the start, or close to the target."""
    # Cut over the reduction's own axes, each element is reduced once per copy; over all free axes, just once.
    yield stage
    yield from _cuts(shape, stage, [axis for axis in stage.replicated_axes if axis not in start.replicated_axes])
    bases = [stage, target] if stage.partials == target.partials else [stage]
    for base in bases:
        yield from _cuts(shape, base, base.replicated_axes)
    for base in bases if breadth == "all" else ():
        yield from _all_cuts(shape, base)
        yield from _all_cuts(shape, Layout.of(base.mesh, (), base.partials))


def _ready(shape: Shape, start: Layout, target: Layout, goal: Layout, breadth: Breadth) -> Iterator[Layout]:
    """Where the goal's own reductions may become pending. A rank needs only a piece if it pads the rest."""
    padded = [axis for axis, op in goal.partials if op != "avg" and (axis, op) not in target.partials]
    # Splits that the start has over those axes can stay as they are.
    staying = target
    for dim, partition in start.dims if start.mesh == goal.mesh else ():
        if set(partition.axes) <= set(padded) and dim not in dict(target.dims):
            staying = staying.with_partition(dim, partition)
    for base in (target, staying):
        yield base
        yield from _cuts(shape, base, [axis for axis in padded if axis not in base.split_axes])
    if breadth == "all":
        for base in (target, Layout.of(goal.mesh, (), target.partials)):
            yield from _all_cuts(shape, base)


def _deferred(shape: Shape, start: Layout, goal: Layout, breadth: Breadth) -> Iterator[Layout]:
    """Padding first can pay: a padded piece may hold all that its rank wants, so that a slice does the rest."""
    if start.mesh == goal.mesh:
        partials = dict(goal.partials).keys()
        partitions = (WHOLE if partials & set(p.axes) else p for p in start.partitions(len(shape)))
        yield Layout.of(goal.mesh, partitions, goal.partials)
    if breadth == "all":
        yield from _all_cuts(shape, Layout.of(goal.mesh, (), goal.partials))


def _pools(shape: Shape, layout: Layout, axes: tuple[str, ...], ranks_per_host: int | None) -> list[ShardTable]:
    if ranks_per_host is None or not (axes and shape):
        return []
    teams = shard_table(shape, layout, Pool(axes, 0, ranks_per_host)).teams
    if not teams.regular and layout.mesh.size > MOST_UNEVEN:
        return []
    choices = product(_longest_dims(shape), sorted({teams.most, 1}, reverse=True)) if teams.sizes != {1} else ()
    return [shard_table(shape, layout, Pool(axes, dim, ranks_per_host, blocks)) for dim, blocks in choices]


def _cuts(shape: Shape, layout: Layout, axes: Sequence[str]) -> Iterator[Layout]:
    """`layout` with its pieces cut further over `axes`: along each dim in turn, and then along the longest dims."""
    if not (shape and axes):
        return
    partitions = layout.partitions(len(shape))
    for dim in _longest_dims(shape):
        yield _cut(layout, partitions, [(axis, dim) for axis in axes])
    sizes = [max(map(length, p.spans(size, layout.mesh))) for p, size in zip(partitions, shape, strict=True)]
    spread = []
    for axis in axes:
        count = layout.mesh.count([axis])
        dim = max(range(len(shape)), key=lambda dim: (sizes[dim] % count == 0, sizes[dim]))
        sizes[dim] = -(-sizes[dim] // count)
        spread.append((axis, dim))
    yield _cut(layout, partitions, spread)


def _longest_dims(shape: Shape) -> list[int]:
    """Those at which a cut is tried: 8 at most, since the search's time grows with the cube of their number."""
    return sorted(sorted(range(len(shape)), key=lambda dim: -shape[dim])[:8])


def _all_cuts(shape: Shape, layout: Layout) -> Iterator[Layout]:
    partitions = layout.partitions(len(shape))
    return (_cut(layout, partitions, cuts) for cuts in _assignments(layout.replicated_axes, len(shape)))


def _assignments(axes: Sequence[str], ndim: int) -> Iterator[list[tuple[str, int]]]:
    """Every way for some of the axes to cut dims, in any order."""
    for count in range(len(axes) + 1 if ndim else 1):
        for chosen, dims in product(permutations(axes, count), combinations(range(ndim + count - 1), count)):
            yield [(axis, dim - i) for i, (axis, dim) in enumerate(zip(chosen, dims, strict=True))]


def _cut(layout: Layout, partitions: Sequence[Partition], cuts: Iterable[tuple[str, int]]) -> Layout:
    refined = dict(enumerate(partitions))
    for axis, dim in cuts:
        refined[dim] = refined[dim].refined(Partition.chunks([axis]))
    return Layout.of(layout.mesh, refined.values(), layout.partials)
