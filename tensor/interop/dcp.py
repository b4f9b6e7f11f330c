"""A piece as the boxes that torch.distributed.checkpoint stores. Importing that is slow, so it waits until needed."""

from bisect import bisect_right
from itertools import product
from typing import Any

import torch

from meshwright.base.errors import UnsupportedError
from meshwright.comm.world import communicator
from meshwright.placement.region import Region, locate
from meshwright.tensor.dist_tensor import DistTensor, local_of


def create_write_items(tensor: DistTensor, name: str, _: object) -> list[Any]:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    properties = TensorProperties.create_from_tensor(local_of(tensor))
    return [
        WriteItem(
            MetadataIndex(name, chunk.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, tensor.shape),
        )
        for chunk in _chunks(tensor)
    ]


def create_chunk_list(tensor: DistTensor) -> list[Any]:
    """A load asks for these. It then writes straight to the piece, and not at all on a rank that holds nothing."""
    if tensor._aliases.copied_view:
        raise UnsupportedError("torch.distributed.checkpoint cannot load into a view that had to move data.")
    chunks = _chunks(tensor)
    tensor._aliases.after_write()
    return chunks


def get_tensor_shard(tensor: DistTensor, index: Any) -> torch.Tensor:
    """A view of the box that starts at this global index."""
    piece, region = local_of(tensor), _region(tensor)
    if region is None or not tensor.numel():
        return piece.new_empty(tensor.shape)
    for dim, (span, start) in enumerate(zip(region, index.offset, strict=True)):
        run = span[bisect_right(span, start, key=lambda run: run.start) - 1]
        piece = piece.narrow(dim, locate(span, (run,))[0].start, len(run))
    return piece


def _region(tensor: DistTensor) -> Region | None:
    if tensor.layout.partials:
        raise UnsupportedError(f'torch.distributed.checkpoint cannot take "{tensor.layout}". Reshard the tensor first.')
    return tensor.layout.region(tensor.shape, communicator().rank)


def _chunks(tensor: DistTensor) -> list[Any]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    region = _region(tensor)
    if not tensor.numel():  # It needs one box, or the checkpoint would lack its name.
        return [ChunkStorageMetadata(torch.Size([0] * tensor.ndim), tensor.shape)]
    return [
        ChunkStorageMetadata(torch.Size([run.start for run in box]), torch.Size([len(run) for run in box]))
        for box in (() if region is None else product(*region))
    ]
