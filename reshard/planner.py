"""The cheapest way between two layouts, by shortest path. It is pure, so all ranks find one plan without talking.

An exchange joins any two layouts at the lower bound on bytes, so stops on the way pay only around reductions:

    src  ->  where the reduction is applied  ->  where dst's own reductions become pending  ->  dst

Each layer holds several layouts, and a path may skip any of them.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations, pairwise, product

import networkx as nx
import torch

from meshwright.placement.errors import LayoutError, UnsupportedError
from meshwright.placement.layout import Layout, Shape, check_layout
from meshwright.placement.mesh import integer
from meshwright.placement.partition import Partition
from meshwright.reshard.plan import Plan
from meshwright.reshard.step import Step, step_between
from meshwright.reshard.transfer import reduced


def plan_reshard(
    shape: Sequence[int],
    src: Layout,
    dst: Layout,
    dtype: torch.dtype = torch.float32,
    topology: None = None,
    memory_limit: None = None,
) -> Plan:
    """The plan that sends the fewest bytes to the busiest rank, then the fewest in all, then the fewest messages.

    >>> from meshwright import Mesh
    >>> mesh = Mesh({"tp": 4})
    >>> print(plan_reshard((8, 8), Layout(mesh, "_, _ | sum(tp)"), Layout(mesh, "_, _")))
    (8, 8) float32 from "_, _ | sum(tp)" on Mesh({"tp": 4})
      1. reduce-scatter to "tp, _": 192 bytes to the busiest rank, 12 messages
      2. all-gather to "_, _": 192 bytes to the busiest rank, 12 messages
    """
    if topology is not None or memory_limit is not None:
        raise UnsupportedError("plan_reshard does not plan for a topology or a memory_limit; leave both as None.")
    check_layout(src, "src")
    check_layout(dst, "dst")
    if not isinstance(dtype, torch.dtype):
        raise LayoutError(f"dtype must be a torch.dtype, not {dtype!r}.")
    return plan_for(tuple(integer(size, "Each size of a shape", 0) for size in shape), src, dst, dtype)


@lru_cache(maxsize=8192)
def plan_for(shape: Shape, src: Layout, dst: Layout, dtype: torch.dtype) -> Plan:
    """`plan_reshard` for arguments whose types are known to be right."""
    src, dst = src.bind(shape), dst.bind(shape)
    for axis, op in src.pending + dst.pending:
        inexact = dtype.is_floating_point or dtype.is_complex
        if (op == "avg" and not inexact) or (op in ("max", "min") and dtype.is_complex):
            raise LayoutError(f"A {dtype} tensor cannot hold the pending reduction {op}({axis}).")
    return Plan(shape, dtype, src, dst, () if src == dst else _search(shape, src, dst))


def _search(shape: Shape, src: Layout, dst: Layout) -> tuple[Step, ...]:
    graph: nx.DiGraph[Layout] = nx.DiGraph()
    for earlier, later in combinations(_layers(len(shape), src, dst), 2):
        graph.add_edges_from((a, b) for a, b in product(earlier, later) if a != b)

    # Dijkstra asks only for the edges that leave the nodes that it settles, so the rest are never costed.
    def weight(a: Layout, b: Layout, _: object) -> int | None:
        step = step_between(shape, a, b)
        return step.cost.weight if step else None

    path = nx.dijkstra_path(graph, src, dst, weight=weight)
    return tuple(step for a, b in pairwise(path) if (step := step_between(shape, a, b)))


def _layers(ndim: int, src: Layout, dst: Layout) -> list[list[Layout]]:
    applied = reduced(src, dst)
    kept = [pair for pair in src.pending if pair not in applied]
    start, goal = src.with_pending(kept), dst.with_pending(kept)
    layers = [[src]]
    if applied:
        # Cut over the reduction's own axes, each element is reduced once per copy; over all free axes, just once.
        axes = [axis for axis, _ in applied]
        layers.append(
            [
                start,
                *_cuts(start, axes, ndim),
                *_cuts(start, start.replicated_axes, ndim),
                *_cuts(goal, goal.replicated_axes, ndim),
            ]
        )
    if goal != dst:
        sums = [axis for axis, op in dst.pending if op == "sum" and (axis, op) not in kept]
        layers.append([goal, *_cuts(goal, sums, ndim)])
    return [*layers, [dst]]


def _cuts(layout: Layout, axes: Sequence[str], ndim: int) -> Iterator[Layout]:
    """`layout` with its pieces cut further over `axes`, along each dim in turn."""
    for dim, partition in enumerate(layout.partitions(ndim)):
        yield layout.with_partition(dim, partition.refined(Partition.chunks(axes)))
