"""Who holds what, as a grid of cells. `drawing` turns it into text and SVG."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from heapq import nsmallest
from itertools import islice, pairwise, product
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from meshwright.placement import drawing
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Factor
from meshwright.placement.region import Region, Span, intersect

if TYPE_CHECKING:
    from meshwright.placement.layout import Layout, Shape

MOST_BANDS = 16
"""Rows or columns beyond these are left out, and a last one says so."""

Pieces = dict[Span, list[int]]
"""The spans into which one dim is cut, each with the ranks that hold it."""


class Band(NamedTuple):
    """A row or a column: indices that the same ranks hold."""

    label: str
    size: int
    ranks: frozenset[int]


class Cell(NamedTuple):
    label: str
    colour: int | None
    """Cells with the same holders have the same number. None marks those that are left out."""


@dataclass(frozen=True, repr=False)
class Picture:
    """Print it, show it in a notebook, or save its `svg()`."""

    title: str
    corner: str
    """The dims of the rows and of the columns."""
    rows: Sequence[Band]
    columns: Sequence[Band]
    cells: Sequence[Sequence[Cell]]
    notes: Sequence[str]

    def svg(self) -> str:
        return drawing.svg([self])

    _repr_svg_ = svg

    def __repr__(self) -> str:
        return drawing.text(self)


def picture_of(layout: "Layout", shape: "Shape", regions: Mapping[int, Region], title: str) -> Picture:
    """A matrix is drawn as it lies. Of more dims, the last that is split makes the columns, and the others the rows."""
    holders = {rank: region for rank, region in regions.items() if all(region)}
    pieces = [_pieces(dim, holders) for dim in range(len(shape))]
    dims = list(range(len(shape)))
    if len(shape) > 2:
        dims = [dim for dim in dims if len(pieces[dim]) > 1] or dims[-1:]
    rows, columns = (_bands([pieces[dim] for dim in part], frozenset(holders)) for part in (dims[:-1], dims[-1:]))
    cells: dict[frozenset[int], Cell] = {}

    def cell(ranks: frozenset[int]) -> Cell:
        if ranks and ranks not in cells:
            cells[ranks] = Cell(_holders(ranks, layout), len(cells))
        return cells.get(ranks, Cell("...", None))

    notes = []
    if layout.partials:
        notes.append("+ joins a reduction's terms.")
    if idle := sorted(regions.keys() - holders.keys()):
        notes.append(f"Empty on rank{'s' * (len(idle) > 1)} {_listed(idle, ',')}.")
    corner = " \\ ".join(f"dim {', '.join(map(str, part))}" for part in (dims[:-1], dims[-1:]) if part)
    return Picture(title, corner, rows, columns, [[cell(r.ranks & c.ranks) for c in columns] for r in rows], notes)


def example_shape(layout: "Layout") -> "Shape":
    """A small shape that shows a layout's pattern."""
    dims = dict(layout.dims)
    ndim = max(2, max([*dims, -1]) + 1 - min([*dims, 0]))
    sizes = {dim % ndim: prod(_example_size(f, layout.mesh) for f in dims[dim].factors) for dim in dims}
    return tuple(sizes.get(dim, 1) for dim in range(ndim))


def _example_size(factor: Factor, mesh: Mesh) -> int:
    size = 1
    for split in reversed(factor.splits):
        stated = sum(split.sizes) + sum(len(part) for span in split.ranges for part in span)
        pieces = mesh.count(split.axes) * (1 if split.kind == "chunk" else 2) * split.block
        size = stated if split.sizes or split.ranges else size * pieces
    return size if factor.size is None else factor.size


def _pieces(dim: int, holders: Mapping[int, Region]) -> Pieces:
    # Replicas share one object, and a long span is slow to hash.
    by_id: dict[int, tuple[Span, list[int]]] = {}
    for rank, region in holders.items():
        by_id.setdefault(id(region[dim]), (region[dim], []))[1].append(rank)
    pieces: Pieces = {}
    for span, ranks in by_id.values():
        pieces.setdefault(span, []).extend(ranks)
    return pieces


def _runs(pieces: Pieces) -> list[tuple[range, frozenset[int]]]:
    """The first runs of indices that the same ranks hold, with those ranks."""
    edges = nsmallest(MOST_BANDS + 2, {edge for span in pieces for part in span for edge in (part.start, part.stop)})
    near = [span for span in pieces if span[0].start < edges[-1]]
    runs = [range(*pair) for pair in pairwise(edges)]
    return [(run, frozenset(r for span in near if intersect(span, (run,)) for r in pieces[span])) for run in runs]


def _bands(dims: Sequence[Pieces], holders: frozenset[int]) -> list[Band]:
    bands = []
    for runs in islice(product(*map(_runs, dims)), MOST_BANDS + 1) if holders else ():
        label = ", ".join(f"{run.start}:{run.stop}" for run, _ in runs)
        bands.append(Band(label, prod(len(run) for run, _ in runs), holders.intersection(*(r for _, r in runs))))
    return bands if len(bands) <= MOST_BANDS else [*bands[:MOST_BANDS], Band("...", 0, frozenset())]


def _holders(ranks: frozenset[int], layout: "Layout") -> str:
    if not layout.partials:
        return _listed(sorted(ranks), ",")
    copies: dict[int, list[int]] = {}
    axes = layout.replicated_axes
    for rank in sorted(ranks):
        copies.setdefault(layout.mesh.index(axes, rank), []).append(rank)
    first, *others = (_listed(terms, "+") for terms in copies.values())
    return ", ".join([first, *others]) if len(others) < 2 else f"{first} and {len(others)} copies"


def _listed(ranks: Sequence[int], separator: str) -> str:
    """Dots stand only for ranks that go on at the same distance."""
    if len(ranks) <= 4:
        return separator.join(map(str, ranks))
    if len({b - a for a, b in pairwise(ranks)}) == 1:
        return separator.join(map(str, [*ranks[:2], "..", ranks[-1]]))
    return separator.join([*map(str, ranks[:3]), f"({len(ranks) - 3} more)"])
