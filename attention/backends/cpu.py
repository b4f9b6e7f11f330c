"""torch's own fused attention for the CPU, one call per tile.

The kernel skips nothing under a mask, so it gets full and causal rectangles, and ragged edges as masked bands of 128
rows. It would kill the process on an empty tile. It reports an lse of 0 for rows without keys, which is corrected, and
for some rows of non-finite scores, whose tile the portable kernel computes again.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from meshwright.attention.backends.backend import Backend, Request, refuse_options
from meshwright.attention.backends.block import Block, Gradients, Upstream, accumulation_dtype
from meshwright.attention.backends.portable import backward_tiles, forward_tiles
from meshwright.attention.backends.tile_tensors import keys_of, rows_of, small_tiles, tile_bias, tile_mask
from meshwright.attention.masks.tiles import Tile
from meshwright.base import torch_compat


class FusedOnCpu(Backend):
    def refusal(self, request: Request) -> str | None:
        return refuse_options(request, {"softcap", "dropout_p", "attn_mask gradient"})

    def forward(self, block: Block, out: Tensor, lse: Tensor) -> None:
        inputs = _at_one_width(block)
        for tile, mask in _masked_tiles(block):
            if found := _fused_forward(block, inputs, tile, mask):
                self.merge(rows_of(out, tile), rows_of(lse, tile), *found)
            else:
                forward_tiles([tile], block, out, lse)

    def forward_alone(self, block: Block) -> tuple[Tensor, Tensor] | None:
        match block.mask.tiles:
            case [tile] if tile.kind != "partial" and block.is_all_in(tile) and not _is_dense(block):
                return _fused_forward(block, _at_one_width(block), tile, None)
        return None

    def backward(self, block: Block, upstream: Upstream, gradients: Gradients) -> None:
        # The kernel sums dk and dv in its inputs' dtype, over blocks of queries and the heads that share a KV head.
        wide = gradients.q.dtype
        grad, q, k, v, out = (x if x.dtype == wide else x.to(wide) for x in backward_operands(block, upstream))
        for tile, mask in _masked_tiles(block):
            if _is_portable(block, tile):
                backward_tiles([tile], block, upstream, gradients)
                continue
            inputs = rows_of(grad, tile), rows_of(q, tile), keys_of(k, tile), keys_of(v, tile), rows_of(out, tile)
            parts = torch_compat.cpu_attention_backward(
                *inputs,
                rows_of(upstream.lse, tile),
                0.0,
                tile.kind == "causal",
                attn_mask=mask,
                scale=block.scores.scale,
            )
            add_parts(gradients, tile, parts)


def _at_one_width(block: Block) -> list[Tensor]:
    width = max(block.q.shape[3], block.v.shape[3])
    return [at_width(x, width) for x in block[:3]]


def _fused_forward(
    block: Block, inputs: Sequence[Tensor], tile: Tile, mask: Tensor | None
) -> tuple[Tensor, Tensor] | None:
    """Return a tile's result and lse, or None if the portable kernel has to compute them. `inputs` are q, k and v."""
    if _is_portable(block, tile):
        return None
    q, k, v, scale = rows_of(inputs[0], tile), keys_of(inputs[1], tile), keys_of(inputs[2], tile), block.scores.scale
    out, lse = torch_compat.cpu_attention(q, k, v, 0.0, tile.kind == "causal", attn_mask=mask, scale=scale)
    # It reports lse 0 for a row with no keys, where the merge needs -inf.
    if mask is not None:
        lse.masked_fill_(mask.amax(-1).isneginf(), -torch.inf)
    # It does so too for a row whose scores are all -inf, or in a short tile NaN, which would be lost.
    if lse.all() or (mask is None and _has_finite_scores(q, k, scale)):
        return unpadded(out, block.v), lse
    return None


def _has_finite_scores(q: Tensor, k: Tensor, scale: float) -> bool:
    """Return whether the norms prove it. An lse of 0 is then a true one, as when a first token is all zeros."""
    return float(q.norm()) * float(k.norm()) * max(scale, 1) < torch.finfo(torch.float32).max / 2


def unpadded(x: Tensor, like: Tensor) -> Tensor:
    """Undo `at_width`: cut the head dim to that of `like`."""
    return x if x.shape[3] == like.shape[3] else x[..., : like.shape[3]]


def at_width(x: Tensor, width: int) -> Tensor:
    """Pad the head dim to `width`, and give it a stride of 1.

    Fused kernels take one head dim for all inputs, and are silently wrong on any other stride.
    """
    x = x if x.shape[3] == width else F.pad(x, (0, width - x.shape[3]))
    return x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format)


def backward_operands(block: Block, upstream: Upstream, multiple: int = 1) -> list[Tensor]:
    """Return grad, q, k, v and out, padded to one head dim.

    The kernels compute delta as sum(grad * out). So the lse's gradient goes in one more column, where v is 0.
    """
    grad, out = upstream.grad, upstream.out
    if upstream.lse_grad is not None:
        column = upstream.lse_grad.unsqueeze(-1).to(grad.dtype)
        grad, out = torch.cat([grad, column], 3), F.pad(out, (0, 1), value=-1)
    width = -(-max(block.q.shape[3], out.shape[3]) // multiple) * multiple
    return [at_width(x, width) for x in (grad, block.q, block.k, block.v, out)]


def add_parts(gradients: Gradients, tile: Tile, parts: Sequence[Tensor]) -> None:
    totals = rows_of(gradients.q, tile), keys_of(gradients.k, tile), keys_of(gradients.v, tile)
    for total, part in zip(totals, parts, strict=True):
        total.add_(unpadded(part, total))


def _masked_tiles(block: Block) -> Iterator[tuple[Tile, Tensor | None]]:
    """Yield tiles with additive masks, in the accumulation dtype: float64 inputs go wrong with a float32 mask."""
    mask, scores, device, dtype = block.mask, block.scores, block.q.device, accumulation_dtype(block.q.dtype)
    dense = _is_dense(block)
    for whole in mask.tiles:
        if not dense and whole.kind != "partial":
            yield whole, None
            continue
        for tile in small_tiles(whole, mask, device) if dense else [whole]:
            unseen, bias = tile_mask(tile, mask, scores, device), tile_bias(tile, mask, scores, dtype)
            if unseen is None or not unseen.any():
                yield tile, bias if bias is None else at_width(bias, bias.shape[3])
            elif not unseen.all():
                bias = torch.zeros((), dtype=dtype, device=device) if bias is None else bias
                yield tile, at_width(torch.where(unseen, -torch.inf, bias), unseen.shape[3])


def _is_dense(block: Block) -> bool:
    """Return whether even full and causal tiles need a mask or a bias."""
    scores = block.scores
    return any(x is not None for x in (block.mask.holes, scores.bias, scores.slopes, scores.kept_keys, scores.runs))


def _is_portable(block: Block, tile: Tile) -> bool:
    """Return whether a tile goes to the portable kernel.

    The fused kernel cannot subtract a shift after it adds its mask. And its forward and backward round scores
    differently, so that a lone key's weight would not be exactly 1, as it is in plain attention.
    """
    shifted = block.scores.shift is not None and bool(rows_of(block.scores.shift, tile).any())
    return shifted or tile.keys.stop - tile.keys.start == 1
