"""Decides which rank writes which region, and into which file. All ranks work this out alike."""

from collections import defaultdict
from itertools import product

from torch import Tensor

from meshwright.checkpoint.group import CheckpointGroup
from meshwright.checkpoint.stored_tensor import StoredChunk, StoredTensor
from meshwright.placement.region import Region, volume
from meshwright.tensor.dist_tensor import DistTensor, local_of

FILE_BYTES = 256 * 2**20
"""A rank starts another file after this much. It bounds the host memory that a save from an accelerator takes."""


class SavePlanner:
    def __init__(self, group: CheckpointGroup) -> None:
        self.files: dict[str, dict[str, Tensor]] = defaultdict(dict)
        """This rank writes these tensors, by file name and key."""
        self._group, self._assigned_bytes = group, [0] * len(group.ranks)
        self._group_ranks = {rank: group_rank for group_rank, rank in enumerate(group.ranks)}

    def add_sharded(self, key: str, tensor: DistTensor) -> StoredTensor:
        """Assign each region to the replica that has the least to write. Call this before any `add_plain`."""
        shape, layout = tensor._spec.shape, tensor.layout
        holders: dict[Region, list[int]] = defaultdict(list)
        for rank, region in layout.regions(shape).items():
            holders[region].append(self._group_ranks[rank])
        cuts = tuple(tuple(dict.fromkeys(filter(None, spans))) for spans in zip(*holders, strict=True))
        chunks = []
        for region in product(*cuts):
            writer = min(holders[region], key=self._assigned_bytes.__getitem__)
            chunks.append(self._assign(key, tensor, writer, volume(region)))
        axes = [list(pair) for pair in zip(layout.mesh.axes, layout.mesh.shape, strict=True)]
        return StoredTensor(tensor.dtype, shape, cuts, chunks, {"mesh": axes, "dims": layout.notation(len(shape))})

    def add_plain(self, key: str, tensor: Tensor) -> StoredTensor:
        """Assign a plain tensor to this rank."""
        chunk = (
            self._assign(key, tensor, self._group.group_rank, tensor.numel())
            if tensor.numel()
            else StoredChunk("", key)
        )
        return StoredTensor.whole(tensor.dtype, tuple(tensor.shape), chunk)

    def _assign(self, key: str, tensor: Tensor, writer: int, count: int) -> StoredChunk:
        file = f"rank-{writer}-{self._assigned_bytes[writer] // FILE_BYTES}.safetensors"
        self._assigned_bytes[writer] += count * tensor.itemsize
        if writer == self._group.group_rank:
            self.files[file][key] = local_of(tensor)
        return StoredChunk(file, key)
