"""flash-attn's function for decoding, which appends to a KV cache and attends to it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright.attention.argument_checks import check_shapes, check_tensor, described
from meshwright.attention.backends.block import accumulation_dtype
from meshwright.attention.flash.functions import flash_attn_varlen_func
from meshwright.attention.flash.newer_options import known_options
from meshwright.attention.masks.mask_options import WindowSize, integer_array, window_sides
from meshwright.base.errors import LayoutError
from meshwright.comm.host_copy import to_device


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    **options: Any,
) -> Any:
    """Write new keys and values into a cache and attend to it, as flash-attn's function of this name does.

    The result has no gradient. The host reads the lengths, so pass them on the CPU to spare it a wait.

    Args:
        q: The queries, (batch, seq, heads, dim).
        k_cache, v_cache: The cache, (rows, capacity, KV heads, dim).
        k, v: New keys and values, (batch, new tokens, KV heads, dim). They are written from `cache_seqlens` on.
        rotary_cos, rotary_sin: (positions, rotated dims / 2). They rotate the first dims of q and of the new keys, at
            the positions from `cache_seqlens` on. Without `causal` or a window, all queries take the first of those.
        cache_seqlens: Where each sequence ends in the cache before this call, as (batch,) or one number for all. It is
            not updated. By default the cache is full.
        cache_batch_idx: (batch,): the row of the cache for each sequence. The default is the first rows, in order.
        cache_leftpad: (batch,): where each sequence starts in the cache.
        block_table: It must be None, since a paged KV cache is not supported.
        softmax_scale, causal, window_size, softcap, alibi_slopes: As in `flash_attn_func`.
        rotary_interleaved: Whether neighbouring dims rotate together. If not, the first half is paired with the second.
        num_splits: It tunes flash-attn's kernel, and is ignored.
        return_softmax_lse: Whether to return (result, lse), with the lse as (batch, heads, seq).
        **options: Any other options of `ring_attention`.

    Example:
        >>> k_cache, v_cache = torch.zeros(2, 1, 16, 4, 8)
        >>> q, k, v = torch.randn(3, 1, 1, 4, 8)
        >>> out = mw.attention.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=0)
        >>> torch.equal(v_cache[:, :1], v), torch.allclose(out, v)  # The first token sees only itself.
        (True, True)
    """
    options = known_options(options | {"block_table": block_table, "num_splits": num_splits})
    _check_cache(q, k_cache, v_cache, k, v)
    (batch, queries, *_), (rows, capacity, *_), added = q.shape, k_cache.shape, 0 if k is None else k.shape[1]
    if cache_seqlens is None and k is not None:
        raise LayoutError("With new keys and values, cache_seqlens must say where in the cache they go.")
    filled = capacity if cache_seqlens is None else cache_seqlens
    room = f"so that {added} new tokens fit in a cache of {capacity}"
    starts = _for_each_sequence("cache_seqlens", filled, batch, capacity - added, room)
    chosen = np.arange(batch) if cache_batch_idx is None else cache_batch_idx
    chosen = _for_each_sequence("cache_batch_idx", chosen, batch, rows - 1, f"since the cache has {rows} rows")
    places, stops = starts[:, None] + np.arange(added), starts + added
    in_order = np.array_equal(chosen, np.arange(batch))
    with torch.no_grad():
        if rotary_cos is not None or rotary_sin is not None:
            if k is None or rotary_cos is None or rotary_sin is None:
                raise LayoutError("rotary_cos and rotary_sin need each other, and the new keys and values k and v.")
            ordered = bool(causal) or window_sides(window_size) != (None, None)
            positions = starts[:, None] + np.arange(queries) * ordered
            q = _rotated(q, rotary_cos, rotary_sin, positions, rotary_interleaved)
            k = _rotated(k, rotary_cos, rotary_sin, places, rotary_interleaved)
        caches = []
        for cache, new in ((k_cache, k), (v_cache, v)):
            if new is not None and in_order and len(set(starts)) == 1:
                cache[:batch, int(starts[0]) : int(stops[0])] = new
            elif new is not None:
                cache[_index(chosen[:, None], cache), _index(places, cache)] = new.to(cache.dtype)
            used = cache[:, : int(stops.max(initial=0))]
            caches.append(used[:batch] if in_order else used.index_select(0, _index(chosen, cache)))
        if cache_leftpad is not None:
            leftpad = _for_each_sequence("cache_leftpad", cache_leftpad, batch, capacity, "the cache's length")
            options["key_leftpad"] = np.minimum(leftpad, stops)
        options |= {"causal": causal, "window_size": window_size, "softcap": softcap, "alibi_slopes": alibi_slopes}
        options |= {"softmax_scale": softmax_scale, "seqused_k": stops}
        options["return_lse"] = options.get("return_lse") or return_softmax_lse
        return flash_attn_varlen_func(q, caches[0], caches[1], **options)


def _check_cache(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None) -> None:
    tensors = all(isinstance(x, Tensor) and x.ndim == 4 for x in (q, k_cache, v_cache))
    if not tensors or k_cache.shape[:3] != v_cache.shape[:3]:
        raise LayoutError(
            "q must be (batch, seq, heads, dim), and k_cache and v_cache (rows, capacity, KV heads, dim), not "
            f"{', '.join(map(described, (q, k_cache, v_cache)))}."
        )
    if k is not None or v is not None:
        check_shapes(q, k, v)  # type: ignore[arg-type]
        assert k is not None
        for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
            check_tensor(name, new, "(batch, new tokens, KV heads, dim)", (*k.shape[:2], *cache.shape[2:]))


def _for_each_sequence(name: str, value: Any, batch: int, most: int, reason: str) -> np.ndarray:
    """Return an argument as (batch,) integers from 0 to `most`. A rank outside its mesh has no work, and gets zeros."""
    found = integer_array(name, value)
    found = np.zeros((), np.int64) if found is None else found.astype(np.int64)
    if found.shape not in ((), (batch,)) or ((found < 0) | (found > most)).any():
        raise LayoutError(f"{name} must hold {batch} numbers from 0 to {most}, {reason}, not {found}.")
    return np.broadcast_to(found, batch)


def _index(values: np.ndarray, x: Tensor) -> Tensor:
    return to_device(torch.tensor(values, device="cpu"), x.device)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: np.ndarray, interleaved: bool) -> Tensor:
    """Apply the rotary embedding to x, of (batch, seq, heads, dim), at positions of shape (batch, seq)."""
    needed = int(positions.max(initial=-1)) + 1
    tables = isinstance(cos, Tensor) and isinstance(sin, Tensor) and cos.ndim == 2 and cos.shape == sin.shape
    if not tables or len(cos) < needed or 2 * cos.shape[1] > x.shape[3]:
        raise LayoutError(
            f"rotary_cos and rotary_sin must both be (positions, rotated dims / 2), here at least {needed} by at most "
            f"{x.shape[3] // 2}, not {described(cos)} and {described(sin)}."
        )
    half, wide = cos.shape[1], accumulation_dtype(x.dtype)
    cos, sin = (table[_index(positions, table)].to(wide).unsqueeze(2) for table in (cos, sin))
    pair_dim, pairs = (4, (half, 2)) if interleaved else (3, (2, half))
    real, imaginary = x[..., : 2 * half].to(wide).unflatten(3, pairs).unbind(pair_dim)
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], pair_dim)
    return torch.cat([turned.flatten(3).to(x.dtype), x[..., 2 * half :]], 3)
