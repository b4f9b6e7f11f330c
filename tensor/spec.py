"""What all ranks know about a DistTensor."""

from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch

from meshwright.placement.layout import Layout, Shape


@dataclass(frozen=True, eq=False, slots=True)
class Spec:
    """Made by `spec_for`, which reuses them, so that caches can key on identity."""

    shape: Shape
    stride: Shape
    """Only metadata: it lets torch decide as on one device what is a view and what is a copy."""
    layout: Layout
    own_batches: bool
    """It comes from a parameter of `fully_shard`, under which plain tensors differ by rank and must not meet it."""
    split_dims: frozenset[int]
    """Those in which ranks differ, each counted both from the first dim and from the last."""
    is_contiguous: bool
    _local_shapes: dict[int, Shape] = field(default_factory=dict, repr=False)

    def local_shape(self, rank: int) -> Shape:
        if rank not in self._local_shapes:
            self._local_shapes[rank] = self.layout.local_shape(self.shape, rank)
        return self._local_shapes[rank]


class Facts(NamedTuple):
    """What ranks must agree on about an operand, as a part of a purpose."""

    shape: Shape
    dtype: torch.dtype
    layout: Layout

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f'{self.shape} {dtype} as "{self.layout.notation(len(self.shape))}" on {self.layout.mesh}'


@lru_cache(maxsize=16384)
def spec_for(shape: Shape, stride: Shape | None, layout: Layout, own_batches: bool, /) -> Spec:
    """The spec of a tensor; with no `stride`, of a contiguous one."""
    dense = tuple(prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))
    if stride is None:
        return spec_for(shape, dense, layout, own_batches)
    layout = layout.bind(shape)
    dims = [dim for dim, partition in layout.dims if layout.mesh.count(partition.axes) > 1]
    return Spec(
        shape, stride, layout, own_batches, frozenset(dims + [dim - len(shape) for dim in dims]), stride == dense
    )
