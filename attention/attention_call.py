"""One call of attention, with its arguments checked and brought to one form."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright.attention import argument_checks
from meshwright.attention.argument_checks import check_tensor, number
from meshwright.attention.backends.backend import Backend, Request, WholeCall
from meshwright.attention.backends.block import accumulation_dtype
from meshwright.attention.backends.registry import backend_for, takes_device_masks
from meshwright.attention.context_parallel.layouts import repeat_kv_like_q
from meshwright.attention.context_parallel.strategy import STRATEGIES
from meshwright.attention.masks.device_mask import DeviceMask, masks_for
from meshwright.attention.masks.mask import Mask
from meshwright.attention.masks.mask_options import mask_for
from meshwright.base.errors import LayoutError, UnsupportedError
from meshwright.placement.mesh import Mesh
from meshwright.tensor.debug import warn_at_caller
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.redistribute import reshard_for


@dataclass(frozen=True, slots=True)
class AttentionCall:
    """The checked arguments of one call. Its tensors are global ones, either plain or DistTensors."""

    q: Tensor
    k: Tensor
    v: Tensor
    qv: Tensor | None
    mask: Mask
    device_mask: DeviceMask
    bias: Tensor | None
    """Its shape is (batch, heads, queries, keys), in which a size of 1 broadcasts."""
    slopes: Tensor | None
    """Its shape is (batch, heads, queries), in which a size of 1 broadcasts."""
    sink: Tensor | None
    scale: float
    softcap: float
    dropout: float
    strategy: str
    backend: Backend
    request: Request
    mesh: Mesh | None
    """It is None if all the tensors are plain."""


def call_for(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    dropout_p: float | None = 0.0,
    softmax_scale: float | None = None,
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    attn_mask: Tensor | None = None,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    return_lse: bool = False,
    strategy: str = "auto",
    backend: str = "auto",
    flash_interface: bool = False,
    deterministic: bool = False,
    longest_document: int | None = None,
    read_masks: bool = False,
    **masks: Any,
) -> AttentionCall:
    """Check the arguments of `ring_attention` and pick a back end. flash-attn's functions pass the last four."""
    argument_checks.check_shapes(q, k, v, qv)
    (batch, queries, heads, _), (_, keys, kv_heads, value_dim) = q.shape, v.shape
    descales = {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    for name, factor in descales.items():
        check_tensor(name, factor, "(batch, KV heads)", (batch, kv_heads), (1, kv_heads))
    slope_shapes = (heads,), (batch, heads), (1, heads), (batch, heads, queries)
    check_tensor("alibi_slopes", alibi_slopes, "(heads,) or (batch, heads)", *slope_shapes)
    check_tensor("learnable_sink", learnable_sink, "(heads,)", (heads,))
    argument_checks.check_attn_mask(attn_mask, (batch, heads, queries, keys))
    if alibi_slopes is not None and alibi_slopes.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError("alibi_slopes get no gradient. Detach them, or pass the learned bias as attn_mask.")
    if strategy not in STRATEGIES:
        raise LayoutError(f"strategy must be one of {', '.join(STRATEGIES)}, not {strategy!r}.")
    extras = {"qv": qv, "attn_mask": attn_mask, "alibi_slopes": alibi_slopes, "learnable_sink": learnable_sink}
    tensors = {"q": q, "k": k, "v": v, **extras, **descales}
    argument_checks.check_mesh_and_device({**tensors, **masks}, tensors)
    dtype = argument_checks.compute_dtype([x for x in (q, k, v, qv) if x is not None])
    dim = q.shape[3] + (0 if qv is None else value_dim)
    scale = dim**-0.5 if softmax_scale is None else number(softmax_scale, "softmax_scale")
    cap, dropout = number(softcap or 0, "softcap", 0), number(dropout_p or 0, "dropout_p", 0, 1)
    device = q.device
    if takes_device_masks(backend, device) and not read_masks:
        mask, device_mask = masks_for(q, k, masks, alibi=alibi_slopes is not None, longest=longest_document)
    else:
        mask, device_mask = mask_for(batch, queries, keys, **masks), DeviceMask()
    _warn_of_a_shifted_diagonal(mask, masks, alibi_slopes is not None)
    learned = attn_mask is not None and attn_mask.requires_grad and torch.is_grad_enabled()
    used = {name: x is not None for name, x in extras.items()} | _mask_options_used(mask)
    used |= {"softcap": bool(cap), "dropout_p": bool(dropout), "return_lse": return_lse, "attn_mask gradient": learned}
    mesh = next((x.layout.mesh for x in tensors.values() if isinstance(x, DistTensor)), None)
    whole = WholeCall(batch, heads, mask) if flash_interface and mesh is None else None
    options = frozenset(name for name, on in used.items() if on)
    deterministic = bool(deterministic) or torch.are_deterministic_algorithms_enabled()
    request = Request(device, dtype, dim, value_dim, options, whole, deterministic)
    kernel = backend_for(backend, request)
    factors = [factor if factor is None else factor[:, None] for factor in descales.values()]
    q, k, v = (descaled(x, factor, dtype) for x, factor in zip((q, k, v), factors, strict=True))
    qv = None if qv is None else descaled(qv, factors[0], dtype)
    repeated = repeat_kv_like_q(k, q), repeat_kv_like_q(v, q)
    k, v = repeated if repeated[0].shape[2] == repeated[1].shape[2] else (k, v)
    bias = None if attn_mask is None else attn_mask[(None,) * (4 - attn_mask.ndim)]
    slopes = alibi_slopes
    if slopes is not None and slopes.ndim < 3:
        slopes = slopes.reshape(len(slopes) if slopes.ndim == 2 else 1, heads, 1)
    scores = bias, slopes, learnable_sink, scale, cap, dropout
    return AttentionCall(q, k, v, qv, mask, device_mask, *scores, strategy, kernel, request, mesh)


def descaled(x: Tensor, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Multiply x, of shape (..., heads, dim), by a factor of shape (..., KV heads), and cast it to `dtype`."""
    if factor is not None:
        by_head = factor.repeat_interleave(x.shape[-2] // factor.shape[-1], -1)
        scaled = x.to(accumulation_dtype(dtype)) * by_head.unsqueeze(-1)
        # The product may follow the factor's splits, but the result must be laid out like q.
        x = reshard_for("attention", scaled, x.layout.with_partials()) if isinstance(x, DistTensor) else scaled
    return x if x.dtype == dtype else x.to(dtype)


def _mask_options_used(mask: Mask) -> dict[str, bool]:
    return {
        "causal": mask.right == 0,
        "window_size": mask.left is not None or bool(mask.right),
        "sink_token_length": bool(mask.sinks),
        "attention_chunk": bool(mask.chunk),
        "cu_seqlens": bool(mask.query_edges or mask.key_edges),
        "query_padding_mask": bool(mask.kept_queries),
        "key_padding_mask": bool(mask.kept_keys),
        "key_leftpad": bool(mask.leftpad),
    }


def _warn_of_a_shifted_diagonal(mask: Mask, given: dict[str, Any], alibi: bool) -> None:
    positional = alibi or mask.chunk or (mask.left, mask.right) != (None, None)
    one_sided = mask.kept_keys and given.get("query_padding_mask") is None and not given.get("alignment")
    if positional and one_sided and mask.queries == mask.keys:
        warn_at_caller(
            "key_padding_mask without query_padding_mask aligns the last query with the last key that is kept. For "
            'self-attention, pass the mask as both, or alignment="top-left". alignment="bottom-right" silences this.',
        )
