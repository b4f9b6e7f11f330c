"""Builds a tile's mask and bias as tensors, for the kernels that are made of torch operators."""

from collections.abc import Iterator

import torch
from torch import Tensor

from meshwright.attention.backends.block import BlockMask, Scores
from meshwright.attention.masks.tiles import Tile, subdivided


def small_tiles(tile: Tile, mask: BlockMask, device: torch.device) -> Iterator[Tile]:
    """Cut a tile into parts whose scores fit in a CPU's cache, or are large enough to keep an accelerator busy."""
    return subdivided(tile, mask.bounds, *((128, 1024) if device.type == "cpu" else (512, 2048)))


def rows_of(x: Tensor, tile: Tile) -> Tensor:
    """Return a tile's part of a tensor that starts with (batch, heads, queries), where those dims may broadcast."""
    batch, _, queries = x.shape[:3]
    x = x if batch == 1 or tile.batch.stop is None else x[tile.batch]
    return x if queries == 1 else _part(x, queries, tile.queries)


def keys_of(x: Tensor, tile: Tile) -> Tensor:
    return _part(x if tile.batch.stop is None else x[tile.batch], x.shape[2], tile.keys)


def _part(x: Tensor, size: int, part: slice) -> Tensor:
    """Slice dim 2, which has this size. Even a view of the whole would cost the host as much as a small kernel."""
    count = part.stop - part.start
    return x if count == size else x.narrow(2, part.start, count)


def tile_mask(tile: Tile, mask: BlockMask, scores: Scores, device: torch.device) -> Tensor | None:
    """Return True for the hidden pairs of a full or partial tile. It broadcasts to (batch, heads, queries, keys)."""
    parts = []
    runs = None
    if scores.runs is not None:
        runs = rows_of(scores.runs[:, None], tile)
    elif tile.kind == "partial":
        runs = mask.tensor("bounds", device)[tile.run, tile.batch.start or 0, tile.queries][None, None]
    if runs is not None:
        keys = torch.arange(tile.keys.start, tile.keys.stop, dtype=torch.int32, device=device)
        parts.append((keys < runs[..., :1]) | (keys >= runs[..., 1:]))
    if scores.kept_keys is not None:
        parts.append(~rows_of(scores.kept_keys[:, None, None], tile)[..., tile.keys])
    if mask.holes is not None:
        parts.append(rows_of(mask.tensor("holes", device)[:, None, None], tile)[..., tile.keys])
    if scores.bias is not None and scores.bias.dtype == torch.bool:
        parts.append(~rows_of(scores.bias, tile)[..., tile.keys])
    while len(parts) > 1:
        parts.append(parts.pop() | parts.pop())
    return parts[0] if parts else None


def tile_bias(tile: Tile, mask: BlockMask, scores: Scores, dtype: torch.dtype) -> Tensor | None:
    """Return the sum of ALiBi and the bias in a tile. It broadcasts to (batch, heads, queries, keys)."""
    bias = None
    if scores.bias is not None and scores.bias.dtype != torch.bool:
        bias = rows_of(scores.bias, tile)[..., tile.keys].to(dtype)
    if scores.slopes is None:
        return bias
    diagonals = rows_of(mask.tensor("diagonals", scores.slopes.device)[:, None, :, None], tile)
    distances = (diagonals - mask.tensor("key_indices", scores.slopes.device)[tile.keys]).abs_().to(dtype)
    alibi = distances * -rows_of(scores.slopes, tile).unsqueeze(-1)
    return alibi if bias is None else alibi + bias


def shift_for(
    mask: BlockMask, scores: Scores, bias: Tensor, sink: Tensor | None, batch: int, dtype: torch.dtype
) -> Tensor | None:
    """Return each row's largest visible bias or sink if that is huge, and else 0. On the CPU, all 0 gives None.

    In a row that is all `finfo.min`, an lse would round away the number of keys. Blocks would then merge with the
    wrong weights, and backward would give each key a weight of 1.
    """
    least = bias.new_full(bias.shape[1:2], -torch.inf, dtype=dtype) if sink is None else sink.to(dtype)
    largest = least[:, None].repeat(batch, 1, mask.bounds.shape[2])
    for tile in (part for whole in mask.tiles for part in small_tiles(whole, mask, bias.device)):
        values, unseen = rows_of(bias, tile)[..., tile.keys], tile_mask(tile, mask, scores, bias.device)
        values = values if unseen is None else torch.where(unseen, -torch.inf, values)
        rows_of(largest, tile).clamp_(min=values.amax(-1).to(dtype))
    huge = largest.isfinite() & (largest.abs() > 256)
    return largest.masked_fill_(~huge, 0) if not huge.is_cpu or huge.any() else None
