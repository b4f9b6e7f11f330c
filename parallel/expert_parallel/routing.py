"""Sends tokens to the ranks that hold their experts, and the experts' outputs back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor

from meshwright.base.errors import LayoutError, UnsupportedError
from meshwright.base.injection import injectable
from meshwright.base.integers import integer
from meshwright.base.kept_results import keep
from meshwright.comm.collectives import all_gather
from meshwright.comm.communicator import Group
from meshwright.comm.host_copy import to_device
from meshwright.comm.p2p import post
from meshwright.comm.world import check_mesh, communicator
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Partition
from meshwright.placement.region import length
from meshwright.tensor.convert import from_local
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.redistribute import ReshardOptions, reshard

TO_EXPERTS = ReshardOptions(tag="tokens for experts")
FROM_EXPERTS = ReshardOptions(tag="the outputs of experts")
_MOVE = ReshardOptions(tag="routing tokens to experts")


@dataclass(frozen=True)
class _RowAllToAll:
    """An uneven all-to-all of rows."""

    ranks: Sequence[int]
    sent: list[int]
    received: list[int]
    tag: str

    def reversed(self, tag: str) -> "_RowAllToAll":
        return _RowAllToAll(self.ranks, self.received, self.sent, tag)

    def run(self, rows: Tensor) -> Tensor:
        out, rank = rows.new_empty(sum(self.received), *rows.shape[1:]), communicator().rank
        sends = dict(zip(self.ranks, rows.split(self.sent), strict=True))
        receives = dict(zip(self.ranks, out.split(self.received), strict=True))
        home, own = receives.pop(rank), sends.pop(rank)
        wait = post(
            list(sends.items()),
            list(receives.items()),
            (self.tag, f"rows of {prod(rows.shape[1:])} {rows.dtype}"),
            Group.of(self.ranks, rows.device),
        )
        home.copy_(own)
        wait()
        return out


class _SendRows(torch.autograd.Function):
    """A differentiable all-to-all.

    `anchors` are inputs only to autograd. Backward reaches them on every rank, even on one whose experts got no token.
    """

    @staticmethod
    def forward(ctx: Any, all_to_all: _RowAllToAll, rows: Tensor, *anchors: Tensor) -> Tensor:
        ctx.all_to_all, ctx.anchors = all_to_all, len(anchors)
        # Under a checkpoint, every rank must repeat the forward up to here, whatever else it has saved.
        ctx.save_for_backward(rows.new_empty(0))
        return keep((all_to_all.tag, rows.shape), lambda: [all_to_all.run(rows)])[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("Routed tokens have no second derivative; call backward without create_graph.")
        _ = ctx.saved_tensors
        return None, ctx.all_to_all.reversed(f"the gradients of {ctx.all_to_all.tag}").run(grad), *[None] * ctx.anchors


class Route:
    """The way of some rows to the ranks of their experts, and back. At both ends they are sorted by expert.

    `counts` says on the host how many rows each of the `ranks` has for each expert, and `sizes` how many of the experts
    each rank holds.
    """

    def __init__(self, ranks: Sequence[int], counts: Tensor, sizes: list[int], device: torch.device) -> None:
        place = ranks.index(communicator().rank)
        own, sent = counts.split(sizes, 1)[place], [int(part.sum()) for part in counts[place].split(sizes)]
        self.experts = range(sum(sizes[:place]), sum(sizes[: place + 1]))
        self.counts: list[int] = own.sum(0).tolist()
        """How many rows arrive for each of this rank's experts."""
        self._all_to_all = _RowAllToAll(ranks, sent, own.sum(1).tolist(), TO_EXPERTS.tag)
        self._order = expert_of_each_row(own, device).argsort(stable=True)

    def send(self, rows: Tensor) -> Tensor:
        return _SendRows.apply(self._all_to_all, rows).index_select(0, self._order)

    def send_back(self, outputs: Tensor, anchors: Sequence[Tensor]) -> Tensor:
        """Return the outputs for this rank's own rows. Backward reaches the `anchors` on every rank."""
        # The leaf makes backward come here on all ranks, whether or not their own outputs need a gradient.
        leaf = torch.empty(0, device=outputs.device, requires_grad=torch.is_grad_enabled())
        back = self._all_to_all.reversed(FROM_EXPERTS.tag)
        return _SendRows.apply(back, _unsorted(outputs, self._order), *anchors, leaf)


def local_part(parameter: Tensor, layout: Layout) -> Tensor:
    """Return this rank's part of a parameter in `layout`. Its replicas see other tokens, so their gradients add up."""
    return reshard(parameter, layout, _MOVE).to_local(layout.with_partials((a, "sum") for a in layout.replicated_axes))


