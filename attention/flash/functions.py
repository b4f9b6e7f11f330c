"""flash-attn's functions, with its argument order and results, on any device and on DistTensors.

The positions of arguments are FlashAttention-2's. Each function also takes as keywords the other options of
`ring_attention`, and those of FlashAttention-3 and 4. With `deterministic`, backend="auto" takes a kernel whose
gradients have the same bits in every run.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshwright.attention.argument_checks import check_shapes, check_tensor, compute_dtype, described
from meshwright.attention.attention_call import AttentionCall, call_for, descaled
from meshwright.attention.backends.ascend import Ascend, default_alignment
from meshwright.attention.executor import run
from meshwright.attention.flash.newer_options import keep_gathered_keys, known_options, queries_and_keys
from meshwright.attention.flash.probabilities import with_probabilities
from meshwright.attention.masks.mask_options import WindowSize, integer_array, mask_for, whole_tensor
from meshwright.base.errors import LayoutError
from meshwright.base.integers import integer
from meshwright.base.torch_compat import assert_on_device
from meshwright.comm.host_copy import to_device
from meshwright.tensor.dist_tensor import DistTensor


def flash_attn_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **options: Any,
) -> Any:
    """Compute attention on a padded batch, as flash-attn's function of this name does.

    Args:
        q: The queries, (batch, seq, heads, dim).
        k, v: The keys and values, (batch, seq, KV heads, dim). With the option `qv`, both q and k may be None.
        dropout_p: The probability of dropping an attention weight.
        softmax_scale: The factor of the scores. The default is 1/sqrt(dim).
        causal: Whether a query sees no later key. The last query is aligned with the last key.
        window_size: How many keys a query sees to its (left, right), as a pair or a tensor. -1 or None is
            unbounded, and any other negative side moves that end of the window past the query.
        softcap: If it is not 0, a score becomes softcap * tanh(score / softcap).
        alibi_slopes: The ALiBi slopes, (heads,) or (batch, heads).
        deterministic: Whether backend="auto" must take a kernel whose gradients have the same bits in every run.
        return_attn_probs: Whether to return (result, lse, weights). The weights are for tests. They are (batch, heads,
            queries, keys), with the sign bit set where dropout dropped one, and empty without dropout.
        **options: Any other options of `ring_attention`, or `gather_kv_indices`, which is (batch, seq, count) and lists
            the only keys that each query may see.

    Example:
        >>> q, k, v = torch.randn(3, 2, 5, 4, 8)
        >>> out = mw.attention.flash_attn_func(q, k, v, causal=True)
        >>> out.shape, torch.allclose(out[:, 0], v[:, 0])  # The first query sees only the first key.
        (torch.Size([2, 5, 4, 8]), True)
    """
    options = known_options(options)
    q, k = queries_and_keys(q, k, v, options)
    check_shapes(q, k, v)
    keep_gathered_keys(options, q, k.shape[1])
    options |= {"causal": causal, "window_size": window_size, "softcap": softcap, "alibi_slopes": alibi_slopes}
    with_lse = options.pop("return_lse", False) or return_attn_probs
    options |= _flash_options(q, options, deterministic)
    options["read_masks"] = bool(return_attn_probs and dropout_p)
    call = call_for(q, k, v, dropout_p=dropout_p, softmax_scale=softmax_scale, return_lse=with_lse, **options)
    results = _results(call, with_lse, return_attn_probs, None)
    return results if with_lse else results[0]


def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    **options: Any,
) -> Any:
    """Compute attention on sequences that are packed end to end, as flash-attn's function of this name does.

    Args:
        q: The queries, (tokens, heads, dim).
        k, v: The keys and values, (tokens, KV heads, dim).
        cu_seqlens_q, cu_seqlens_k: The boundaries of the sequences, (sequences + 1,), starting at 0. A side without
            them is a padded batch, (sequences, seq, heads, dim). The result and the lse follow the queries' form.
        max_seqlen_q, max_seqlen_k: Upper bounds on the length of a sequence, if they are known.
        dropout_p, softmax_scale, causal, window_size, softcap, deterministic: As in `flash_attn_func`.
        alibi_slopes: The ALiBi slopes, (heads,) or (sequences, heads).
        return_attn_probs: As in `flash_attn_func`. The lse is (heads, tokens), and the weights are (sequences, heads,
            max_seqlen_q, max_seqlen_k).
        block_table: It must be None, since a paged KV cache is not supported.
        seqused_q, seqused_k: (sequences,): how many of each sequence's first tokens count. The rest are padding.
        **options: As in `flash_attn_func`. Descale factors have a row for each sequence, and `gather_kv_indices` count
            from a sequence's first key.

    Example:
        >>> q, k, v = torch.randn(3, 7, 4, 8)
        >>> cu_seqlens = torch.tensor([0, 3, 7])  # Two sequences, of 3 and 4 tokens.
        >>> out = mw.attention.flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, 4, 4, causal=True)
        >>> torch.allclose(out[3], v[3])  # Token 3 starts a sequence, so it sees only itself.
        True
    """
    options = known_options(options | {"block_table": block_table})
    q, k = queries_and_keys(q, k, v, options)
    tensors = {"q": q, "k": k, "v": v} | ({} if options.get("qv") is None else {"qv": options.pop("qv")})
    for name, x in tensors.items():
        side, edges = ("q", cu_seqlens_q) if "q" in name else ("k", cu_seqlens_k)
        if not isinstance(x, Tensor) or x.ndim != (4 if edges is None else 3):
            raise LayoutError(
                f"{name} must be a tensor of (tokens, heads, dim) with cu_seqlens_{side}, or of (sequences, seq, "
                f"heads, dim) without, not {described(x)}."
            )
    options |= {"dropout_p": dropout_p, "softmax_scale": softmax_scale, "causal": causal, "window_size": window_size}
    options |= {"softcap": softcap, "alibi_slopes": alibi_slopes, "return_attn_probs": return_attn_probs}
    options |= {"deterministic": deterministic}
    if options.get("alignment") is None:  # It is said outright, so that seqused_k gives no warning.
        options["alignment"] = default_alignment(q) or "bottom-right"
    queries, keys = _Sequences(cu_seqlens_q, max_seqlen_q, seqused_q), _Sequences(cu_seqlens_k, max_seqlen_k, seqused_k)
    if cu_seqlens_q is None and cu_seqlens_k is None:
        for side, used, x in [("query", seqused_q, q), ("key", seqused_k, k)]:
            if (kept := _used_tokens(side, used, _rows_as_edges(x), len(x) * x.shape[1])) is not None:
                options[f"{side}_padding_mask"] = kept.reshape(x.shape[:2])
        return flash_attn_func(**(options | tensors))
    if cu_seqlens_k is None:
        tensors |= {"k": k.flatten(0, 1), "v": v.flatten(0, 1)}
        keys = _Sequences(_rows_as_edges(k), k.shape[1], seqused_k)
    if cu_seqlens_q is not None:
        return _packed(tensors, queries, keys, **options)
    tensors |= {name: x.flatten(0, 1) for name, x in tensors.items() if "q" in name}
    if isinstance(listed := options.get("gather_kv_indices"), Tensor) and listed.ndim == 3:
        options["gather_kv_indices"] = listed.flatten(0, 1)
    found = _packed(tensors, _Sequences(_rows_as_edges(q), q.shape[1], seqused_q), keys, **options)
    if isinstance(found, Tensor):
        return found.unflatten(0, q.shape[:2])
    return found[0].unflatten(0, q.shape[:2]), found[1].unflatten(1, q.shape[:2]).transpose(0, 1), *found[2:]


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> Any:
    """Compute `flash_attn_func` on queries, keys and values that are stacked in one tensor.

    Args:
        qkv: The stacked tensor, (batch, seq, 3, heads, dim).
        *args, **options: The arguments of `flash_attn_func` from `dropout_p` on.

    Example:
        >>> mw.attention.flash_attn_qkvpacked_func(torch.randn(2, 5, 3, 4, 8), causal=True).shape
        torch.Size([2, 5, 4, 8])
    """
    return flash_attn_func(*_unpacked("qkv", qkv, "batch, seq"), *args, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    """Compute `flash_attn_func` on keys and values that are stacked in one tensor.

    Args:
        q: The queries, (batch, seq, heads, dim).
        kv: The stacked tensor, (batch, seq, 2, KV heads, dim).
        *args, **options: The arguments of `flash_attn_func` from `dropout_p` on.

    Example:
        >>> q, kv = torch.randn(2, 5, 4, 8), torch.randn(2, 9, 2, 1, 8)  # Four heads share one KV head.
        >>> mw.attention.flash_attn_kvpacked_func(q, kv).shape
        torch.Size([2, 5, 4, 8])
    """
    return flash_attn_func(q, *_unpacked("kv", kv, "batch, seq"), *args, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int | None = None, *args: Any, **options: Any
) -> Any:
    """Compute `flash_attn_varlen_func` on queries, keys and values that are stacked in one tensor.

    Args:
        qkv: The stacked tensor, (tokens, 3, heads, dim).
        cu_seqlens: The boundaries of the sequences, (sequences + 1,), starting at 0.
        max_seqlen: An upper bound on the length of a sequence, if one is known.
        *args, **options: The arguments of `flash_attn_varlen_func` from `dropout_p` on.

    Example:
        >>> qkv, cu_seqlens = torch.randn(7, 3, 4, 8), torch.tensor([0, 3, 7])
        >>> mw.attention.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, 4, causal=True).shape
        torch.Size([7, 4, 8])
    """
    q, k, v = _unpacked("qkv", qkv, "tokens")
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **options)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    """Compute `flash_attn_varlen_func` on keys and values that are stacked in one tensor.

    Args:
        q: The queries, (tokens, heads, dim).
        kv: The stacked tensor, (tokens, 2, KV heads, dim).
        *args, **options: The arguments of `flash_attn_varlen_func` from `cu_seqlens_q` on.

    Example:
        >>> q, cu_seqlens_q = torch.randn(2, 4, 8), torch.tensor([0, 1, 2])  # One query for each sequence.
        >>> kv, cu_seqlens_k = torch.randn(7, 2, 4, 8), torch.tensor([0, 3, 7])
        >>> mw.attention.flash_attn_varlen_kvpacked_func(q, kv, cu_seqlens_q, cu_seqlens_k, 1, 4).shape
        torch.Size([2, 4, 8])
    """
    return flash_attn_varlen_func(q, *_unpacked("kv", kv, "tokens"), *args, **options)


class _Sequences(NamedTuple):
    """The arguments cu_seqlens, max_seqlen and seqused of the queries, or of the keys."""

    edges: Any
    longest: Any
    used: Tensor | None


def _packed(
    tensors: dict[str, Tensor],
    queries: _Sequences,
    keys: _Sequences,
    *,
    alibi_slopes: Tensor | None,
    return_attn_probs: bool,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Run packed sequences as one row of documents. The tensors are q, k, v and maybe qv, as (tokens, heads, dim)."""
    q, k = tensors["q"], tensors["k"]
    q_longest, k_longest = (
        None if x.longest is None else integer(x.longest, f"max_seqlen_{side}")
        for side, x in (("q", queries), ("k", keys))
    )
    # The counts of seqused move the queries' positions, and the weights are cut into sequences, both on the host.
    read = bool(return_attn_probs and options["dropout_p"]) or queries.used is not None or keys.used is not None
    q_edges = _edges("q", queries.edges, q_longest, len(q), read)
    k_edges, count = _edges("k", keys.edges, k_longest, len(k), read), len(q_edges) - 1
    options |= {"cu_seqlens_q": q_edges, "cu_seqlens_k": k_edges, "longest_document": q_longest, "read_masks": read}
    if q_edges.is_cpu and k_edges.is_cpu:
        mask_for(1, len(q), len(k), cu_seqlens_q=q_edges, cu_seqlens_k=k_edges)
    for side, used, edges, size in [("query", queries.used, q_edges, len(q)), ("key", keys.used, k_edges, len(k))]:
        if used is not None:
            options[f"{side}_padding_mask"] = _used_tokens(side, used, edges.numpy(), size)
    listed = options.get("gather_kv_indices") is not None
    keep_gathered_keys(options, q, len(k), _by_token(k_edges[:-1, None], q_edges, len(q)) if listed else None)
    check_tensor("alibi_slopes", alibi_slopes, "(heads,) or (sequences, heads)", q.shape[1:2], (count, q.shape[1]))
    if alibi_slopes is not None and alibi_slopes.ndim == 2:
        alibi_slopes = _by_token(alibi_slopes, q_edges, len(q)).T[None]
    factors, dtype = {name: options.pop(f"{name}_descale", None) for name in "qkv"}, compute_dtype([*tensors.values()])
    for name, x in tensors.items():
        if (factor := factors[name[0]]) is not None:
            check_tensor(f"{name[0]}_descale", factor, "(sequences, KV heads)", (count, k.shape[1]))
            x = descaled(x, _by_token(factor, q_edges if "q" in name else k_edges, len(x)), dtype)
        options[name] = x[None]
    with_lse = return_lse or return_attn_probs
    call = call_for(alibi_slopes=alibi_slopes, return_lse=with_lse, flash_interface=True, **options)
    packing = None
    if read:
        sides = (q_edges.numpy(), q_longest), (k_edges.numpy(), k_longest)
        sizes = [int(np.diff(edges).max(initial=0)) if longest is None else longest for edges, longest in sides]
        packing = (q_edges.numpy(), k_edges.numpy(), *sizes)
    out, *more = _results(call, with_lse, return_attn_probs, packing)
    return (out[0], more[0][0], *more[1:]) if with_lse else out[0]


