"""Runs a checked call: it reshards the inputs, runs the ring on each rank's local shards, and joins the results."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.attention.argument_checks import compute_dtype
from meshwright.attention.attention_call import AttentionCall, call_for
from meshwright.attention.backends.block import BlockMask, Scores, accumulation_dtype, block_mask
from meshwright.attention.backends.dropout import Dropout
from meshwright.attention.backends.tile_tensors import shift_for
from meshwright.attention.context_parallel.layouts import AttentionSizes, QKVLayouts, nearest_layouts
from meshwright.attention.context_parallel.ring import LocalShards, Ring, attend
from meshwright.attention.context_parallel.schedule import RingSchedule, schedule_for
from meshwright.attention.context_parallel.strategy import HeadDims, choose_layouts
from meshwright.attention.masks.mask import Mask, per_mask
from meshwright.base.torch_compat import hidden_from_checkpoints
from meshwright.comm.host_copy import to_device
from meshwright.comm.world import communicator
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import WHOLE, Partition
from meshwright.placement.region import Region, Span, span_of
from meshwright.tensor.compile.opaque import is_recording, run_opaque
from meshwright.tensor.convert import from_local
from meshwright.tensor.dispatch.call import splits
from meshwright.tensor.dispatch.flops import Product, report_product
from meshwright.tensor.dist_tensor import DistTensor, operand_info
from meshwright.tensor.random import draw_key, next_key
from meshwright.tensor.redistribute import check_derivatives, reshard, reshard_all, reshard_for

_ALONE = Layout.of(Mesh({"alone": 1}))
_ONE_DEVICE = QKVLayouts(_ALONE, _ALONE)


def run(call: AttentionCall, *, with_lse: bool = False) -> tuple[Tensor, Tensor | None]:
    """Return the result, laid out like q, and the lse if it is asked for."""
    out, lse = run_ring(*prepare_on_one_device(call)) if call.mesh is None else _on_mesh(call, call.mesh, with_lse)
    return out, lse if with_lse else None


def attend_with(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """Carry out `ring_attention`.

    A compiled function runs all of it eagerly if it has masks or seeds, which may then change freely. Otherwise it does
    so only with the ring itself.
    """
    attend_all = partial(_attend_with, list(options))
    if is_recording() and (options.get("dropout_p") or any(isinstance(x, Tensor) for x in options.values())):
        return run_opaque(attend_all, q, k, v, *options.values())
    return attend_all(q, k, v, *options.values())


def _attend_with(names: Sequence[str], q: Tensor, k: Tensor, v: Tensor, *values: Any) -> Any:
    options = dict(zip(names, values, strict=True))
    out, lse = run(call_for(q, k, v, **options), with_lse=options.get("return_lse", False))
    return out if lse is None else (out, lse)


def fake_attention(q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, **options: Any) -> Any:
    """Return what a capture takes for the result of `ring_attention`. It depends on every input that trains."""
    tensors = [x for x in (q, k, v, *options.values()) if isinstance(x, Tensor) and x.requires_grad]
    dtype, depends = compute_dtype([q, k, v]), sum(x.sum() for x in tensors)
    out = (q.new_empty(*q.shape[:3], v.shape[3]) + depends).to(dtype)
    lse = (q.new_empty(q.shape[0], q.shape[2], q.shape[1]) + depends).to(accumulation_dtype(dtype))
    return (out, lse) if return_lse else out


class _LocalSchedule(NamedTuple):
    """The part of a rank's work that depends only on the mask and the layouts, and so can be cached."""

    ranks: tuple[int, ...]
    rows: Region
    """This is the rank's region of (batch, heads, queries)."""
    schedule: RingSchedule
    padded_queries: Tensor | None
    padded_keys: Tensor | None


def prepare_on_one_device(call: AttentionCall) -> tuple[Ring, LocalShards, Tensor | None]:
    """Return the arguments of `run_ring` for a call on plain tensors, which runs as a ring of one rank."""
    local = _local_schedule(call.mask, _ONE_DEVICE, AttentionSizes.of(call.q, call.k), 0, False, call.request.device)
    inputs = [call.q, call.k, call.v, call.qv, call.bias, call.slopes, call.sink]
    return _prepare(call, local, inputs, int(next_key(None)) if call.dropout else 0)