def on_one_rank_each(tokens: Layout) -> Layout:
    """Split the first dim further, over the axes on which its tokens are replicated."""
    spare = [name for name in tokens.replicated_axes if tokens.mesh.count([name]) > 1]
    return Layout.of(tokens.mesh, [tokens.partitions(1)[0].refined(Partition.chunks(spare))])


@dataclass(eq=False)
class Routed:
    """The tokens that `dispatch_tokens` has brought to this rank. Run its experts on them, then call `combine`."""

    tokens: Tensor
    """A plain tensor of shape (rows, width), sorted by expert."""
    experts: range
    """This rank's experts."""
    counts: list[int]
    """How many of the rows each of them has."""
    _expert_layout: Layout
    """The layout of a tensor whose first dim is the experts."""
    _total: int
    _route: Route
    _order: Tensor
    """How the rows were sorted before they left."""
    _shape: tuple[int, ...]
    """The shape of the choices, as they were passed."""
    _layouts: tuple[Layout, Layout] | None
    """If the tokens were a DistTensor, these are its layout and the one in which each token is on one rank."""
    _anchors: list[Tensor] = field(default_factory=list)

    def local(self, parameter: Tensor) -> Tensor:
        """Return this rank's experts of a parameter, as a plain tensor through which gradients flow.

        Args:
            parameter: A tensor or DistTensor whose first dim is the experts.
        """
        if not isinstance(parameter, Tensor) or parameter.shape[:1] != (self._total,):
            raise LayoutError(
                f"local takes a tensor with a row for each of {self._total} experts, not {_shape(parameter)}."
            )
        if self._layouts is None and not isinstance(parameter, DistTensor):
            local = parameter[self.experts.start : self.experts.stop]
        else:
            local = local_part(parameter, self._expert_layout)
        self._anchors.append(local)
        return local

    def _whole(self, parameter: DistTensor) -> Tensor:
        """Do what `local` does for a parameter that all experts share."""
        self._anchors.append(local_part(parameter, Layout.of(parameter.layout.mesh)))
        return self._anchors[-1]

    def combine(self, outputs: Tensor, weights: Tensor | None = None) -> Tensor:
        """Send the experts' outputs back, and return for each token the weighted sum of its own.

        Args:
            outputs: A plain tensor of the shape of `tokens`, row for row.
            weights: A weight for each choice, in the shape of the choices. The default is 1.
        """
        if not isinstance(outputs, Tensor) or isinstance(outputs, DistTensor) or outputs.shape != self.tokens.shape:
            raise LayoutError(
                f"combine takes a plain tensor like the tokens, {_shape(self.tokens)}, not {_shape(outputs)}."
            )
        if weights is not None and _shape(weights) != self._shape:
            raise LayoutError(f"weights must have the shape of the choices, {self._shape}, not {_shape(weights)}.")
        rows = self._route.send_back(outputs.to(self.tokens.dtype), [self.tokens, *self._anchors])
        rows = _unsorted(rows, self._order)
        choices, width = self._shape[1] if len(self._shape) > 1 else 1, rows.shape[1]
        rows = rows.view(len(rows) // choices, choices, width)
        if weights is not None:
            own = reshard(weights, self._layouts[1], _MOVE).to_local() if self._layouts else weights
            rows = rows * own.reshape(*rows.shape[:2], 1)
        out = rows.sum(1).to(self.tokens.dtype)
        if self._layouts is None:
            return out
        return reshard(from_local(out, self._layouts[1], (self._shape[0], width)), self._layouts[0], FROM_EXPERTS)


def dispatch_tokens(
    tokens: Tensor, choices: Tensor, num_experts: int, mesh: Mesh, axis: str | Sequence[str] = "ep"
) -> Routed:
    """Send each token to the ranks that hold its chosen experts. No token is dropped, and it is differentiable.

    Args:
        tokens: A tensor of shape (count, width). A plain one holds this rank's own tokens. A DistTensor is first
            divided among all ranks, and may be on another mesh of the same ranks.
        choices: The experts that each token chose, as integers of shape (count, k) or (count,).
        num_experts: The number of experts on all ranks together.
        mesh: The mesh that the experts are on.
        axis: The axis or axes over which the experts are split, as `Shard` would split them.

    Example:
        >>> def program():
        ...     tokens, choices = torch.ones(3, 1), torch.tensor([0, 1, 1])
        ...     routed = mw.dispatch_tokens(tokens, choices, 2, mw.Mesh({"ep": 2}))
        ...     [scale] = routed.local(torch.tensor([10.0, 20.0]))  # Each rank has one expert.
        ...     return routed.counts, routed.combine(routed.tokens * scale).flatten().tolist()
        >>> mw.simulate(program, 2)
        [([2], [10.0, 20.0, 20.0]), ([4], [10.0, 20.0, 20.0])]
    """
    axes = [axis] if isinstance(axis, str) else list(axis)
    total, rank = integer(num_experts, "num_experts", 1), communicator().rank
    _check(tokens, choices, mesh, axes)
    shape, layouts = tuple(choices.shape), None
    if isinstance(tokens, DistTensor):
        given = Layout.of(tokens.layout.mesh, tokens.layout.partitions(2)[:1])
        layouts = given, on_one_rank_each(given)
        tokens, choices = (reshard(x, layouts[1], _MOVE).to_local() for x in (tokens, choices))
    ranks, partition = mesh.group(axes, rank), Partition.chunks(axes)
    sizes, flat = list(map(length, partition.spans(total, mesh))), choices.flatten().long()
    route, order = Route(ranks, _shared_counts(flat, total, ranks), sizes, tokens.device), flat.argsort(stable=True)
    arrived = route.send(tokens.index_select(0, order // (shape[1] if len(shape) > 1 else 1)))
    home = Layout.of(mesh, [partition])
    return Routed(arrived, route.experts, route.counts, home, total, route, order, shape, layouts)


def expert_of_each_row(counts: Tensor, device: torch.device) -> Tensor:
    """Number the experts of rows that are ordered by rank, then expert. `counts` is (ranks, experts), on the host."""
    experts = torch.arange(counts.shape[1], device=device).repeat(len(counts))
    return experts.repeat_interleave(to_device(counts.flatten(), device), output_size=int(counts.sum()))


def _check(tokens: Tensor, choices: Tensor, mesh: Mesh, axes: Sequence[str]) -> None:
    if not isinstance(mesh, Mesh):
        raise LayoutError(f"dispatch_tokens takes a Mesh, not {mesh!r}.")
    check_mesh(mesh)
    for axis in axes:
        mesh.check_axis(axis, "dispatch_tokens")
    tensors = isinstance(tokens, Tensor) and isinstance(choices, Tensor)
    if (
        not tensors
        or tokens.ndim != 2
        or choices.ndim not in (1, 2)
        or len(choices) != len(tokens)
        or 0 in choices.shape[1:]
    ):
        raise LayoutError(
            "dispatch_tokens takes tokens of (count, width), and choices of (count, k) or (count,), "
            f"not {_shape(tokens)} and {_shape(choices)}."
        )
    if choices.is_floating_point() or not tokens.is_floating_point():
        raise LayoutError(f"Tokens must be floats and choices integers, not {tokens.dtype} and {choices.dtype}.")
    if isinstance(tokens, DistTensor) and {*tokens.layout.mesh.ranks} != {*mesh.ranks}:
        raise LayoutError(f"The tokens are on {tokens.layout.mesh}, which has other ranks than the experts' {mesh}.")
    if isinstance(choices, DistTensor) and not isinstance(tokens, DistTensor):
        raise LayoutError("The choices are a DistTensor, so the tokens must be one too.")


@injectable
def count_choices(choices: Tensor, total: int) -> Tensor:
    """Count how often each of `total` experts is chosen. One more entry, the last, counts the choices out of range."""
    slots = choices.masked_fill((choices < 0) | (choices >= total), total)
    # `bincount` would make the host wait, to learn the size of its result.
    return slots.new_zeros(total + 1).index_add_(0, slots, torch.ones_like(slots))


def _shared_counts(choices: Tensor, total: int, ranks: Sequence[int]) -> Tensor:
    """Return how many tokens each rank has for each expert, as a tensor of shape (ranks, experts) on the host.

    This is the one place where routing makes the host wait for the device: the sizes of the messages depend on it.
    """
    tag = "counting tokens for experts", total
    [counts] = keep(tag, lambda: [all_gather(count_choices(choices, total), ranks, tag)().cpu()])
    if wrong := [rank for rank, count in zip(ranks, counts[:, total].tolist(), strict=True) if count]:
        raise LayoutError(f"Ranks {wrong} chose experts outside the {total} that there are.")
    return counts[:, :total]


def _unsorted(rows: Tensor, order: Tensor) -> Tensor:
    return rows.new_empty(rows.shape).index_copy_(0, order, rows)


def _shape(x: object) -> object:
    return tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
