"""The back end that has every option on any device, in plain torch. It computes one small tile of scores at a time."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from meshwright.attention.backends.backend import Backend, Request
from meshwright.attention.backends.block import Block, Gradients, Upstream, accumulation_dtype
from meshwright.attention.backends.tile_tensors import keys_of, rows_of, small_tiles, tile_bias, tile_mask
from meshwright.attention.masks.tiles import Tile


class Portable(Backend):
    def refusal(self, request: Request) -> str | None:
        return None

    def forward(self, block: Block, out: Tensor, lse: Tensor) -> None:
        forward_tiles(block.mask.tiles, block, out, lse)

    def backward(self, block: Block, upstream: Upstream, gradients: Gradients) -> None:
        backward_tiles(block.mask.tiles, block, upstream, gradients)


def forward_tiles(tiles: Iterable[Tile], block: Block, out: Tensor, lse: Tensor) -> None:
    dropout = block.scores.dropout
    for tile, scores, _ in tile_scores(tiles, block):
        peak = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
        weights = scores.sub_(peak).exp_()
        total = weights.sum(-1, keepdim=True)
        if dropout:
            weights.masked_fill_(dropout.dropped(tile.batch, tile.queries, tile.keys), 0)
        # A row that sees a key has a total of at least 1.
        part = _product(weights, keys_of(block.v, tile)).mul_((dropout.gain if dropout else 1) / total.clamp(min=1))
        Backend.merge(rows_of(out, tile), rows_of(lse, tile), part, total.log_().add_(peak).squeeze(-1))


def backward_tiles(tiles: Iterable[Tile], block: Block, upstream: Upstream, gradients: Gradients) -> None:
    dropout, kv_heads = block.scores.dropout, block.k.shape[1]
    for tile, scores, capped in tile_scores(tiles, block):
        weights = scores.sub_(rows_of(upstream.lse, tile).unsqueeze(-1)).exp_()
        grad = rows_of(upstream.grad, tile).to(weights.dtype)
        grad = grad * dropout.gain if dropout else grad
        dscores, kept = _product(grad, keys_of(block.v, tile).mT), weights
        if dropout:
            dropped = dropout.dropped(tile.batch, tile.queries, tile.keys)
            dscores, kept = dscores.masked_fill_(dropped, 0), weights.masked_fill(dropped, 0)
        keys_of(gradients.v, tile).add_(_grouped(kept, kv_heads).mT @ _grouped(grad, kv_heads))
        dscores.sub_(rows_of(upstream.delta, tile).unsqueeze(-1)).mul_(weights)
        if gradients.bias is not None:
            target = rows_of(gradients.bias, tile)[..., tile.keys]
            target.add_(dscores.sum_to_size(target.shape))
        if capped is not None:
            dscores.addcmul_(dscores, capped.square_(), value=-1)
        q, scale = _grouped(rows_of(block.q, tile).to(weights.dtype), kv_heads), block.scores.scale
        rows_of(gradients.q, tile).add_(_product(dscores, keys_of(block.k, tile)), alpha=scale)
        keys_of(gradients.k, tile).add_(_grouped(dscores, kv_heads).mT @ q, alpha=scale)


def tile_scores(tiles: Iterable[Tile], block: Block) -> Iterator[tuple[Tile, Tensor, Tensor | None]]:
    """Cut tiles into small ones, and yield each with its scores and, under a softcap, the tanh for backward."""
    q, k, _, mask, options = block
    dtype = accumulation_dtype(q.dtype)
    for tile in (part for whole in tiles for part in small_tiles(whole, mask, q.device)):
        unseen = tile_mask(tile, mask, options, q.device)
        if q.is_cpu and unseen is not None and unseen.all():
            continue
        scores = _product(rows_of(q, tile).to(dtype) * (options.scale / (options.softcap or 1)), keys_of(k, tile).mT)
        capped = scores.tanh_() if options.softcap else None
        scores = scores if capped is None else capped * options.softcap
        if (bias := tile_bias(tile, mask, options, dtype)) is not None:
            scores += bias
        if options.shift is not None:
            scores -= rows_of(options.shift, tile).unsqueeze(-1)
        yield tile, scores if unseen is None else scores.masked_fill_(unseen, -torch.inf), capped


def _product(rows: Tensor, shared: Tensor) -> Tensor:
    """Multiply each head's rows by the matrix of its KV head."""
    return (_grouped(rows, shared.shape[1]) @ shared.to(rows.dtype)).view(*rows.shape[:3], -1)


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """Stack the rows of all heads that share a KV head into one matrix."""
    return x.reshape(len(x), kv_heads, -1, x.shape[3])
