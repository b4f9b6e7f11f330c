"""Turns what a model gives to flash attention into options of `ring_attention`.

That path has no mask of queries x keys. It gets a padding mask, the boundaries of packed documents or `position_ids`,
of which the first that is given counts, and it removes the padding before it places the diagonal and the window.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from meshwright.attention.masks.mask_options import integer_array
from meshwright.tensor.dist_tensor import DistTensor

Window = tuple[int, int] | None


def window_for(sliding_window: int | tuple[int, int] | None, keys: int) -> Window:
    if sliding_window is None or isinstance(sliding_window, tuple):
        return sliding_window
    return (sliding_window - 1, sliding_window - 1) if keys > sliding_window else None


def padded(mask: Tensor, queries: int, keys: int, causal: bool, window: Window) -> tuple[dict[str, Any], Tensor | None]:
    """Return the options for a padding mask of (batch, used keys), and which queries' results are not zeroed."""
    whole = (mask.full() if isinstance(mask, DistTensor) else mask).bool()
    used = whole.shape[1]
    kept = whole if used == keys else F.pad(whole, (0, keys - used))  # A static cache has room for more.
    own = whole[:, -queries:] if queries == used or (causal and queries > 1) else None
    if window is None and (not causal or queries == 1):
        return {"attn_mask": kept[:, None, None]} if queries == 1 else {"key_padding_mask": kept}, own
    if queries == used and (window is None or not _has_holes(mask)):
        return {"causal": causal, "window_size": window, "alignment": "top-left", "key_padding_mask": kept}, own
    if window is None and used == keys:
        return {"causal": True, "alignment": "bottom-right", "attn_mask": kept[:, None, None]}, own
    asking = whole.new_ones(1, queries) if own is None else own
    # Each side counts its unpadded tokens back from its last.
    distance = _from_end(kept)[:, None] - _from_end(asking)[:, :, None]
    left, right = (queries + keys if side < 0 else side for side in window or (-1, -1))
    return {"attn_mask": (kept[:, None] & (distance <= left) & (distance >= (0 if causal else -right)))[:, None]}, own


def _from_end(kept: Tensor) -> Tensor:
    return (kept.sum(1, keepdim=True) - kept.cumsum(1)).int()


def _has_holes(mask: Tensor) -> bool:
    kept = integer_array("attention_mask", mask)
    return kept is not None and bool((np.diff(kept.astype(np.int8), prepend=0) > 0).sum(1).max(initial=0) > 1)


def documents(position_ids: Tensor) -> Tensor | None:
    """Return `cu_seqlens` for one row of packed documents, each of which starts at the least position."""
    if (positions := integer_array("position_ids", position_ids)) is None:
        return None
    starts = np.flatnonzero(positions[0, 1:] == positions.min()) + 1
    return torch.from_numpy(np.concatenate([[0], starts, positions.shape[1:]])) if len(starts) else None