def _on_mesh(call: AttentionCall, mesh: Mesh, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    q, k, v, here = call.q, call.k, call.v, communicator()
    sizes = AttentionSizes.of(q, k)
    dims = HeadDims(q.shape[3] + v.shape[3] * (1 if call.qv is None else 2), k.shape[3] + v.shape[3], q.itemsize)
    start = nearest_layouts(q, k, mesh)
    # Ulysses would move a mask of queries x keys, or call on ranks that are busy with sequences of their own.
    stays = call.strategy == "auto" and (start.on_one_rank(sizes) or (call.bias is not None and splits(call.bias, 2)))
    chosen = choose_layouts(call.mask, "ring" if stays else call.strategy, start, sizes, dims, here.topology)
    report_attention(start.q, q, k, v)
    if start.ring_size > 1:
        options = f"scale {call.scale}, softcap {call.softcap}, dropout {call.dropout}, strategy {call.strategy}"
        operands = (operand_info(x) for x in (q, k, v) if isinstance(x, DistTensor))
        here.compare(mesh.ranks, ("attention", *operands, call.mask.fingerprint, options))
        for watcher in here.watchers:
            watcher.attends("ring" if chosen == start else "hybrid" if chosen.ring_size > 1 else "ulysses")
    given = {"q": q, "k": k, "v": v} | ({} if call.qv is None else {"qv": call.qv})
    moved = {name: in_layout(x, start.q if "q" in name else start.kv) for name, x in given.items()}
    if chosen != start:
        repeated: dict[str, Tensor] = dict(moved)
        if chosen.repeats > 1:
            repeated |= {name: moved[name].repeat_interleave(chosen.repeats, 2) for name in "kv"}
        moved = reshard_all(repeated, {name: chosen.q if "q" in name else chosen.kv for name in moved})
    batch, seq, heads, _ = chosen.q.partitions(4)
    inputs = [
        *(moved[name].to_local() if name in moved else None for name in ("q", "k", "v", "qv")),
        local_shard_like_q(call.bias, chosen.q, [batch, heads, seq]),
        local_shard_like_q(call.slopes, chosen.q, [batch, heads, seq]),
        local_shard_like_q(call.sink, chosen.q, [heads]),
    ]
    seed = draw_key(start.q, None) if call.dropout else 0
    local = _local_schedule(call.mask, chosen, sizes, here.rank, call.strategy == "all-gather", call.request.device)
    out, lse = run_ring(*_prepare(call, local, inputs, seed))
    result = from_local(out, chosen.q, (*q.shape[:3], v.shape[3]))
    result = result if chosen == start else reshard(result, start.q)
    if isinstance(q, DistTensor):
        like_q = q.layout.with_partials()
        result = in_layout(result, like_q if v.shape[3] == q.shape[3] else like_q.with_partition(3))
    if not with_lse:
        return result, None
    whole_lse = from_local(
        lse, Layout.of(chosen.q.mesh, [batch, heads, seq]), (sizes.batch, sizes.heads, sizes.queries)
    )
    batch, seq, heads, _ = result.layout.partitions(4)
    return result, reshard(whole_lse, Layout.of(mesh, [batch, heads, seq]))


def report_attention(layout: Layout, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Tell watchers of attention's two products, which are divided as the queries are in `layout`."""
    shape = tuple(q.shape)
    flops = 2 * prod(shape[:3]) * k.shape[1] * (shape[3] + v.shape[3])
    report_product(Product.of(flops, layout, shape, prod(shape[:2]))._replace(has_weights=False))


def in_layout(x: Tensor, layout: Layout) -> DistTensor:
    """Reshard on behalf of attention. Nearly always `x` is in the layout already, and no plan is looked up."""
    check_derivatives("attention", x)
    return x if isinstance(x, DistTensor) and x.layout == layout else reshard_for("attention", x, layout)


def local_shard_like_q(x: Tensor | None, q_layout: Layout, partitions: Sequence[Partition]) -> Tensor | None:
    """Return this rank's shard of a tensor whose leading dims have q's `partitions`, except where they broadcast."""
    if x is None:
        return None
    layout = Layout.of(q_layout.mesh, [WHOLE if size == 1 else p for p, size in zip(partitions, x.shape, strict=False)])
    # Ranks that share a shard each hold a partial value of its gradient.
    shared = [(axis, "sum") for axis in q_layout.split_axes if axis not in layout.split_axes]
    return in_layout(x, layout).to_local(layout.with_partials(shared))


@per_mask
def _local_schedule(
    mask: Mask, layouts: QKVLayouts, sizes: AttentionSizes, rank: int, at_once: bool, device: torch.device
) -> _LocalSchedule:
    if (region := layouts.q.region((sizes.batch, sizes.queries, sizes.heads), rank)) is None:
        return _LocalSchedule((), ((), (), ()), schedule_for(mask, (), ((),), ((),), 0), None, None)
    (batch, queries, heads), (ranks, all_queries, all_keys) = region, layouts.sequences(sizes, rank)
    schedule = schedule_for(mask, batch, all_queries, all_keys, ranks.index(rank), at_once=at_once)
    padding = mask.padded_queries(batch, queries), mask.padded_keys(batch, schedule.own.keys)
    # Autograd saves these, maybe in a later call than the one that made them.
    with torch.inference_mode(False), hidden_from_checkpoints():
        padded, padded_keys = (x if x is None else to_device(torch.tensor(x, device="cpu"), device) for x in padding)
    return _LocalSchedule(ranks, (batch, heads, queries), schedule, padded, padded_keys)


@per_mask
def _whole_rows(mask: Mask, batch: Span, queries: Span) -> BlockMask:
    return block_mask(mask, batch, queries, span_of([range(mask.keys)]))


def _prepare(
    call: AttentionCall, local: _LocalSchedule, inputs: Sequence[Tensor | None], seed: int
) -> tuple[Ring, LocalShards, Tensor | None]:
    """Return the arguments of `run_ring`: the ring, the shards with padding zeroed, and the mask of padded queries."""
    q, k, v, qv, bias, slopes, sink = inputs
    assert q is not None and k is not None and v is not None
    mask, scale, unread = call.mask, call.scale, call.device_mask.of_rows(local.rows[0])
    padded_queries = _either(local.padded_queries, unread.padded_queries(local.rows[2]))
    padded_keys = _either(local.padded_keys, unread.padded_keys(local.schedule.own.keys))
    q = _zeroed(q if qv is None else torch.cat([q, qv], 3), padded_queries)
    if scale <= 0:
        # Fused kernels scale after they mask, which would turn -inf into NaN or +inf.
        q, scale = -q if scale else q * 0, -scale or 1.0
    wide = accumulation_dtype(q.dtype)
    slopes = None if slopes is None else slopes.detach().to(wide)
    runs = None if unread.documents is None else unread.documents.runs
    scores = Scores(scale, call.softcap, slopes, kept_keys=unread.kept_keys, runs=runs)
    if bias is not None:
        bias = bias.expand(*bias.shape[:3], mask.keys) if bias.shape[3] == 1 else bias
        if bias.is_floating_point() and q.numel() and not q.is_meta:
            every_key = _whole_rows(mask, local.rows[0], local.rows[2])
            with hidden_from_checkpoints():
                least = None if sink is None else sink.detach()
                scores = replace(scores, shift=shift_for(every_key, scores, bias.detach(), least, len(q), wide))
    if call.dropout:
        dropout = Dropout.of(call.dropout, seed, local.rows, (len(call.q), call.q.shape[2], mask.queries), q.device)
        scores = replace(scores, dropout=dropout)
    shards = LocalShards(q, _zeroed(k, padded_keys), _zeroed(v, padded_keys), bias, sink)
    return Ring(local.ranks, local.schedule, scores, call.backend), shards, padded_queries


def run_ring(ring: Ring, shards: LocalShards, padded: Tensor | None) -> tuple[Tensor, Tensor]:
    """Run the ring, and return the local result and lse, in which padded queries count as seeing no key."""
    out, lse = attend(ring, shards)
    if padded is not None:
        # The kernels do compute the rows of padding that the host has not read.
        lse = torch.where(padded[:, None], -torch.inf if shards.sink is None else shards.sink.to(lse)[:, None], lse)
    return _zeroed(out, padded), lse


def _either(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first | second


def _zeroed(x: Tensor, padded: Tensor | None) -> Tensor:
    """Set the padded tokens to 0. They may hold NaN, which a weight of 0 would not keep out."""
    return x if padded is None else torch.where(padded[..., None, None], 0, x)
