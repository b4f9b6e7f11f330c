"""Covers the visible pairs of a block with rectangular tiles, for kernels that skip nothing by themselves."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

TileKind = Literal["full", "causal", "partial"]

BAND = 128
"""A tile along a ragged edge has this many rows. Fewer would waste less, but slow the CPU's fused kernel down."""

ALIGNMENT = 128
"""A GPU's fused kernels work in steps of up to this many queries or keys."""

_LONG = 64
"""From this many rows on, a full or causal shape is worth a kernel call of its own."""

_WIDE = 1024
"""From this many keys on, the part of a band that all its rows see is worth a kernel call of its own."""


class Tile(NamedTuple):
    """A rectangle of queries and keys. In a full tile every query sees every key.

    In a causal tile the i-th query sees the first i + 1 keys. In a partial one it sees its `run` of the bounds.
    """

    batch: slice
    queries: slice
    keys: slice
    kind: TileKind
    run: int


def cover(bounds: np.ndarray) -> Iterator[Tile]:
    """Yield tiles in which each visible pair counts once. Neighbouring rows of the batch that are alike share tiles."""
    for run, rows in enumerate(bounds):
        changes = np.flatnonzero((rows[1:] != rows[:-1]).any((1, 2))) + 1
        for first, stop in pairwise([0, *changes.tolist(), len(rows)] if rows.size else []):
            batch = slice(first, stop) if len(changes) else slice(None)
            for queries, keys, kind in _shapes(*rows[first].T):
                yield Tile(batch, queries, keys, kind, run)


def subdivided(tile: Tile, bounds: np.ndarray, height: int, width: int) -> Iterator[Tile]:
    """Cut a tile into full and partial ones of at most this size, leaving out those that are empty."""
    for top in range(tile.queries.start, tile.queries.stop, height):
        queries = slice(top, min(top + height, tile.queries.stop))
        starts, stops = bounds[tile.run, tile.batch.start or 0, queries].T
        first = max(tile.keys.start, int(starts[stops > 0].min(initial=tile.keys.stop)))
        last = min(tile.keys.stop, int(stops.max()))
        for left in range(first, last, width):
            keys = slice(left, min(left + width, last))
            full = starts.max() <= keys.start and keys.stop <= stops.min()
            yield Tile(tile.batch, queries, keys, "full" if full else "partial", tile.run)


_Rectangle = tuple[slice, slice, TileKind]


def _shapes(starts: np.ndarray, stops: np.ndarray) -> Iterator[_Rectangle]:
    """Rows with one start, whose stops stay or rise by one, need no mask. The rows between them go in bands.

    stops  0 0 | 3 4 5 | 5 5        a flat stretch is a full tile; a rising one is a causal
    rows   0 1 | 2 3 4 | 5 6        tile, after a full one for the keys that all its rows see
    """
    live, rises = stops > 0, np.diff(stops)
    rises = np.where(live[1:] & live[:-1] & (np.diff(starts) == 0) & (rises >= 0) & (rises <= 1), rises, -1)
    edges = np.flatnonzero(np.diff(rises, prepend=-2, append=-2))
    worth = (rises[edges[:-1]] >= 0) & (np.diff(edges) + 1 >= min(_LONG, live.sum()))
    done = 0
    for first, last in zip(edges[:-1][worth].tolist(), edges[1:][worth].tolist(), strict=True):
        yield from _bands(starts, stops, done, first)
        rows = slice(max(first, done), last + 1)
        start, shared = int(starts[last]), int(stops[rows.start] - rises[first])
        if start < shared:
            yield rows, slice(start, shared), "full"
        if rises[first]:
            yield rows, slice(shared, int(stops[last])), "causal"
        done = rows.stop
    yield from _bands(starts, stops, done, len(stops))


def _bands(starts: np.ndarray, stops: np.ndarray, first: int, stop: int) -> Iterator[_Rectangle]:
    live = first + np.flatnonzero(stops[first:stop])
    # A band across a jump, as between the two chunks of a zigzag, would span keys that neither side sees.
    jumps = np.abs(np.diff([live, starts[live], stops[live]])).max(0, initial=0) > BAND
    for stretch in np.split(live, np.flatnonzero(jumps) + 1) if len(live) else ():
        end = int(stretch[-1]) + 1
        for top in range(int(stretch[0]), end, BAND):
            rows = slice(top, min(top + BAND, end))
            left, right = int(starts[rows][stops[rows] > 0].min()), int(stops[rows].max())
            shared = slice(int(starts[rows].max()), int(stops[rows].min()))
            if shared.stop - shared.start < min(_WIDE, right - left):
                yield rows, slice(left, right), "partial"
                continue
            yield rows, shared, "full"
            for edge in (slice(left, shared.start), slice(shared.stop, right)):
                if edge.start < edge.stop:
                    yield rows, edge, "partial"
