"""The keywords that the interfaces of FlashAttention-3 and 4 have added, in terms of `ring_attention`'s options."""

from typing import Any

import torch
from torch import Tensor

from meshwright.attention.argument_checks import described
from meshwright.attention.masks.mask_options import whole_tensor
from meshwright.base.errors import LayoutError, UnsupportedError
from meshwright.comm.host_copy import to_device

_TUNING = ("num_splits", "pack_gqa", "sm_margin", "min_seqlen_k", "scheduler_metadata")
"""These only tune flash-attn's kernels. They change no result, so they are ignored."""

_REFUSED = {
    ("block_table", "page_table"): "for a paged KV cache, is not supported. Gather the pages first.",
    ("score_mod", "score_mod_bwd", "mask_mod", "aux_tensors", "aux_scalars"): (
        "for code that is compiled into the kernel, is not supported. Pass the mask or the bias as attn_mask."
    ),
    ("block_sparse_tensors", "block_sparse_tensors_bwd"): "for a sparse mask, is not supported. Pass it as attn_mask.",
    ("cu_seqlens_k_new", "rotary_seqlens"): "for a KV cache, is not supported. Update the cache before the call.",
}


def known_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options without those that have no effect here, or raise for one that cannot be served."""
    known = {name: value for name, value in options.items() if name not in _TUNING}
    for names, reason in _REFUSED.items():
        for name in names:
            if known.pop(name, None) is not None:
                raise UnsupportedError(f"{name}, {reason}")
    return known


def queries_and_keys(q: Tensor | None, k: Tensor | None, v: Tensor, options: dict[str, Any]) -> tuple[Any, Any]:
    """Return q and k. If both are None, the option `qv` is removed to be the queries, and the values are the keys."""
    if q is not None or k is not None or options.get("qv") is None:
        return q, k
    options["k_descale"] = options.get("v_descale")
    return options.pop("qv"), v


def keep_gathered_keys(options: dict[str, Any], q: Tensor, keys: int, first_keys: Tensor | None = None) -> None:
    """Replace the option `gather_kv_indices`, which lists the keys of each query, by a dense `attn_mask`.

    For packed queries, `first_keys` is (tokens, 1), and says where each one's indices count from.
    """
    if (listed := options.pop("gather_kv_indices", None)) is None:
        return
    if not isinstance(listed, Tensor) or listed.shape[:-1] != q.shape[:-2] or listed.dtype == torch.bool:
        raise LayoutError(
            f"gather_kv_indices must be a tensor with a list of integers for each of q's {tuple(q.shape[:-2])} "
            f"queries, not {described(listed)}."
        )
    if options.get("attn_mask") is not None:
        raise UnsupportedError("gather_kv_indices and attn_mask cannot be combined. Hide the other keys in attn_mask.")
    if (whole := whole_tensor("gather_kv_indices", listed)) is None:
        return
    indices = to_device(whole.long(), q.device)
    indices = indices if first_keys is None else (indices + to_device(first_keys, q.device))[None]
    # An index that names no key, such as -1, lands in a spare column.
    columns = indices.masked_fill((indices < 0) | (indices > keys), keys)
    seen = indices.new_zeros((*indices.shape[:2], keys + 1), dtype=torch.bool).scatter_(2, columns, True)
    options["attn_mask"] = seen[:, None, :, :keys]
