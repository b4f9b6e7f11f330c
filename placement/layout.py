"""A layout says, for every rank of a mesh, which global indices of a tensor it holds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from meshwright.base import limits
from meshwright.base.errors import LayoutError
from meshwright.base.integers import integers
from meshwright.base.printable import excerpt
from meshwright.placement.dim_cut import DimCut, dim_cut
from meshwright.placement.mesh import Mesh
from meshwright.placement.notation import format_layout, format_partition, parse_layout
from meshwright.placement.partition import WHOLE, Partition, Split
from meshwright.placement.picture import Picture
from meshwright.placement.picture_grid import example_shape, picture_of
from meshwright.placement.placements import Compound, Partial, Placement, Replicate, Sections, Shard, Striped, Zigzag
from meshwright.placement.region import Region, extent

Shape = tuple[int, ...]
Partials = tuple[tuple[str, str], ...]
"""These are the (axis, reduction) pairs of a layout's Partial axes, in mesh order."""


@dataclass(frozen=True, init=False, repr=False)
class Layout:
    """Says which part of a tensor each rank of a mesh holds.

    Args:
        mesh: The ranks and their named axes.
        placements: One placement for each mesh axis, or a string with one entry for each tensor dim. In the string, an
            axis's name shards that dim, "_" leaves it whole, and Partial axes follow a bar.

    >>> mesh = mw.Mesh({"dp": 2, "tp": 2})
    >>> mw.Layout(mesh, [mw.Shard(0), mw.Replicate()]) == mw.Layout(mesh, "dp, _")
    True
    >>> mw.Layout(mesh, "_, zigzag(dp) | sum(tp)").placements
    (Zigzag(1), Partial(op='sum'))
    """

    mesh: Mesh
    dims: tuple[tuple[int, Partition], ...]
    partials: Partials

    def __init__(self, mesh: Mesh, placements: str | Sequence[Placement]) -> None:
        if not isinstance(mesh, Mesh):
            raise LayoutError(f"A layout's first argument is a Mesh, not {mesh!r}.")
        dims, partials = parse_layout(placements) if isinstance(placements, str) else _by_dim(mesh, placements)
        _check(
            mesh,
            dims,
            partials,
            f'"{excerpt(placements)}"' if isinstance(placements, str) else excerpt(str(placements)),
        )
        self._store(mesh, dims, partials)

    @classmethod
    def of(cls, mesh: Mesh, partitions: Iterable[Partition] = (), partials: Iterable[tuple[str, str]] = ()) -> "Layout":
        """Make a layout from parts that are known to be valid. With no parts, it is fully replicated."""
        return _assembled(mesh, dict(enumerate(partitions)), partials)

    def _store(self, mesh: Mesh, dims: Mapping[int, Partition], partials: Iterable[tuple[str, str]]) -> None:
        self.__dict__.update(
            mesh=mesh,
            dims=tuple((dim, dims[dim]) for dim in sorted(dims) if dims[dim]),
            partials=tuple(sorted(partials, key=lambda pair: mesh.axes.index(pair[0]))),
        )

    @property
    def placements(self) -> tuple[Placement, ...]:
        """One placement per mesh axis. `Layout(mesh, layout.placements)` is this layout again."""
        found: dict[str, Placement] = {axis: Partial(op) for axis, op in self.partials}
        for dim, partition in self.dims:
            splits = partition.factors[0].splits
            in_mesh_order = partition.axes == tuple(axis for axis in self.mesh.axes if axis in partition.axes)
            unnamed = any(split.kind == "ranges" or len(split.axes) > 1 for split in splits)
            if len(partition.factors) > 1 or not in_mesh_order or unnamed:
                found |= dict.fromkeys(partition.axes, Compound(dim, format_partition(partition)))
                continue
            for split in splits:
                found[split.axes[0]] = _placement(dim, split)
        return tuple(found.get(axis, Replicate()) for axis in self.mesh.axes)

    def region(self, shape: Sequence[int], rank: int) -> Region | None:
        """Return, for each dim, the ranges of indices that a rank holds, or None if it is outside the mesh.

        Args:
            shape: The global shape of the tensor.
            rank: A rank's number in the job.

        >>> mw.Layout(mw.Mesh({"cp": 2, "tp": 2}), "zigzag(cp), tp").region((8, 5), rank=1)
        ((range(0, 2), range(6, 8)), (range(3, 5),))
        """
        if rank not in self.mesh:
            return None
        partitions = self.bind(shape).partitions(len(shape))
        return tuple(partition.span(size, self.mesh, rank) for partition, size in zip(partitions, shape, strict=True))

    def regions(self, shape: Sequence[int]) -> dict[int, Region]:
        """Return the `region` of every rank, in the order of the mesh's ranks.

        Args:
            shape: The global shape of the tensor.

        >>> mw.Layout(mw.Mesh({"dp": 2}), "dp").regions((5,))
        {0: ((range(0, 3),),), 1: ((range(3, 5),),)}
        """
        mesh, sizes = self.mesh, check_shape(shape)
        partitions = self.bind(sizes).partitions(len(sizes))
        dims = [(p.axes, p.spans(size, mesh)) for p, size in zip(partitions, sizes, strict=True)]
        return {rank: tuple(spans[mesh.index(axes, rank)] for axes, spans in dims) for rank in mesh.ranks}

    def local_shape(self, shape: Sequence[int], rank: int) -> Shape:
        """Return the shape of a rank's local shard. Outside the mesh the shard is empty.

        Args:
            shape: The global shape of the tensor.
            rank: A rank's number in the job.

        >>> layout = mw.Layout(mw.Mesh({"dp": 4}), "dp, _")
        >>> [layout.local_shape((5, 8), rank) for rank in range(4)]
        [(2, 8), (2, 8), (1, 8), (0, 8)]
        """
        region = self.region(shape, rank)
        return (0,) * max(len(shape), 1) if region is None else extent(region)

    def picture(self, shape: Sequence[int] | None = None) -> Picture:
        """Return a grid that shows which ranks hold each part of a tensor. Print it, or save its `svg()`.

        Args:
            shape: The global shape of the tensor. By default it is a small one that shows the pattern.

        >>> mw.Layout(mw.Mesh({"dp": 2, "tp": 2}), "dp, _").picture((4, 3))
        (4, 3) as "dp, _" on Mesh({"dp": 2, "tp": 2})
        ┌───────────────┬─────┐
        │ dim 0 \\ dim 1 │ 0:3 │
        ├───────────────┼─────┤
        │ 0:2           │ 0,1 │
        │ 2:4           │ 2,3 │
        └───────────────┴─────┘
        """
        sizes = example_shape(dict(self.dims), self.mesh) if shape is None else check_shape(shape)
        title = f'{sizes} as "{excerpt(self.notation(len(sizes)))}" on {excerpt(str(self.mesh))}'
        return self.draw(title, self.bind(sizes).cuts(sizes))

    def cuts(self, shape: Shape) -> list[DimCut]:
        """Return what each rank holds of each dim under a bound layout, as arrays."""
        return [dim_cut(p, size, self.mesh) for p, size in zip(self.partitions(len(shape)), shape, strict=True)]

    def draw(self, title: str, cuts: Sequence[DimCut]) -> Picture:
        """Return a picture of any cuts on this mesh, with the ranks of each partial reduction joined by "+"."""
        return picture_of(title, cuts, self.mesh, self.replicated_axes if self.partials else None)

    def _repr_svg_(self) -> str | None:
        try:
            return self.picture().svg()
        except LayoutError:  # No small shape fits, so a notebook shows the text.
            return None

    def resolve(self, ndim: int) -> "Layout":
        """Return this layout with its negative dims counted from the front, for a tensor of `ndim` dims."""
        dims: dict[int, Partition] = {}
        # Where Shard(1) and Shard(-1) turn out to be one dim, the earlier mesh axis is the outer one.
        for dim, partition in sorted(self.dims, key=lambda pair: self.mesh.axes.index(pair[1].axes[0])):
            if not -ndim <= dim < ndim:
                raise LayoutError(f'"{excerpt(str(self))}" splits dim {dim}, but the tensor has {ndim} dims.')
            dims[dim % ndim] = dims.get(dim % ndim, WHOLE).refined(partition)
        return _assembled(self.mesh, dims, self.partials)

    def bind(self, shape: Sequence[int]) -> "Layout":
        """Return this layout resolved for `shape`, or raise if it does not fit. The result is called a bound layout."""
        return _bind(self, tuple(shape))

    def partitions(self, ndim: int) -> list[Partition]:
        """Return the partition of each dim of a bound layout."""
        dims = dict(self.dims)
        return [dims.get(dim, WHOLE) for dim in range(ndim)]

    @property
    def split_axes(self) -> tuple[str, ...]:
        return tuple(axis for _, partition in self.dims for axis in partition.axes)

    @property
    def replicated_axes(self) -> tuple[str, ...]:
        used = {*self.split_axes, *dict(self.partials)}
        return tuple(axis for axis in self.mesh.axes if axis not in used)

    def with_partials(self, partials: Iterable[tuple[str, str]] = ()) -> "Layout":
        """Return a layout with the same regions and other Partial axes, by default none."""
        partials = tuple(partials)
        return self if partials == self.partials else _assembled(self.mesh, dict(self.dims), partials)

    def with_partition(self, dim: int, partition: Partition = WHOLE) -> "Layout":
        """Return this layout with one dim divided in another way, by default not at all."""
        return _assembled(self.mesh, {**dict(self.dims), dim: partition}, self.partials)

    def notation(self, ndim: int = 1) -> str:
        return format_layout(dict(self.dims), self.partials, ndim)

    @cached_property
    def _hash(self) -> int:
        return hash((self.mesh, self.dims, self.partials))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        return self is other or (self.dims, self.partials, self.mesh) == (other.dims, other.partials, other.mesh)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # Not as notation, which for listed ranges can be longer than the parser takes.
        return _assembled, (self.mesh, dict(self.dims), self.partials)

    def __str__(self) -> str:
        return self.notation()

    def __repr__(self) -> str:
        return f'Layout({self.mesh}, "{self}")'


