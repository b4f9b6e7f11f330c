"""Defines `Mesh`, a grid of ranks with named axes."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from itertools import product
from math import prod
from typing import Any

from meshwright.base import limits
from meshwright.base.errors import LayoutError
from meshwright.base.integers import integer, integers
from meshwright.base.printable import excerpt


@dataclass(frozen=True, init=False, repr=False)
class Mesh:
    """Arranges ranks in a grid with named axes, in row-major order. Making one starts no communication.

    Args:
        axes: The name and size of each axis, outermost first.
        ranks: The ranks that fill the grid. By default they are 0, 1, 2 and so on.

    >>> mesh = mw.Mesh({"dp": 2, "tp": 4})
    >>> mesh.axes, mesh.shape, mesh.size
    (('dp', 'tp'), (2, 4), 8)
    >>> mw.Mesh({"tp": 2}, ranks=[5, 4]).ranks
    (5, 4)
    """

    axes: tuple[str, ...]
    shape: tuple[int, ...]
    ranks: tuple[int, ...]

    def __init__(self, axes: Mapping[str, int], ranks: Iterable[int] | None = None) -> None:
        if not isinstance(axes, Mapping) or not axes:
            raise LayoutError(f'A mesh takes axis names and their sizes, as in Mesh({{"dp": 2}}), not {axes!r}.')
        limits.MESH_AXES.check(len(axes), "The number of a mesh's axes")
        for axis in axes:
            if not isinstance(axis, str) or not axis.isidentifier() or axis == "_":
                raise LayoutError(f'{axis!r} cannot name a mesh axis; use an identifier such as "dp".')
        shape = tuple(integer(size, f'The size of mesh axis "{axis}"', 1) for axis, size in axes.items())
        size = limits.RANKS.check(prod(shape), f"The number of ranks in a mesh over {', '.join(axes)}")
        if isinstance(ranks, tuple | list) and len(ranks) == size and {*map(type, ranks)} == {int} and min(ranks) >= 0:
            members = tuple(ranks)  # Checking each rank by itself would be ten times slower.
        else:
            members = tuple(range(size)) if ranks is None else integers(ranks, "the mesh's ranks", 0, limits.RANKS)
        if len(members) != size:
            raise LayoutError(f"The mesh {dict(axes)} has {size} places, but {len(members)} ranks were given.")
        if len(set(members)) != size:
            raise LayoutError(f"Rank {Counter(members).most_common(1)[0][0]} appears twice in the mesh's ranks.")
        limits.RANK_NUMBER.check(max(members), "The mesh's highest rank")
        self.__dict__.update(axes=tuple(axes), shape=shape, ranks=members)

    @property
    def size(self) -> int:
        return len(self.ranks)

    def coordinate(self, rank: int) -> dict[str, int]:
        """Return a rank's position along each axis.

        Args:
            rank: One of the mesh's ranks.

        >>> mw.Mesh({"dp": 2, "tp": 4}).coordinate(6)
        {'dp': 1, 'tp': 2}
        """
        return {axis: self.index((axis,), rank) for axis in self.axes}

    def reshape(self, axes: Mapping[str, int]) -> "Mesh":
        """Return a mesh of the same ranks, in the same order, under other axes.

        Args:
            axes: The name and size of each new axis. One size may be -1.

        >>> mw.Mesh({"x": 8}).reshape({"dp": -1, "tp": 4})
        Mesh({"dp": 2, "tp": 4})
        """
        return Mesh(_fitted(axes, self.size, str(self)), self.ranks)

    def split(self, axis: str, into: Mapping[str, int]) -> "Mesh":
        """Return a mesh in which one axis has become several.

        Args:
            axis: The axis to replace.
            into: The name and size of each new axis, outermost first. One size may be -1.

        >>> mw.Mesh({"dp": 4, "tp": 2}).split("dp", {"dp": 2, "cp": -1})
        Mesh({"dp": 2, "cp": 2, "tp": 2})
        """
        self.check_axis(axis, "split")
        parts = _fitted(into, self.count([axis]), f'axis "{axis}"')
        sizes = [pair for a in self.axes for pair in (parts.items() if a == axis else [(a, self.count([a]))])]
        return Mesh(_distinct(sizes), self.ranks)

    def flatten(self, *axes: str, name: str | None = None) -> "Mesh":
        """Return a mesh in which several axes have become one, which stands where the first of them stood.

        Args:
            *axes: The axes to merge, outermost first. By default all are merged.
            name: The new axis's name. By default it joins the old names with "_".

        >>> mw.Mesh({"dp": 2, "cp": 2, "tp": 2}).flatten("dp", "tp")
        Mesh({"dp_tp": 4, "cp": 2}, ranks=[0, 2, 1, 3, 4, 6, 5, 7])
        """
        axes = axes or self.axes
        for axis in axes:
            self.check_axis(axis, "flatten")
        _distinct([(axis, 0) for axis in axes])
        groups = [axes if axis == axes[0] else (axis,) for axis in self.axes if axis not in axes[1:]]
        sizes = [(name if name is not None and g == axes else "_".join(g), self.count(g)) for g in groups]
        return Mesh(_distinct(sizes), self.group([axis for group in groups for axis in group], self.ranks[0]))

    def submesh(self, /, **positions: int | slice) -> "Mesh":
        """Return the mesh of the ranks at some positions.

        Args:
            **positions: An index or a slice for each named axis. A slice narrows its axis. An index removes it, unless
                no other axis is left.

        >>> mw.Mesh({"dp": 2, "tp": 4}).submesh(dp=1, tp=slice(2, None))
        Mesh({"tp": 2}, ranks=[6, 7])
        """
        chosen = {axis: range(size) for axis, size in zip(self.axes, self.shape, strict=True)}
        for axis, position in positions.items():
            self.check_axis(axis, "submesh")
            chosen[axis] = _positions(position, chosen[axis], axis)
        kept = [axis for axis in self.axes if isinstance(positions.get(axis, slice(None)), slice)] or self.axes[-1:]
        offsets = product(*([i * self._grid[axis][1] for i in chosen[axis]] for axis in self.axes))
        return Mesh({axis: len(chosen[axis]) for axis in kept}, [self.ranks[sum(parts)] for parts in offsets])

    def place(self, rank: int) -> int:
        """Return a rank's position in `ranks`."""
        return self._places[rank]

    def count(self, axes: Iterable[str]) -> int:
        """Return how many ranks these axes span together."""
        return prod(self._grid[axis][0] for axis in axes)

    def index(self, axes: Iterable[str], rank: int) -> int:
        """Return a rank's position along these axes taken as one, outermost first."""
        if rank not in self:
            raise LayoutError(f"Rank {rank} is not in {self}.")
        place, index = self._places[rank], 0
        for axis in axes:
            size, stride = self._grid[axis]
            index = index * size + place // stride % size
        return index

    def group(self, axes: Sequence[str], rank: int) -> tuple[int, ...]:
        """Return the ranks that differ from `rank` only along these axes, in the order of `index`."""
        places = [self._places[rank]]
        for axis in axes:
            size, stride = self._grid[axis]
            here = self.index((axis,), rank)
            places = [place + (i - here) * stride for place in places for i in range(size)]
        return tuple(self.ranks[place] for place in places)

    def check_axis(self, axis: str, context: str) -> None:
        if axis not in self.axes:
            axis, spellings = excerpt(str(axis)), {name.lower(): name for name in self.axes}
            close = get_close_matches(axis.lower(), spellings, n=1, cutoff=0.5)
            hint = f' Did you mean "{spellings[close[0]]}"?' if close else ""
            raise LayoutError(f'{context} names mesh axis "{axis}", but the mesh has {", ".join(self.axes)}.{hint}')

    @cached_property
    def _grid(self) -> dict[str, tuple[int, int]]:
        """Return each axis's size and stride."""
        return {axis: (self.shape[i], prod(self.shape[i + 1 :])) for i, axis in enumerate(self.axes)}

    @cached_property
    def _places(self) -> dict[int, int]:
        return {rank: place for place, rank in enumerate(self.ranks)}

    @cached_property
    def _hash(self) -> int:
        return hash((self.axes, self.shape, self.ranks))

    def __contains__(self, rank: int) -> bool:
        return rank in self._places

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # Strings hash differently in each process, so the cached hash must not travel.
        return Mesh, (dict(zip(self.axes, self.shape, strict=True)), self.ranks)

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        axes = ", ".join(f'"{axis}": {size}' for axis, size in zip(self.axes, self.shape, strict=True))
        ranks = "" if self.ranks == tuple(range(self.size)) else f", ranks={list(self.ranks)}"
        return f"Mesh({{{axes}}}{ranks})"


