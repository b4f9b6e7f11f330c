"""Which tiles of a block a kernel visits, and which of those need the mask. Nothing here is queries x keys in size.

A set of tiles is an ascending array of cuts, where it starts, stops, starts again and so on. A tile's number is
(row of the batch * lines + line) * pitch + its place in the line. One spare line and one spare place stay empty, so
that no range runs on into the next row or line.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Visits(NamedTuple):
    """It lists ranges of the other side's tiles, for each row of the mask and each tile that owns a result.

    Owner n has the interior ranges firsts[2n] to firsts[2n + 1], in which all pairs are visible, and from there to
    firsts[2n + 2] the boundary ranges, in which some are.
    """

    firsts: np.ndarray
    ranges: np.ndarray
    """Its shape is (count, 2), for the start and the stop of each range."""


def visits(
    bounds: np.ndarray, holes: np.ndarray | None, keys: int, height: int, width: int, *, by_keys: bool
) -> Visits:
    """Return the visits for a `BlockMask`, in tiles of `height` queries and `width` keys.

    They are listed for each tile of queries, or with `by_keys` for each tile of keys.
    """
    rows = max(bounds.shape[1], 1 if holes is None else len(holes))
    down, across = -(-bounds.shape[2] // height), -(-keys // width)
    lines = (np.arange(rows)[:, None] * (down + 1) + np.arange(down)) * (across + 1)
    # A kernel reads an interior tile without checking where the side that it walks along ends.
    padding = (0, 0), (0, 0), (0, down * height - bounds.shape[2]), (0, 0)
    padded = np.pad(bounds, padding) if by_keys else np.pad(bounds, padding, "edge")
    starts, stops = np.moveaxis(padded.reshape(*bounds.shape[:2], down, height, 2), -1, 0)
    touched = _union(lines[..., None] + starts // width, lines[..., None] - (-stops // width))
    interior = _union(lines - (-starts.max(-1) // width), lines + stops.min(-1) // width)
    if holes is not None:
        tiled = np.pad(holes, ((0, 0), (0, across * width - keys)), constant_values=True).reshape(-1, across, width)
        touched = _without(touched, _columns(tiled.min(-1), lines))
        interior = _without(interior, _columns(tiled.max(-1), lines))
    kinds = [interior, _without(touched, interior)]
    if by_keys:
        return _table([_transposed(cuts, down + 1, across + 1) for cuts in kinds], rows, across, down + 1)
    return _table(kinds, rows, down, across + 1)


def visits_on_device(runs: Tensor, keys: int, height: int, width: int, *, by_keys: bool) -> tuple[Tensor, Tensor]:
    """Compute `Visits` on the device, from runs of (rows, queries, 2) whose starts and stops never decrease.

    The queries that see a key are then such a run too. So a tile's first and last token tell its three ranges: an
    interior one, and a boundary on each side of that. Any of them may be empty.
    """
    own, other, size = (width, height, keys) if by_keys else (height, width, runs.shape[1])
    # The first and the last token of each tile. No query sees a key past the end, so a short last tile is boundary.
    tokens = torch.arange(-(-size // own) * own, dtype=torch.int32, device=runs.device).view(-1, own)[:, :: own - 1]
    if by_keys:
        tokens = tokens.flatten().repeat(len(runs), 1)
        starts, stops = (torch.searchsorted(runs[..., side].contiguous(), tokens, right=True) for side in (1, 0))
    else:
        starts, stops = runs.index_select(1, tokens.flatten().clamp(max=size - 1)).unbind(2)
    first = starts[:, ::2] // other
    last = torch.where(starts[:, ::2] < stops[:, 1::2], (stops[:, 1::2] + (other - 1)) // other, first)
    left = ((starts[:, 1::2] + (other - 1)) // other).clamp_(first, last)
    right = (stops[:, ::2] // other).clamp_(left, last)
    firsts = torch.arange(0, 3 * (2 * first.numel() + 1), 3, dtype=torch.int32, device=runs.device) // 2
    return firsts, torch.stack([left, right, first, left, right, last], 2).view(-1, 2).int()


def _union(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    starts, stops = starts.ravel(), stops.ravel()
    # Most queries touch the same tiles as the one before, and would only slow the sort.
    new = (starts < stops) & ((np.diff(starts, prepend=-1) != 0) | (np.diff(stops, prepend=-1) != 0))
    starts, stops = np.sort(starts[new]), np.sort(stops[new])
    gaps = np.flatnonzero(starts[1:] > stops[:-1])
    return np.sort(np.concatenate([starts[:1], stops[gaps], starts[gaps + 1], stops[-1:]]))


def _without(cuts: np.ndarray, others: np.ndarray) -> np.ndarray:
    both = np.union1d(cuts, others)
    inside = np.searchsorted(cuts, both, "right") % 2 > np.searchsorted(others, both, "right") % 2
    return both[np.diff(inside, prepend=False)]


def _columns(chosen: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """Return the set of all tiles in the columns that `chosen`, of shape (rows, tiles of keys), marks."""
    changes = np.diff(np.broadcast_to(chosen, (len(lines), chosen.shape[1])), prepend=False, append=False)
    return np.concatenate(
        [(own[:, None] + np.flatnonzero(row)).ravel() for own, row in zip(lines, changes, strict=True)]
    )


def _transposed(cuts: np.ndarray, lines: int, pitch: int) -> np.ndarray:
    """Transpose a set of tiles. A column is cut wherever a line differs from the one above it."""
    starts, stops = np.setxor1d(cuts, cuts + pitch).reshape(-1, 2).T
    sizes = stops - starts
    tiles = np.repeat(starts - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum())
    row, line, place = tiles // (lines * pitch), tiles // pitch % lines, tiles % pitch
    return np.sort((row * pitch + place) * lines + line)


def _table(kinds: list[np.ndarray], rows: int, owners: int, pitch: int) -> Visits:
    lines = [cuts[::2] // pitch for cuts in kinds]
    slots = np.concatenate([2 * (line - line // (owners + 1)) + kind for kind, line in enumerate(lines)])
    order = np.argsort(slots, kind="stable")
    firsts = np.searchsorted(slots[order], np.arange(2 * rows * owners + 1))
    return Visits(firsts.astype(np.int32), (np.concatenate(kinds).reshape(-1, 2)[order] % pitch).astype(np.int32))
