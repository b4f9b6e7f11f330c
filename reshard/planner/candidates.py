"""Lists the intermediate layouts that a plan may pass through.

One step joins any two layouts at the lower bound on bytes. So an intermediate layout pays only around a reduction or a
slow link. The candidates form these layers, and a path may skip any of them:

    1. The start.
    2. Its partial values, reduce-scattered inside each host.
    3. Layouts with some, and then all, of the reductions applied.
    4. Replicas that are sharded inside each host, so that each byte crosses to a host once.
    5. Layouts from which the goal's Partial axes can be made without a message.
    6. Layouts that have those Partial axes.
    7. The goal.

An axis that is Partial in both the start and the goal stays so in all layers, and each partial value moves by itself.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, islice, permutations, product
from typing import Literal

from meshwright.placement.layout import Layout, Shape
from meshwright.placement.partition import WHOLE, Partition
from meshwright.reshard.planner.shard_table import IntraNodeShard, ShardTable, shard_table
from meshwright.reshard.planner.transfers import reduced

Breadth = Literal["usual", "staged", "all"]
"""The usual candidates suit sizes that divide evenly. "staged" adds reductions over one axis after another."""

MOST_LAYOUTS = 256
"""A search of all layouts is tried if there are fewer than this. Its time grows with their square."""

MOST_RANGES = 2**14
"""Nor is it tried if the start and the goal have more ranges than this, since each comparison goes through them."""

MOST_UNEVEN = 256
"""On more ranks, groups that hosts cut unevenly get no intra-node shards, whose cost takes quadratic time to count."""


def layers(
    shape: Shape, start: Layout, goal: Layout, breadth: Breadth, ranks_per_host: int | None
) -> list[list[ShardTable]]:
    """Return the layers of candidates that the module's docstring lists."""
    applied = reduced(start, goal)
    kept = [pair for pair in start.partials if pair not in applied]
    target = goal.with_partials(kept)

    def tables(layouts: Iterable[Layout]) -> list[ShardTable]:
        return [shard_table(shape, layout) for layout in dict.fromkeys(layouts)]

    found = [tables([start])]
    if applied:
        found.append(_intra_node_tables(shape, start, tuple(axis for axis, _ in applied), ranks_per_host))
        for count in reversed(range(len(applied) if breadth != "usual" else 1)):
            choices = combinations(applied, count) if breadth == "all" else [applied[:count]]
            stages = [start.with_partials([*kept, *left]) for left in choices]
            found.append(tables(each for stage in stages for each in _reduced(shape, start, stage, target, breadth)))
    ready = tables(_ready(shape, start, target, goal, breadth) if target != goal else [goal])
    found.append(
        [
            table
            for r in ready
            for table in _intra_node_tables(shape, r.layout, r.layout.replicated_axes, ranks_per_host)
        ]
    )
    deferred = tables(_deferred(shape, start, goal, breadth) if target != goal else [])
    return [*found, ready, deferred, tables([goal])]


def few_layouts(ndim: int, start: Layout, goal: Layout) -> bool:
    """Return whether there are few enough layouts to search them all."""
    axes = [axis for axis, _ in reduced(start, goal)]
    stages = (stage for count in range(len(axes) + 1) for stage in combinations(axes, count))
    free = [[axis for axis in start.mesh.axes if axis not in stage] for stage in islice(stages, MOST_LAYOUTS)]
    every = (cut for axes in (*free, goal.mesh.axes) for cut in _assignments(axes, ndim))
    return len(list(islice(every, MOST_LAYOUTS))) < MOST_LAYOUTS


def _reduced(shape: Shape, start: Layout, stage: Layout, target: Layout, breadth: Breadth) -> Iterator[Layout]:
    """Yield the layouts in which the reductions that `stage` lacks may end: close to the start, or to the target."""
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
    """Yield the layouts from which the goal's Partial axes can be made. A rank may pad a shard to its full size."""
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
    """Yield layouts that are padded early. A padded shard may hold all that its rank wants, leaving only a slice."""
    if start.mesh == goal.mesh:
        partials = dict(goal.partials).keys()
        partitions = (WHOLE if partials & set(p.axes) else p for p in start.partitions(len(shape)))
        yield Layout.of(goal.mesh, partitions, goal.partials)
    if breadth == "all":
        yield from _all_cuts(shape, Layout.of(goal.mesh, (), goal.partials))


def _intra_node_tables(
    shape: Shape, layout: Layout, axes: tuple[str, ...], ranks_per_host: int | None
) -> list[ShardTable]:
    """Return the ways to shard `layout` further, among the ranks of a host that differ only along `axes`."""
    if ranks_per_host is None or not (axes and shape):
        return []
    node_groups = shard_table(shape, layout, IntraNodeShard(axes, 0, ranks_per_host)).node_groups
    if not node_groups.regular and layout.mesh.size > MOST_UNEVEN:
        return []
    choices = (
        product(_longest_dims(shape), sorted({node_groups.most, 1}, reverse=True)) if node_groups.sizes != {1} else ()
    )
    return [shard_table(shape, layout, IntraNodeShard(axes, dim, ranks_per_host, blocks)) for dim, blocks in choices]


def _cuts(shape: Shape, layout: Layout, axes: Sequence[str]) -> Iterator[Layout]:
    """Yield `layout` with its shards cut further over `axes`: along each dim in turn, then along the longest."""
    if not (shape and axes):
        return
    partitions = layout.partitions(len(shape))
    for dim in _longest_dims(shape):
        yield _cut(layout, partitions, [(axis, dim) for axis in axes])
    sizes = [int(p.runs(size, layout.mesh).lengths.max()) for p, size in zip(partitions, shape, strict=True)]
    assignment = []
    for axis in axes:
        count = layout.mesh.count([axis])
        dim = max(range(len(shape)), key=lambda dim: (sizes[dim] % count == 0, sizes[dim]))
        sizes[dim] = -(-sizes[dim] // count)
        assignment.append((axis, dim))
    yield _cut(layout, partitions, assignment)


def _longest_dims(shape: Shape) -> list[int]:
    """Return the dims at which a cut is tried: 8 at most, since the search's time is cubic in their number."""
    return sorted(sorted(range(len(shape)), key=lambda dim: -shape[dim])[:8])


def _all_cuts(shape: Shape, layout: Layout) -> Iterator[Layout]:
    partitions = layout.partitions(len(shape))
    return (_cut(layout, partitions, cuts) for cuts in _assignments(layout.replicated_axes, len(shape)))


def _assignments(axes: Sequence[str], ndim: int) -> Iterator[list[tuple[str, int]]]:
    """Yield every way for some of the axes to cut dims, in any order."""
    for count in range(len(axes) + 1 if ndim else 1):
        for chosen, dims in product(permutations(axes, count), combinations(range(ndim + count - 1), count)):
            yield [(axis, dim - i) for i, (axis, dim) in enumerate(zip(chosen, dims, strict=True))]


def _cut(layout: Layout, partitions: Sequence[Partition], cuts: Iterable[tuple[str, int]]) -> Layout:
    refined = dict(enumerate(partitions))
    for axis, dim in cuts:
        refined[dim] = refined[dim].refined(Partition.chunks([axis]))
    return Layout.of(layout.mesh, refined.values(), layout.partials)
