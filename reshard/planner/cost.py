"""Counts how much each rank receives in a step, without listing the transfers, of which there may be n squared."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from meshwright.placement.dim_cut import DimCut, indices, ranks_of
from meshwright.placement.mesh import Mesh
from meshwright.placement.region import volume
from meshwright.placement.runs import Numbers, SharedIndices, shared_indices, summed
from meshwright.reshard.planner.shard_table import ShardTable, grouped
from meshwright.reshard.planner.transfers import reduced, supplying_copies, transfers_between


class ReceiveCounts(NamedTuple):
    """Holds what a step brings to each rank of the destination mesh."""

    elements: Numbers
    inter_node: Numbers
    """These are the elements that come from other hosts."""
    messages: Numbers


def receive_counts(src: ShardTable, dst: ShardTable, ranks_per_host: int | None) -> ReceiveCounts:
    """Count what each rank receives in the point-to-point step from `src` to `dst`. Hosts make that much slower."""
    own = kept(src, dst)
    nothing = np.zeros_like(own)
    if dst.reduces_in_node:
        host_peers = dst.node_groups.members - 1
        return ReceiveCounts(host_peers * own, nothing, host_peers * (own > 0))
    if src.intra_node and not src.node_groups.regular:
        return _listed(src, dst, src.intra_node.ranks_per_host)
    operands = src.mesh.count(axis for axis, _ in reduced(src.layout, dst.layout))
    if src.reduces_in_node:
        operands //= max(src.node_groups.sizes)
    elements = operands * dst.volumes - own
    messages = prod(map(_touched, src.cuts, dst.cuts), start=nothing + operands) - (own > 0)
    if ranks_per_host is None or (src.intra_node and not src.reduces_in_node) or not elements.any():
        return ReceiveCounts(elements, nothing, messages)
    return ReceiveCounts(elements, operands * dst.volumes - _on_host(src, dst, ranks_per_host), messages)


@lru_cache(maxsize=8)
def kept(src: ShardTable, dst: ShardTable) -> Numbers:
    """Count, for each rank of `dst`, the elements of its region that it has in `src` already."""
    return _common(src, dst, 1)[:, 0]


def same_regions(src: ShardTable, dst: ShardTable) -> bool:
    if not same_ranks(src.mesh, dst.mesh):
        return False
    order = places(src.mesh, dst.mesh)
    return all(
        np.array_equal(_shared(a, b, 1)[:, 0], b.lengths) and np.array_equal(a.lengths[order], b.lengths)
        for a, b in zip(src.cuts, dst.cuts, strict=True)
    )


def same_spans(src: DimCut, dst: DimCut) -> bool:
    """Return whether two cuts have the same spans, whichever ranks hold them."""
    pairs = _pairs(src, dst)
    equal = (pairs.counts == src.span_lengths[pairs.first]) & (pairs.counts == dst.span_lengths[pairs.second])
    for cut, matched, other in ((src, pairs.first[equal], dst), (dst, pairs.second[equal], src)):
        in_other = (cut.span_lengths == 0) & other.has_empty
        in_other[matched] = True
        if not in_other[cut.index].all():
            return False
    return True


@lru_cache(maxsize=256)
def same_ranks(first: Mesh, second: Mesh) -> bool:
    return first is second or set(first.ranks) == set(second.ranks)


def places(src: Mesh, dst: Mesh) -> Numbers:
    """Return, for each rank of `dst`, its place in `src`, or -1."""
    return _host_peers(src, dst, 1)[:, 0]


def least_elements(src: ShardTable, dst: ShardTable) -> tuple[int, int]:
    """Return lower bounds on the elements that the busiest rank receives, and on those that all ranks receive.

    An element with t partial values and c copies takes t - 1 messages to be complete anywhere, and c - 1 more to be
    complete everywhere. It takes one more if none of the ranks that want it has a partial value. At best, all ranks
    share that work evenly.
    """
    own, applied = kept(src, dst), reduced(src.layout, dst.layout)
    deferred = [axis for axis, _ in reduced(dst.layout, src.layout)]
    operands, spread = src.mesh.count(axis for axis, _ in applied), dst.mesh.count(deferred)
    elements = prod(src.shape) * src.partial_count // operands
    if spread > 1:
        # Only one rank of a group has to end with an element, and each can keep a partial value.
        lacking = grouped(dst.mesh, deferred, dst.volumes)[:, 0] - grouped(dst.mesh, deferred, own).sum(1)
        busiest, total = -(-int(lacking.max()) // spread), elements * max(operands - spread, 0)
    elif operands == 1:
        return int((dst.volumes - own).max()), total_of(dst.volumes - own)
    else:
        busiest, total = (
            int(dst.volumes.max()),
            elements * (operands + dst.copies - 2) + max(elements - total_of(own), 0),
        )
    ranks = src.mesh.size + int((places(src.mesh, dst.mesh) < 0).sum())
    return max(busiest, -(-total // ranks)), total


def total_of(numbers: Numbers) -> int:
    """Sum numbers that are not negative. Python's integers take over where numpy's might overflow."""
    return (
        int(numbers.sum())
        if len(numbers) > 256 and int(numbers.max()) * len(numbers) < 2**63
        else sum(numbers.tolist())
    )


def _on_host(src: ShardTable, dst: ShardTable, ranks_per_host: int) -> Numbers:
    """Count the elements that each rank gets from its own host, itself included. This mirrors `Transfers`."""
    mesh, layout = src.mesh, src.layout
    host_peers, reduced_axes = (
        _host_peers(mesh, dst.mesh, ranks_per_host),
        [axis for axis, _ in reduced(layout, dst.layout)],
    )
    if mesh.count(reduced_axes) > 1:
        across = tuple(axis for axis in mesh.axes if axis not in (*layout.split_axes, *reduced_axes))
        supplies = (
            indices(mesh, across)[host_peers] == supplying_copies(mesh, across, dst.mesh, ranks_per_host)[:, None]
        )
    else:
        # Any holder will do if it has the right partial value, but each shard counts once.
        partials = tuple(axis for axis, _ in dst.layout.partials)
        content = indices(mesh, (*layout.split_axes, *partials))
        hosts = ranks_of(mesh) // ranks_per_host
        first = np.zeros(mesh.size, np.bool_)
        first[np.unique(hosts * mesh.size + content, return_index=True)[1]] = True
        supplies = first[host_peers] & (indices(mesh, partials)[host_peers] == indices(dst.mesh, partials)[:, None])
    return (_common(src, dst, ranks_per_host) * supplies).sum(1)


def _listed(src: ShardTable, dst: ShardTable, ranks_per_host: int) -> ReceiveCounts:
    """Count by listing the transfers, since there is no formula where hosts cut groups unevenly."""
    transfers, counts = transfers_between(src, dst, ranks_per_host), np.zeros((3, dst.mesh.size), np.int64)
    for place, rank in enumerate(dst.mesh.ranks):
        for region, sources in transfers.incoming(rank):
            remote = sum(source // ranks_per_host != rank // ranks_per_host for source in sources)
            others, size = len(sources) - (rank in sources), volume(region)
            counts[:, place] += (others * size, remote * size, others)
    return ReceiveCounts(*counts)


def _common(src: ShardTable, dst: ShardTable, ranks_per_host: int) -> Numbers:
    """Return a row for each rank of `dst`, with how many of its elements each rank of its host has in `src`."""
    common = (_host_peers(src.mesh, dst.mesh, ranks_per_host) >= 0).astype(np.int64)
    for old, new in zip(src.cuts, dst.cuts, strict=True):
        common *= _shared(old, new, ranks_per_host)
    return common


@lru_cache(maxsize=256)
def _host_peers(src: Mesh, dst: Mesh, ranks_per_host: int) -> Numbers:
    """Return a row for each rank of `dst`, with the places in `src` of the ranks of its host, padded with -1."""
    hosts, wanted = ranks_of(src) // ranks_per_host, ranks_of(dst) // ranks_per_host
    sizes = np.bincount(hosts, minlength=wanted.max() + 1)
    columns = np.arange(sizes.max())
    positions = np.minimum((sizes.cumsum() - sizes)[wanted, None] + columns, src.size - 1)
    return np.where(columns < sizes[wanted, None], hosts.argsort(kind="stable")[positions], -1)


@lru_cache(maxsize=2048)
def _pairs(src: DimCut, dst: DimCut) -> SharedIndices:
    """Return the pairs of spans that share indices."""
    found = [(i, j, shared_indices(a, b)) for i, a in src.divisions for j, b in dst.divisions]
    if len(found) == 1:
        return found[0][2]
    columns = np.concatenate([(i + x.first, j + x.second, x.counts) for i, j, x in found], axis=1)
    return SharedIndices(*columns[:, np.lexsort(columns[1::-1])])


def _shared(src: DimCut, dst: DimCut, ranks_per_host: int) -> Numbers:
    """Do what `_common` does, along one dim. Few of the results are kept where they are large."""
    return (_few_shared if dst.mesh.size * ranks_per_host > 8192 else _many_shared)(src, dst, ranks_per_host)


def _count_shared(src: DimCut, dst: DimCut, ranks_per_host: int) -> Numbers:
    host_peers = _host_peers(src.mesh, dst.mesh, ranks_per_host)
    if src.count == 1 or not dst.span_lengths.any():
        return np.broadcast_to(dst.lengths[:, None], host_peers.shape)
    pairs, wanted = _pairs(src, dst), src.index[host_peers] * dst.count + dst.index[:, None]
    keys = pairs.first * dst.count + pairs.second
    if src.count * dst.count <= wanted.size:
        return summed(keys, pairs.counts, src.count * dst.count)[wanted]
    found = keys[:-1].searchsorted(wanted)
    return pairs.counts[found] * (keys[found] == wanted)


_many_shared, _few_shared = lru_cache(maxsize=2048)(_count_shared), lru_cache(maxsize=32)(_count_shared)


def _touched(src: DimCut, dst: DimCut) -> Numbers:
    """Count, for each rank of `dst`, the source spans that its own span overlaps."""
    return np.bincount(_pairs(src, dst).second, minlength=dst.count)[dst.index]
