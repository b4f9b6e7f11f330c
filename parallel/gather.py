"""A unit's parameters between their two layouts: sharded at rest, and whole in use."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from meshwright.parallel.agreement import require_same
from meshwright.placement.errors import UnsupportedError
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.reshard.executor import execute
from meshwright.reshard.plan import Plan
from meshwright.reshard.planner import plan_for
from meshwright.reshard.window import Window
from meshwright.reshard.world import communicator
from meshwright.tensor import torch_private
from meshwright.tensor.dist_tensor import DistTensor, piece_of, wrap
from meshwright.tensor.spec import Spec, spec_for


class Gathered:
    """The whole parameters of one call of a unit.

    With `per_rank`, each rank runs its own batch on plain tensors, and gradients are averaged over the mesh.
    Otherwise they are replicated DistTensors, and a gradient's own layout says what is left to reduce.
    """

    def __init__(self, name: str, shards: Sequence[DistTensor], mesh: Mesh, per_rank: bool) -> None:
        self.name, self.shards, self.mesh, self.per_rank = name, shards, mesh, per_rank
        self.replicated = Layout.of(mesh)
        self._plans = [plan_for(x._spec.shape, x.layout, self.replicated, x._piece.dtype) for x in shards]

    @property
    def communicates(self) -> bool:
        return any(plan.rounds for plan in self._plans)

    @contextmanager
    def in_use(self) -> Iterator[Sequence[Tensor]]:
        """The whole parameters, for reading: a write to them would not reach the shards."""
        wholes = _Gather.apply(self, *self.shards)
        writes = list(map(_writes, wholes))
        yield wholes
        if writes != list(map(_writes, wholes)) or not all(map(_still_holds, wholes, self.shards)):
            raise UnsupportedError(f"{self.name} writes to a parameter in its forward, which its shards cannot keep.")

    def pieces(self) -> list[Tensor]:
        """The whole parameters as plain tensors, outside autograd."""
        return self._execute(self._plans, list(map(piece_of, self.shards)), f"gathering {self.name}")

    def wholes(self) -> list[Tensor]:
        if self.per_rank:
            return [whole.detach() for whole in self.pieces()]
        specs = [spec_for(plan.shape, None, self.replicated, False) for plan in self._plans]
        return list(map(wrap, self.pieces(), specs))

    def _execute(self, plans: Sequence[Plan], pieces: Sequence[Tensor], purpose: str) -> list[Tensor]:
        if self.per_rank:
            # Each rank's own data steers its control flow, and blocks of one size could be mixed up unnoticed.
            remedy = "All must run the same blocks in the same order, forward and backward."
            require_same(purpose, self.mesh, "what comes next", remedy)
        return execute(plans, pieces, purpose=purpose)

    def reduce(self, grads: dict[int, Tensor | None]) -> dict[int, Tensor]:
        """Each gradient in its parameter's layout; none for a parameter that no rank used."""
        used = {i: grad for i, grad in grads.items() if grad is not None}
        if any(grad.is_sparse for grad in used.values()):
            raise UnsupportedError(f"{self.name} has a sparse gradient, which cannot be sharded. Set sparse=False.")
        chosen = list(grads if self.per_rank else used)
        average = self.replicated.with_pending((axis, "avg") for axis in self.mesh.axes)
        plans, pieces = [], []
        for i in chosen:
            shard = self.shards[i]
            grad = used[i] if i in used else shard._piece.new_zeros(()).expand(shard._spec.shape)
            layout = grad.layout if isinstance(grad, DistTensor) else average if self.per_rank else self.replicated
            plans.append(plan_for(shard._spec.shape, layout, shard.layout, shard._piece.dtype))
            pieces.append(piece_of(grad))
        if self.per_rank:
            # Ranks may have used different parameters. Which ones rides along with the gradients.
            pieces.append(torch.tensor([i in used for i in chosen], device=pieces[0].device))
            anywhere = self.replicated.with_pending((axis, "max") for axis in self.mesh.axes)
            plans.append(plan_for((len(chosen),), anywhere, self.replicated, torch.bool))
        reduced = self._execute(plans, pieces, f"reducing the gradients of {self.name}")
        flags = reduced[-1].tolist() if len(used) < len(chosen) else [True] * len(chosen)
        return {
            # Autograd cannot see that a wrapper's piece is shared, and would accumulate into it.
            i: wrap(new.clone() if new is old else new, spec_for(plan.shape, None, plan.dst, False))
            for i, plan, old, new, flag in zip(chosen, plans, pieces, reduced, flags, strict=False)
            if flag
        }


def _writes(whole: Tensor) -> int:
    return whole._memory.writes if isinstance(whole, DistTensor) else torch_private.version(whole)


def _still_holds(whole: Tensor, shard: DistTensor) -> bool:
    """Nothing counts the writes to a plain tensor's `.data`, so compare this rank's part with its shard."""
    piece = shard._piece
    if isinstance(whole, DistTensor) or not piece.numel():
        return True
    part = _own_window(shard._spec, communicator().rank).get(whole.detach())
    return torch.equal(part, piece) or torch.allclose(part, piece, rtol=0, atol=0, equal_nan=True)


@lru_cache(maxsize=4096)
def _own_window(spec: Spec, rank: int) -> Window:
    """Where a rank's shard lies in the whole parameter."""
    whole, own = (layout.region(spec.shape, rank) or () for layout in (Layout.of(spec.layout.mesh), spec.layout))
    return Window(whole, own)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gathered: Gathered, *shards: DistTensor) -> tuple[Tensor, ...]:
        ctx.gathered = gathered
        ctx.set_materialize_grads(False)
        wholes = gathered.wholes()
        ctx.mark_non_differentiable(
            *(x for x, trains in zip(wholes, ctx.needs_input_grad[1:], strict=True) if not trains)
        )
        return tuple(wholes)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("Sharded parameters have no second derivative; call backward without create_graph.")
        reduced = ctx.gathered.reduce({i: grad for i, grad in enumerate(grads) if ctx.needs_input_grad[i + 1]})
        return None, *map(reduced.get, range(len(grads)))