def _fitted(axes: Mapping[str, int], count: int, whole: str) -> dict[str, int]:
    """Return the axis sizes with a -1 filled in, or raise unless they multiply to `count`."""
    if not isinstance(axes, Mapping):
        raise LayoutError(f'Give axis names and their sizes, as in {{"dp": 2, "tp": -1}}, not {axes!r}.')
    sizes = {axis: integer(size, f'The size of mesh axis "{axis}"', -1) for axis, size in axes.items()}
    unknown = [axis for axis, size in sizes.items() if size == -1]
    if len(unknown) == 1 and 0 not in sizes.values():
        sizes[unknown[0]] = count // -prod(sizes.values())
    if len(unknown) > 1 or prod(sizes.values()) != count:
        raise LayoutError(f"The sizes {dict(axes)} must multiply to the {count} ranks of {whole}, with one -1 at most.")
    return sizes


def _distinct(sizes: Sequence[tuple[str, int]]) -> dict[str, int]:
    axis, uses = Counter(axis for axis, _ in sizes).most_common(1)[0]
    if uses > 1:
        raise LayoutError(f'Mesh axis "{axis}" would appear twice.')
    return dict(sizes)


def _positions(position: int | slice, available: range, axis: str) -> range:
    if not isinstance(position, slice):
        position = integer(position, f'A position on mesh axis "{axis}" that is no slice')
    try:
        chosen = available[position]
    except (IndexError, TypeError, ValueError):
        chosen = range(0)
    if chosen == range(0):
        raise LayoutError(f'{position!r} picks none of the {len(available)} positions of mesh axis "{axis}".')
    return chosen if isinstance(chosen, range) else range(chosen, chosen + 1)
