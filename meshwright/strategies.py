"""Hypothesis strategies for meshes, layouts and reshards. Importing this module needs `hypothesis`.

>>> from hypothesis import given
>>> import meshwright as mw
>>> @given(reshard_problems(max_ranks=8))
... def test_no_plan_beats_the_bound(problem):
...     plan = mw.plan_reshard(problem.shape, problem.src, problem.dst)
...     assert max(plan.bytes_received.values()) >= plan.lower_bound
>>> test_no_plan_beats_the_bound()
"""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

from hypothesis import strategies as st

from meshwright.base.errors import LayoutError
from meshwright.base.integers import integer
from meshwright.placement.layout import Layout, Shape
from meshwright.placement.mesh import Mesh
from meshwright.placement.placements import Partial

__all__ = ["ReshardProblem", "layouts", "meshes", "reshard_problems", "shapes"]

_SPLITS = ("chunk", "zigzag", "striped", "sizes", "sections")


class ReshardProblem(NamedTuple):
    """A tensor's shape and two layouts for it, as `reshard_problems` draws them.

    Args:
        shape: The tensor's global shape.
        src, dst: The layouts before and after the reshard.

    Example:
        >>> from meshwright.strategies import ReshardProblem
        >>> mesh = mw.Mesh({"a": 4})
        >>> ReshardProblem((8, 8), mw.Layout(mesh, "a, _"), mw.Layout(mesh, "_, a")).world_size
        4
    """

    shape: Shape
    src: Layout
    dst: Layout

    @property
    def world_size(self) -> int:
        """The fewest ranks that can run it."""
        return max(*self.src.mesh.ranks, *self.dst.mesh.ranks) + 1


def shapes(max_dims: int = 3, max_size: int = 12) -> st.SearchStrategy[Shape]:
    """Return a strategy for tensor shapes, with 0-d and empty ones among them.

    Args:
        max_dims: The most dims that a shape has.
        max_size: The largest size of a dim.

    Example:
        >>> from hypothesis import find
        >>> from meshwright.strategies import shapes
        >>> find(shapes(max_dims=2), lambda shape: len(shape) == 2)
        (0, 0)
    """
    sizes = st.integers(0, min(7, max_size)) | st.integers(min(1, max_size), max_size)
    return st.lists(sizes, max_size=max_dims).map(tuple)


@st.composite
def meshes(draw: st.DrawFn, max_ranks: int = 64, max_axes: int = 4, shuffled: bool = False) -> Mesh:
    """Return a strategy for meshes, whose axes are named a, b and so on.

    Args:
        max_ranks: The most ranks that a mesh has.
        max_axes: The most axes that it has.
        shuffled: Whether a mesh may have any of the first `max_ranks` ranks, in any order.

    Example:
        >>> from hypothesis import find
        >>> from meshwright.strategies import meshes
        >>> find(meshes(max_ranks=8), lambda mesh: len(mesh.axes) == 2).axes
        ('a', 'b')
    """
    room, sizes = integer(max_ranks, "max_ranks", 1), {}
    for axis in "abcdefgh"[: draw(st.integers(1, integer(max_axes, "max_axes", 1)))]:
        sizes[axis] = draw(st.sampled_from([size for size in (2, 3, 4, 1, 8, 5) if size <= room]))
        room //= sizes[axis]
    return Mesh(sizes, draw(st.permutations(range(max_ranks)))[: prod(sizes.values())] if shuffled else None)


@st.composite
def layouts(
    draw: st.DrawFn, mesh: Mesh, shape: Sequence[int], reductions: Sequence[str] = (), splits: Sequence[str] = _SPLITS
) -> Layout:
    """Return a strategy for layouts. Several axes may split one dim, in any order.

    Args:
        mesh: The mesh of the layouts.
        shape: The shape that they must fit.
        reductions: The reductions that a Partial axis may have, of "sum", "avg", "max" and "min".
        splits: The ways to split a dim, of "chunk", "zigzag", "striped", "sizes" and "sections".

    Example:
        >>> from hypothesis import find
        >>> from meshwright.strategies import layouts
        >>> print(find(layouts(mw.Mesh({"a": 2}), (8,), splits=["zigzag"]), lambda layout: "a" in str(layout)))
        zigzag(a)
    """
    if unknown := set(splits) - set(_SPLITS):
        raise LayoutError(f"splits takes {', '.join(_SPLITS)}, not {sorted(unknown)}.")
    ops = [Partial(op).op for op in ([reductions] if isinstance(reductions, str) else reductions)]
    if ops:
        # Only sums and averages may be Partial together.
        first = draw(st.sampled_from(ops))
        ops = [op for op in ops if op == first or {op, first} == {"sum", "avg"}]
    entries: list[list[str]] = [[] for _ in shape]
    partials = []
    for axis in draw(st.permutations(mesh.axes)):
        role = draw(st.sampled_from([*range(len(shape)), "replicate", *(["partial"] if ops else [])]))
        if role == "partial":
            partials.append(f"{draw(st.sampled_from(ops))}({axis})")
        # Sizes and sections name a length, which an outer split would make differ by rank.
        elif isinstance(role, int) and (kinds := [k for k in splits if not entries[role] or k in _SPLITS[:3]]):
            entries[role].append(_split(draw, draw(st.sampled_from(kinds)), axis, mesh.count([axis]), shape[role]))
    text = ", ".join("*".join(entry) or "_" for entry in entries)
    return Layout(mesh, f"{text} | {', '.join(partials)}" if partials else text)


@st.composite
def reshard_problems(
    draw: st.DrawFn,
    max_ranks: int = 64,
    reductions: Sequence[str] = ("sum", "avg", "max", "min"),
    shapes: st.SearchStrategy[Shape] = shapes(),  # noqa: B008
) -> ReshardProblem:
    """Return a strategy for a shape with two layouts: on one mesh, on two meshes over the same ranks, or on any two.

    Args:
        max_ranks: The most ranks that a mesh has.
        reductions: The reductions that a Partial axis may have.
        shapes: The strategy that draws the shape.

    Example:
        >>> from hypothesis import find
        >>> from meshwright.strategies import reshard_problems
        >>> problem = find(reshard_problems(max_ranks=2), lambda problem: problem.src.mesh == problem.dst.mesh)
        >>> problem.world_size
        2
    """
    shape, mesh = draw(shapes), draw(meshes(max_ranks, shuffled=draw(st.booleans())))
    other = draw(st.just(mesh) | _regrouped(mesh) | st.just(mesh) | meshes(max_ranks, shuffled=True))
    return ReshardProblem(shape, draw(layouts(mesh, shape, reductions)), draw(layouts(other, shape, reductions)))


@st.composite
def _regrouped(draw: st.DrawFn, mesh: Mesh) -> Mesh:
    outer = draw(st.sampled_from([size for size in range(1, mesh.size + 1) if mesh.size % size == 0]))
    return Mesh({"a": outer, "b": mesh.size // outer}, draw(st.just(mesh.ranks) | st.permutations(mesh.ranks)))


def _split(draw: st.DrawFn, kind: str, axis: str, count: int, size: int) -> str:
    if kind in ("chunk", "zigzag"):
        return axis if kind == "chunk" else f"zigzag({axis})"
    if kind == "striped":
        return f"striped({axis}, {draw(st.integers(1, 3))})"
    cuts = [draw(st.integers(0, size)) for _ in range(count - 1 if kind == "sizes" else draw(st.integers(1, 2)))]
    sizes = [stop - start for start, stop in pairwise([0, *sorted(cuts), size])]
    return f"{axis}{sizes}" if kind == "sizes" else f"sections({axis}){sizes}"
