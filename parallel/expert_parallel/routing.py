"""Tokens on their way to the ranks that hold their experts, and back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from meshwright.base.errors import LayoutError, UnsupportedError
from meshwright.base.injection import injectable
from meshwright.base.integers import integer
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
from meshwright.tensor.redistribute import Options, reshard

_MOVE = Options(tag="routing tokens to experts")


@dataclass(frozen=True)
class _Way:
    """An uneven all-to-all of rows."""

    ranks: Sequence[int]
    sent: list[int]
    received: list[int]
    tag: str

    def reversed(self, tag: str) -> "_Way":
        return _Way(self.ranks, self.received, self.sent, tag)

    def run(self, rows: Tensor) -> Tensor:
        out, rank = rows.new_empty(sum(self.received), *rows.shape[1:]), communicator().rank
        sends = dict(zip(self.ranks, rows.split(self.sent), strict=True))
        receives = dict(zip(self.ranks, out.split(self.received), strict=True))
        home, own = receives.pop(rank), sends.pop(rank)
        wait = post(
            list(sends.items()),
            list(receives.items()),
            (self.tag, f"rows of {rows.shape[1]} {rows.dtype}"),
            Group.of(self.ranks, rows.device),
        )
        home.copy_(own)
        wait()
        return out


class _Exchange(torch.autograd.Function):
    """Backward reaches `ties` on every rank, also on one whose experts got no token and computed nothing."""

    @staticmethod
    def forward(ctx: Any, way: _Way, rows: Tensor, *ties: Tensor) -> Tensor:
        ctx.way, ctx.ties = way, len(ties)
        # Under a checkpoint, every rank must repeat the forward up to here, whatever else it has saved.
        ctx.save_for_backward(rows.new_empty(0))
        return way.run(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("Routed tokens have no second derivative; call backward without create_graph.")
        _ = ctx.saved_tensors
        return None, ctx.way.reversed(f"the gradients of {ctx.way.tag}").run(grad), *[None] * ctx.ties


@dataclass(eq=False)
class Routed:
    """What `dispatch_tokens` has brought to this rank."""

    tokens: Tensor
    """A plain (rows, width), sorted by expert."""
    experts: range
    """This rank's experts."""
    counts: list[int]
    """How many of the rows each of them has."""
    _home: Layout
    """Of a tensor whose first dim is the experts."""
    _total: int
    _way: _Way
    _orders: tuple[Tensor, Tensor]
    """How the rows were sorted before they left, and after they arrived."""
    _shape: tuple[int, ...]
    """Of the choices, as they were passed."""
    _layouts: tuple[Layout, Layout] | None
    """For DistTensors: that of the tokens that were passed, and the one in which each token is on one rank."""
    _ties: list[Tensor] = field(default_factory=list)

    def local(self, parameter: Tensor) -> Tensor:
        """This rank's part of a parameter whose first dim is the experts, as a plain tensor."""
        if not isinstance(parameter, Tensor) or parameter.shape[:1] != (self._total,):
            raise LayoutError(
                f"local takes a tensor with a row for each of {self._total} experts, not {_shape(parameter)}."
            )
        if self._layouts is None and not isinstance(parameter, DistTensor):
            piece = parameter[self.experts.start : self.experts.stop]
        else:
            home = self._home
            piece = reshard(parameter, home, _MOVE).to_local(
                home.with_partials((a, "sum") for a in home.replicated_axes)
            )
        self._ties.append(piece)
        return piece

    def combine(self, outputs: Tensor, weights: Tensor | None = None) -> Tensor:
        """Send the experts' outputs back. Each token gets the sum of its own, times `weights`, one for each choice."""
        if not isinstance(outputs, Tensor) or isinstance(outputs, DistTensor) or outputs.shape != self.tokens.shape:
            raise LayoutError(
                f"combine takes a plain tensor like the tokens, {_shape(self.tokens)}, not {_shape(outputs)}."
            )
        if weights is not None and _shape(weights) != self._shape:
            raise LayoutError(f"weights must have the shape of the choices, {self._shape}, not {_shape(weights)}.")
        before, after = self._orders
        # The leaf makes backward come here on all ranks, whether or not their own outputs need a gradient.
        ties = self.tokens, *self._ties, self.tokens.new_empty(0).requires_grad_(torch.is_grad_enabled())
        back = self._way.reversed("the outputs of experts")
        rows = _unsorted(_Exchange.apply(back, _unsorted(outputs.to(self.tokens.dtype), after), *ties), before)
        choices, width = self._shape[1] if len(self._shape) > 1 else 1, rows.shape[1]
        rows = rows.view(len(rows) // choices, choices, width)
        if weights is not None:
            own = reshard(weights, self._layouts[1], _MOVE).to_local() if self._layouts else weights
            rows = rows * own.reshape(*rows.shape[:2], 1)
        out = rows.sum(1).to(self.tokens.dtype)
        if self._layouts is None:
            return out
        return reshard(from_local(out, self._layouts[1], (self._shape[0], width)), self._layouts[0], _MOVE)


def dispatch_tokens(
    tokens: Tensor, choices: Tensor, num_experts: int, mesh: Mesh, axis: str | Sequence[str] = "ep"
) -> Routed:
    """Send each of `tokens`, (count, width), to its `choices` of experts, (count, k) or (count,). None is dropped.

    Experts are dealt over `axis` as `Shard` would deal them. Plain tokens are each rank's own. DistTensors are first
    divided among all ranks, and may be on another mesh of the same ranks. It is differentiable.
    """
    axes = [axis] if isinstance(axis, str) else list(axis)
    total, rank = integer(num_experts, "num_experts", 1), communicator().rank
    _check(tokens, choices, mesh, axes)
    shape, layouts = tuple(choices.shape), None
    if isinstance(tokens, DistTensor):
        given = Layout.of(tokens.layout.mesh, tokens.layout.partitions(2)[:1])
        spare = [name for name in given.replicated_axes if given.mesh.count([name]) > 1]
        layouts = given, Layout.of(given.mesh, [given.partitions(1)[0].refined(Partition.chunks(spare))])
        tokens, choices = (reshard(x, layouts[1], _MOVE).to_local() for x in (tokens, choices))
    ranks, dealt = mesh.group(axes, rank), Partition.chunks(axes)
    sizes, place, flat = list(map(length, dealt.spans(total, mesh))), ranks.index(rank), choices.flatten().long()
    counts = _shared_counts(flat, total, ranks)
    own = counts.split(sizes, 1)[place]
    way = _Way(
        ranks, [int(part.sum()) for part in counts[place].split(sizes)], own.sum(1).tolist(), "tokens for experts"
    )
    before = flat.argsort(stable=True)
    after = expert_of_each_row(own, tokens.device).argsort(stable=True)
    arrived = _Exchange.apply(way, tokens.index_select(0, before // (shape[1] if len(shape) > 1 else 1)))
    experts = range(sum(sizes[:place]), sum(sizes[: place + 1]))
    home = Layout.of(mesh, [dealt])
    return Routed(
        arrived.index_select(0, after), experts, own.sum(0).tolist(), home, total, way, (before, after), shape, layouts
    )


def expert_of_each_row(counts: Tensor, device: torch.device) -> Tensor:
    """For rows that are ordered by rank and then by expert. `counts` is (ranks, experts), and is on the host."""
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
    """(ranks, experts) on the host: how many tokens each rank has for each expert.

    This is the one place where routing makes the host wait for the device: the sizes of the messages depend on it.
    """
    counts = all_gather(count_choices(choices, total), ranks, ("counting tokens for experts", total))().cpu()
    if guilty := [rank for rank, count in zip(ranks, counts[:, total].tolist(), strict=True) if count]:
        raise LayoutError(f"Ranks {guilty} chose experts outside the {total} that there are.")
    return counts[:, :total]


def _unsorted(rows: Tensor, order: Tensor) -> Tensor:
    return rows.new_empty(rows.shape).index_copy_(0, order, rows)


def _shape(x: object) -> object:
    return tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