def check_layout(layout: object, argument: str) -> None:
    if not isinstance(layout, Layout):
        raise LayoutError(f'{argument} must be a Layout, as in Layout(mesh, "dp, _"), not {layout!r}.')


def check_shape(shape: object) -> Shape:
    sizes = integers(shape, "a shape's sizes", 0, limits.TENSOR_DIMS)
    limits.DIM_SIZE.check(max(sizes, default=0), "The size of a dim")
    return sizes


def _assembled(mesh: Mesh, dims: Mapping[int, Partition], partials: Iterable[tuple[str, str]]) -> Layout:
    """Make a layout without checking it. Stored pickles name this function, so its name and arguments must stay."""
    layout = Layout.__new__(Layout)
    layout._store(mesh, dims, partials)
    return layout


def _placement(dim: int, split: Split) -> Placement:
    if split.kind == "zigzag":
        return Zigzag(dim)
    if split.kind == "striped":
        return Striped(dim, split.block)
    return Sections(dim, split.sizes) if split.kind == "sections" else Shard(dim, split.sizes or None)


def _split(axis: str, placement: Shard | Zigzag | Striped | Sections) -> Split:
    if isinstance(placement, Zigzag):
        return Split("zigzag", (axis,))
    if isinstance(placement, Striped):
        return Split("striped", (axis,), block=placement.block)
    if placement.sizes is None:
        return Split("chunk", (axis,))
    return Split("sizes" if isinstance(placement, Shard) else "sections", (axis,), sizes=tuple(placement.sizes))


