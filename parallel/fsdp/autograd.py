"""The all-gather of a unit's parameters as two autograd functions, whose backwards reduce the gradients.

    shards -> _WaitForReduction -> an empty token -> _Unshard -> unsharded parameters

In backward, `_Unshard` starts the reduction, and `_WaitForReduction` hands its result to the shards. Other units'
backward runs between the two, which hides the communication.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from meshwright.base import torch_compat
from meshwright.base.errors import UnsupportedError
from meshwright.comm.world import communicator
from meshwright.parallel.fsdp.collectives import GradReduction
from meshwright.parallel.fsdp.param import ParamGroup, ShardedParam
from meshwright.parallel.fsdp.prefetch import Prefetcher
from meshwright.placement.layout import Layout
from meshwright.reshard.planner.local_slice import LocalSlice
from meshwright.reshard.slices import get_slice
from meshwright.tensor.dist_tensor import DistTensor, wrap, write_count
from meshwright.tensor.spec import Spec, spec_for


class UnshardedParams:
    """The gathered parameters of one call of a unit.

    They are plain tensors where each rank has its own batch, and otherwise DistTensors in their unsharded layouts.
    """

    def __init__(self, group: ParamGroup, prefetcher: Prefetcher) -> None:
        self.group, self.prefetcher = group, prefetcher
        self.shards = [parameter.shard() for parameter in group.parameters]
        self.trains = [i for i, shard in enumerate(self.shards) if shard.requires_grad]
        self.reduction: GradReduction | None = None

    @property
    def communicates(self) -> bool:
        pairs = zip(self.group.parameters, self.shards, strict=True)
        return any(parameter.unsharded_layout != shard._spec.layout for parameter, shard in pairs)

    @contextmanager
    def installed(self, *, thorough: bool) -> Iterator[Sequence[Tensor]]:
        """Gather the parameters into the model. A write to them raises, since it would not reach the shards."""
        unsharded = self._gather()
        writes = list(map(write_count, unsharded))
        try:
            for parameter, whole, shard in zip(self.group.parameters, unsharded, self.shards, strict=True):
                parameter.install(whole, shard)
            yield unsharded
        finally:
            for parameter, shard in zip(self.group.parameters, self.shards, strict=True):
                parameter.install(shard)
        kept = (_equals_shard(whole, shard, thorough) for whole, shard in zip(unsharded, self.shards, strict=True))
        with torch_compat.hidden_from_checkpoints():
            unchanged = writes == list(map(write_count, unsharded)) and all(kept)
        if not unchanged:
            raise UnsupportedError(
                f"{self.group.name} writes to a parameter in its forward, which its shards cannot keep."
            )

    def as_parameter(self, local: Tensor, shard: DistTensor, parameter: ShardedParam) -> Tensor:
        """Return what the module gets for a parameter whose all-gather gave `local`."""
        if self.prefetcher.own_batches:
            return local.detach()
        if local is shard._local and parameter.unsharded_layout == shard._spec.layout:
            return shard.detach()  # So autograd sees a write to the shard between forward and backward.
        return wrap(local, spec_for(shard._spec.shape, None, parameter.unsharded_layout, False))

    def _gather(self) -> Sequence[Tensor]:
        if not self.shards:
            return self.prefetcher.gather(self.group)
        token = _WaitForReduction.apply(self, *self.shards)
        if token.grad_fn and not torch_compat.in_backward():
            self.prefetcher.delay_wait(token.grad_fn)
        return _Unshard.apply(self, token)


def _equals_shard(whole: Tensor, shard: DistTensor, thorough: bool) -> bool:
    """Compare this rank's part of a gathered parameter with its shard, since no counter sees a write to `.data`.

    On an accelerator that makes the host wait, so there it is done only if `thorough`.
    """
    local = shard._local
    if isinstance(whole, DistTensor) or not local.numel() or not (thorough or local.is_cpu):
        return True
    part, local = get_slice(_own_slice(shard._spec, communicator().rank), whole.detach()), local.to(whole.dtype)
    return torch.equal(part, local) or torch.allclose(part, local, rtol=0, atol=0, equal_nan=True)


@lru_cache(maxsize=4096)
def _own_slice(spec: Spec, rank: int) -> LocalSlice:
    """Return where a rank's shard lies in the whole parameter."""
    whole, own = (layout.region(spec.shape, rank) or () for layout in (Layout.of(spec.layout.mesh), spec.layout))
    return LocalSlice(whole, own)


class _WaitForReduction(torch.autograd.Function):
    """Its backward waits for the reduction that `_Unshard` has started, and hands the shards their gradients."""

    @staticmethod
    def forward(ctx: Any, params: UnshardedParams, *shards: DistTensor) -> Tensor:
        ctx.params = params
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=shards[0]._local.device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Any, ...]:
        params = ctx.params
        reduction, params.reduction = params.reduction, None
        grads = params.prefetcher.finish(reduction) if reduction else {}
        return None, *map(grads.get, range(len(params.shards)))


class _Unshard(torch.autograd.Function):
    """Its forward all-gathers the parameters, and its backward starts the reduction of their gradients."""

    @staticmethod
    def forward(ctx: Any, params: UnshardedParams, token: Tensor) -> tuple[Tensor, ...]:
        ctx.params = params
        ctx.set_materialize_grads(False)
        local_tensors = params.prefetcher.gather(params.group)
        unsharded = list(map(params.as_parameter, local_tensors, params.shards, params.group.parameters))
        ctx.mark_non_differentiable(*(x for i, x in enumerate(unsharded) if i not in params.trains))
        return tuple(unsharded)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, None]:
        if torch.is_grad_enabled():
            raise UnsupportedError("Sharded parameters have no second derivative; call backward without create_graph.")
        params = ctx.params
        # `autograd.grad`, or a backward for some inputs only, wants its gradients now, and no others later.
        leaves = (node for node, _ in ctx.next_functions[0][0].next_functions if node)
        defer = params.prefetcher.deferred is not None and all(map(torch_compat.will_accumulate, leaves))
        own = {i: grads[i] for i in params.trains}
        params.reduction = params.prefetcher.reduce(params.group, own, defer=defer)
        return None, None
