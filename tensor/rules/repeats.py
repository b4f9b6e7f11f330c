"""Spreads the result of `repeat_interleave` over ranks that hold nothing of its input.

That is how keys reach all the heads of their group, where there are fewer groups than ranks.
"""

from math import gcd
from typing import Any

import torch
from torch import Tensor

from meshwright.base import torch_compat
from meshwright.placement.layout import Layout
from meshwright.placement.partition import even_parts, partition_of_sizes
from meshwright.placement.views import coarsened
from meshwright.tensor.dispatch.torch_function import torch_function_override
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.redistribute import reshard_for


@torch_function_override(torch.repeat_interleave)
@torch_function_override(Tensor.repeat_interleave)
def _repeat_interleave(input: Tensor, repeats: Any = None, dim: Any = None, *, output_size: Any = None) -> Any:
    """A rank receives one copy of an element, and makes the other copies that it needs."""
    x = input
    if type(x) is not DistTensor or type(repeats) is not int or type(dim) is not int or not -x.ndim <= dim < x.ndim:
        return NotImplemented
    dim, size = dim % x.ndim, x.shape[dim]
    if repeats < 2 or not x.numel() or output_size not in (None, size * repeats) or x._spec.own_batches:
        return NotImplemented
    layout = _with_holder_on(dim, x)
    mesh, axes = layout.mesh, layout.partitions(x.ndim)[dim].axes
    if size >= mesh.count(axes) or torch_compat.in_function_transform() or torch_compat.in_forward_mode():
        return NotImplemented
    parts = even_parts(size * repeats, mesh.count(axes))
    local = gcd(repeats, *map(len, parts))
    spread = layout.with_partition(dim, partition_of_sizes([len(part) // local for part in parts], axes, mesh))
    with torch_compat.without_torch_function():
        copies = reshard_for("repeat_interleave", x, layout).repeat_interleave(repeats // local, dim)
        return reshard_for("repeat_interleave", copies, spread).repeat_interleave(local, dim)


def _with_holder_on(dim: int, x: DistTensor) -> Layout:
    """A view that adds a dim of size 1 leaves the split on the next. If one rank holds it all, either can say so."""
    layout, partitions = x.layout, x.layout.partitions(x.ndim)
    if x.shape[dim] > 1 or partitions[dim] or dim + 1 == x.ndim or not (inner := partitions[dim + 1]):
        return layout
    size = x.shape[dim + 1]
    holder = coarsened(inner, size, size, layout.mesh)
    return layout if holder is None else layout.with_partition(dim + 1).with_partition(dim, holder)
