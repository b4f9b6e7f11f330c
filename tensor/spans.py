"""Spans as arrays of indices, and a tensor's entries at them."""

import numpy as np
import torch
from torch import Tensor

from meshwright.comm.host_copy import to_device
from meshwright.placement.region import Span


def index_array(span: Span) -> np.ndarray:
    """A span's indices, in order."""
    starts, sizes = np.array([(part.start, len(part)) for part in span], dtype=np.int64).reshape(-1, 2).T
    return np.repeat(starts - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum())


def indices(span: Span, device: torch.device) -> Tensor:
    """The same on a device."""
    if len(span) == 1:
        return torch.arange(span[0].start, span[0].stop, device=device)
    return to_device(torch.from_numpy(index_array(span)), device)


def taken(x: Tensor, dim: int, span: Span) -> Tensor:
    """These indices of a dim; a view if they are consecutive."""
    if len(span) > 1:
        return x.index_select(dim, indices(span, x.device))
    return x.narrow(dim, span[0].start, len(span[0])) if span else x.narrow(dim, 0, 0)


def add_at(total: Tensor, dim: int, span: Span, part: Tensor) -> None:
    if len(span) > 1:
        total.index_add_(dim, indices(span, total.device), part)
    else:
        taken(total, dim, span).add_(part)