def _rows_as_edges(padded: Tensor) -> np.ndarray:
    """Return the cu_seqlens of a padded batch whose rows are laid end to end."""
    return np.arange(len(padded) + 1) * padded.shape[1]


def _flash_options(q: Tensor, options: dict[str, Any], deterministic: bool) -> dict[str, Any]:
    default, given = default_alignment(q), options.get("alignment")
    return {"flash_interface": True, "deterministic": deterministic, "alignment": default if given is None else given}


def _results(call: AttentionCall, with_lse: bool, with_weights: bool, packing: Any) -> tuple[Any, ...]:
    if isinstance(call.backend, Ascend) and call.backend.takes_whole(call.request):
        return call.backend.attend(call.q, call.k, call.v, call.mask, call.scale, call.dropout), None
    if with_weights and call.dropout:
        return with_probabilities(call, packing)
    out, lse = run(call, with_lse=with_lse)
    return (out, lse, torch.empty(0, dtype=out.dtype, device=out.device)) if with_weights else (out, lse)


def _unpacked(name: str, packed: Tensor, leading: str) -> Any:
    dim = leading.count(",") + 1
    if not isinstance(packed, Tensor) or packed.ndim != dim + 3 or packed.shape[dim] != len(name):
        raise LayoutError(f"{name} must be a tensor of ({leading}, {len(name)}, heads, dim), not {described(packed)}.")
    return packed.unbind(dim)


