"""Which rank writes which region, and into which file. All ranks work this out alike."""

from collections import defaultdict
from itertools import product

from torch import Tensor

from meshwright.checkpoint.group import Team
from meshwright.checkpoint.stored_tensor import Cell, Stored
from meshwright.placement.region import Region, volume
from meshwright.tensor.dist_tensor import DistTensor, local_of

FILE_BYTES = 256 * 2**20
"""A rank starts another file after this much. It bounds the host memory that a save from an accelerator takes."""


class Shares:
    def __init__(self, team: Team) -> None:
        self.files: dict[str, dict[str, Tensor]] = defaultdict(dict)
        """What this rank writes."""
        self._team, self._loads = team, [0] * len(team.ranks)
        self._positions = {rank: position for position, rank in enumerate(team.ranks)}

    def spread(self, key: str, tensor: DistTensor) -> Stored:
        """Of the replicas of a region, the one with the least to write takes it. Call this before any `keep`."""
        shape, layout = tensor._spec.shape, tensor.layout
        holders: dict[Region, list[int]] = defaultdict(list)
        for rank, region in layout.regions(shape).items():
            holders[region].append(self._positions[rank])
        cuts = tuple(tuple(dict.fromkeys(filter(None, spans))) for spans in zip(*holders, strict=True))
        cells = []
        for region in product(*cuts):
            writer = min(holders[region], key=self._loads.__getitem__)
            cells.append(self._assign(key, tensor, writer, volume(region)))
        axes = [list(pair) for pair in zip(layout.mesh.axes, layout.mesh.shape, strict=True)]
        return Stored(tensor.dtype, shape, cuts, cells, {"mesh": axes, "dims": layout.notation(len(shape))})

    def keep(self, key: str, tensor: Tensor) -> Stored:
        """This rank writes a plain tensor."""
        cell = self._assign(key, tensor, self._team.position, tensor.numel()) if tensor.numel() else Cell("", key)
        return Stored.whole(tensor.dtype, tuple(tensor.shape), cell)

    def _assign(self, key: str, tensor: Tensor, writer: int, count: int) -> Cell:
        file = f"rank-{writer}-{self._loads[writer] // FILE_BYTES}.safetensors"
        self._loads[writer] += count * tensor.itemsize
        if writer == self._team.position:
            self.files[file][key] = local_of(tensor)
        return Cell(file, key)
