"""Describes a tensor on disk as a grid of chunks. Each dim is cut into spans, and each chunk is a tensor in a file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshwright.comm.world import communicator
from meshwright.placement.layout import Shape
from meshwright.placement.region import Region, Span, intersect, shift, span_of
from meshwright.tensor.dist_tensor import DistTensor


class StoredChunk(NamedTuple):
    file: str
    key: str


@dataclass(frozen=True, eq=False)
class StoredTensor:
    dtype: torch.dtype
    shape: Shape
    cuts: tuple[tuple[Span, ...], ...]
    """Each dim has non-empty spans that hold each of its indices once."""
    chunks: Sequence[StoredChunk]
    """The chunks are in row-major order."""
    layout: dict[str, Any] | None = None
    """If it was a DistTensor, this has its mesh and its notation."""

    @staticmethod
    def whole(dtype: torch.dtype, shape: Shape, chunk: StoredChunk) -> "StoredTensor":
        cuts = tuple((span,) if span else () for span in full_region(shape))
        return StoredTensor(dtype, shape, cuts, [chunk] if all(shape) else [])

    def overlaps(self, region: Region) -> Iterator[tuple[StoredChunk, Region, Region]]:
        """Yield each chunk that has some of `region`, with the chunk's own region and the part that they share."""
        hits = [
            [(i, span, part) for i, span in enumerate(spans) if (part := intersect(span, wanted))]
            for spans, wanted in zip(self.cuts, region, strict=True)
        ]
        for corner in product(*hits):
            number = 0
            for spans, (i, _, _) in zip(self.cuts, corner, strict=True):
                number = number * len(spans) + i
            yield self.chunks[number], tuple(hit[1] for hit in corner), tuple(hit[2] for hit in corner)


def full_region(shape: Sequence[int]) -> Region:
    return tuple(span_of([range(size)]) for size in shape)


def local_region(tensor: Tensor) -> Region | None:
    """Return the region of a tensor that this rank holds, or None if the rank is outside its mesh."""
    if isinstance(tensor, DistTensor):
        return tensor.layout.region(tensor._spec.shape, communicator().rank)
    return full_region(tensor.shape)


def concatenated(parts: Sequence[StoredTensor], dim: int) -> StoredTensor:
    """Describe the `torch.cat` of stored tensors, without reading them."""
    first, dim = parts[0], dim % len(parts[0].shape)
    if len({part.cuts[:dim] + part.cuts[dim + 1 :] for part in parts}) > 1:
        raise ValueError(f"the shapes {sorted({part.shape for part in parts})} cannot be joined")
    starts = list(accumulate((part.shape[dim] for part in parts), initial=0))
    spans = tuple(shift(span, start) for part, start in zip(parts, starts, strict=False) for span in part.cuts[dim])
    chunks: list[StoredChunk] = []
    numbers = []
    for part in parts:
        numbers.append(len(chunks) + np.arange(len(part.chunks)).reshape([len(cut) for cut in part.cuts]))
        chunks += part.chunks
    shape = (*first.shape[:dim], starts[-1], *first.shape[dim + 1 :])
    cuts = (*first.cuts[:dim], spans, *first.cuts[dim + 1 :])
    return StoredTensor(first.dtype, shape, cuts, [chunks[number] for number in np.concatenate(numbers, dim).flat])


def stacked(parts: Sequence[StoredTensor], dim: int) -> StoredTensor:
    """Describe the `torch.stack` of stored tensors, without reading them."""
    dim %= len(parts[0].shape) + 1
    layers = [
        StoredTensor(
            x.dtype, (*x.shape[:dim], 1, *x.shape[dim:]), (*x.cuts[:dim], full_region([1]), *x.cuts[dim:]), x.chunks
        )
        for x in parts
    ]
    return concatenated(layers, dim)
