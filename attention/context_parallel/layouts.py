"""The layouts of q, k and v in which a ring can run, including those that shard heads instead (Ulysses)."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from math import gcd
from typing import NamedTuple

from torch import Tensor

from meshwright.comm.world import communicator
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import WHOLE, Partition, even_parts, partition_with
from meshwright.placement.region import Span, length, select, span_of
from meshwright.placement.views import coarsened
from meshwright.tensor.convert import from_local
from meshwright.tensor.dispatch.call import splits
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.spans import indices


class AttentionSizes(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int

    @staticmethod
    def of(q: Tensor, k: Tensor) -> "AttentionSizes":
        (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
        return AttentionSizes(batch, queries, keys, heads, kv_heads)


class QKVLayouts(NamedTuple):
    """The layouts of q and of k and v for one call.

    Both shard the batch alike, the heads by whole KV groups, and the sequence over the same mesh axes.
    """

    q: Layout
    kv: Layout
    repeats: int = 1
    """Each KV head is first repeated this often, so that its group of query heads can be divided among ranks."""

    @property
    def axes(self) -> tuple[str, ...]:
        """Return the mesh axes that shard the sequence, and so form the ring."""
        return self.q.partitions(4)[1].axes

    @property
    def ring_size(self) -> int:
        return self.q.mesh.count(self.axes)

    def on_one_rank(self, sizes: AttentionSizes) -> bool:
        """Return whether one rank of each ring has all queries and keys, as it has one image of many."""
        if self.ring_size == 1:
            return True
        mesh, q_seq, kv_seq = self.q.mesh, self.q.partitions(4)[1], self.kv.partitions(4)[1]
        holders = q_seq.runs(sizes.queries, mesh).shards, kv_seq.runs(sizes.keys, mesh).shards
        return q_seq.axes == kv_seq.axes and len(holders[0]) == len(holders[1]) == 1 and holders[0][0] == holders[1][0]

    def sequences(self, sizes: AttentionSizes, rank: int) -> tuple[tuple[int, ...], tuple[Span, ...], tuple[Span, ...]]:
        """Return the ranks of the ring that `rank` is in, the queries of each, and the keys of each."""
        mesh = self.q.mesh
        ranks, q_seq, kv_seq = mesh.group(self.axes, rank), self.q.partitions(4)[1], self.kv.partitions(4)[1]
        queries = tuple(q_seq.span(sizes.queries, mesh, peer) for peer in ranks)
        return ranks, queries, tuple(kv_seq.span(sizes.keys, mesh, peer) for peer in ranks)


def nearest_layouts(q: Tensor, k: Tensor, mesh: Mesh) -> QKVLayouts:
    """Return the layouts that a ring can run in and that are closest to those that q and k have."""
    q_layout, k_layout = (x.layout if isinstance(x, DistTensor) else Layout.of(mesh) for x in (q, k))
    return _nearest_layouts(q_layout, k_layout, mesh, AttentionSizes.of(q, k))


@lru_cache(maxsize=64)
def _nearest_layouts(q: Layout, k: Layout, mesh: Mesh, sizes: AttentionSizes) -> QKVLayouts:
    q_parts, k_parts = q.partitions(4), k.partitions(4)
    batch, q_seq, q_heads, _ = q_parts if any(q_parts) else (k_parts[0], WHOLE, WHOLE, WHOLE)
    kv_seq = k_parts[1]
    if not q_seq and not {*batch.axes, *q_heads.axes} & {*kv_seq.axes}:
        # Keys that are split stay so. The queries go to meet them.
        q_seq = kv_seq if sizes.queries == sizes.keys else Partition.chunks(kv_seq.axes)
    if set(kv_seq.axes) != set(q_seq.axes):
        kv_seq = q_seq if sizes.queries == sizes.keys else Partition.chunks(q_seq.axes)
    heads, group = sizes.heads, sizes.heads // sizes.kv_heads
    kv_heads = coarsened(q_heads, heads, group, mesh) if q_heads and group != 1 and heads else q_heads
    if kv_heads is None or not heads:
        kv_heads = Partition.chunks(q_heads.axes)
        spans = [_scaled(span, group) for span in kv_heads.spans(sizes.kv_heads, mesh)]
        q_heads = _with_spans(spans, q_heads.axes, mesh)
    return QKVLayouts(Layout.of(mesh, [batch, q_seq, q_heads]), Layout.of(mesh, [batch, kv_seq, kv_heads]))


def repeat_kv_like_q(x: Tensor, q: Tensor) -> Tensor:
    """Repeat the heads of k or v and shard them like q's, if q is sharded inside KV groups and x has all its heads.

    That is tensor parallelism with fewer KV heads than ranks. Nothing is sent, and the gradient stays Partial.
    """
    if not (isinstance(q, DistTensor) and isinstance(x, DistTensor) and splits(q, 2) and q.numel()):
        return x
    mesh, heads, group = q.layout.mesh, q.layout.partitions(4)[2], q.shape[2] // x.shape[2]
    block = gcd(group, *(part.stop for span in heads.spans(q.shape[2], mesh) for part in span))
    if block < group and x.shape[2] < mesh.count(heads.axes) and {*heads.axes} <= {*x.layout.split_axes}:
        return x.repeat_interleave(group // block, 2)  # A fused QKV weight leaves each KV head on one rank.
    if block == group or x.layout.partials or x.layout.partitions(4)[2] or {*heads.axes} & {*x.layout.split_axes}:
        return x
    layout = x.layout.with_partition(2, coarsened(heads, q.shape[2], block, mesh) or WHOLE)
    shape, local = (
        (*x.shape[:2], q.shape[2] // block, x.shape[3]),
        x.to_local(x.layout.with_partials((axis, "sum") for axis in heads.axes)),
    )
    own = (layout.region(shape, communicator().rank) or ((),) * 4)[2]
    return from_local(local.index_select(2, indices(own, local.device) // (group // block)), layout, shape)


@lru_cache(maxsize=16)
def ulysses_options(start: QKVLayouts, sizes: AttentionSizes) -> list[tuple[tuple[str, ...], QKVLayouts]]:
    """List each way for inner axes of the ring to shard heads instead (Ulysses), as those axes and the layouts.

    An axis may be cut in two for it. Neighbours in the ring join their tokens, so nothing moves between the others.
    """
    found, axes = [], start.axes
    for i, axis in enumerate(axes):
        size = start.q.mesh.count([axis])
        for share in _divisors(size)[1:]:
            mesh, ring, inner = start.q.mesh, axes[:i], axes[i:]
            if share < size:
                name = f"{max(mesh.axes, key=len)}_heads"
                mesh = mesh.split(axis, {axis: size // share, name: share})
                ring, inner = axes[: i + 1], (name, *axes[i + 1 :])
            found += [(inner, option) for option in _head_splits(start, sizes, mesh, ring, inner)]
    return found


def _head_splits(
    start: QKVLayouts, sizes: AttentionSizes, mesh: Mesh, ring: tuple[str, ...], inner: tuple[str, ...]
) -> Iterator[QKVLayouts]:
    count, group, (batch, _, old_heads, _) = mesh.count(inner), sizes.heads // sizes.kv_heads, start.kv.partitions(4)
    q_seq, kv_seq = (
        _with_spans([union(spans[i : i + count]) for i in range(0, len(spans), count)], ring, mesh) if ring else WHOLE
        for spans in start.sequences(sizes, mesh.ranks[0])[1:]
    )
    for repeats in _divisors(group):
        held = [_scaled(span, repeats) for span in old_heads.spans(sizes.kv_heads, start.q.mesh)]
        kv_spans = [select(span, span_of([part])) for span in held for part in even_parts(length(span), count)]
        q_spans = [_scaled(span, group // repeats) for span in kv_spans]
        q_heads, kv_heads = (_with_spans(spans, old_heads.axes + inner, mesh) for spans in (q_spans, kv_spans))
        yield QKVLayouts(Layout.of(mesh, [batch, q_seq, q_heads]), Layout.of(mesh, [batch, kv_seq, kv_heads]), repeats)


def union(spans: tuple[Span, ...]) -> Span:
    """Return the union of spans, which may overlap."""
    parts, reached = [], 0
    for part in sorted(chain(*spans), key=lambda part: part.start):
        parts.append(range(max(part.start, reached), part.stop))
        reached = max(reached, part.stop)
    return span_of(parts)


def _with_spans(spans: list[Span], axes: tuple[str, ...], mesh: Mesh) -> Partition:
    return partition_with(spans, axes, mesh) if axes else WHOLE


def _scaled(span: Span, by: int) -> Span:
    return span_of(range(part.start * by, part.stop * by) for part in span)


def _divisors(number: int) -> list[int]:
    return [i for i in range(1, number + 1) if number % i == 0]
