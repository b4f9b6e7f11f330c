"""A plain tensor's sequence in zigzag order, and back."""

from operator import attrgetter

import torch

from meshwright.base.errors import LayoutError
from meshwright.base.integers import integer
from meshwright.placement.partition import Split


def to_zigzag(x: torch.Tensor, ranks: int, dim: int = 1) -> torch.Tensor:
    """A copy of `x` with rank 0's pieces of `dim` first, then rank 1's, and so on, as `Zigzag(dim)` deals them.

    Where 2 * ranks does not divide the length, the ranks' shares may differ in length, so `chunk` will not find them.

    >>> to_zigzag(torch.arange(8), ranks=2, dim=0).tolist()
    [0, 1, 6, 7, 2, 3, 4, 5]
    """
    parts = _parts(x, ranks, dim)
    return _reordered(x, dim, sorted(parts, key=attrgetter("start")), parts)


def from_zigzag(x: torch.Tensor, ranks: int, dim: int = 1) -> torch.Tensor:
    """Undo `to_zigzag`.

    >>> from_zigzag(torch.tensor([0, 1, 6, 7, 2, 3, 4, 5]), ranks=2, dim=0).tolist()
    [0, 1, 2, 3, 4, 5, 6, 7]
    """
    parts = _parts(x, ranks, dim)
    return _reordered(x, dim, parts, sorted(parts, key=attrgetter("start")))


def _reordered(x: torch.Tensor, dim: int, held: list[range], wanted: list[range]) -> torch.Tensor:
    chunks = dict(zip(held, x.split([len(part) for part in held], dim), strict=True))
    return torch.cat([chunks[part] for part in wanted], dim)


def _parts(x: torch.Tensor, ranks: int, dim: int) -> list[range]:
    """The ranges of `dim`, in zigzag order. An empty dim has one, since `cat` needs a tensor."""
    ranks = integer(ranks, "ranks", 1)
    if not -x.ndim <= integer(dim, "dim") < x.ndim:
        raise LayoutError(f"dim is {dim}, but x has shape {tuple(x.shape)}; pass the dim that holds the sequence.")
    return [part for span in Split("zigzag", ()).cut(x.shape[dim], ranks) for part in span] or [range(0)]
