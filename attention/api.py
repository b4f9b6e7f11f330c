"""`ring_attention`, the function that has every option."""

from typing import Any

from torch import Tensor

from meshwright.attention.executor import attend_with, fake_attention
from meshwright.attention.masks.mask_options import CuSeqlens, WindowSize
from meshwright.tensor.compile.opaque import GraphFunction, call_in_graph, graph_functions, substitutes


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    sink_token_length: int | None = 0,
    attention_chunk: int | None = 0,
    cu_seqlens: CuSeqlens = None,
    cu_seqlens_q: CuSeqlens = None,
    cu_seqlens_k: CuSeqlens = None,
    query_padding_mask: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    key_leftpad: Tensor | None = None,
    attn_mask: Tensor | None = None,
    alignment: str | None = None,
    softmax_scale: float | None = None,
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    dropout_p: float | None = 0.0,
    return_lse: bool = False,
    strategy: str = "auto",
    backend: str = "auto",
) -> Any:
    """Compute exact attention on tensors whose sequence may be sharded. The result is laid out like q.

    Plain tensors run on one device. All masks are in global positions, and a key is seen only if all of them allow it.
    A query that sees no key gives 0.

    Below, p is a query's position, which is its index in its document. Unless `alignment` is "top-left", the document's
    number of unpadded keys minus its number of unpadded queries is added to it.

    Args:
        q: The queries, (batch, seq, heads, dim).
        k: The keys, (batch, seq, KV heads, dim). The number of KV heads must divide the number of heads.
        v: The values, (batch, seq, KV heads, value dim).
        causal: Whether a query sees only the keys up to p. It replaces the window's right side by 0.
        window_size: A pair or tensor (left, right): a query sees the keys from p - left to p + right. -1 or None is
            unbounded, and any other negative side moves that end of the window past p.
        sink_token_length: How many of the first keys escape the window's left limit.
        attention_chunk: If it is not 0, a query sees only the keys in p's own chunk of this size.
        cu_seqlens: The boundaries of packed documents, from 0. There is one row for the whole batch, or one for each of
            its rows.
        cu_seqlens_q, cu_seqlens_k: Separate boundaries for the queries or the keys.
        query_padding_mask, key_padding_mask: (batch, seq), with True for the tokens to keep.
        key_leftpad: (batch,): so many keys at the start are padding, and positions count from the next.
        attn_mask: A dense mask that broadcasts to (batch, heads, queries, keys). True keeps, and floats are added.
        alignment: "bottom-right", which is the default, or "top-left". It sets p, as described above.
        softmax_scale: The factor of the scores. The default is 1/sqrt(dim), or with `qv` 1/sqrt(dim + value dim).
        softcap: If it is not 0, a score becomes softcap * tanh(score / softcap), before masks and bias.
        alibi_slopes: (heads,) or (batch, heads). Each score is lowered by slope * |p - the key's position|.
        learnable_sink: (heads,): a logit that joins the softmax's denominator.
        qv: A second query, (batch, seq, heads, value dim), whose product with v is added to the scores.
        q_descale, k_descale, v_descale: (batch, KV heads): factors of q, k and v, for fp8. The result of fp8 inputs is
            bfloat16.
        dropout_p: The probability of dropping a weight. A seed drops the same weights in every layout.
        return_lse: Whether to return (result, lse), with each query's log-sum-exp as (batch, heads, seq).
        strategy: "auto", "ring", "ulysses", "hybrid" or "all-gather".
        backend: "auto", or the name of a kernel.

    Example:
        >>> q, k, v = torch.randn(3, 1, 16, 2, 8)
        >>> def program():
        ...     layout = mw.Layout(mw.Mesh({"cp": 2}), "_, zigzag(cp)")
        ...     return mw.ring_attention(*(mw.distribute(x, layout) for x in (q, k, v)), causal=True).full()
        >>> torch.allclose(mw.simulate(program, 2)[0], mw.ring_attention(q, k, v, causal=True), atol=1e-5)
        True
    """
    return attend_with(**locals())


def _traced(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    return call_in_graph("ring_attention", q, k, v, **options)


graph_functions["ring_attention"] = GraphFunction(ring_attention, fake_attention)
substitutes[ring_attention] = _traced
