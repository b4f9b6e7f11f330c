"""`F.scaled_dot_product_attention` on DistTensors."""

from collections.abc import Sequence
from math import lcm, prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from meshwright.attention.argument_checks import compute_dtype
from meshwright.attention.attention_call import AttentionCall, call_for
from meshwright.attention.context_parallel.layouts import AttentionSizes, QKVLayouts, nearest_layouts
from meshwright.attention.executor import attend_with, in_layout, local_shard_like_q, report_attention, run
from meshwright.base.errors import LayoutError
from meshwright.base.kept_results import keeping_operators
from meshwright.tensor.compile.opaque import is_recording
from meshwright.tensor.convert import from_local
from meshwright.tensor.dispatch.torch_function import autocasts, torch_function_override


@torch_function_override(F.scaled_dot_product_attention)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Use the ring if the sequence is sharded or there is dropout, and otherwise torch's attention on each shard."""
    options: dict[str, Any] = {"causal": bool(is_causal), "alignment": "top-left"}
    # The masks of torch.nn.attention.bias are tensors in name only.
    if (variant := getattr(attn_mask, "variant", None)) is not None:
        attn_mask, options = None, {"causal": True, "alignment": _ALIGNMENTS[variant.name]}
    if isinstance(attn_mask, Tensor) and attn_mask.is_floating_point():
        attn_mask = _in_torchs_dtype(attn_mask, query)
    if enable_gqa and min(key.ndim, value.ndim) > 2 and key.shape[-3] != value.shape[-3]:
        key, value = (x.repeat_interleave(lcm(key.shape[-3], value.shape[-3]) // x.shape[-3], -3) for x in (key, value))
    leading, heads, kv_heads = _broadcast(query, key, value, enable_gqa)
    q, k, v = (
        _four_dims(x, leading, count).transpose(1, 2)
        for x, count in [(query, heads), (key, kv_heads), (value, kv_heads)]
    )
    if attn_mask is not None and len(leading) > 1 and attn_mask.ndim > 3:
        attn_mask = _four_dims(attn_mask, leading, attn_mask.shape[-3])
    options |= {"attn_mask": attn_mask, "dropout_p": dropout_p, "softmax_scale": scale}
    call = call_for(q, k, v, **options)
    assert call.mesh is not None
    layouts = nearest_layouts(call.q, call.k, call.mesh)
    causal_beyond_torch = options["causal"] and (attn_mask is not None or not call.mask.top_left)
    ours = call.dropout or not layouts.on_one_rank(AttentionSizes.of(call.q, call.k)) or causal_beyond_torch
    if not ours:
        out = _local_sdpa(call, layouts).transpose(1, 2)
    else:
        out = (attend_with(q, k, v, **options) if is_recording() else run(call)[0]).transpose(1, 2)
    shape = (*leading, heads, *out.shape[2:])[-max(query.ndim, key.ndim, value.ndim) :]
    return out if out.shape == shape else out.reshape(shape)


_ALIGNMENTS = {"UPPER_LEFT": "top-left", "LOWER_RIGHT": "bottom-right"}


def _in_torchs_dtype(mask: Tensor, q: Tensor) -> Tensor:
    """Cast and check a float mask as torch does. It is done here so that ranks with empty shards do it too."""
    if autocasts(q.device):
        mask = mask.to(compute_dtype([mask]))
    dtype = compute_dtype([q])
    if mask.dtype not in (torch.float32, dtype):
        raise LayoutError(f"attn_mask must be bool, float32 or of the queries' dtype, {dtype}, not {mask.dtype}.")
    # The fused CPU kernel is silently wrong on a float32 mask with float64 inputs.
    return mask.to(torch.promote_types(mask.dtype, dtype))


def _broadcast(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[Sequence[int], int, int]:
    """Return the broadcast shape of the dims before the heads, the number of heads, and the number of KV heads."""
    shapes = q.shape, k.shape, v.shape
    if min(map(len, shapes)) < 2:
        raise LayoutError(f"Attention takes tensors of (..., seq, dim), but {_described(*shapes)}.")
    try:
        leading = _broadcast_shapes(*(shape[:-3] for shape in shapes))
        [kv_heads] = _broadcast_shapes(*(shape[-3:-2] or (1,) for shape in shapes[1:]))
    except RuntimeError:
        raise LayoutError(f"The dims before (seq, dim) must broadcast, but {_described(*shapes)}.") from None
    heads = q.shape[-3] if q.ndim > 2 else 1
    if not grouped and 1 not in (heads, kv_heads) and heads != kv_heads:
        raise LayoutError(f"{heads} query heads and {kv_heads} KV heads need enable_gqa=True.")
    return leading, kv_heads if heads == 1 else heads, kv_heads


def _broadcast_shapes(*shapes: Sequence[int]) -> Sequence[int]:
    """Do what torch's function does, which is slow even for equal shapes."""
    return shapes[0] if len(set(shapes)) == 1 else torch.broadcast_shapes(*shapes)


def _described(q: Sequence[int], k: Sequence[int], v: Sequence[int]) -> str:
    return f"q is {tuple(q)}, k is {tuple(k)} and v is {tuple(v)}"


def _four_dims(x: Tensor, leading: Sequence[int], heads: int) -> Tensor:
    shape = (prod(leading), heads, *x.shape[-2:])
    return x if x.shape == shape else x.expand(*leading, *shape[1:]).reshape(shape)


def _local_sdpa(call: AttentionCall, layouts: QKVLayouts) -> Tensor:
    q, k, v = call.q, call.k, call.v
    report_attention(layouts.q, q, k, v)
    inputs = [(q, layouts.q), (k, layouts.kv), (v, layouts.kv)]
    shards = [in_layout(x, layout).to_local().transpose(1, 2) for x, layout in inputs]
    batch, _, heads, _ = layouts.q.partitions(4)
    if (mask := local_shard_like_q(call.bias, layouts.q, [batch, heads])) is not None:
        shards.append(mask)
    if all(shard.numel() for shard in shards):
        causal, grouped = call.mask.right == 0, q.shape[2] != k.shape[2]
        with keeping_operators():
            out = F.scaled_dot_product_attention(*shards, is_causal=causal, scale=call.scale, enable_gqa=grouped)  # type: ignore[arg-type, misc]
    else:
        # Still tied to every input, so that this rank's backward joins the same collectives as the others'.
        # It saves a tensor too, or under a checkpoint this rank alone would not repeat the forward.
        ties = sum(shard.flatten()[:0].to(q.dtype).square().sum() for shard in shards)
        out = shards[0].new_zeros((*shards[0].shape[:3], shards[2].shape[3])) + ties
    return from_local(out.transpose(1, 2), layouts.q, (*q.shape[:3], v.shape[3]))
