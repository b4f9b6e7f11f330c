"""Chooses between a ring, an all-to-all that shards heads instead (Ulysses), and hybrids of the two."""

from typing import NamedTuple

import numpy as np

from meshwright.attention.context_parallel.layouts import AttentionSizes, QKVLayouts, ulysses_options, union
from meshwright.attention.context_parallel.schedule import visible_keys
from meshwright.attention.masks.mask import Mask, per_mask
from meshwright.placement.cost_model import NOMINAL_RATES, attention_work, kernel_seconds, transfer_seconds
from meshwright.placement.region import length, span_of
from meshwright.placement.topology import Topology
from meshwright.tensor.spans import index_array

STRATEGIES = ("auto", "ring", "ulysses", "hybrid", "all-gather")


class HeadDims(NamedTuple):
    """The size of one token's data in one head, for estimating compute and communication."""

    q: int
    """It counts the elements of q, qv and the result."""
    kv: int
    itemsize: int


@per_mask
def choose_layouts(
    mask: Mask, strategy: str, start: QKVLayouts, sizes: AttentionSizes, dims: HeadDims, topology: Topology | None
) -> QKVLayouts:
    """Return the fastest layouts that a strategy allows. The choice depends on nothing that differs by rank."""
    mesh = start.q.mesh
    options: list[tuple[tuple[str, ...], QKVLayouts]] = [((), start)]
    if strategy not in ("ring", "all-gather") and all(sizes):
        options += ulysses_options(start, sizes)
    if strategy == "auto":
        options = [option for option in options if not option[0] or _stays_split(option[1], start, sizes)]
    elif strategy == "ulysses":
        options = [option for option in options if option[1].ring_size == 1] or options
    elif strategy == "hybrid":
        mixed = [option for option in options if 1 < option[1].ring_size < start.ring_size]
        on_two_axes = [option for option in mixed if option[1].q.mesh == mesh]
        options = on_two_axes or mixed or options
    if len(options) == 1:
        return options[0][1]
    links = topology or Topology(max(mesh.ranks) + 1)
    return min(options, key=lambda option: _seconds(mask, start, option[0], option[1], sizes, dims, links))[1]


def _stays_split(option: QKVLayouts, start: QKVLayouts, sizes: AttentionSizes) -> bool:
    """Return whether a rank would hold less than all the keys of its ring, and at most twice its even share."""
    most, before = _most_heads(option, sizes), _most_heads(start, sizes)
    return most < before * option.ring_size and most * start.ring_size <= 2 * before * option.ring_size


def _seconds(
    mask: Mask,
    start: QKVLayouts,
    inner: tuple[str, ...],
    option: QKVLayouts,
    sizes: AttentionSizes,
    dims: HeadDims,
    links: Topology,
) -> float:
    """Estimate both passes on the busiest rank. A ring's messages overlap compute; an all-to-all's do not."""
    mesh, count = option.q.mesh, option.q.mesh.count(inner)
    pairs, fetched, queries, keys = _busiest(mask, start, sizes, count)

    def transfer(axes: tuple[str, ...], nbytes: float, rounds: int) -> float:
        crosses = len({rank // links.ranks_per_host for rank in mesh.group(axes, mesh.ranks[0])}) > 1
        return transfer_seconds(links, 0 if crosses else nbytes, nbytes if crosses else 0, rounds)

    rows = max(map(length, start.q.partitions(4)[0].spans(sizes.batch, mesh)))
    kv_heads = _most_heads(option, sizes)
    heads = kv_heads * sizes.heads // sizes.kv_heads // option.repeats
    # Every dtype counts at the rate of 16 bits, in which attention nearly always runs.
    passes = (attention_work(pairs * rows / sizes.batch * heads, dims.q, 2, backward=b) for b in (False, True))
    compute = sum(kernel_seconds(work, NOMINAL_RATES) for work in passes)
    # Keys travel forward and backward, and their gradients return in float32.
    ring_bytes = rows * fetched * kv_heads * dims.kv * (2 * dims.itemsize + max(4, dims.itemsize))
    ring = transfer(option.axes, ring_bytes, 3 * (option.ring_size - 1) if fetched else 0)
    per_peer = heads * dims.q * queries + kv_heads * dims.kv * keys
    all_to_all = transfer(inner, 2 * rows * per_peer * dims.itemsize * (count - 1), 4) if inner else 0
    return max(compute, ring) + all_to_all


@per_mask
def _busiest(mask: Mask, start: QKVLayouts, sizes: AttentionSizes, count: int) -> tuple[int, int, int, int]:
    """Return four maxima. Two are over groups of `count` neighbours: visible pairs, and keys needed from other groups.

    The other two are over single ranks: queries, and keys.
    """
    _, queries, keys = start.sequences(sizes, start.q.mesh.ranks[0])
    pairs = fetched = 0
    for first in range(0, len(queries), count):
        visible = [visible_keys(mask, span_of([range(sizes.batch)]), span) for span in queries[first : first + count]]
        needed = union(tuple(found.keys for found in visible))
        edges = [(part.start, part.stop) for part in needed] or [(0, 0)]
        own = sum(int(np.diff(np.searchsorted(index_array(span), edges)).sum()) for span in keys[first : first + count])
        pairs, fetched = max(pairs, sum(found.pairs for found in visible)), max(fetched, length(needed) - own)
    return pairs, fetched, max(map(length, queries)), max(map(length, keys))


def _most_heads(option: QKVLayouts, sizes: AttentionSizes) -> int:
    return max(map(length, option.kv.partitions(4)[2].spans(sizes.kv_heads * option.repeats, option.kv.mesh)))
