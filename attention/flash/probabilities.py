"""The attention weights themselves, which flash-attn's interface returns so that tests can learn dropout's mask."""

import numpy as np
import torch
from torch import Tensor

from meshwright.attention.attention_call import AttentionCall
from meshwright.attention.backends.portable import tile_scores
from meshwright.attention.backends.tile_tensors import rows_of
from meshwright.attention.context_parallel.ring import own_block
from meshwright.attention.executor import prepare_on_one_device, run_ring
from meshwright.base.errors import UnsupportedError

VarlenBounds = tuple[np.ndarray, np.ndarray, int, int]
"""It holds the boundaries of the packed queries and keys, and the sizes to pad each sequence to."""


def with_probabilities(call: AttentionCall, packing: VarlenBounds | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the result, the lse, and the weights before dropout, which are negative where they were dropped."""
    if call.mesh is not None:
        raise UnsupportedError("return_attn_probs with dropout needs plain tensors. For the lse, pass return_lse=True.")
    ring, shards, padded = prepare_on_one_device(call)
    out, lse = run_ring(ring, shards, padded)
    batch, queries, heads, _ = out.shape
    q_edges, k_edges, *sizes = packing or (
        np.array([0, queries]),
        np.array([0, call.mask.keys]),
        queries,
        call.mask.keys,
    )
    found = out.new_zeros(len(q_edges) - 1, batch, heads, *sizes)
    with torch.no_grad(), torch.autocast(out.device.type, enabled=False):
        block = own_block(ring, shards)
        shift, dropout = block.scores.shift, block.scores.dropout
        assert dropout is not None
        totals = (lse if shift is None else lse - shift).nan_to_num(neginf=0.0)
        for tile, scores, _ in tile_scores(block.mask.tiles if found.numel() else (), block):
            weights = scores.sub_(rows_of(totals, tile).unsqueeze(-1)).exp_()
            weights = torch.where(dropout.dropped(tile.batch, tile.queries, tile.keys), -weights, weights)
            first, last = np.searchsorted(q_edges, [tile.queries.start, tile.queries.stop - 1], "right") - 1
            for number in range(first, min(last + 1, len(found))):
                (rows, own_rows), (keys, own_keys) = (
                    _overlap(tile.queries, q_edges, number),
                    _overlap(tile.keys, k_edges, number),
                )
                target, part = found[number, tile.batch, :, own_rows, own_keys], weights[..., rows, keys]
                # Tiles of the window and of the sink tokens may overlap, each with zeros for the other's keys.
                target.copy_(torch.where(part != 0, part, target))
    return out, lse, found.flatten(0, 1)


def _overlap(part: slice, edges: np.ndarray, number: int) -> tuple[slice, slice]:
    """Return the overlap of a tile's range with one sequence, counted from the tile's start and from the sequence's."""
    start = max(part.start, int(edges[number]))
    stop = max(start, min(part.stop, int(edges[number + 1])))
    return slice(start - part.start, stop - part.start), slice(start - edges[number], stop - edges[number])
