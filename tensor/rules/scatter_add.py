"""Keeps a square matrix sharded in the gradient of `gather`, as attention's relative-position scores need."""

from collections.abc import Sequence
from typing import Any

import torch

from meshwright.base.torch_compat import Operator
from meshwright.tensor.dispatch.call import splits
from meshwright.tensor.dispatch.registry import decomposition_for
from meshwright.tensor.redistribute import reshard_for


@decomposition_for(torch.ops.aten.scatter_add.default)
def _by_the_other_dim(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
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
