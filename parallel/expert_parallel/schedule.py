"""Puts off the work of a loop over experts, so that all ranks run their experts at the same time.

Run as written, each turn of the loop would keep all ranks waiting for the one that holds its expert. So the turns are
only noted. `Schedule.run` then sends all their rows in one all-to-all, computes, and returns the outputs in another.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshwright.comm.world import communicator
from meshwright.parallel.expert_parallel.experts import expert_axes
from meshwright.parallel.expert_parallel.forms import held_experts
from meshwright.parallel.expert_parallel.grouped import grouped_product
from meshwright.parallel.expert_parallel.routing import Route, local_part
from meshwright.parallel.expert_parallel.selection import Hits, Selection
from meshwright.placement.layout import Layout, Shape
from meshwright.placement.mesh import Mesh
from meshwright.tensor.dist_tensor import DistTensor


class Expert(NamedTuple):
    number: int
    total: int


@dataclass(eq=False)
class RowNode:
    """A tensor of selected rows, which may not have been computed yet.

    Its rows are at home, on their tokens' ranks, or else on the ranks of one expert.
    """

    selection: Selection
    row_shape: Shape
    dtype: torch.dtype
    expert: Expert | None = None
    value: Tensor | None = None
    """This rank's rows. It stays None on the ranks that do not hold the expert."""
    is_ready: bool = False
    depth: int = 0
    """How many steps at the expert lead to it."""
    coordinate: tuple[Hits, int] | None = None
    """If it is a result of `nonzero`, these are the mask's hits and the dim that it indexes."""
    moved: "dict[Expert | None, RowNode] | None" = None
    """The same rows in other places."""

    def set(self, value: Tensor | None) -> "RowNode":
        self.value, self.is_ready = value, True
        return self

    @property
    def local(self) -> Tensor:
        assert self.value is not None
        return self.value


class RowStep(NamedTuple):
    """Computes a node from others. If it has no function, it multiplies by its expert's matrix among `matrices`."""

    result: RowNode
    inputs: Sequence[RowNode]
    function: Callable[..., Tensor] | None
    matrices: Tensor | None = None


