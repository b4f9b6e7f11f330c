"""Scans along a split dim. Only a carry travels: one value for each run of consecutive indices that a rank holds.

A rank scans each of its runs alone. The runs' last values are scanned in turn, and each run is then combined with the
value of all runs before it. So terms are grouped otherwise than on one device, as they are in any parallel scan.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshwright.comm.world import communicator
from meshwright.placement.layout import Layout, Shape
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import WHOLE, Partition, partition_with_runs
from meshwright.placement.runs import Runs
from meshwright.reshard.executor import execute
from meshwright.reshard.planner.search import plan_for
from meshwright.tensor.halo import with_size

Scanned = Sequence[Tensor]
"""These plain tensors of one shape are scanned together, such as maxima and their indices."""

_MOST_GATHERED = 4
"""Every rank gathers the carries if there are at most this many per rank. More are scanned as a split tensor."""


class Scan(NamedTuple):
    along: Callable[[Scanned, int], Scanned]
    """It scans along a dim."""
    combine: Callable[[Scanned, Scanned], Scanned]
    """It takes the last value of the scan of all earlier runs, and the scan of a run alone."""


def scan_shards(scan: Scan, shards: Scanned, shape: Shape, layout: Layout, dim: int, tag: str) -> Scanned:
    """Scan tensors of this shape and layout, and return this rank's shards. All ranks of the mesh must call it."""
    partition, rank = layout.partitions(len(shape))[dim], communicator().rank
    if rank not in layout.mesh:
        return shards
    if not partition:
        return scan.along(shards, dim)
    span = partition.span(shape[dim], layout.mesh, rank)
    has_first, has_last = bool(span) and span[0].start == 0, bool(span) and span[-1].stop == shape[dim]
    # Runs of one length, as stripes are, form a block that one kernel scans. The very first run gets no carry.
    sizes = [(len(list(runs)), key[0]) for key, runs in groupby(span, lambda run: (len(run), run.start == 0))]
    blocks, start = [], 0
    for count, width in sizes:
        runs = [x.narrow(dim, start, count * width).unflatten(dim, (count, width)) for x in shards]
        blocks.append(scan.along(runs, dim + 1))
        start += count * width
    totals = _joined([[x.select(dim + 1, -1) for x in block] for block in blocks], dim) or shards
    carries = _carries(scan, [x.narrow(dim, 0, len(span) - has_last) for x in totals], shape, layout, dim, tag)
    start = 0
    for number, (count, _) in list(enumerate(sizes))[has_first:]:
        blocks[number] = scan.combine([x.narrow(dim, start, count).unsqueeze(dim + 1) for x in carries], blocks[number])
        start += count
    return _joined([[x.flatten(dim, dim + 1) for x in block] for block in blocks], dim) or shards


def _joined(blocks: Sequence[Scanned], dim: int) -> Scanned:
    return [torch.cat(parts, dim) if len(parts) > 1 else parts[0] for parts in zip(*blocks, strict=True)]


def _carries(scan: Scan, totals: Scanned, shape: Shape, layout: Layout, dim: int, tag: str) -> Scanned:
    """Turn the totals of all runs but the last into the carries of all runs but the first."""
    count, *partitions = _carry_partitions(layout.partitions(len(shape))[dim], shape[dim], layout.mesh)
    if not count:
        return totals
    shape = with_size(shape, dim, count)
    by_giver, between, by_taker = map(partial(layout.with_partition, dim), partitions)

    def moved(shards: Scanned, src: Layout, dst: Layout) -> Scanned:
        return execute([plan_for(shape, src, dst, x.dtype) for x in shards], shards, tag=tag)

    return moved(scan_shards(scan, moved(totals, by_giver, between), shape, between, dim, tag), between, by_taker)


@lru_cache(maxsize=256)
def _carry_partitions(partition: Partition, size: int, mesh: Mesh) -> tuple[int, Partition, Partition, Partition]:
    """Return the number of carries, and their partitions: where they arise, are scanned, and are needed."""
    runs = partition.runs(size, mesh)
    count = len(runs.shards) - 1
    by_giver, by_taker = (
        partition_with_runs(Runs.of(np.arange(count), shards, count, runs.count), partition.axes, mesh)
        for shards in (runs.shards[:-1], runs.shards[1:])
    )
    between = WHOLE if count <= _MOST_GATHERED * runs.count else Partition.chunks(partition.axes)
    return count, by_giver, between, by_taker
