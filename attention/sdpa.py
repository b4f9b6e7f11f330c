"""`F.scaled_dot_product_attention` on DistTensors."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from meshwright.attention.interface import attend_with_mask, checked, ring_layouts
from meshwright.attention.mask import Mask
from meshwright.placement.errors import LayoutError, UnsupportedError
from meshwright.placement.layout import Layout
from meshwright.placement.partition import WHOLE
from meshwright.tensor.convert import from_local
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.functions import composite
from meshwright.tensor.resharding import reshard_for


@composite(F.scaled_dot_product_attention)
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
    """A ring where the sequence is split, and torch's own attention on each piece where it is not."""
    if {query.ndim, key.ndim, value.ndim} not in ({3}, {4}) or not len(query) == len(key) == len(value):
        if enable_gqa:
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        return _written_out(query, key, value, attn_mask, dropout_p, is_causal, scale)
    if query.ndim == 3:
        lifted = (x.unsqueeze(1) for x in (query, key, value))
        mask = attn_mask.unsqueeze(1) if attn_mask is not None and attn_mask.ndim == 3 else attn_mask
        return _attention(*lifted, mask, dropout_p, is_causal, scale).squeeze(1)  # type: ignore[arg-type, call-arg]
    if isinstance(attn_mask, DistTensor) and not any(isinstance(x, DistTensor) for x in (query, key, value)):
        query = reshard_for("attention", query, Layout.of(attn_mask.layout.mesh))
    q, k, v = checked(*(x.transpose(1, 2) if x.ndim == 4 else x for x in (query, key, value)))
    if not enable_gqa and k.shape[2] not in (1, q.shape[2]):
        raise LayoutError(f"{q.shape[2]} query heads and {k.shape[2]} KV heads need enable_gqa=True.")
    q_layout, kv_layout = ring_layouts(q, k, v)
    seq = q_layout.partitions(4)[1]
    if dropout_p:
        if q_layout.mesh.count(seq.axes) > 1:
            raise UnsupportedError("Attention over a split sequence has no dropout. Set it to 0, or call model.eval().")
        inputs = [(q, q_layout), (k, kv_layout), (v, kv_layout)]
        q, k, v = (reshard_for("attention", x, layout).transpose(1, 2) for x, layout in inputs)
        if q.shape[1] != k.shape[1]:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        return _written_out(q, k, v, attn_mask, dropout_p, is_causal, scale)
    if q_layout.mesh.count(seq.axes) == 1:
        return _on_pieces(q, k, v, attn_mask, is_causal, scale, q_layout, kv_layout).transpose(1, 2)
    if attn_mask is not None:
        raise UnsupportedError(
            f'Attention over a sequence that is split on "{"*".join(seq.axes)}" takes no attn_mask; it runs causal and '
            "full attention. Padding, packed documents and sliding windows all make a model pass one. For a causal "
            "model, pad on the right, leave out attention_mask, and set the padding's labels to -100."
        )
    return attend_with_mask(q, k, v, Mask(bool(is_causal)), scale).transpose(1, 2)


def _written_out(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: float | None
) -> Tensor:
    """For batches that broadcast, and for dropout, whose mask a fused kernel would tie to the layout."""
    scores = (q * (q.shape[-1] ** -0.5 if scale is None else scale)) @ k.mT
    if causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return F.dropout(weights.to(v.dtype), dropout) @ v


def _on_pieces(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    q_layout: Layout,
    kv_layout: Layout,
) -> Tensor:
    inputs = [(q, q_layout), (k, kv_layout), (v, kv_layout)]
    pieces = [reshard_for("attention", x, layout).to_local().transpose(1, 2) for x, layout in inputs]
    if mask is not None:
        batch, _, heads, _ = q_layout.partitions(4)
        mask = mask[(None,) * (4 - mask.ndim)]
        torch.broadcast_shapes(mask.shape, (q.shape[0], q.shape[2], q.shape[1], k.shape[1]))
        kept = [part if mask.shape[i] == q.shape[2 * i] else WHOLE for i, part in enumerate((batch, heads))]
        layout = Layout.of(q_layout.mesh, kept)
        # Ranks that share a broadcast mask each hold a term of its gradient.
        shared = [(axis, "sum") for axis in (*batch.axes, *heads.axes) if axis not in layout.split_axes]
        pieces.append(reshard_for("attention", mask, layout).to_local(layout.with_pending(shared)))
    if all(piece.numel() for piece in pieces):
        grouped = q.shape[2] != k.shape[2]
        out = F.scaled_dot_product_attention(*pieces, is_causal=causal, scale=scale, enable_gqa=grouped)  # type: ignore[arg-type, misc]
    else:
        # Still tied to every input, so that this rank's backward joins the same collectives as the others'.
        ties = sum(piece.flatten()[:0].sum().to(q.dtype) for piece in pieces)
        out = pieces[0].new_zeros((*pieces[0].shape[:3], pieces[2].shape[3])) + ties
    return from_local(out.transpose(1, 2), q_layout, (*q.shape[:3], v.shape[3]))