def _edges(side: str, value: Tensor, longest: int | None, size: int, read: bool) -> Tensor:
    """Check cu_seqlens and return it on the CPU. A tensor on a device stays there, unless `read` is set."""
    name = f"cu_seqlens_{side}"
    if isinstance(value, Tensor) and not (read or value.is_cpu or isinstance(value, DistTensor)):
        whole_tensor(name, value)
        _check_one_dim(name, value.shape)
        if longest is not None:
            fits = (value.diff() <= longest).all()
            assert_on_device(fits, f"max_seqlen_{side} is {longest}, but {name} has a longer sequence.")
        return value
    found = integer_array(name, value)
    edges = np.array([0, size]) if found is None else found.astype(np.int64)
    _check_one_dim(name, edges.shape)
    if longest is not None and longest < (most := np.diff(edges).max(initial=0)) and found is not None:
        raise LayoutError(f"max_seqlen_{side} is {longest}, but cu_seqlens_{side} has a sequence of {most} tokens.")
    return torch.from_numpy(edges)


def _check_one_dim(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 1 or not shape[0]:
        raise LayoutError(f"{name} must be (sequences + 1,), not {tuple(shape)}.")


def _used_tokens(side: str, value: Tensor | None, edges: np.ndarray, size: int) -> np.ndarray | None:
    """Turn the counts of seqused into a padding mask of shape (1, tokens)."""
    name = f"seqused_{side[0]}"
    if value is None or (used := integer_array(name, value)) is None:
        return None
    if used.shape != (len(edges) - 1,) or ((used < 0) | (used > np.diff(edges))).any():
        raise LayoutError(f"{name} must hold a count for each sequence, up to its length {np.diff(edges)}, not {used}.")
    sequences = np.searchsorted(edges, np.arange(size), "right") - 1
    return (np.arange(size) < np.append(edges[:-1] + used, 0)[sequences])[None]


def _by_token(rows: Tensor, edges: Tensor, size: int) -> Tensor:
    """Expand values of shape (sequences, heads) to (tokens, heads). Tokens after the last sequence get ones."""
    sequences = torch.searchsorted(edges.long().contiguous(), torch.arange(size, device=edges.device), right=True) - 1
    return torch.cat([rows, rows.new_ones(1, rows.shape[1])])[to_device(sequences, rows.device)]
