"""`ring_attention`: checks its arguments, lays them out for a ring, and runs the loop on the pieces."""

from typing import Any

import torch
from torch import Tensor

from meshwright.attention.mask import Mask
from meshwright.attention.ring import Ring, attend
from meshwright.attention.schedule import schedule_for
from meshwright.placement.errors import LayoutError, UnsupportedError
from meshwright.placement.layout import Layout
from meshwright.placement.partition import WHOLE, Partition, partition_with
from meshwright.placement.region import span_of
from meshwright.placement.views import coarsened
from meshwright.reshard.world import communicator
from meshwright.tensor.convert import from_local
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.resharding import reshard_for

_NEUTRAL_OPTIONS: dict[str, tuple[Any, ...]] = {
    "dropout_p": (0,),
    "window_size": ((-1, -1), (None, None)),
    "softcap": (0,),
    "attention_chunk": (0,),
    "sink_token_length": (0,),
    **dict.fromkeys(["alibi_slopes", "cu_seqlens", "key_padding_mask", "attn_mask", "learnable_sink"], ()),
}
"""flash-attn's options that a ring does not apply, with the values, besides None, that turn them off."""


def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, softmax_scale: float | None = None, **options: Any
) -> Tensor:
    """Exact attention on (batch, seq, heads, dim) tensors whose sequence may be split; the result is laid out like q.

    k and v may have fewer heads than q. With unequal lengths, `causal` aligns the last query with the last key, and
    a query that sees no key gives 0. `softmax_scale` defaults to 1/sqrt(dim). Plain tensors run on one device.
    """
    for name, value in options.items():
        if name not in _NEUTRAL_OPTIONS:
            raise TypeError(f"ring_attention() got an unexpected keyword argument {name!r}")
        if isinstance(value, Tensor) or value not in (None, *_NEUTRAL_OPTIONS[name]):
            raise UnsupportedError(f"ring_attention does not support {name}; it runs causal and full attention.")
    q, k, v = checked(q, k, v)
    return attend_with_mask(q, k, v, Mask(bool(causal), k.shape[1] - q.shape[1]), softmax_scale)


def checked(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """The three inputs, in autocast's dtype if it is on, once their shapes and dtypes are known to fit."""
    if not all(isinstance(x, Tensor) and x.ndim == 4 for x in (q, k, v)):
        shapes = ", ".join(str(tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__) for x in (q, k, v))
        raise LayoutError(f"Attention takes q, k and v of 4 dims (batch, seq, heads, dim), not {shapes}.")
    shapes = f"As (batch, seq, heads, dim), q is {tuple(q.shape)}, k is {tuple(k.shape)} and v is {tuple(v.shape)}."
    if k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3] or not q.shape[3]:
        raise LayoutError(f"Attention needs one batch size, one dim for q and k, and k and v alike otherwise. {shapes}")
    if not k.shape[2] or q.shape[2] % k.shape[2]:
        raise LayoutError(f"The {q.shape[2]} query heads are not a multiple of the {k.shape[2]} KV heads. {shapes}")
    if len(meshes := {x.layout.mesh for x in (q, k, v) if isinstance(x, DistTensor)}) > 1:
        raise LayoutError(f"q, k and v must be on one mesh, not on {' and '.join(sorted(map(str, meshes)))}.")
    inputs, device = [q, k, v], q.device.type
    if torch.is_autocast_enabled(device):
        inputs = [x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(device)) for x in inputs]
    if len({x.dtype for x in inputs}) > 1 or not q.is_floating_point() or q.itemsize < 2:
        raise LayoutError(f"q, k and v need one float dtype of 16 bits or more, not {q.dtype}, {k.dtype}, {v.dtype}.")
    return inputs


def attend_with_mask(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None) -> Tensor:
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    if not any(isinstance(x, DistTensor) for x in (q, k, v)):
        queries, keys = span_of([range(q.shape[1])]), span_of([range(k.shape[1])])
        return attend(Ring((), schedule_for(mask, (queries,), (keys,), 0), scale), q, k, v)
    q_layout, kv_layout = ring_layouts(q, k, v)
    pieces = [
        reshard_for("attention", q, q_layout).to_local(),
        reshard_for("attention", k, kv_layout).to_local(),
        reshard_for("attention", v, kv_layout).to_local(),
    ]
    mesh, rank = q_layout.mesh, communicator().rank
    ranks: tuple[int, ...] = ()
    schedule = schedule_for(mask, ((),), ((),), 0)
    if rank in mesh:
        q_seq, kv_seq = q_layout.partitions(4)[1], kv_layout.partitions(4)[1]
        ranks = mesh.group(q_seq.axes, rank)
        queries_of = tuple(q_seq.span(q.shape[1], mesh, peer) for peer in ranks)
        keys_of = tuple(kv_seq.span(k.shape[1], mesh, peer) for peer in ranks)
        schedule = schedule_for(mask, queries_of, keys_of, ranks.index(rank))
    out = from_local(attend(Ring(ranks, schedule, scale), *pieces), q_layout, (*q.shape[:3], v.shape[3]))
    if not isinstance(q, DistTensor):
        return out
    like_q = q.layout.with_pending()
    return reshard_for("attention", out, like_q if v.shape[3] == q.shape[3] else like_q.with_partition(3))


def ring_layouts(q: Tensor, k: Tensor, v: Tensor) -> tuple[Layout, Layout]:
    """Layouts for q and for k and v, near their own, in which a ring can run.

    Both split the batch alike, heads by whole KV groups, and the sequence over the same axes.
    """
    mesh = next(x.layout.mesh for x in (q, k, v) if isinstance(x, DistTensor))
    q_parts, k_parts = (x.layout.partitions(4) if isinstance(x, DistTensor) else [WHOLE] * 4 for x in (q, k))
    batch, q_seq, q_heads, _ = q_parts if any(q_parts) else (k_parts[0], WHOLE, WHOLE, WHOLE)
    kv_seq = k_parts[1]
    if not q_seq and not {*batch.axes, *q_heads.axes} & {*kv_seq.axes}:
        # Keys that are split stay so. The queries go to meet them.
        q_seq = kv_seq if q.shape[1] == k.shape[1] else Partition.chunks(kv_seq.axes)
    if set(kv_seq.axes) != set(q_seq.axes):
        kv_seq = q_seq if q.shape[1] == k.shape[1] else Partition.chunks(q_seq.axes)
    group = q.shape[2] // k.shape[2]
    kv_heads = coarsened(q_heads, q.shape[2], group, mesh) if q_heads and group > 1 else q_heads
    if kv_heads is None:
        kv_heads = Partition.chunks(q_heads.axes)
        spans = [tuple(range(p.start * group, p.stop * group) for p in s) for s in kv_heads.spans(k.shape[2], mesh)]
        q_heads = partition_with(spans, kv_heads.axes, mesh)
    return Layout.of(mesh, [batch, q_seq, q_heads]), Layout.of(mesh, [batch, kv_seq, kv_heads])
