"""flash-attn's functions, with its argument order and results, on any device and on DistTensors.

Each also takes the other options of `ring_attention` as keywords. With `deterministic`, backend="auto" takes a kernel
whose gradients have the same bits in every run.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright.attention.argument_checks import check_tensor, compute_dtype, described
from meshwright.attention.attention_call import AttentionCall, call_for, descaled
from meshwright.attention.backends.ascend import Ascend, default_alignment
from meshwright.attention.executor import run
from meshwright.attention.flash.probabilities import with_probabilities
from meshwright.attention.masks.mask_options import WindowSize, integer_array, mask_for, whole_tensor
from meshwright.base.errors import LayoutError, UnsupportedError
from meshwright.base.integers import integer
from meshwright.base.torch_compat import assert_on_device
from meshwright.comm.host_copy import to_device
from meshwright.tensor.dist_tensor import DistTensor


def flash_attn_func(
    q: Tensor,
    k: Tensor,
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
    """Attention on (batch, seq, heads, dim).

    With `return_attn_probs` it returns (result, lse, weights). The weights are for tests: (batch, heads, queries,
    keys), with the sign bit set where dropout dropped one. Without dropout they are empty.
    """
    options |= {"causal": causal, "window_size": window_size, "softcap": softcap, "alibi_slopes": alibi_slopes}
    with_lse = options.pop("return_lse", False) or return_attn_probs
    options |= _flash_options(q, options, deterministic)
    options["read_masks"] = bool(return_attn_probs and dropout_p)
    call = call_for(q, k, v, dropout_p=dropout_p, softmax_scale=softmax_scale, return_lse=with_lse, **options)
    results = _results(call, with_lse, return_attn_probs, None)
    return results if with_lse else results[0]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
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
    """Attention on packed sequences of (tokens, heads, dim). `seqused_*` count the tokens of each that are in use.

    Slopes and descale factors may have a row for each sequence. The lse is (heads, tokens), and the weights are
    (sequences, heads, max_seqlen_q, max_seqlen_k).
    """
    if block_table is not None:
        raise UnsupportedError("block_table, for a paged KV cache, is not supported. Gather the pages first.")
    inputs = {"q": q, "k": k, "v": v} | ({} if options.get("qv") is None else {"qv": options["qv"]})
    for name, x in inputs.items():
        if not isinstance(x, Tensor) or x.ndim != 3:
            raise LayoutError(f"{name} must be a tensor of (tokens, heads, dim), not {described(x)}.")
    # The counts of seqused move the queries' positions, and the weights are cut into sequences, both on the host.
    read = bool(return_attn_probs and dropout_p) or seqused_q is not None or seqused_k is not None
    q_edges = _edges("q", cu_seqlens_q, max_seqlen_q, len(q), read)
    k_edges, count = _edges("k", cu_seqlens_k, max_seqlen_k, len(k), read), len(q_edges) - 1
    options |= {
        "cu_seqlens_q": q_edges,
        "cu_seqlens_k": k_edges,
        "longest_document": int(max_seqlen_q),
        "read_masks": read,
    }
    if q_edges.is_cpu and k_edges.is_cpu:
        mask_for(1, len(q), len(k), cu_seqlens_q=q_edges, cu_seqlens_k=k_edges)
    for side, used, edges, size in [("query", seqused_q, q_edges, len(q)), ("key", seqused_k, k_edges, len(k))]:
        if used is not None:
            options[f"{side}_padding_mask"] = _used_tokens(f"seqused_{side[0]}", used, edges.numpy(), size)
    check_tensor("alibi_slopes", alibi_slopes, "(heads,) or (sequences, heads)", q.shape[1:2], (count, q.shape[1]))
    if alibi_slopes is not None and alibi_slopes.ndim == 2:
        alibi_slopes = _by_token(alibi_slopes, q_edges, len(q)).T[None]
    factors, dtype = {name: options.pop(f"{name}_descale", None) for name in "qkv"}, compute_dtype([*inputs.values()])
    for name, x in inputs.items():
        if (factor := factors[name[0]]) is not None:
            check_tensor(f"{name[0]}_descale", factor, "(sequences, KV heads)", (count, k.shape[1]))
            x = descaled(x, _by_token(factor, q_edges if "q" in name else k_edges, len(x)), dtype)
        options[name] = x[None]
    options |= {"causal": causal, "window_size": window_size, "softcap": softcap, "alibi_slopes": alibi_slopes}
    with_lse = options.pop("return_lse", False) or return_attn_probs
    options |= _flash_options(q, options, deterministic)
    options["alignment"] = options["alignment"] or "bottom-right"  # Said outright, so that seqused_k gives no warning.
    call = call_for(dropout_p=dropout_p, softmax_scale=softmax_scale, return_lse=with_lse, **options)
    packing = (q_edges.numpy(), k_edges.numpy(), int(max_seqlen_q), int(max_seqlen_k)) if read else None
    out, *more = _results(call, with_lse, return_attn_probs, packing)
    return (out[0], more[0][0], *more[1:]) if with_lse else out[0]


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> Any:
    """`flash_attn_func` on (batch, seq, 3, heads, dim). The arguments after `qkv` are those after `v` there."""
    return flash_attn_func(*_unpacked("qkv", qkv, "batch, seq"), *args, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    """`flash_attn_func` with kv of (batch, seq, 2, KV heads, dim)."""
    return flash_attn_func(q, *_unpacked("kv", kv, "batch, seq"), *args, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **options: Any
) -> Any:
    """`flash_attn_varlen_func` on (tokens, 3, heads, dim). The arguments go on with `dropout_p`."""
    q, k, v = _unpacked("qkv", qkv, "tokens")
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **options)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    """`flash_attn_varlen_func` with kv of (tokens, 2, KV heads, dim). The arguments go on with `cu_seqlens_q`."""
    return flash_attn_varlen_func(q, *_unpacked("kv", kv, "tokens"), *args, **options)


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


def _edges(side: str, value: Tensor, longest: int, size: int, read: bool) -> Tensor:
    """The boundaries on the CPU, or, unless they must be read, the very tensor if it is on a device."""
    name = f"cu_seqlens_{side}"
    if isinstance(value, Tensor) and not (read or value.is_cpu or isinstance(value, DistTensor)):
        whole_tensor(name, value)
        _check_rank(name, value.shape)
        fits = (value.diff() <= integer(longest, f"max_seqlen_{side}")).all()
        assert_on_device(fits, f"max_seqlen_{side} is {longest}, but {name} has a longer sequence.")
        return value
    found = integer_array(name, value)
    edges = np.array([0, size]) if found is None else found.astype(np.int64)
    _check_rank(name, edges.shape)
    if integer(longest, f"max_seqlen_{side}") < (most := np.diff(edges).max(initial=0)) and found is not None:
        raise LayoutError(f"max_seqlen_{side} is {longest}, but cu_seqlens_{side} has a sequence of {most} tokens.")
    return torch.from_numpy(edges)


def _check_rank(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 1 or not shape[0]:
        raise LayoutError(f"{name} must be (sequences + 1,), not {tuple(shape)}.")


def _used_tokens(name: str, value: Tensor, edges: np.ndarray, size: int) -> np.ndarray | None:
    if (used := integer_array(name, value)) is None:
        return None
    if used.shape != (len(edges) - 1,) or ((used < 0) | (used > np.diff(edges))).any():
        raise LayoutError(f"{name} must hold a count for each sequence, up to its length {np.diff(edges)}, not {used}.")
    sequences = np.searchsorted(edges, np.arange(size), "right") - 1
    return (np.arange(size) < np.append(edges[:-1] + used, 0)[sequences])[None]


def _by_token(rows: Tensor, edges: Tensor, size: int) -> Tensor:
    """(sequences, heads) as (tokens, heads). Tokens after the last sequence get ones."""
    sequences = torch.searchsorted(edges.long().contiguous(), torch.arange(size, device=edges.device), right=True) - 1
    return torch.cat([rows, rows.new_ones(1, rows.shape[1])])[to_device(sequences, rows.device)]
