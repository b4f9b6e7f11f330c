"""A unit's parameters between their two layouts: sharded at rest, and whole in use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.placement.errors import UnsupportedError
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.reshard.executor import execute
from meshwright.reshard.planner import plan_for
from meshwright.tensor import torch_private
from meshwright.tensor.dist_tensor import DistTensor, piece_of, wrap
from meshwright.tensor.spec import spec_for


class Gathered:
    """The whole parameters of one call of a unit, and the memory that they occupy.

    With `per_rank`, each rank runs its own batch on plain tensors, and gradients are averaged over the mesh.
    Otherwise they are replicated DistTensors, and a gradient's own layout says what is left to reduce.
    """

    def __init__(self, name: str, shards: Sequence[DistTensor], mesh: Mesh, per_rank: bool) -> None:
        self.name, self.shards, self.mesh, self.per_rank = name, shards, mesh, per_rank
        self.replicated = Layout.of(mesh)
        self._plans = [plan_for(x._spec.shape, x.layout, self.replicated, x._piece.dtype) for x in shards]
        self._versions = [x._memory.writes for x in shards]
        self._released: dict[int, Tensor] = {}

    def gather(self) -> tuple[Tensor, ...]:
        return _Gather.apply(self, *self.shards)

    def release(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Free the whole parameters' memory until backward reaches one of the unit's outputs."""
        nodes = {node for x in outputs for node in (x.grad_fn, torch_private.base_of(x).grad_fn) if node}
        if not nodes:
            return
        for i, (whole, plan) in enumerate(zip(map(piece_of, tensors), self._plans, strict=True)):
            if plan.communicates and not any(torch_private.shares_memory(whole, _memory_of(x)) for x in outputs):
                # `.data` has its own version counter, so autograd does not take the refill for a change.
                self._released[i] = whole.data
                torch_private.release(
                    whole.untyped_storage(),
                    f"A gathered parameter of {self.name} was used after its forward, or in a backward that did not "
                    "come through its outputs. Return whatever the block computes from its parameters.",
                )
        for node in nodes if self._released else ():
            node.register_prehook(self._refill)

    def _refill(self, _: Any) -> None:
        # From here on only autograd's saved tensors keep the memory, so it goes as backward is done with it.
        released, self._released = self._released, {}
        if any(self.shards[i]._memory.writes != self._versions[i] for i in released):
            raise RuntimeError(f"A parameter of {self.name} was modified in place between forward and backward.")
        for whole in released.values():
            torch_private.reclaim(whole.untyped_storage(), whole.nbytes)
        pieces = [piece_of(self.shards[i]) for i in released]
        execute([self._plans[i] for i in released], pieces, list(released.values()), f"gathering {self.name} again")

    def wholes(self) -> list[Tensor]:
        moved = execute(self._plans, list(map(piece_of, self.shards)), purpose=f"gathering {self.name}")
        if self.per_rank:
            return [whole.detach() for whole in moved]
        specs = [spec_for(plan.shape, None, self.replicated, False) for plan in self._plans]
        return list(map(wrap, moved, specs))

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
        reduced = execute(plans, pieces, purpose=f"reducing the gradients of {self.name}")
        flags = reduced[-1].tolist() if len(used) < len(chosen) else [True] * len(chosen)
        return {
            # Autograd cannot see that a wrapper's piece is shared, and would accumulate into it.
            i: wrap(new.clone() if new is old else new, spec_for(plan.shape, None, plan.dst, False))
            for i, plan, old, new, flag in zip(chosen, plans, pieces, reduced, flags, strict=False)
            if flag
        }


def _memory_of(x: Tensor) -> Tensor:
    return x._piece if isinstance(x, DistTensor) else x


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