def _by_dim(mesh: Mesh, placements: Sequence[Placement]) -> tuple[dict[int, Partition], list[tuple[str, str]]]:
    if not isinstance(placements, Sequence) or len(placements) != len(mesh.axes):
        raise LayoutError(f"{mesh} needs a list of {len(mesh.axes)} placements, one per axis, not {placements!r}.")
    dims: dict[int, Partition] = {}
    partials = []
    for axis, placement in zip(mesh.axes, placements, strict=True):
        match placement:
            case Shard(dim) | Zigzag(dim) | Striped(dim) | Sections(dim):
                dims[dim] = dims.get(dim, WHOLE).refined(Partition.of(_split(axis, placement)))
            case Compound(dim, notation):
                entries, reductions = parse_layout(notation)
                if list(entries) != [0] or reductions:
                    raise LayoutError(f"{placement} must give the splits of one dim, and nothing else.")
                partition = entries[0]
                sharing = {a for a, other in zip(mesh.axes, placements, strict=True) if other == placement}
                if sharing != set(partition.axes) or dims.setdefault(dim, partition) != partition:
                    raise LayoutError(f"{placement} must stand at each axis that it names, and alone split its dim.")
            case Partial(op):
                partials.append((axis, op))
            case Replicate():
                pass
            case _:
                raise LayoutError(f'{placement!r}, for axis "{axis}", is not a Shard or other placement of Meshwright.')
    return dims, partials


def _check(mesh: Mesh, dims: Mapping[int, Partition], partials: Sequence[tuple[str, str]], text: str) -> None:
    used = [axis for partition in dims.values() for axis in partition.axes] + [axis for axis, _ in partials]
    for axis in used:
        mesh.check_axis(axis, text)
        if used.count(axis) > 1:
            spare = ", ".join(f'"{other}"' for other in mesh.axes if other not in used)
            raise LayoutError(
                f'{text} uses mesh axis "{axis}" twice; an axis splits one dim or holds one reduction.'
                + (f" This mesh also has {spare}." if spare else "")
            )
    for split in (split for partition in dims.values() for factor in partition.factors for split in factor.splits):
        given, count = len(split.sizes or split.ranges), mesh.count(split.axes)
        if split.kind in ("sizes", "ranges") and given != count:
            raise LayoutError(f'{text} gives {given} {split.kind} for the {count} ranks of "{"*".join(split.axes)}".')
    ops = {op for _, op in partials}
    if len(ops) > 1 and ops != {"sum", "avg"}:
        raise LayoutError(f"{text} mixes {' and '.join(sorted(ops))}, whose order would matter; reduce one first.")


@lru_cache(maxsize=8192)
def _bind(layout: Layout, shape: Shape) -> Layout:
    bound = layout.resolve(len(shape := check_shape(shape)))
    for dim, partition in bound.dims:
        try:
            partition.runs(shape[dim], layout.mesh)
        except LayoutError as error:
            raise LayoutError(f'"{excerpt(str(layout))}" does not fit dim {dim} of shape {shape}. {error}') from None
    return _interned(bound)


@lru_cache(maxsize=8192)
def _interned(layout: Layout) -> Layout:
    """Return one object for all equal layouts. Comparing it, as every cache does, then needs no look at its parts."""
    return layout
