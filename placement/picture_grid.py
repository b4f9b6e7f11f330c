"""Works out the rows, columns and cells of a picture from the regions that ranks hold."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import islice, pairwise, product
from math import prod

import numpy as np

from meshwright.placement.dim_cut import DimCut, indices, ranks_of
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Factor, Partition
from meshwright.placement.picture import Band, Picture, PictureCell
from meshwright.placement.runs import Numbers

MOST_BANDS = 16
"""Rows or columns beyond these are left out, and a last one says so."""

BandSpans = tuple[tuple[DimCut, tuple[int, ...]], ...] | None
"""For each dim of a row or a column, this has the numbers of the spans that hold it. It is None for those left out."""


def picture_of(title: str, cuts: Sequence[DimCut], mesh: Mesh, replicated_axes: Sequence[str] | None) -> Picture:
    """Return the picture of a tensor whose dims are cut so. `replicated_axes` is None unless there are Partial axes.

    A matrix is drawn as it lies. With more dims, the last that is split makes the columns, and the others make the
    rows.
    """
    ranks, holds = ranks_of(mesh), np.ones(mesh.size, np.bool_)
    for cut in cuts:
        holds &= cut.lengths > 0
    by_rank = ranks.argsort(kind="stable")
    holders, idle = by_rank[holds[by_rank]], ranks[by_rank[~holds[by_rank]]]
    dims = list(range(len(cuts)))
    if len(dims) > 2:
        dims = [dim for dim in dims if len(holders) and len(_first_runs(cuts[dim])) > 1] or dims[-1:]
    rows, columns = (_bands([cuts[dim] for dim in part]) if len(holders) else [] for part in (dims[:-1], dims[-1:]))
    cells: dict[int, PictureCell] = {}

    @cache
    def places(band: BandSpans) -> Numbers:
        return _holding(band, holders)

    @cache
    def cell(row: BandSpans, column: BandSpans) -> PictureCell:
        if not len(found := _holding(column, places(row))):
            return PictureCell("...", None)
        if (key := hash(found.tobytes())) not in cells:
            cells[key] = PictureCell(_holders(found, mesh, replicated_axes), len(cells))
        return cells[key]

    notes = []
    if replicated_axes is not None:
        notes.append("+ joins partial values.")
    if len(idle):
        notes.append(f"Empty on rank{'s' * (len(idle) > 1)} {_listed(idle, ',')}.")
    corner = " \\ ".join(f"dim {', '.join(map(str, part))}" for part in (dims[:-1], dims[-1:]) if part)
    grid = [[cell(row, column) for _, column in columns] for _, row in rows]
    return Picture(title, corner, [band for band, _ in rows], [band for band, _ in columns], grid, notes)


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


def _first_runs(cut: DimCut) -> list[tuple[range, tuple[int, ...]]]:
    """Return the first runs of indices that the same ranks hold, each with the numbers of the spans that have it."""
    edges = sorted({edge for _, runs in cut.divisions for edge in runs.edges[: MOST_BANDS + 2].tolist()})

    def spans(index: int) -> tuple[int, ...]:
        return tuple(
            first + int(runs.shards[runs.edges.searchsorted(index, "right") - 1]) for first, runs in cut.divisions
        )

    return [(range(start, stop), spans(start)) for start, stop in pairwise(edges[: MOST_BANDS + 2])]


def _bands(cuts: Sequence[DimCut]) -> list[tuple[Band, BandSpans]]:
    bands: list[tuple[Band, BandSpans]] = []
    for runs in islice(product(*map(_first_runs, cuts)), MOST_BANDS + 1):
        band = Band(", ".join(f"{run.start}:{run.stop}" for run, _ in runs), prod(len(run) for run, _ in runs))
        bands.append((band, tuple(zip(cuts, (spans for _, spans in runs), strict=True))))
    return bands if len(bands) <= MOST_BANDS else [*bands[:MOST_BANDS], (Band("...", 0), None)]


def _holding(band: BandSpans, places: Numbers) -> Numbers:
    """Return those of these places of the mesh whose ranks hold a row or a column."""
    if band is None:
        return places[:0]
    for cut, spans in band:
        places = places[(cut.index[places] == np.array(spans)[:, None]).any(0)]
    return places


def _holders(places: Numbers, mesh: Mesh, replicated_axes: Sequence[str] | None) -> str:
    """Label a cell. Ranks whose partial values add up are joined by "+", and replicas by commas."""
    ranks = ranks_of(mesh)[places]
    if replicated_axes is None:
        return _listed(ranks, ",")
    copies = indices(mesh, tuple(replicated_axes))[places]
    in_first, others = copies == copies[0], np.count_nonzero(np.bincount(copies)) - 1
    first = _listed(ranks[in_first], "+")
    if others > 1:
        return f"{first} and {others} copies"
    return f"{first}, {_listed(ranks[~in_first], '+')}" if others else first


def _listed(ranks: Numbers, separator: str) -> str:
    """Join ranks into a short text. Dots stand only for ranks that go on at the same distance."""
    if len(ranks) <= 4:
        return separator.join(map(str, ranks))
    if not np.diff(ranks, 2).any():
        return separator.join(map(str, [*ranks[:2], "..", ranks[-1]]))
    return separator.join([*map(str, ranks[:3]), f"({len(ranks) - 3} more)"])
