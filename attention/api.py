"""`ring_attention`, the function that has every option."""

from typing import Any

from torch import Tensor

from meshwright.attention.attention_call import call_for
from meshwright.attention.executor import run
from meshwright.attention.masks.mask_options import CuSeqlens, WindowSize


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
    """Exact attention on (batch, seq, heads, dim) tensors whose sequence may be split; the result is laid out like q.

    k and v may have fewer heads than q, and v another dim. Plain tensors run on one device. All masks are in global
    positions, and a key is seen only if all of them allow it. A query that sees no key gives 0.

    A query's position p is its index in its document. Unless `alignment` is "top-left", the document's number of
    unpadded keys minus its number of unpadded queries is added.

    causal              keys up to p
    window_size         keys p - left to p + right; -1 or None is unbounded
    sink_token_length   the first n keys escape the window's left limit
    attention_chunk     only keys in p's own chunk of this size
    cu_seqlens          document boundaries from 0, for all rows or for each; `_q` and `_k` give one side its own
    *_padding_mask      (batch, seq); True keeps
    key_leftpad         (batch,): so many keys are padding, and positions count from the next
    attn_mask           broadcasts to (batch, heads, queries, keys); True keeps, and floats are added

    softmax_scale       by default 1/sqrt(dim), or with `qv` 1/sqrt(dim + value dim)
    softcap             c * tanh(score / c), before masks and bias
    alibi_slopes        (heads,) or (batch, heads): subtracts slope * |p - key's position|
    learnable_sink      (heads,): a logit that joins the softmax's denominator
    qv                  a second query, whose product with v adds to the scores
    *_descale           (batch, KV heads): factors of q, k and v, for fp8; the result of fp8 is bfloat16
    dropout_p           drops the same weights in every layout
    return_lse          return (result, lse), with the lse as (batch, heads, seq)

    strategy            "auto", "ring", "ulysses", "hybrid" or "all-gather"
    backend             "auto", or the name of a kernel
    """
    out, lse = run(call_for(**locals()), with_lse=return_lse)
    return (out, lse) if return_lse else out
