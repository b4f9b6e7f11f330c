"""The parameters of one call of a unit, as autograd sees them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from meshwright.base import torch_compat
from meshwright.base.errors import UnsupportedError
from meshwright.comm.world import communicator
from meshwright.parallel.fsdp.collectives import Reduction
from meshwright.parallel.fsdp.param import ParamGroup, Sharded
from meshwright.parallel.fsdp.prefetch import Prefetcher
from meshwright.placement.layout import Layout
from meshwright.reshard.planner.local_slice import LocalSlice
from meshwright.reshard.slices import get_slice
from meshwright.tensor.dist_tensor import DistTensor, wrap
from meshwright.tensor.spec import Spec, spec_for


class Gathered:
    """Plain tensors where each rank runs its own batch, and otherwise DistTensors in their layouts in use."""

    def __init__(self, group: ParamGroup, prefetcher: Prefetcher) -> None:
        self.group, self.prefetcher = group, prefetcher
        self.shards = [parameter.at_rest() for parameter in group.parameters]
        self.trains = [i for i, shard in enumerate(self.shards) if shard.requires_grad]
        self.reduction: Reduction | None = None

    @property
    def communicates(self) -> bool:
        pairs = zip(self.group.parameters, self.shards, strict=True)
        return any(parameter.layout != shard._spec.layout for parameter, shard in pairs)

    @contextmanager
    def installed(self, *, thorough: bool) -> Iterator[Sequence[Tensor]]:
        """Put the parameters in the model, for reading: a write to them would not reach the shards."""
        wholes = self._wholes()
        writes = list(map(_writes, wholes))
        try:
            for parameter, whole, shard in zip(self.group.parameters, wholes, self.shards, strict=True):
                parameter.install(whole, shard)
            yield wholes
        finally:
            for parameter, shard in zip(self.group.parameters, self.shards, strict=True):
                parameter.install(shard)
        kept = (_still_holds(whole, shard, thorough) for whole, shard in zip(wholes, self.shards, strict=True))
        with torch_compat.hidden_from_checkpoints():
            unchanged = writes == list(map(_writes, wholes)) and all(kept)
        if not unchanged:
            raise UnsupportedError(
                f"{self.group.name} writes to a parameter in its forward, which its shards cannot keep."
            )

    def whole(self, piece: Tensor, shard: DistTensor, parameter: Sharded) -> Tensor:
        if self.prefetcher.own_batches:
            return piece.detach()
        if piece is shard._local and parameter.layout == shard._spec.layout:
            return shard.detach()  # So autograd sees a write to the shard between forward and backward.
        return wrap(piece, spec_for(shard._spec.shape, None, parameter.layout, False))

    def _wholes(self) -> Sequence[Tensor]:
        if not self.shards:
            return self.prefetcher.gather(self.group)
        token = _Collect.apply(self, *self.shards)
        if token.grad_fn and not torch_compat.in_backward():
            self.prefetcher.put_off(token.grad_fn)
        return _Gather.apply(self, token)


def _writes(whole: Tensor) -> int:
    return whole._aliases.writes if isinstance(whole, DistTensor) else torch_compat.version(whole)


def _still_holds(whole: Tensor, shard: DistTensor, thorough: bool) -> bool:
    """Nothing counts the writes to a plain tensor's `.data`, so compare this rank's part with its shard.

    On an accelerator that makes the host wait, so there it is done only if `thorough`.
    """
    piece = shard._local
    if isinstance(whole, DistTensor) or not piece.numel() or not (thorough or piece.is_cpu):
        return True
    part, piece = get_slice(_own_window(shard._spec, communicator().rank), whole.detach()), piece.to(whole.dtype)
    return torch.equal(part, piece) or torch.allclose(part, piece, rtol=0, atol=0, equal_nan=True)


@lru_cache(maxsize=4096)
def _own_window(spec: Spec, rank: int) -> LocalSlice:
    """Where a rank's shard lies in the whole parameter."""
    whole, own = (layout.region(spec.shape, rank) or () for layout in (Layout.of(spec.layout.mesh), spec.layout))
    return LocalSlice(whole, own)


class _Collect(torch.autograd.Function):
    """Its backward hands the shards their gradients, which that of `_Gather` has sent off."""

    @staticmethod
    def forward(ctx: Any, gathered: Gathered, *shards: DistTensor) -> Tensor:
        ctx.gathered = gathered
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=shards[0]._local.device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Any, ...]:
        gathered = ctx.gathered
        reduction, gathered.reduction = gathered.reduction, None
        grads = gathered.prefetcher.finish(reduction) if reduction else {}
        return None, *map(grads.get, range(len(gathered.shards)))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gathered: Gathered, token: Tensor) -> tuple[Tensor, ...]:
        ctx.gathered = gathered
        ctx.set_materialize_grads(False)
        pieces = gathered.prefetcher.gather(gathered.group)
        wholes = list(map(gathered.whole, pieces, gathered.shards, gathered.group.parameters))
        ctx.mark_non_differentiable(*(x for i, x in enumerate(wholes) if i not in gathered.trains))
        return tuple(wholes)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, None]:
        if torch.is_grad_enabled():
            raise UnsupportedError("Sharded parameters have no second derivative; call backward without create_graph.")
        gathered = ctx.gathered
        # `autograd.grad`, or a backward for some inputs only, wants its gradients now, and no others later.
        leaves = (node for node, _ in ctx.next_functions[0][0].next_functions if node)
        defer = gathered.prefetcher.deferred is not None and all(map(torch_compat.will_accumulate, leaves))
        own = {i: grads[i] for i in gathered.trains}
        gathered.reduction = gathered.prefetcher.reduce(gathered.group, own, defer=defer)
        return None, None
