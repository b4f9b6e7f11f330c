"""Expresses a layout in the axes of another mesh over the same ranks."""

from meshwright.placement.layout import Layout, Shape
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import WHOLE, partition_with


def relabelled(layout: Layout, shape: Shape, mesh: Mesh) -> Layout | None:
    """Return the layout on `mesh` that gives every rank the same data, or None if an axis of `mesh` has two roles.

    >>> print(relabelled(Layout(Mesh({"x": 2, "y": 4}), "x | sum(y)"), (6,), Mesh({"a": 2, "b": 2, "c": 2})))
    a | sum(b), sum(c)
    """
    old = layout.mesh
    if set(old.ranks) != set(mesh.ranks):
        return None
    roles: dict[str, int | str | None] = dict.fromkeys(old.axes)
    roles |= dict(layout.partials)
    roles |= {axis: dim for dim, partition in layout.dims for axis in partition.axes}
    found: dict[int | str | None, list[str]] = {}
    for axis in mesh.axes:
        # Ranks along the new axis show which old axes it runs over. The planner checks the result for all ranks.
        line = mesh.group([axis], mesh.ranks[0])
        crossed = {roles[a] for a in old.axes if len({old.index([a], rank) for rank in line}) > 1}
        if len(crossed) > 1:
            return None
        found.setdefault(crossed.pop() if crossed else None, []).append(axis)
    partitions = []
    for dim, partition in enumerate(layout.partitions(len(shape))):
        axes = tuple(found.get(dim, ()))
        holders = mesh.group(axes, mesh.ranks[0])
        if sorted(old.index(partition.axes, rank) for rank in holders) != list(range(old.count(partition.axes))):
            return None
        spans = [partition.span(shape[dim], old, rank) for rank in holders]
        partitions.append(partition_with(spans, axes, mesh) if axes else WHOLE)
    partials = [(axis, op) for op, axes in found.items() if isinstance(op, str) for axis in axes]
    return Layout.of(mesh, partitions, partials)
