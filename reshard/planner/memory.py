"""The memory that the executor takes beyond a rank's old piece and its new one, and how to keep it under a limit."""

from bisect import bisect_left
from collections.abc import Sequence
from math import prod

import numpy as np
import torch

from meshwright.base.errors import UnsupportedError
from meshwright.placement.region import Region, intersect, length
from meshwright.reshard.planner.local_slice import LocalSlice
from meshwright.reshard.planner.rank_schedule import Exchange, Fill, Route, rank_schedule
from meshwright.reshard.planner.reduce_dtypes import accumulator, reduces_at_once
from meshwright.reshard.planner.shard_table import ShardTable
from meshwright.reshard.planner.step import Step
from meshwright.reshard.planner.tiling import Tiling, bundles_of


def peak_bytes(steps: Sequence[Step], dtype: torch.dtype, tiling: Tiling | None) -> int:
    """Exact: under a tiling for any strides, and otherwise for contiguous pieces."""
    ranks = {rank for step in steps for rank in (*step.src.mesh.ranks, *step.dst.mesh.ranks)}
    tile = tiling.first if tiling else None
    return max((scratch_bytes(rank_schedule(steps, rank, tile), dtype) for rank in ranks), default=0)


def scratch_bytes(way: Sequence[Route], dtype: torch.dtype, contiguous: bool = True) -> int:
    """One rank's peak. It follows `executor._take` and `executor._take_collective` line by line."""
    peak = before = 0
    for route in way:
        after = 0 if route.final else prod(route.shape)
        packed = {window for _, window in route.sends if not (window.is_dense and (contiguous or route is not way[0]))}
        arriving = sum(fill.window.size * _buffers(fill) for fill in route.fills)
        lasting = (before + after + sum(window.size for window in packed) + arriving) * dtype.itemsize
        peak = max(peak, lasting + max((_passing(fill, route.divisor, dtype) for fill in route.fills), default=0))
        if route.exchange:
            staged = _staged(route.exchange, route.divisor, dtype, contiguous or route is not way[0])
            peak = max(peak, lasting + staged)
        before = after
    return peak


def tiling_within(limit: int, steps: Sequence[Step], dtype: torch.dtype) -> Tiling | None:
    """A tiling that is sure to fit, cut along outer dims first; None if the whole tensor fits."""
    if most_bytes(steps, dtype) <= limit:
        return None
    stops = [steps[0].before, *(step.after for step in steps)]
    bundles = tuple(bundles_of(cuts) for cuts in zip(*(stop.cuts for stop in stops), strict=True))
    counts = [1] * len(bundles)

    def fits(count: int) -> bool:
        counts[dim] = count
        return most_bytes(steps, dtype, Tiling(bundles, tuple(counts)).first) <= limit

    for dim, along in enumerate(bundles):
        longest = max(map(length, along), default=1)
        if fits(longest):
            counts[dim] = bisect_left(range(longest), True, 1, key=fits)
            return Tiling(bundles, tuple(counts))
    finest = Tiling(bundles, tuple(counts))
    least, tiling = min((peak_bytes(steps, dtype, None), 0), (peak_bytes(steps, dtype, finest), 1))
    if least > limit:
        raise UnsupportedError(
            f'Moving a tensor of shape {stops[0].shape} from "{steps[0].src}" to "{steps[-1].dst}" needs more scratch '
            f"memory than memory_limit={limit}. The least possible is {least} bytes."
        )
    return finest if tiling else None


def most_bytes(steps: Sequence[Step], dtype: torch.dtype, tile: Region | None = None) -> int:
    """An upper bound on every rank's scratch, for any strides, that takes no listing of messages."""
    moving, most = [step for step in steps if step.kind != "relabel"], 0
    for step in moving:
        held, wanted = largest(step.before, tile), largest(step.after, tile)
        stops = held * (step is not moving[0]) + wanted * (step is not moving[-1])
        # Teams of different sizes ask for parts that overlap.
        sent = held * step.cost.rounds * (len(step.after.teams.sizes) if step.after.pool else 1)
        terms = (
            max(step.after.teams.sizes)
            if step.after.pools_terms
            else -(-step.before.partial_count // step.after.partial_count)
        )
        if step.before.pools_terms:
            terms = -(-terms // min(step.before.teams.sizes))
        reduces = step.before.partial_count > step.after.partial_count or step.after.pools_terms
        wide = accumulator(dtype, 1, 2) if reduces else None
        most = max(most, (stops + sent + terms * wanted) * dtype.itemsize + (2 * wanted * wide.itemsize if wide else 0))
    return most


def largest(held: ShardTable, tile: Region | None = None) -> int:
    """The most elements that a rank holds, or holds of a tile."""
    if tile is None:
        return int(held.volumes.max())
    dims = zip(held.cuts, tile, strict=True)
    lengths = (np.array([length(intersect(span, part)) for span in cut.spans])[cut.index] for cut, part in dims)
    return int(np.max(prod(lengths)))


def _staged(exchange: Exchange, divisor: int, dtype: torch.dtype, contiguous: bool) -> int:
    """The bytes of a collective's buffers, and of reducing what it brings."""
    kind, ranks, sent, received, unreduced = exchange
    packed = 0 if kind == "all-reduce" or (sent.is_dense and contiguous) else sent.size
    if not unreduced:
        return (packed + received.size * (not received.is_dense)) * dtype.itemsize
    wide = accumulator(dtype, len(ranks), divisor)
    passing = dtype.itemsize if reduces_at_once(dtype, divisor) else 2 * wide.itemsize if wide else 0
    return (packed + len(ranks) * received.size) * dtype.itemsize + received.size * passing


def _buffers(fill: Fill) -> int:
    return sum(isinstance(term, int) for term in fill.terms) - (fill.window.is_dense and fill.lands is not None)


def _passing(fill: Fill, divisor: int, dtype: torch.dtype) -> int:
    """The bytes that are taken only while a window is filled."""
    wide = accumulator(dtype, len(fill.terms), divisor)
    direct = len(fill.terms) == 1 and not wide and fill.window.is_box
    packs_own = not direct and any(isinstance(term, LocalSlice) and not term.is_box for term in fill.terms)
    return fill.window.size * (packs_own * dtype.itemsize + (2 * wide.itemsize if wide else 0))
