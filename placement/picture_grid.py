"""Works out the rows, columns and cells of a picture from the regions that ranks hold."""

from collections.abc import Mapping, Sequence
from heapq import nsmallest
from itertools import islice, pairwise, product
from math import prod

from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Factor, Partition
from meshwright.placement.picture import Band, Picture, PictureCell
from meshwright.placement.region import Region, Span, intersect

MOST_BANDS = 16
"""Rows or columns beyond these are left out, and a last one says so."""

SpanHolders = dict[Span, list[int]]
"""This maps each span into which one dim is cut to the ranks that hold it."""


def picture_of(
    title: str, ndim: int, regions: Mapping[int, Region], mesh: Mesh, replicated_axes: Sequence[str] | None
) -> Picture:
    """Return the picture of these regions. `replicated_axes` is None unless the layout has Partial axes.

    A matrix is drawn as it lies. With more dims, the last that is split makes the columns, and the others make the
    rows.
    """
    holders = {rank: region for rank, region in regions.items() if all(region)}
    span_holders = [_span_holders(dim, holders) for dim in range(ndim)]
    dims = list(range(ndim))
    if ndim > 2:
        dims = [dim for dim in dims if len(span_holders[dim]) > 1] or dims[-1:]
    rows, columns = (_bands([span_holders[dim] for dim in part], frozenset(holders)) for part in (dims[:-1], dims[-1:]))
    cells: dict[frozenset[int], PictureCell] = {}

    def cell(ranks: frozenset[int]) -> PictureCell:
        if ranks and ranks not in cells:
            cells[ranks] = PictureCell(_holders(ranks, mesh, replicated_axes), len(cells))
        return cells.get(ranks, PictureCell("...", None))

    notes = []
    if replicated_axes is not None:
        notes.append("+ joins partial values.")
    if idle := sorted(regions.keys() - holders.keys()):
        notes.append(f"Empty on rank{'s' * (len(idle) > 1)} {_listed(idle, ',')}.")
    corner = " \\ ".join(f"dim {', '.join(map(str, part))}" for part in (dims[:-1], dims[-1:]) if part)
    return Picture(title, corner, rows, columns, [[cell(r.ranks & c.ranks) for c in columns] for r in rows], notes)


def example_shape(dims: Mapping[int, Partition], mesh: Mesh) -> tuple[int, ...]:
    """Return a small shape that shows the pattern of a layout with these partitions."""
    ndim = max(2, max([*dims, -1]) + 1 - min([*dims, 0]))
    sizes = {dim % ndim: prod(_example_size(f, mesh) for f in dims[dim].factors) for dim in dims}
    return tuple(sizes.get(dim, 1) for dim in range(ndim))


def _example_size(factor: Factor, mesh: Mesh) -> int:
    size = 1
    for split in reversed(factor.splits):
        stated = sum(split.sizes) + sum(len(part) for span in split.ranges for part in span)
        parts = mesh.count(split.axes) * (1 if split.kind == "chunk" else 2) * split.block
        size = stated if split.sizes or split.ranges else size * parts
    return size if factor.size is None else factor.size


def _span_holders(dim: int, holders: Mapping[int, Region]) -> SpanHolders:
    # Replicas share one object, and a long span is slow to hash.
    by_id: dict[int, tuple[Span, list[int]]] = {}
    for rank, region in holders.items():
        by_id.setdefault(id(region[dim]), (region[dim], []))[1].append(rank)
    span_holders: SpanHolders = {}
    for span, ranks in by_id.values():
        span_holders.setdefault(span, []).extend(ranks)
    return span_holders


def _runs(span_holders: SpanHolders) -> list[tuple[range, frozenset[int]]]:
    """Return the first runs of indices that the same ranks hold, each with those ranks."""
    edges = nsmallest(
        MOST_BANDS + 2, {edge for span in span_holders for part in span for edge in (part.start, part.stop)}
    )
    near = [span for span in span_holders if span[0].start < edges[-1]]
    runs = [range(*pair) for pair in pairwise(edges)]
    return [(run, frozenset(r for span in near if intersect(span, (run,)) for r in span_holders[span])) for run in runs]


def _bands(dims: Sequence[SpanHolders], holders: frozenset[int]) -> list[Band]:
    bands = []
    for runs in islice(product(*map(_runs, dims)), MOST_BANDS + 1) if holders else ():
        label = ", ".join(f"{run.start}:{run.stop}" for run, _ in runs)
        bands.append(Band(label, prod(len(run) for run, _ in runs), holders.intersection(*(r for _, r in runs))))
    return bands if len(bands) <= MOST_BANDS else [*bands[:MOST_BANDS], Band("...", 0, frozenset())]


def _holders(ranks: frozenset[int], mesh: Mesh, replicated_axes: Sequence[str] | None) -> str:
    """Label a cell. Ranks whose partial values add up are joined by "+", and replicas by commas."""
    if replicated_axes is None:
        return _listed(sorted(ranks), ",")
    copies: dict[int, list[int]] = {}
    for rank in sorted(ranks):
        copies.setdefault(mesh.index(replicated_axes, rank), []).append(rank)
    first, *others = (_listed(group, "+") for group in copies.values())
    return ", ".join([first, *others]) if len(others) < 2 else f"{first} and {len(others)} copies"


def _listed(ranks: Sequence[int], separator: str) -> str:
    """Join ranks into a short text. Dots stand only for ranks that go on at the same distance."""
    if len(ranks) <= 4:
        return separator.join(map(str, ranks))
    if len({b - a for a, b in pairwise(ranks)}) == 1:
        return separator.join(map(str, [*ranks[:2], "..", ranks[-1]]))
    return separator.join([*map(str, ranks[:3]), f"({len(ranks) - 3} more)"])
