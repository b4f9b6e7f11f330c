"""Cuts a `BlockMask` to one rank's rows of the batch, heads and queries."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from meshwright.attention.flex.captured import Mod
from meshwright.comm.host_copy import to_device
from meshwright.placement.region import Span
from meshwright.tensor.dispatch.torch_function import whole
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.spans import index_array, taken


def with_plain_tensors(mask: BlockMask) -> BlockMask:
    """A mask has DistTensors if its `mask_mod` has captured one."""
    return _mapped(mask, lambda x: whole("flex_attention", x) if isinstance(x, DistTensor) else x)


def of_batch_and_heads(mask: BlockMask, batch: Span, heads: Span) -> BlockMask:
    def cut(x: Tensor) -> Tensor:
        for dim, span in enumerate((batch, heads)):
            x = x if x.shape[dim] == 1 else taken(x, dim, span)
        return x.contiguous()

    return _mapped(mask, cut)


def _mapped(mask: BlockMask, function: Callable[[Tensor], Tensor]) -> BlockMask:
    changed = copy.copy(mask)
    vars(changed).update({name: function(x) for name, x in vars(mask).items() if isinstance(x, Tensor)})
    return changed


def of_queries(mask: BlockMask, queries: Span, keys: int) -> BlockMask:
    """Return the blocks of these queries, laid end to end. Each may have queries of several blocks of `mask`."""
    (partial, full), size, own = _grids(mask, keys), mask.BLOCK_SIZE[0], index_array(queries)
    pairs = np.stack([np.arange(len(own)) // size, own // size])
    pairs = pairs[:, np.append(True, np.diff(pairs).any(0))]
    new, old = to_device(torch.from_numpy(np.ascontiguousarray(pairs)), partial.device)

    def in_any(grid: Tensor) -> Tensor:
        counts = grid.new_zeros((*grid.shape[:2], -(-len(own) // size), grid.shape[3]), dtype=torch.int32)
        return counts.index_add_(2, new, grid.index_select(2, old).int()) > 0

    in_all = ~in_any(~full)
    lists = *_listed(in_any(partial | full) & ~in_all), *_listed(in_all)
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=mask.BLOCK_SIZE, seq_lengths=(len(own), keys))


def within_blocks(mask: BlockMask, mask_mod: Mod, keys: int) -> Mod:
    """Return a `mask_mod` that includes the blocks of `mask`. A compiled kernel asks it only in partial blocks."""
    (partial, full), (rows, columns) = _grids(mask, keys), mask.BLOCK_SIZE
    by_batch, by_head = (int(size > 1) for size in partial.shape[:2])

    def in_blocks(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        block = b * by_batch, h * by_head, q // rows, k // columns
        return full[block] | (partial[block] & mask_mod(b, h, q, k))

    return in_blocks


def _grids(mask: BlockMask, keys: int) -> tuple[Tensor, Tensor]:
    """Return which blocks are partial and which are full, each as (batch, heads, query blocks, key blocks)."""
    columns = -(-keys // mask.BLOCK_SIZE[1])

    def grid(counts: Tensor, places: Tensor) -> Tensor:
        used = torch.arange(places.shape[-1], device=places.device) < counts[..., None]
        marks = places.new_zeros((*places.shape[:-1], columns + 1), dtype=torch.bool)
        return marks.scatter_(-1, torch.where(used, places, columns).long(), True)[..., :columns].contiguous()

    partial = grid(mask.kv_num_blocks, mask.kv_indices)
    if mask.full_kv_num_blocks is None or mask.full_kv_indices is None:
        return partial, torch.zeros_like(partial)
    return partial, grid(mask.full_kv_num_blocks, mask.full_kv_indices)


def _listed(grid: Tensor) -> tuple[Tensor, Tensor]:
    """Return how many blocks each row has, and their columns."""
    return grid.sum(-1, dtype=torch.int32), (~grid).int().argsort(dim=-1, stable=True).int()
