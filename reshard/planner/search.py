"""Finds the cheapest steps between two layouts as a shortest path through the candidates of `candidates.py`.

Without a topology, it minimizes the bytes to the busiest rank, then total bytes, then rounds, then messages. Rounds
come before messages because a round's messages overlap, and an all-gather over two axes should not be split in two.

The usual candidates are the source and the target, with their free axes cutting each dim in turn. If the best path
misses the lower bound, the search is repeated over all chunked layouts, within `MOST_LAYOUTS` and `MOST_RANGES`. On
larger meshes it only adds reductions by one axis after another, which pay for tensors with fewer elements than ranks.

Where collectives are native, each regular step is marked with its collective and costed as a ring. An all-reduce is
then one step, and intra-node shards are of no use.

With a topology whose links between hosts are not the slower ones, the fastest plan wins. A 0-d tensor cannot be
sharded inside a host, so it is reduced one axis after another.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import combinations, pairwise, product
from math import prod

import networkx as nx
import torch

from meshwright.base import limits
from meshwright.base.errors import UnsupportedError
from meshwright.base.integers import integer
from meshwright.placement.layout import Layout, Shape
from meshwright.placement.relabel import relabelled
from meshwright.placement.topology import Topology, check_topology
from meshwright.reshard.planner.candidates import MOST_RANGES, Breadth, few_layouts, layers
from meshwright.reshard.planner.cost import least_elements
from meshwright.reshard.planner.memory import tiling_within
from meshwright.reshard.planner.plan import Plan
from meshwright.reshard.planner.reduce_dtypes import check_reduction
from meshwright.reshard.planner.shard_table import ShardTable, shard_table
from meshwright.reshard.planner.step import Step, StepCost, step_between, weight
from meshwright.reshard.planner.transfers import reduced

Steps = tuple[Step, ...]

_SMALL = 2**20
"""On a fast link, this many bytes to the busiest rank take about as long as starting a collective does."""


def check_options(topology: Topology | None, memory_limit: int | None) -> None:
    check_topology(topology)
    if memory_limit is not None:
        integer(memory_limit, "memory_limit, in bytes,", 0)


@lru_cache(maxsize=4096)
def plan_for(
    shape: Shape,
    src: Layout,
    dst: Layout,
    dtype: torch.dtype,
    topology: Topology | None = None,
    memory_limit: int | None = None,
    native: bool = False,
) -> Plan:
    """Do what `plan_reshard` does, for arguments whose types are known to be right.

    With `native`, regular steps are collectives. A memory limit rules those out, since it cuts a tensor unevenly.
    """
    if prod(size or 1 for size in shape) * dtype.itemsize * max(src.mesh.size, dst.mesh.size) >= 2**63:
        raise UnsupportedError(f"A tensor of shape {shape} is too large to plan: a rank's bytes must fit 63 bits.")
    if topology:
        limits.HOST_RANKS.check(min(topology.ranks_per_host, src.mesh.size), "The number of a mesh's ranks on one host")
    src, dst = src.bind(shape), dst.bind(shape)
    for axis, op in src.partials + dst.partials:
        check_reduction(dtype, axis, op)
    steps = () if src == dst else _Search(shape, src, dst, dtype, topology, native and memory_limit is None).best()
    tiling = None if memory_limit is None else tiling_within(memory_limit, steps, dtype)
    return Plan(shape, dtype, src, dst, steps, topology, memory_limit, native, tiling)


class _Search:
    def __init__(
        self, shape: Shape, src: Layout, dst: Layout, dtype: torch.dtype, topology: Topology | None, native: bool
    ) -> None:
        self.shape, self.dtype, self.itemsize = shape, dtype, dtype.itemsize
        self.topology, self.native = topology, native
        self.src, self.dst = shard_table(shape, src), shard_table(shape, dst)
        # A tensor can stay Partial across meshes if one layout can be expressed in the other's axes.
        self.ends = [(src, dst)]
        if src.mesh != dst.mesh:
            if src.partials and (start := relabelled(src, shape, dst.mesh)):
                self.ends.append((start, dst))
            if dst.partials and (goal := relabelled(dst, shape, src.mesh)):
                self.ends.append((src, goal))

    def best(self) -> Steps:
        src, dst = self.src.layout, self.dst.layout
        direct = self._step(self.src, self.dst)
        plain = not (reduced(src, dst) or reduced(dst, src) or self.topology)
        if direct and (plain or not direct.cost.rounds):
            return (direct,)
        # A back end finds its own way through the hosts. But replicas can still spare work by each reducing a part.
        replicas_can_share = self.src.copies > 1 and reduced(src, dst)
        if direct and direct.collective and direct.collective.kind == direct.kind and not replicas_can_share:
            return (direct,)
        # For a small tensor, one call is faster than two rounds that spare bytes, and those may be uneven.
        if direct and direct.collective and direct.cost.busiest <= _SMALL:
            return (direct,)
        return self._across_hosts(self.topology) if self.topology else self._by_bytes()

    def _by_bytes(self) -> Steps:
        """Search the usual candidates first, and others only if that falls short of the lower bound."""
        steps = self._shortest("staged" if self.native else "usual", lambda step: weight(*step.cost), self._least)
        cost = StepCost(*map(sum, zip(*(step.cost for step in steps), strict=True)))
        busiest, total = (elements * self.itemsize for elements in least_elements(self.src, self.dst))
        if (cost.busiest, cost.total) == (busiest, total) and not (cost.rounds > 1 and self.dst.layout.partials):
            return steps
        few = self.src.range_count + self.dst.range_count <= MOST_RANGES
        few = few and few_layouts(len(self.shape), self.src.layout, self.dst.layout)
        if few or cost.busiest > 2 * busiest:
            return self._shortest("all" if few else "staged", lambda step: weight(*step.cost), self._least)
        return steps

    def _across_hosts(self, topology: Topology) -> Steps:
        """Spare the slow links, unless the tensor is so small that the added rounds alone would take longer."""
        breadth: Breadth = "usual" if self.shape and not self.native else "staged"
        fastest = self._shortest(breadth, lambda step: weight(_ticks(step), step.inter_node_bytes, *step.cost))
        if topology.inter_bandwidth >= topology.intra_bandwidth:
            return fastest
        sparing = self._shortest(breadth, lambda step: weight(step.inter_node_bytes, _ticks(step), *step.cost))
        return fastest if sum(step.seconds for step in fastest) < sum(step.latency for step in sparing) else sparing

    def _shortest(
        self, breadth: Breadth, price: Callable[[Step], int], least: Callable[[ShardTable], int] = lambda _: 0
    ) -> Steps:
        numbers = {self.src: 0, self.dst: 1}
        graph: nx.DiGraph[int] = nx.DiGraph()
        for start, goal in self.ends:
            tables = layers(self.shape, start, goal, breadth, self.topology.ranks_per_host if self.topology else None)
            numbered = [[numbers.setdefault(table, len(numbers)) for table in layer] for layer in tables]
            edges = [(0, numbered[0][0]), (numbered[-1][0], 1)]
            edges += (edge for pair in combinations(numbered, 2) for edge in product(*pair))
            graph.add_edges_from((a, b) for a, b in edges if a != b)
        nodes = list(numbers)

        # A* asks only for the edges that leave the nodes that it settles, so the rest are never costed.
        def edge(a: int, b: int, _: object) -> int | None:
            step = self._step(nodes[a], nodes[b])
            return price(step) if step else None

        path = nx.astar_path(graph, 0, 1, lambda node, _: least(nodes[node]), edge)
        return tuple(step for a, b in pairwise(path) if (step := self._step(nodes[a], nodes[b])))

    def _step(self, src: ShardTable, dst: ShardTable) -> Step | None:
        return step_between(src, dst, self.dtype, self.topology, self.native)

    def _least(self, table: ShardTable) -> int:
        return weight(*StepCost(*(elements * self.itemsize for elements in least_elements(table, self.dst))))


def _ticks(step: Step) -> int:
    """Return a step's time as a whole number, so that equal times tie exactly."""
    return round(step.seconds * 1e15)
