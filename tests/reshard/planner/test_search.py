"""The planner against a search of every layout, which counts elements in sets and shares no code with it."""

import heapq
from itertools import count, permutations, product

import torch
from hypothesis import given
from hypothesis import strategies as st

import meshwright as mw
from meshwright.strategies import layouts
from tests.layouts import Drawn

SMALL = [({"a": 2}, 3), ({"a": 5}, 3), ({"a": 2, "b": 2}, 3), ({"a": 3, "b": 2}, 3), ({"a": 2, "b": 4}, 2)]
SMALL += [({"a": 2, "b": 2, "c": 2}, 2), ({"a": 2, "b": 3, "c": 2}, 1)]


def every_layout(mesh, ndim, src, dst):
    """All that cut by chunks. A reduction that both ends have stays Partial; others of theirs may come and go."""
    texts = set()
    for order in permutations(mesh.axes):
        ops = [{src.partials.get(axis), dst.partials.get(axis)} for axis in order]
        for roles in product(*(op if len(op) == 1 and None not in op else {*op, None, *range(ndim)} for op in ops)):
            pairs = list(zip(order, roles, strict=True))
            dims = ", ".join("*".join(axis for axis, role in pairs if role == dim) or "_" for dim in range(ndim))
            partials = sorted(f"{role}({axis})" for axis, role in pairs if isinstance(role, str))
            texts.add(dims + " | " * bool(partials) + ", ".join(partials))
    return [Drawn(mw.Layout(mesh, text)) for text in sorted(texts)]


class Node:
    def __init__(self, drawn, shape):
        self.drawn, self.partials = drawn, set(drawn.partials.items())
        self.held = {rank: drawn.elements(shape, rank) for rank in drawn.ranks}


def edge(a, b):
    """(Elements to the busiest rank, elements in all, rounds), or None."""
    mesh = a.drawn.layout.mesh
    if b.partials <= a.partials:
        partial_values = mesh.count(axis for axis, _ in a.partials - b.partials)
        received = [partial_values * len(b.held[rank]) - len(a.held[rank] & b.held[rank]) for rank in mesh.ranks]
        return max(received), sum(received), int(any(received))
    if a.partials < b.partials:
        padded = [axis for axis, op in b.partials - a.partials if op != "avg"]
        if all(frozenset().union(*map(a.held.get, mesh.group(padded, rank))) == b.held[rank] for rank in mesh.ranks):
            return 0, 0, 0
    return None


def cheapest(shape, src, dst):
    start, goal = Node(src, shape), Node(dst, shape)
    nodes = [goal, *(Node(drawn, shape) for drawn in every_layout(src.layout.mesh, len(shape), src, dst))]
    queue, done, order = [((0, 0, 0), 0, start)], set(), count(1)
    while (entry := heapq.heappop(queue))[2] is not goal:
        cost, _, node = entry
        for other in nodes if node not in done else ():
            if other not in done and (step := edge(node, other)):
                heapq.heappush(queue, (tuple(map(sum, zip(cost, step, strict=True))), next(order), other))
        done.add(node)
    return entry[0]


@st.composite
def small_problems(draw):
    sizes, ndim = draw(st.sampled_from(SMALL))
    shape = tuple(draw(st.lists(st.sampled_from([4, 3, 1, 2, 5, 7, 12]), max_size=ndim)))
    mesh, ops = mw.Mesh(sizes), draw(st.sampled_from([["sum"], ["sum", "avg"], ["max"]]))
    chunked = layouts(mesh, shape, ops, splits=["chunk"])
    return shape, draw(chunked), draw(layouts(mesh, shape, splits=["chunk"]) | chunked)


@given(small_problems())
def test_the_plan_costs_what_the_best_of_all_paths_costs(problem):
    shape, src, dst = problem
    costs = [step.cost for step in mw.plan_reshard(shape, src, dst, torch.float8_e5m2).steps]
    found = tuple(sum(getattr(cost, part) for cost in costs) for part in ("busiest", "total", "rounds"))
    assert found == cheapest(shape, Drawn(src), Drawn(dst))
