"""Turns spans, the sorted ranges that a rank holds of one dim, into index arrays, and indexes tensors with them."""

import numpy as np
import torch
from torch import Tensor

from meshwright.comm.host_copy import to_device
from meshwright.placement.region import Span


def index_array(span: Span) -> np.ndarray:
    """Return a span's indices in ascending order, as a numpy array."""
    starts, sizes = np.array([(part.start, len(part)) for part in span], dtype=np.int64).reshape(-1, 2).T
    return np.repeat(starts - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum())


def indices(span: Span, device: torch.device) -> Tensor:
    """Return a span's indices in ascending order, as a tensor on `device`."""
    if len(span) == 1:
        return torch.arange(span[0].start, span[0].stop, device=device)
    return to_device(torch.from_numpy(index_array(span)), device)


def taken(x: Tensor, dim: int, span: Span) -> Tensor:
    """Select a span's indices along `dim`. The result is a view if they are consecutive."""
    if len(span) > 1:
        return x.index_select(dim, indices(span, x.device))
    return x.narrow(dim, span[0].start, len(span[0])) if span else x.narrow(dim, 0, 0)


def add_at(total: Tensor, dim: int, span: Span, part: Tensor) -> None:
    """Add `part` in place to the entries of `total` at a span's indices along `dim`."""
    if len(span) > 1:
        total.index_add_(dim, indices(span, total.device), part)
    else:
        taken(total, dim, span).add_(part)
