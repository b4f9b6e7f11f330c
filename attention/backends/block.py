"""What a kernel is given. A block is a rank's queries together with one chunk of keys and values."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshwright.attention.backends.dropout import Dropout
from meshwright.attention.masks.mask import Mask, per_mask
from meshwright.attention.masks.tiles import Tile, cover
from meshwright.comm.host_copy import to_device
from meshwright.placement.region import Span
from meshwright.tensor.spans import index_array, taken

MaskArrayName = Literal["bounds", "holes", "diagonals", "key_indices"]


@dataclass(frozen=True, eq=False)
class BlockMask:
    """A mask, cut to a block. `rows` is the batch size, or 1 where the whole batch shares a row."""

    keys: Span
    """These are the block's keys, in global indices."""
    bounds: np.ndarray
    """It is int32 (runs, rows, queries, 2): the start and stop of each of a query's 1 or 2 runs of visible keys.

    They count from the block's first key. The runs do not overlap, and an empty one is (0, 0).
    """
    holes: np.ndarray | None
    """It is bool (rows, keys), and True for the keys that no query sees, whatever `bounds` says."""
    diagonals: np.ndarray
    """It is (rows, queries). ALiBi's distance is that from a query's diagonal to a key's entry in `key_indices`."""
    memo: dict[Hashable, Any] = field(default_factory=dict)
    """Back ends cache here what they derive from the mask. Later calls share it, in and out of inference mode."""
    _tensors: dict[tuple[MaskArrayName, torch.device], Tensor] = field(default_factory=dict)

    @cached_property
    def key_indices(self) -> np.ndarray:
        return index_array(self.keys)

    @cached_property
    def hides_all(self) -> bool:
        return not self.bounds.any()

    @cached_property
    def tiles(self) -> tuple[Tile, ...]:
        return tuple(cover(self.bounds))

    def tensor(self, part: MaskArrayName, device: torch.device) -> Tensor:
        """Return one of the arrays as a tensor on a device. It is copied there only once."""
        if (part, device) not in self._tensors:
            self._tensors[part, device] = to_device(torch.tensor(getattr(self, part), device="cpu"), device)
        return self._tensors[part, device]


def block_mask(mask: Mask, batch: Span, queries: Span, keys: Span) -> BlockMask:
    bounds, diagonals = _rows_of(mask, batch, queries)
    local = np.searchsorted(index_array(keys), bounds).astype(np.int32)
    return BlockMask(keys, local * (local[..., :1] < local[..., 1:]), mask.holes(batch, keys), diagonals)


@per_mask
def _rows_of(mask: Mask, batch: Span, queries: Span) -> tuple[np.ndarray, np.ndarray]:
    return mask.bounds(batch, queries), mask.diagonals(batch, queries)


@dataclass(frozen=True, slots=True)
class Scores:
    """A score is softcap(scale * q.k) - slope * distance + bias - shift. A size of 1 in these tensors broadcasts."""

    scale: float
    softcap: float = 0.0
    slopes: Tensor | None = None
    """Its shape is (batch, heads, queries)."""
    bias: Tensor | None = None
    """It is (batch, heads, queries, keys), and the keys never broadcast. It is additive, or bool with True for seen."""
    shift: Tensor | None = None
    """It is (batch, heads, queries). Subtracted last, it keeps the lse small in rows whose whole bias is huge."""
    dropout: Dropout | None = None
    kept_keys: Tensor | None = None
    """It is bool (batch, keys), and False hides a key. It holds the padding that the host has not read."""
    runs: Tensor | None = None
    """It is int32 (batch, queries, 2): each query's run of keys, for documents that the host has not read.

    The runs lie within the mask's bounds, and never decrease along the queries. Only a call with one block has them.
    """

    def of_keys(self, keys: Span) -> "Scores":
        """Return these scores restricted to some of the keys."""
        if self.bias is None and self.kept_keys is None and self.dropout is None:
            return self
        bias = None if self.bias is None else taken(self.bias, 3, keys)
        kept = None if self.kept_keys is None else taken(self.kept_keys, 1, keys)
        return replace(self, bias=bias, kept_keys=kept, dropout=self.dropout and self.dropout.of_keys(keys))


class Block(NamedTuple):
    """Tensors are (batch, heads, seq, dim), with any strides, none of them empty, and KV heads not repeated."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: BlockMask
    scores: Scores

    def is_all_in(self, tile: Tile) -> bool:
        """Return whether a tile has all rows of the batch, all queries and all keys."""
        return tile[:3] == (slice(None), slice(0, self.q.shape[2]), slice(0, self.k.shape[2]))


class Upstream(NamedTuple):
    """What backward knows of each query. All of it is of the whole row of keys, not of one block."""

    grad: Tensor
    out: Tensor
    lse: Tensor
    """It is 0 for a row that sees no key."""
    lse_grad: Tensor | None
    delta: Tensor
    """It is sum(grad * out) - lse_grad. A score's gradient is its weight times (grad.v - delta)."""


class Gradients(NamedTuple):
    """The sums that backward adds to, in the accumulation dtype."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
