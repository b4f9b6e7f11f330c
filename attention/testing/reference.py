"""Attention as its definition reads: every score is formed, masked and normalised, and autograd gives the gradients."""

from math import inf, sqrt

import torch

from meshwright.attention.testing.masks import PADDING, Boundaries, WindowLimits, documents, locate
from meshwright.attention.testing.shapes import check_broadcasts, check_qkv, check_shape
from meshwright.base.errors import LayoutError


def attention_ref(
    q: torch.Tensor | None,
    k: torch.Tensor | None,
    v: torch.Tensor,
    query_padding_mask: torch.Tensor | None = None,
    key_padding_mask: torch.Tensor | None = None,
    key_leftpad: torch.Tensor | None = None,
    attn_bias: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_mask: torch.Tensor | None = None,
    causal: bool = False,
    qv: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    window_size: WindowLimits = (-1, -1),
    attention_chunk: int = 0,
    sink_token_length: int = 0,
    learnable_sink: torch.Tensor | None = None,
    softcap: float = 0.0,
    upcast: bool = True,
    reorder_ops: bool = False,
    intermediate_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    gather_kv_indices: torch.Tensor | None = None,
    *,
    softmax_scale: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    attn_mask: torch.Tensor | None = None,
    cu_seqlens: Boundaries | None = None,
    cu_seqlens_q: Boundaries | None = None,
    cu_seqlens_k: Boundaries | None = None,
    alignment: str = "bottom-right",
) -> tuple[torch.Tensor, ...]:
    """Compute attention densely, and return (out, probabilities), or (out, probabilities, lse) with `return_lse`.

        score = softcap(scale * (q.k + qv.v)) + attn_bias + additive attn_mask - slope * |p - key position|

    Here p is the query's position, as `ring_attention` defines it. A query sees the kept keys of its document that pass
    every limit. What padding holds has no influence. A query that sees no key has out 0, probabilities 0, and an lse of
    -inf or its sink logit.

    out is (batch, seq_q, heads, dim_v). The probabilities, (batch, heads, seq_q, seq_k), are those before dropout. Both
    have q's dtype, or bfloat16 for fp8. The lse is (batch, heads, seq_q), in float32 at least.

    To measure how much error low precision explains, compare the default result with one that sets `upcast=False`,
    `reorder_ops` and `intermediate_dtype`.

    Args:
        q: The queries, (batch, seq_q, heads, dim).
        k: The keys, (batch, seq_k, kv_heads, dim). With `qv`, both q and k may be None, and count as having a dim of 0.
        v: The values, (batch, seq_k, kv_heads, dim_v).
        query_padding_mask, key_padding_mask: (batch, seq), with True for the tokens to keep.
        key_leftpad: (batch,): so many keys at the start are padding, and positions count from the next.
        attn_bias: Floats that are added to the scores. They broadcast to (batch, heads, seq_q, seq_k).
        dropout_p: The probability with which `dropout_mask` was drawn.
        dropout_mask: True for the weights to keep. The reference draws nothing itself.
        causal: Whether a query sees only the keys up to p. It replaces the window's right side by 0.
        qv: A second query, (batch, seq_q, heads, dim_v), whose product with v is added to the scores.
        q_descale, k_descale, v_descale: (batch, kv_heads): factors of q, k and v. That of q applies to qv too.
        window_size: A pair (left, right): a query sees the keys from p - left to p + right. -1 or None is unbounded,
            and any other negative side moves that end of the window past p.
        attention_chunk: If it is not 0, a query sees only the keys in p's own chunk of this size.
        sink_token_length: How many of the first keys escape the window's left limit.
        learnable_sink: (heads,): one more logit in each row.
        softcap: If it is not 0, a score becomes softcap * tanh(score / softcap).
        upcast: Whether to compute in float32 at least, and not in out's dtype.
        reorder_ops: Whether to scale the keys and not the queries.
        intermediate_dtype: A dtype to round the probabilities to before they multiply v.
        return_lse: Whether to return the log-sum-exp too.
        gather_kv_indices: (batch, seq_q, count): the only keys that each query may see. An index that names no key is
            skipped. As in flash-attn's reference, lists of seq_k or more entries stand for all keys.
        softmax_scale: The factor of the scores. The default is 1/sqrt(dim), or with `qv` 1/sqrt(dim + dim_v).
        alibi_slopes: The ALiBi slopes, (heads,) or (batch, heads).
        attn_mask: A mask that broadcasts like `attn_bias`. True keeps, and floats are added.
        cu_seqlens: The boundaries of documents, (documents + 1,) or (batch, documents + 1). Tokens after the last
            boundary are padding.
        cu_seqlens_q, cu_seqlens_k: Separate boundaries for the queries or the keys.
        alignment: "bottom-right" aligns a document's last query with its last key, and "top-left" the first ones.

    Example:
        >>> from meshwright.attention.testing import attention_ref
        >>> q, k, v = torch.randn(3, 1, 6, 2, 8)
        >>> expected, probabilities = attention_ref(q, k, v, causal=True)
        >>> torch.allclose(mw.attention.flash_attn_func(q, k, v, causal=True), expected, atol=1e-5)
        True
        >>> probabilities[0, 0, 0].tolist()
        [1.0, 0.0, 0.0, 0.0, 0.0, 0.0]
    """
    if q is None or k is None:
        if q is not None or k is not None or qv is None:
            raise LayoutError("q or k is None; pass both, or leave out both and pass qv.")
        q, k, k_descale, qv = qv, v, v_descale, None
    check_qkv(q, k, v, qv)
    (batch, seq_q, heads, dim), (_, seq_k, kv_heads, dim_v) = q.shape, v.shape
    for name, x in {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}.items():
        check_shape(name, x, batch=batch, kv_heads=kv_heads)
    for name, x in {"attn_bias": attn_bias, "attn_mask": attn_mask, "dropout_mask": dropout_mask}.items():
        check_broadcasts(name, x, (batch, heads, seq_q, seq_k))
    check_shape("learnable_sink", learnable_sink, heads=heads)
    if alibi_slopes is not None and alibi_slopes.shape not in ((heads,), (batch, heads)):
        raise LayoutError(
            f"alibi_slopes has shape {tuple(alibi_slopes.shape)}; pass (heads,) or (batch, heads) = {batch, heads}."
        )
    _check_values(attn_bias, attn_mask, dropout_p, dropout_mask, softcap)

    def side(name: str, own: Boundaries | None, seq: int) -> list[list[range]]:
        return documents("cu_seqlens", cu_seqlens, batch, seq) if own is None else documents(name, own, batch, seq)

    queries, keys = side("cu_seqlens_q", cu_seqlens_q, seq_q), side("cu_seqlens_k", cu_seqlens_k, seq_k)
    pairs = locate(queries, keys, seq_q, seq_k, query_padding_mask, key_padding_mask, key_leftpad, alignment, q.device)
    visible = pairs.in_window(window_size, sink_token_length, causal) & pairs.in_chunk(attention_chunk)
    visible = visible & pairs.in_document()
    if gather_kv_indices is not None:
        visible = visible & _listed_keys(gather_kv_indices, batch, seq_q, seq_k)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        visible = visible & attn_mask

    out_dtype = torch.bfloat16 if q.element_size() == 1 else q.dtype
    wide = torch.promote_types(out_dtype, torch.float32)
    dtype = wide if upcast else out_dtype

    def prepared(x: torch.Tensor, document: torch.Tensor, descale: torch.Tensor | None) -> torch.Tensor:
        """Return x descaled, as (batch, heads, seq, dim). Padding is zeroed: a weight of 0 would not silence a NaN."""
        x = x.to(wide).transpose(1, 2).masked_fill(document == PADDING, 0)
        x = x.repeat_interleave(heads // x.shape[1], dim=1)
        if descale is not None:
            x = x * descale.to(wide).repeat_interleave(heads // kv_heads, dim=1)[:, :, None, None]
        return x.to(dtype)

    if softmax_scale is None:
        softmax_scale = 1 / sqrt(dim if qv is None else dim + dim_v)

    def scaled_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return left @ (right * softmax_scale).mT if reorder_ops else (left * softmax_scale) @ right.mT

    v = prepared(v, pairs.key_document.mT, v_descale)
    scores = scaled_product(prepared(q, pairs.query_document, q_descale), prepared(k, pairs.key_document.mT, k_descale))
    if qv is not None:
        scores = scores + scaled_product(prepared(qv, pairs.query_document, q_descale), v)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if attn_bias is not None:
        scores = scores + attn_bias
    if attn_mask is not None and attn_mask.dtype != torch.bool:
        scores = scores + attn_mask
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(wide)[..., None, None] * pairs.offset().abs()
    scores = scores.masked_fill(~visible, -inf)

    probabilities, lse = _softmax(scores.to(wide), learnable_sink)
    weights = probabilities.to(dtype)
    if dropout_mask is not None:
        weights = weights.masked_fill(~dropout_mask.bool(), 0)
    if intermediate_dtype is not None:
        weights = weights.to(intermediate_dtype).to(dtype)
    # The fill changes no value; it keeps whatever gradient arrives for a query with no keys away from v.
    out = (weights @ v / (1 - dropout_p)).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    results = out.transpose(1, 2).contiguous().to(out_dtype), probabilities.to(out_dtype)
    return (*results, lse) if return_lse else results


def _listed_keys(indices: torch.Tensor, batch: int, seq_q: int, seq_k: int) -> torch.Tensor:
    """Return True for the keys that `gather_kv_indices` lets each query see, as (batch, 1, seq_q, seq_k)."""
    if indices.shape[:-1] != (batch, seq_q) or indices.dtype not in (torch.int32, torch.int64):
        raise LayoutError(
            f"gather_kv_indices has shape {tuple(indices.shape)} and dtype {indices.dtype}; "
            f"pass int32 or int64 of shape ({batch}, {seq_q}, count)."
        )
    listed = indices.new_full((batch, seq_q, seq_k), indices.shape[2] >= seq_k, dtype=torch.bool)
    rows, queries, entries = ((indices >= 0) & (indices < seq_k)).nonzero().unbind(1)
    listed[rows, queries, indices[rows, queries, entries].long()] = True
    return listed[:, None]


def _softmax(scores: torch.Tensor, sink: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the probabilities and the lse. The sink is one more column, and no sink is a column of -inf."""
    column = scores.new_tensor(-inf) if sink is None else sink.to(scores.dtype)[:, None, None]
    logits = torch.cat([scores, column.expand(*scores.shape[:3], 1)], dim=-1)
    # A row of -inf has a NaN softmax and gradient, so it is computed as a row of zeros and then overwritten.
    empty = logits.isneginf().all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    probabilities = logits.softmax(-1).masked_fill(empty, 0)
    # logsumexp's gradient is exp(logit - lse), which is 1 for every key of a row that is all `finfo.min`.
    peak = logits.detach().amax(-1, keepdim=True)
    lse = ((logits - peak).logsumexp(-1, keepdim=True) + peak).masked_fill(empty, -inf)
    return probabilities[..., :-1].contiguous(), lse.squeeze(-1)


def _check_values(
    attn_bias: torch.Tensor | None,
    attn_mask: torch.Tensor | None,
    dropout_p: float,
    dropout_mask: torch.Tensor | None,
    softcap: float,
) -> None:
    if attn_bias is not None and not attn_bias.is_floating_point():
        raise LayoutError(f"attn_bias has dtype {attn_bias.dtype}; pass floats, or a boolean mask as attn_mask.")
    if attn_mask is not None and not (attn_mask.is_floating_point() or attn_mask.dtype == torch.bool):
        raise LayoutError(f"attn_mask has dtype {attn_mask.dtype}; pass booleans (True keeps) or floats (added).")
    if not 0 <= dropout_p < 1:
        raise LayoutError(f"dropout_p is {dropout_p}; pass at least 0 and less than 1.")
    if dropout_p and dropout_mask is None:
        raise LayoutError(f"dropout_p is {dropout_p}, but the reference draws nothing; pass the kernel's dropout_mask.")
    if softcap < 0:
        raise LayoutError(f"softcap is {softcap}; pass a positive cap, or 0 for none.")
