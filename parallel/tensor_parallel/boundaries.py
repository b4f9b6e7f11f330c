"""Where tensor parallelism communicates.

Propagation alone is right, but would reduce a pending sum once for each of its uses. So the output of a row-parallel
layer is reduced at once, and the gradient of a column-parallel layer's input once for all the layers that read it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.base import torch_compat
from meshwright.parallel.forward_wrapper import ForwardWrapper
from meshwright.parallel.tensor_parallel.projections import Projection
from meshwright.placement.layout import Layout
from meshwright.placement.partition import WHOLE, Partition
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.redistribute import Options, reshard

_NOTE = "_whole_over_tp"
_INPUT = Options(copy=True, tag="the input of a column-parallel layer")
_OUTPUT = Options(tag="the output of a row-parallel layer")


def boundaries(
    model: nn.Module, layers: Sequence[Projection], plan: Mapping[Tensor, Layout], sequence_parallel: bool
) -> Iterator[tuple[nn.Module, Callable[..., ForwardWrapper]]]:
    """The modules whose forward needs a stand-in, each with what makes it."""

    def splits(weight: Tensor, dim: int) -> bool:
        return weight in plan and "tp" in plan[weight].partitions(2)[dim].axes

    row = partial(_Row, sequence_parallel=sequence_parallel)
    for layer in layers:
        if splits(layer.weight, layer.out_dim):
            yield layer.module, _Column
        elif splits(layer.weight, 1 - layer.out_dim):
            # MultiheadAttention uses the weights of its output layer, and never calls it.
            parent = model.get_submodule(layer.parent)
            yield parent if isinstance(parent, nn.MultiheadAttention) else layer.module, row
    for module in model.modules():
        if isinstance(module, nn.Embedding) and any(splits(x, 0) for x in module.parameters(recurse=False)):
            yield module, row


@dataclass(eq=False)
class _Column(ForwardWrapper):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner(*(_shared_input(x) if type(x) is DistTensor else x for x in args), **kwargs)


def _shared_input(x: DistTensor) -> Tensor:
    """x, whole over "tp". The result is noted on x, so that the next layer that reads x adds to the same gradient."""
    whole, tracked = _whole_over_tp(x._spec.layout), torch.is_grad_enabled() and x.requires_grad
    if whole == x._spec.layout and not tracked:
        return x
    state, (seen, shared) = (x._aliases.writes, torch_compat.version(x._local), tracked), vars(x).get(_NOTE, (None, x))
    if seen != state:
        shared = _Pinned.apply(x) if whole == x._spec.layout else reshard(x, whole, _INPUT)
        # A leaf outlives the step, and so would its note.
        if not (x.is_leaf and x.requires_grad):
            vars(x)[_NOTE] = state, shared
    return shared


class _Pinned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DistTensor) -> Tensor:
        ctx.layout = x._spec.layout
        return x.detach()  # A view would refer back to x, which refers to it.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return reshard(grad, ctx.layout, _INPUT)


@lru_cache(maxsize=1024)
def _whole_over_tp(layout: Layout) -> Layout:
    for dim, partition in layout.dims:
        if "tp" in partition.axes:
            factors = [
                replace(f, splits=f.splits[:-1]) if f.splits and f.splits[-1].axes == ("tp",) else f
                for f in partition.factors
            ]
            rest = Partition(tuple(factors))
            layout = layout.with_partition(dim, rest if rest.axes and "tp" not in rest.axes else WHOLE)
    return layout.with_partials()


@dataclass(eq=False)
class _Row(ForwardWrapper):
    sequence_parallel: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        out = self.inner(*args, **kwargs)
        return (self._reduced(out[0]), *out[1:]) if type(out) is tuple else self._reduced(out)

    def _reduced(self, x: Any) -> Any:
        if type(x) is not DistTensor:
            return x
        layout = x.layout.with_partials()
        if self.sequence_parallel and x.ndim > 1 and "tp" not in layout.split_axes:
            dim = min(1, x.ndim - 2)
            layout = layout.with_partition(dim, layout.partitions(x.ndim)[dim].refined(Partition.chunks(["tp"])))
        return reshard(x, layout, _OUTPUT)
