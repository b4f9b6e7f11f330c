"""Reorders a plain tensor's sequence into zigzag order, and back."""

from operator import attrgetter

import torch

from meshwright.base.errors import LayoutError
from meshwright.base.integers import integer
from meshwright.placement.partition import Split


def to_zigzag(x: torch.Tensor, ranks: int, dim: int = 1) -> torch.Tensor:
    """Return a copy of a plain tensor that has rank 0's tokens under `Zigzag(dim)` first, then rank 1's, and so on.

    If 2 * ranks does not divide the length, the ranks' shards may differ in length, so `chunk` will not find them.

    Args:
        x: The tensor, in its natural order.
        ranks: The number of ranks that share the sequence.
        dim: The dim of the sequence.

    Example:
        >>> mw.attention.to_zigzag(torch.arange(8), ranks=2, dim=0).tolist()
        [0, 1, 6, 7, 2, 3, 4, 5]
    """
    parts = _parts(x, ranks, dim)
    return _reordered(x, dim, sorted(parts, key=attrgetter("start")), parts)


def from_zigzag(x: torch.Tensor, ranks: int, dim: int = 1) -> torch.Tensor:
    """Undo `to_zigzag`.

    Args:
        x: The tensor, in zigzag order.
        ranks: The number of ranks that share the sequence.
        dim: The dim of the sequence.

    Example:
        >>> mw.attention.from_zigzag(torch.tensor([0, 1, 6, 7, 2, 3, 4, 5]), ranks=2, dim=0).tolist()
        [0, 1, 2, 3, 4, 5, 6, 7]
    """
    parts = _parts(x, ranks, dim)
    return _reordered(x, dim, parts, sorted(parts, key=attrgetter("start")))


def _reordered(x: torch.Tensor, dim: int, held: list[range], wanted: list[range]) -> torch.Tensor:
    chunks = dict(zip(held, x.split([len(part) for part in held], dim), strict=True))
    return torch.cat([chunks[part] for part in wanted], dim)


def _parts(x: torch.Tensor, ranks: int, dim: int) -> list[range]:
    """Return the ranges of `dim` in zigzag order. An empty dim gets one empty range, since `cat` needs a tensor."""
    ranks = integer(ranks, "ranks", 1)
    if not -x.ndim <= integer(dim, "dim") < x.ndim:
        raise LayoutError(f"dim is {dim}, but x has shape {tuple(x.shape)}; pass the dim that holds the sequence.")
    return [part for span in Split("zigzag", ()).cut(x.shape[dim], ranks).spans for part in span] or [range(0)]
