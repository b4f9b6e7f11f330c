"""A region's place in a local tensor."""

import torch

from meshwright.placement.region import Region, extent, locate

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Window:
    """Reads and writes the region `part` in a tensor that holds the region `held`."""

    def __init__(self, held: Region, part: Region) -> None:
        spans = list(map(locate, held, part))
        self.shape = extent(part)
        self._box = tuple(slice(span[0].start, span[-1].stop) for span in spans)
        self._gaps = [
            (dim, torch.cat([torch.arange(run.start, run.stop, device="cpu") for run in span]) - span[0].start)
            for dim, span in enumerate(spans)
            if len(span) > 1
        ]

    def view(self, local: torch.Tensor) -> torch.Tensor | None:
        """The part as a view, if it is one block of `local`."""
        return None if self._gaps else local[self._box]

    def read(self, local: torch.Tensor) -> torch.Tensor:
        part = local[self._box]
        for dim, index in self._gaps:
            part = _bits(part).index_select(dim, index.to(local.device)).view(local.dtype)
        return part

    def write(self, local: torch.Tensor, part: torch.Tensor) -> None:
        if self._gaps:
            _scatter(_bits(local[self._box]), _bits(part), self._gaps)
        else:
            local[self._box].copy_(part)


def _scatter(box: torch.Tensor, part: torch.Tensor, gaps: list[tuple[int, torch.Tensor]]) -> None:
    (dim, index), *rest = gaps
    index = index.to(box.device)
    if rest:
        rows = box.index_select(dim, index)
        _scatter(rows, part, rest)
        part = rows
    box.index_copy_(dim, index, part)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    # torch has no indexing kernels for some dtypes, such as fp8 and uint32.
    return tensor.resolve_conj().resolve_neg().view(_INTEGERS.get(tensor.itemsize, tensor.dtype))
