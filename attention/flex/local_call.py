"""Turns a call of `flex_attention` on DistTensors into one on this rank's plain tensors, and joins the results.

Over a sharded sequence, ranks exchange it for a share of the heads (Ulysses), which balances any mask. Along the axes
for which the heads do not suffice, the queries stay and the keys are gathered.
"""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from meshwright.attention import argument_checks
from meshwright.attention.backends.block import accumulation_dtype
from meshwright.attention.context_parallel.layouts import (
    AttentionSizes,
    QKVLayouts,
    nearest_layouts,
    repeat_kv_like_q,
    ulysses_options,
)
from meshwright.attention.executor import in_layout, local_shard_like_q, report_attention
from meshwright.attention.flex import block_masks
from meshwright.attention.flex.captured import Mod, with_local_tensors
from meshwright.base.errors import LayoutError
from meshwright.comm.world import communicator
from meshwright.placement.layout import Layout, Shape
from meshwright.placement.region import Span, length
from meshwright.tensor.convert import from_local
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.redistribute import reshard, reshard_all
from meshwright.tensor.spans import indices

_NO_BLOCKS = 1 << 30
"""torch's block size for a call without a mask."""


class Results(NamedTuple):
    """How the local results become DistTensors. Layouts and shape are of (batch, heads, queries)."""

    computed: Layout
    wanted: Layout
    shape: Shape

    def join(self, local: Any) -> Any:
        """Return what torch's function has returned, with DistTensors in it."""
        if isinstance(local, tuple):
            return getattr(type(local), "_make", tuple)(map(self.join, local))
        if local is None:
            return None
        shape = *self.shape, *local.shape[3:]
        if 0 in (own := self.computed.local_shape(shape, communicator().rank)):
            local = local[:0].reshape(own)
        return reshard(from_local(local, self.computed, shape), self.wanted)


def local_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None,
    mask: BlockMask | None,
    grouped: bool,
    *,
    reads_blocks: bool,
    keeps_blocks: bool = False,
) -> tuple[tuple[Any, ...], Results]:
    """Return the first five arguments of this rank's call, and how to join its results.

    Compiled kernels skip the blocks that a mask does not list, and eager ones know only its `mask_mod`. `reads_blocks`
    says which of those the caller has asked for, and `keeps_blocks` that an eager kernel must act as a compiled one.
    """
    # torch's function always uses its compiler, which in 2.11 needs the care for threads that this module takes.
    import meshwright.base.dynamo_compat  # noqa: F401

    _check(query, key, value, mask, grouped)
    q, k, v = (x.expand(len(query), -1, -1, -1).transpose(1, 2) for x in (query, key, value))
    argument_checks.check_shapes(q, k, v, None)
    tensors: dict[str, Any] = {"q": q, "k": k, "v": v}
    argument_checks.check_mesh_and_device(tensors, tensors)
    mesh = next(x.layout.mesh for x in (q, k, v) if isinstance(x, DistTensor))
    repeated = repeat_kv_like_q(k, q), repeat_kv_like_q(v, q)
    k, v = repeated if repeated[0].shape[2] == repeated[1].shape[2] else (k, v)
    sizes, start = AttentionSizes.of(q, k), nearest_layouts(q, k, mesh)
    chosen = _by_heads(start, sizes)
    report_attention(start.q, q, k, v)
    moved: dict[str, Any] = {"q": in_layout(q, start.q), "k": in_layout(k, start.kv), "v": in_layout(v, start.kv)}
    if chosen != start:
        moved |= {name: moved[name].repeat_interleave(chosen.repeats, 2) for name in "kv" if chosen.repeats > 1}
        moved = reshard_all(moved, {name: chosen.q if name == "q" else chosen.kv for name in moved})
    batch, seq, heads, _ = chosen.q.partitions(4)
    all_keys = chosen.kv.with_partition(1)
    summed = all_keys.with_partials((axis, "sum") for axis in chosen.axes)
    shards = [moved["q"].to_local(), *(in_layout(moved[name], all_keys).to_local(summed) for name in "kv")]
    computed, shape = Layout.of(chosen.q.mesh, [batch, heads, seq]), tuple(query.shape[:3])
    region = computed.region(shape, communicator().rank) or ((),) * 3
    if not all(region):
        # torch takes no empty tensors. With one query of zeros, this rank raises what others do, and joins backward.
        region = ((range(1),),) * 3
        lengths = 1, sizes.keys, sizes.keys
        shards = [x.new_zeros(1, n, 1, x.shape[3]) + x[:0].sum() for x, n in zip(shards, lengths, strict=True)]

    device, local = query.device, partial(local_shard_like_q, q_layout=chosen.q, partitions=[])
    places = [_places(span, size, device) for span, size in zip(region, shape, strict=True)]
    if score_mod is not None:
        score_mod = with_local_tensors(score_mod, accumulation_dtype(query.dtype), device, local)
        score_mod = _score_at(score_mod, *places)
    if mask is not None:
        mask = block_masks.with_plain_tensors(mask)
        mask_mod = with_local_tensors(mask.mask_mod, None, device, local)
        has_blocks, cuts_queries = mask.BLOCK_SIZE[0] != _NO_BLOCKS, places[2] is not None
        if has_blocks and (keeps_blocks or (reads_blocks and cuts_queries)):
            mask_mod = block_masks.within_blocks(mask, mask_mod, sizes.keys)
        mask = block_masks.of_batch_and_heads(mask, *region[:2])
        mask = block_masks.of_queries(mask, region[2], sizes.keys) if has_blocks and cuts_queries else mask
        mask.mask_mod = _mask_at(mask_mod, *places)
    wanted = (query.layout if isinstance(query, DistTensor) else Layout.of(mesh)).with_partials().with_partition(3)
    return (*(x.transpose(1, 2) for x in shards), score_mod, mask), Results(computed, wanted, shape)


