"""A group's parameters on their way to their layout in use, and its gradients on their way back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from meshwright.base import torch_compat
from meshwright.parallel.fsdp.param import Group
from meshwright.placement.layout import Layout
from meshwright.reshard.executor import Execution
from meshwright.reshard.planner.search import plan_for
from meshwright.tensor.dist_tensor import DistTensor, piece_of, wrap
from meshwright.tensor.spec import spec_for

FUSE_BELOW = 16 * 2**20
"""All that a peer gets of a group is one message, except for pieces of this size, whose copies would cost memory."""


class Gathering:
    """It starts when it is made."""

    def __init__(self, group: Group) -> None:
        self.group, self._state = group, _state(group)
        plans, pieces = [], []
        for parameter in group.parameters:
            shard = parameter.at_rest()
            piece = piece_of(shard)
            pieces.append(piece.to(parameter.compute_dtype) if parameter.compute_dtype else piece)
            plans.append(plan_for(shard._spec.shape, shard._spec.layout, parameter.layout, pieces[-1].dtype))
        self.execution = Execution(plans, pieces, purpose=f"gathering {group.name}", fuse_below=FUSE_BELOW)
        self.execution.advance()

    @property
    def current(self) -> bool:
        """Whether the shards are as they were when it started."""
        return self._state == _state(self.group)


def _state(group: Group) -> list[tuple[int, ...]]:
    shards = (parameter.at_rest() for parameter in group.parameters)
    return [(id(x._piece), x._memory.writes, torch_compat.version(x._piece)) for x in shards]


class Reduction:
    """It starts when it is made, in the shards' dtype, and on an accelerator on a side stream.

    With `per_rank`, gradients are plain tensors, and are averaged over the mesh. Otherwise a gradient's own layout says
    what is left to reduce. `grads` has an entry for each parameter that trains, by its place in the group.
    """

    def __init__(self, group: Group, grads: Mapping[int, Tensor | None], per_rank: bool) -> None:
        self.group, self._grads = group, dict(grads)
        self._chosen = [i for i, grad in grads.items() if per_rank or grad is not None]
        self._device, self._results = group.parameters[0].at_rest()._piece.device, dict[int, Tensor]()
        self._plans, self._pieces = [], []
        with _aside(self._device):
            for i in self._chosen:
                shard, grad = group.parameters[i].at_rest(), grads[i]
                shape, whole, dtype = shard._spec.shape, Layout.of(shard.layout.mesh), shard._piece.dtype
                layout = grad.layout if isinstance(grad, DistTensor) else _terms(whole, "avg") if per_rank else whole
                self._plans.append(plan_for(shape, layout, shard.layout, dtype))
                self._pieces.append(
                    shard._piece.new_zeros(()).expand(shape) if grad is None else piece_of(grad).to(dtype)
                )
            if per_rank:
                # Ranks may have used different parameters. Which ones rides along with the gradients.
                flags = torch.tensor([grads[i] is not None for i in self._chosen])
                self._pieces.append(flags.to(self._device, non_blocking=True))
                self._plans.append(plan_for((len(flags),), _terms(whole, "max"), whole, torch.bool))
            purpose = f"reducing the gradients of {group.name}"
            self.execution = Execution(self._plans, self._pieces, purpose=purpose, fuse_below=FUSE_BELOW)
            self.execution.advance()

    def advance(self) -> None:
        """Start the next round of messages."""
        with _aside(self._device):
            self.execution.advance()

    def finish(self) -> None:
        with _aside(self._device):
            reduced = self.execution.finish()
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).wait_stream(_side_stream(self._device))
        used = [self._grads[i] is not None for i in self._chosen]
        used = used if all(used) else reduced[-1].tolist()
        for i, plan, old, new, flag in zip(self._chosen, self._plans, self._pieces, reduced, used, strict=False):
            if flag:
                # Autograd cannot see that a wrapper's piece is shared, and would accumulate into it.
                self._results[i] = wrap(new.clone() if new is old else new, spec_for(plan.shape, None, plan.dst, False))
        del self._grads, self._pieces, self.execution

    def take(self) -> dict[int, Tensor]:
        """After `finish`, each gradient in its parameter's layout; none for a parameter that no rank used."""
        results, self._results = self._results, {}
        return results


def _terms(whole: Layout, op: str) -> Layout:
    return whole.with_pending((axis, op) for axis in whole.mesh.axes)


@contextmanager
def _aside(device: torch.device) -> Iterator[None]:
    """Run on the side stream, after all that the main one has been given.

    That order also keeps the allocator safe. What the side stream reads is held until the main one has waited for it,
    and what it frees is reused only after the main one's work so far.
    """
    if device.type != "cuda":
        yield
        return
    _side_stream(device).wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(_side_stream(device)):
        yield


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
