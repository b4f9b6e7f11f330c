"""The hooks through which torch.distributed.checkpoint saves and loads a DistTensor, as rectangular chunks.

That package is slow to import, so the functions import it when they are called.
"""

from bisect import bisect_right
from itertools import product
from typing import Any

import torch

from meshwright.base.errors import UnsupportedError
from meshwright.comm.world import communicator
from meshwright.placement.region import Region, locate
from meshwright.tensor.dist_tensor import DistTensor, local_of


def create_write_items(tensor: DistTensor, name: str, _: object) -> list[Any]:
    """Describe each chunk of the local shard for a save."""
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
    """List the chunks for a load, and count the load as a write.

    The load writes straight to the local shard, and makes no later call on a rank that holds nothing.
    """
    if tensor._aliases.copied_view:
        raise UnsupportedError("torch.distributed.checkpoint cannot load into a view that had to move data.")
    chunks = _chunks(tensor)
    tensor._aliases.after_write()
    return chunks


def get_tensor_shard(tensor: DistTensor, index: Any) -> torch.Tensor:
    """Return a view of the chunk that starts at the global position `index.offset`."""
    shard, region = local_of(tensor), _region(tensor)
    if region is None or not tensor.numel():
        return shard.new_empty(tensor.shape)
    for dim, (span, start) in enumerate(zip(region, index.offset, strict=True)):
        run = span[bisect_right(span, start, key=lambda run: run.start) - 1]
        shard = shard.narrow(dim, locate(span, (run,))[0].start, len(run))
    return shard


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
