"""Keeps the sources of `scatter_add` sharded where its indexed dim is split.

Routers count their tokens that way, and attention's relative-position scores need it in the gradient of `gather`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.base.torch_compat import Operator
from meshwright.comm.world import communicator
from meshwright.placement.layout import Layout
from meshwright.tensor.dispatch.call import argument, splits
from meshwright.tensor.dispatch.registry import decomposition_for
from meshwright.tensor.dist_tensor import DistTensor, local_of, wrap
from meshwright.tensor.redistribute import reshard_for
from meshwright.tensor.spec import spec_for

aten = torch.ops.aten


@decomposition_for(aten.scatter_add.default, aten.scatter_add_.default)
def _scatter_add(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if args[0].ndim == 1:
        return _into_vector(op, *args)
    return _by_the_other_dim(op, args) if op is aten.scatter_add.default else NotImplemented


@decomposition_for(aten.bincount.default)
def _bincount(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    x, weights, least = args[0], *(argument(op, args, kwargs, name) for name in ("weights", "minlength"))
    if not splits(x) or x.ndim != 1 or x.dtype not in (torch.int32, torch.int64) or not len(x):
        return NotImplemented
    if weights is not None or (least or 0) < 0 or x._spec.own_batches:
        return NotImplemented
    negated_lowest, highest = torch.stack([-x, x]).amax(1).tolist()
    if negated_lowest > 0:
        raise RuntimeError("bincount takes no negative numbers.")
    index = x.long()
    return _totals(max(least or 0, highest + 1), index, torch.ones_like(index), index.layout)


def _into_vector(op: Operator, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    """Each rank adds up its own sources, if the vector is shorter to reduce than they are to gather."""
    split = next((part for part in (index, source) if isinstance(part, DistTensor) and splits(part)), None)
    fits = dim in (0, -1) and index.ndim == 1 and index.shape == source.shape and x.dtype == source.dtype != torch.bool
    if (
        split is None
        or split._spec.own_batches
        or not fits
        or not 0 < len(x) <= 2 * len(index)
        or communicator().rank not in split.layout.mesh
    ):
        return NotImplemented
    totals = _totals(len(x), index, source, split.layout)
    return x + totals if op is aten.scatter_add.default else x.add_(totals)


def _totals(size: int, index: Tensor, source: Tensor, layout: Layout) -> Tensor:
    """Return the sum of the sources at each of `size` indices, on every rank."""
    at, own = (local_of(reshard_for("scatter_add", x, layout.with_partials())) for x in (index, source))
    partial = Layout.of(layout.mesh, (), [(axis, "sum") for axis in layout.split_axes])
    totals = wrap(own.new_zeros(size).scatter_add_(0, at, own), spec_for((size,), None, partial, False))
    return reshard_for("scatter_add", totals, Layout.of(layout.mesh))


def _by_the_other_dim(op: Operator, args: Sequence[Any]) -> Any:
    """The indexed dim must be whole. If another dim has its length, an all-to-all shards that one instead."""
    x, dim, index, source = args
    if not splits(source, dim) or not x.ndim == index.ndim == source.ndim:
        return NotImplemented
    layout, partitions = source.layout, source.layout.partitions(source.ndim)
    for other in reversed(range(source.ndim)):
        if not partitions[other] and x.shape[other] == index.shape[other] == source.shape[other] == source.shape[dim]:
            moved = layout.with_partition(dim % source.ndim).with_partition(other, partitions[dim])
            return op(x, dim, index, reshard_for(op, source, moved))
    return NotImplemented