def _check(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask | None, grouped: bool) -> None:
    """Raise for what torch refuses on one device, but could not see in a rank's shards."""
    shapes = f"q is {tuple(query.shape)}, k is {tuple(key.shape)} and v is {tuple(value.shape)}"
    if {query.ndim, key.ndim, value.ndim} != {4} or not {len(key), len(value)} <= {1, len(query)}:
        raise LayoutError(f"flex_attention takes tensors of (batch, heads, seq, dim), but {shapes}.")
    if not grouped and query.shape[1] != key.shape[1]:
        raise LayoutError(f"{query.shape[1]} query heads and {key.shape[1]} KV heads need enable_gqa=True.")
    if mask is not None and mask.BLOCK_SIZE[0] != _NO_BLOCKS:
        fits = len(mask.shape) == 4 and all(mask.shape[dim] in (1, query.shape[dim]) for dim in (0, 1))
        if not fits or mask.shape[2:] != (query.shape[2], key.shape[2]):
            raise LayoutError(f"block_mask is for the whole tensors. It has shape {mask.shape}, but {shapes}.")


@lru_cache(maxsize=64)
def _by_heads(start: QKVLayouts, sizes: AttentionSizes) -> QKVLayouts:
    """Return the layouts that leave the sequence least sharded, and give no rank more than its share of the heads."""

    def most_heads(layouts: QKVLayouts) -> int:
        return max(map(length, layouts.q.partitions(4)[2].spans(sizes.heads, layouts.q.mesh)))

    work = most_heads(start) / start.ring_size
    even = [x for _, x in ulysses_options(start, sizes) if most_heads(x) / x.ring_size <= work]
    return min([start, *even], key=lambda x: (x.ring_size, x.repeats))


def _places(span: Span, size: int, device: torch.device) -> Tensor | None:
    """Return the global index of each local one, or None if they are the same."""
    return None if length(span) == size else indices(span, device).int()


def _at(places: Tensor | None, index: Tensor) -> Tensor:
    return index if places is None else places[index].to(index.dtype)


def _score_at(mod: Mod, batch: Tensor | None, heads: Tensor | None, queries: Tensor | None) -> Mod:
    return lambda score, b, h, q, k: mod(score, _at(batch, b), _at(heads, h), _at(queries, q), k)


def _mask_at(mod: Mod, batch: Tensor | None, heads: Tensor | None, queries: Tensor | None) -> Mod:
    return lambda b, h, q, k: mod(_at(batch, b), _at(heads, h), _at(queries, q), k)
