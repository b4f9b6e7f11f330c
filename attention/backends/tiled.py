"""Back ends that give each full or causal tile of a block to one call of a vendor's fused operator."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from meshwright.attention.backends.backend import Backend
from meshwright.attention.backends.block import Block, Gradients, Upstream
from meshwright.attention.backends.cpu import add_parts, at_width, backward_operands, unpadded
from meshwright.attention.backends.portable import Portable, backward_tiles, forward_tiles
from meshwright.attention.backends.tile_tensors import keys_of, rows_of
from meshwright.attention.masks.tiles import Tile

MULTIPLE = 8
"""The operators read 16 bytes at a time, so head dims are padded to a multiple of this."""

UNSUPPORTED = frozenset({"softcap", "dropout_p", "alibi_slopes", "attn_mask"})
"""No fused operator takes these options, which change the scores inside a tile."""


class FusedOperator(ABC):
    """Full or square causal attention on (batch, heads, seq, dim), with one head dim and a last stride of 1."""

    name: str

    @abstractmethod
    def takes(self, block: Block, tile: Tile, width: int, *, backward: bool) -> bool:
        """Return whether the operator can compute this tile with the head dim `width`."""

    @abstractmethod
    def forward(self, inputs: Sequence[Tensor], causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        """Return the result and the lse. The inputs are q, k and v."""

    @abstractmethod
    def backward(self, inputs: Sequence[Tensor], lse: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
        """Return dq, dk and dv. The inputs are grad, q, k, v and out. `out` and `lse` are over all keys of a row."""


Assignment = list[tuple[Tile, FusedOperator | None]]


class Tiled(Backend):
    """Each tile goes to the first of `operators` that takes it, and the other tiles go to the portable kernel."""

    def __init__(self, *operators: FusedOperator) -> None:
        self.operators = operators

    def operator_for(self, block: Block, tile: Tile, width: int, *, backward: bool) -> FusedOperator | None:
        return next((x for x in self.operators if x.takes(block, tile, width, backward=backward)), None)

    def assignment(self, block: Block, *, backward: bool, lse_grad: bool = False) -> Assignment | None:
        """Return the operator for each tile, or None if the whole block goes to `fallback`."""
        if not is_plain(block):
            return None
        width = _width(block, lse_grad)
        return [
            (tile, None if tile.kind == "partial" else self.operator_for(block, tile, width, backward=backward))
            for tile in block.mask.tiles
        ]

    def fallback(self) -> Backend:
        return Portable()

    def forward(self, block: Block, out: Tensor, lse: Tensor) -> None:
        if (assignment := self.assignment(block, backward=False)) is None:
            return self.fallback().forward(block, out, lse)
        q, k, v = (at_width(x, _width(block)) for x in block[:3])
        for tile, operator in assignment:
            if operator is None:
                forward_tiles([tile], block, out, lse)
                continue
            inputs = rows_of(q, tile), keys_of(k, tile), keys_of(v, tile)
            part, part_lse = operator.forward(inputs, tile.kind == "causal", block.scores.scale)
            self.merge(rows_of(out, tile), rows_of(lse, tile), unpadded(part, out), part_lse)

    def backward(self, block: Block, upstream: Upstream, gradients: Gradients) -> None:
        if (assignment := self.assignment(block, backward=True, lse_grad=upstream.lse_grad is not None)) is None:
            return self.fallback().backward(block, upstream, gradients)
        grad, q, k, v, out = backward_operands(block, upstream, MULTIPLE)
        for tile, operator in assignment:
            if operator is None:
                backward_tiles([tile], block, upstream, gradients)
                continue
            inputs = rows_of(grad, tile), rows_of(q, tile), keys_of(k, tile), keys_of(v, tile), rows_of(out, tile)
            parts = operator.backward(inputs, rows_of(upstream.lse, tile), tile.kind == "causal", block.scores.scale)
            add_parts(gradients, tile, parts)

    def forward_alone(self, block: Block) -> tuple[Tensor, Tensor] | None:
        if (found := self._only_tile(block, backward=False)) is None:
            return None
        out, lse = found[0].forward([at_width(x, _width(block)) for x in block[:3]], found[1], block.scores.scale)
        return unpadded(out, block.v), lse

    def backward_alone(self, block: Block, grad: Tensor, out: Tensor, lse: Tensor) -> list[Tensor] | None:
        """Return dq, dk and dv of a call that has no other block, in the inputs' dtype, if one tile covers it."""
        if (found := self._only_tile(block, backward=True)) is None:
            return None
        inputs = [at_width(x, _width(block)) for x in (grad, *block[:3], out)]
        parts = found[0].backward(inputs, lse.masked_fill(lse.isneginf(), 0), found[1], block.scores.scale)
        return [unpadded(part, x) for part, x in zip(parts, block[:3], strict=True)]

    def _only_tile(self, block: Block, *, backward: bool) -> tuple[FusedOperator, bool] | None:
        """Return the operator that takes all of the block in one call, and whether that call is causal."""
        match self.assignment(block, backward=backward):
            case [(tile, FusedOperator() as operator)] if block.is_all_in(tile):
                return operator, tile.kind == "causal"
        return None


def is_plain(block: Block) -> bool:
    """Return whether the tiles describe the whole mask. The scale must be positive, as operators apply it last."""
    scores = block.scores
    return block.mask.holes is None and scores.kept_keys is None and scores.runs is None and scores.scale > 0


def dense(x: Tensor) -> Tensor:
    """Return x, of (batch, heads, seq, dim), aligned and with the strides of a new (batch, seq, heads, dim) tensor."""
    x = x.transpose(1, 2)
    x = x.clone(memory_format=torch.contiguous_format) if x.storage_offset() % MULTIPLE else x.contiguous()
    # A contiguous tensor may still have any stride in a dim of size 1.
    return x.view(-1).view(x.shape).transpose(1, 2)


def _width(block: Block, lse_grad: bool = False) -> int:
    """Return the head dim that the operators get. The lse's gradient takes one more column of the values."""
    return -(-max(block.q.shape[3], block.v.shape[3] + lse_grad) // MULTIPLE) * MULTIPLE
