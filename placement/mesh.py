"""A grid of ranks with named axes."""

import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from math import prod
from typing import Any

from meshwright.placement.errors import LayoutError


def integer(value: Any, what: str, least: int | None = None) -> int:
    """`value` as an int, or an error that says what it was meant to be."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise LayoutError(f"{what} must be an integer, not {value!r}.")
    number = operator.index(value)
    if least is not None and number < least:
        raise LayoutError(f"{what} must be at least {least}, not {number}.")
    return number


@dataclass(frozen=True, init=False, repr=False)
class Mesh:
    """Ranks in a grid, row-major.

    >>> Mesh({"dp": 2, "tp": 2}).coordinate(2)
    {'dp': 1, 'tp': 0}
    >>> Mesh({"tp": 2}, ranks=[5, 4]).coordinate(4)
    {'tp': 1}
    """

    axes: tuple[str, ...]
    shape: tuple[int, ...]
    ranks: tuple[int, ...]

    def __init__(self, axes: Mapping[str, int], ranks: Iterable[int] | None = None) -> None:
        if not isinstance(axes, Mapping) or not axes:
            raise LayoutError(f'A mesh takes axis names and their sizes, as in Mesh({{"dp": 2}}), not {axes!r}.')
        for axis in axes:
            if not isinstance(axis, str) or not axis.isidentifier() or axis == "_":
                raise LayoutError(f'{axis!r} cannot name a mesh axis; use an identifier such as "dp".')
        shape = tuple(integer(size, f'The size of mesh axis "{axis}"', 1) for axis, size in axes.items())
        size = prod(shape)
        members = tuple(range(size)) if ranks is None else tuple(integer(rank, "A rank", 0) for rank in ranks)
        if len(members) != size:
            raise LayoutError(f"The mesh {dict(axes)} has {size} places, but {len(members)} ranks were given.")
        if len(set(members)) != size:
            raise LayoutError(f"Rank {Counter(members).most_common(1)[0][0]} appears twice in the mesh's ranks.")
        self.__dict__.update(axes=tuple(axes), shape=shape, ranks=members)

    @property
    def size(self) -> int:
        return len(self.ranks)

    def coordinate(self, rank: int) -> dict[str, int]:
        """A rank's position along each axis."""
        return {axis: self.index((axis,), rank) for axis in self.axes}

    def count(self, axes: Iterable[str]) -> int:
        """How many ranks these axes span together."""
        return prod(self._grid[axis][0] for axis in axes)

    def index(self, axes: Iterable[str], rank: int) -> int:
        """A rank's position along these axes taken as one, outer first."""
        if rank not in self:
            raise LayoutError(f"Rank {rank} is not in {self}.")
        place, index = self._places[rank], 0
        for axis in axes:
            size, stride = self._grid[axis]
            index = index * size + place // stride % size
        return index

    def group(self, axes: Sequence[str], rank: int) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along these axes, in the order of `index`."""
        places = [self._places[rank]]
        for axis in axes:
            size, stride = self._grid[axis]
            here = self.index((axis,), rank)
            places = [place + (i - here) * stride for place in places for i in range(size)]
        return tuple(self.ranks[place] for place in places)

    def check_axis(self, axis: str, context: str) -> None:
        if axis not in self.axes:
            close = get_close_matches(axis, self.axes, n=1, cutoff=0.5)
            hint = f' Did you mean "{close[0]}"?' if close else ""
            raise LayoutError(f'{context} names mesh axis "{axis}", but the mesh has {", ".join(self.axes)}.{hint}')

    @cached_property
    def _grid(self) -> dict[str, tuple[int, int]]:
        """Each axis's size and stride."""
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
        axes = ", ".join(f'"{axis}": {size}' for axis, size in zip(self.axes, self.shape, strict=True))
        ranks = "" if self.ranks == tuple(range(self.size)) else f", ranks={list(self.ranks)}"
        return f"Mesh({{{axes}}}{ranks})"