class Schedule:
    """The work that has been put off in one call of a layer. All ranks note the same steps."""

    def __init__(self, expert_mesh: Mesh, token_mesh: Mesh, device: torch.device) -> None:
        self.mesh, self.device, rank = expert_mesh, device, communicator().rank
        self._ranks = expert_mesh.group(expert_axes(expert_mesh), rank)
        self._place, self._places = self._ranks.index(rank), [token_mesh.place(peer) for peer in self._ranks]
        self._sends: list[tuple[RowNode, RowNode]] = []
        self._at_experts: list[RowStep] = []
        self._returns: list[tuple[RowNode, RowNode]] = []
        self._at_home: list[RowStep] = []
        self._parameters: dict[tuple[int, Layout], tuple[Tensor, Tensor]] = {}
        self._anchors: list[Tensor] = []

    def own_experts(self, total: int) -> range:
        return held_experts(total, self.mesh)[self._place]

    def local(self, parameter: Tensor, layout: Layout) -> Tensor:
        """Return this rank's part of a tensor that steps read. It gets a gradient on all ranks, or on none."""
        if (key := (id(parameter), layout)) not in self._parameters:
            self._parameters[key] = parameter, local_part(parameter, layout)
            self._anchors.append(self._parameters[key][1])
        return self._parameters[key][1]

    def reads(self, x: DistTensor) -> bool:
        """Return whether `local` has given out a part of this tensor's memory."""
        return any(_is_alias(given, x) for given, _ in self._parameters.values())

    def forget(self, x: DistTensor) -> None:
        self._parameters = {key: pair for key, pair in self._parameters.items() if not _is_alias(pair[0], x)}

    def add(self, step: RowStep) -> RowNode:
        """Note a step, whose inputs are first brought to the place of its result. One at home may run at once."""
        result = step.result
        step = step._replace(inputs=[self.move(x, result.expert) for x in step.inputs])
        if result.expert:
            result.depth = 1 + max(x.depth for x in step.inputs)
            self._at_experts.append(step)
        elif all(x.is_ready for x in step.inputs):
            _compute(step)
        else:
            self._at_home.append(step)
        return result

    def move(self, node: RowNode, expert: Expert | None) -> RowNode:
        """Return a node's rows at an expert, or with None at home."""
        if node.expert == expert:
            return node
        node.moved = node.moved or {}
        if expert not in node.moved:
            source = self.move(node, None) if expert else node
            if expert and not source.is_ready:
                self.run()
            node.moved[expert] = RowNode(node.selection, node.row_shape, node.dtype, expert)
            (self._sends if expert else self._returns).append((source, node.moved[expert]))
        return node.moved[expert]

    def run(self) -> None:
        """Compute all nodes."""
        sends, at_experts, returns, at_home = self._sends, self._at_experts, self._returns, self._at_home
        self._sends, self._at_experts, self._returns, self._at_home = [], [], [], []
        for moves in _batches(sends):
            self._send(moves)
        at_experts.sort(key=lambda step: -step.result.depth)
        # Steps are dropped as they run, so that their inputs are freed.
        del sends
        while at_experts:
            depth, steps = at_experts[-1].result.depth, []
            while at_experts and at_experts[-1].result.depth == depth:
                steps.append(at_experts.pop())
            self._run_at_experts(steps)
        for moves in _batches(returns):
            self._send_back(moves)
        for step in at_home:
            _compute(step)

    def _holds(self, expert: Expert | None) -> bool:
        return expert is not None and expert.number in self.own_experts(expert.total)

    def _run_at_experts(self, steps: Sequence[RowStep]) -> None:
        products: dict[tuple[int, int], dict[int, RowStep]] = defaultdict(dict)
        for step in steps:
            expert = step.result.set(None).expert
            if expert and self._holds(expert):
                if step.function:
                    _compute(step)
                    continue
                number, turn = expert.number - self.own_experts(expert.total).start, 0
                # An expert may be called more than once, as for each of a token's choices.
                while number in products[id(step.matrices), turn]:
                    turn += 1
                products[id(step.matrices), turn][number] = step
        for group in products.values():
            first = next(iter(group.values()))
            assert first.matrices is not None
            none = first.inputs[0].local[:0].detach()
            rows = [group[i].inputs[0].local if i in group else none for i in range(len(first.matrices))]
            results = grouped_product(rows, first.matrices)
            for number, step in group.items():
                step.result.set(results[number])

    def _route(self, away: Sequence[RowNode]) -> Route:
        """Return the route of nodes that are sorted by their experts. To it, each node is an expert of its own."""
        experts = [node.expert for node in away if node.expert]
        sizes = [sum(x.number in own for x in experts) for own in held_experts(experts[0].total, self.mesh)]
        counts = np.stack([node.selection.counts[self._places] for node in away], 1)
        return Route(self._ranks, torch.from_numpy(counts), sizes, self.device)

    def _send(self, moves: Sequence[tuple[RowNode, RowNode]]) -> None:
        if len(self._ranks) == 1:
            for source, target in moves:
                target.set(source.value)
            return
        route = self._route([target.set(None) for _, target in moves])
        self._anchors.append(arrived := route.send(torch.cat([source.local for source, _ in moves])))
        for number, rows in zip(route.experts, arrived.split(route.counts) if route.counts else (), strict=True):
            moves[number][1].set(rows)

    def _send_back(self, moves: Sequence[tuple[RowNode, RowNode]]) -> None:
        if len(self._ranks) == 1:
            for source, target in moves:
                target.set(source.value)
            return
        first, route = moves[0][0], self._route([source for source, _ in moves])
        own = [moves[number][0].local for number in route.experts]
        outputs = torch.cat(own) if own else torch.empty(0, *first.row_shape, dtype=first.dtype, device=self.device)
        counts = [int(source.selection.counts[source.selection.place]) for source, _ in moves]
        rows = route.send_back(outputs, self._anchors)
        for (_, target), part in zip(moves, rows.split(counts), strict=True):
            target.set(part)


def _is_alias(x: Tensor, other: DistTensor) -> bool:
    return isinstance(x, DistTensor) and x._aliases is other._aliases


def _compute(step: RowStep) -> None:
    assert step.function
    step.result.set(step.function(*(x.local for x in step.inputs)))


def _batches(moves: Sequence[tuple[RowNode, RowNode]]) -> list[list[tuple[RowNode, RowNode]]]:
    """Group the moves that can share an all-to-all, and sort each group by expert."""

    def expert(move: tuple[RowNode, RowNode]) -> Expert:
        return next(node.expert for node in move if node.expert)

    batches: dict[Hashable, list[tuple[RowNode, RowNode]]] = defaultdict(list)
    for move in sorted(moves, key=expert):
        batches[move[0].row_shape, move[0].dtype, expert(move).total].append(move)
    return list(batches.values())
