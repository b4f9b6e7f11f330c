"""The metadata of a DistTensor, which is the same on all ranks."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import torch

from meshwright.placement.layout import Layout, Shape
from meshwright.tensor.strides import contiguous_strides


@dataclass(frozen=True, eq=False, slots=True)
class Spec:
    """A DistTensor's global shape, strides and layout. `spec_for` interns specs, so that caches can key on identity."""

    shape: Shape
    stride: Shape
    """The strides describe no memory. They let torch decide as on one device what is a view and what is a copy."""
    layout: Layout
    own_batches: bool
    """Whether the tensor derives from a parameter of `fully_shard`, under which each rank has its own batch.

    Plain tensors then differ by rank, so an operator must not take them for replicated.
    """
    split_dims: frozenset[int]
    """These are the dims that are sharded over more than one rank. Each is listed as a negative number too."""
    is_contiguous: bool
    _local_shapes: dict[int, Shape] = field(default_factory=dict, repr=False)

    def local_shape(self, rank: int) -> Shape:
        if rank not in self._local_shapes:
            self._local_shapes[rank] = self.layout.local_shape(self.shape, rank)
        return self._local_shapes[rank]


class OperandInfo(NamedTuple):
    """The shape, dtype and layout of an operand. They go into a collective's tag, so that ranks can compare them."""

    shape: Shape
    dtype: torch.dtype
    layout: Layout

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f'{self.shape} {dtype} as "{self.layout.notation(len(self.shape))}" on {self.layout.mesh}'


@lru_cache(maxsize=16384)
def spec_for(shape: Shape, stride: Shape | None, layout: Layout, own_batches: bool, /) -> Spec:
    """Return the interned spec of a tensor. A `stride` of None stands for a contiguous tensor."""
    dense = contiguous_strides(shape)
    if stride is None:
        return spec_for(shape, dense, layout, own_batches)
    layout = layout.bind(shape)
    dims = [dim for dim, partition in layout.dims if layout.mesh.count(partition.axes) > 1]
    return Spec(
        shape, stride, layout, own_batches, frozenset(dims + [dim - len(shape) for dim in dims]), stride == dense
    )
