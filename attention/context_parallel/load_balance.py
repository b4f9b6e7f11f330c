"""Shards a sequence so that every rank has about the same work under a mask."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from meshwright.attention.masks.mask_options import mask_for
from meshwright.base.errors import LayoutError
from meshwright.base.integers import integer
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import WHOLE, Partition, Split, even_parts, partition_with
from meshwright.placement.region import Span, span_of

_ENOUGH = 1.05
"""The search ends when the busiest rank has at most this many times the mean work.

Finer shards cost more communication and more kernel calls.
"""


def balanced_layout(mesh: Mesh, axis: str, seq_len: int, **mask: Any) -> Layout:
    """Return a layout that shards the sequence, dim 1, so that self-attention under a mask is evenly loaded.

    Ranks get about equally many tokens and visible pairs, in as few ranges as that allows.

    Args:
        mesh: The mesh.
        axis: The mesh axis to shard the sequence over.
        seq_len: The length of the sequence.
        **mask: The mask options of `ring_attention`, such as `causal`, `window_size` and `cu_seqlens`.

    Example:
        >>> mesh = mw.Mesh({"cp": 4})
        >>> print(mw.attention.balanced_layout(mesh, "cp", 4096, causal=True))
        _, zigzag(cp)
        >>> print(mw.attention.balanced_layout(mesh, "cp", 4096, causal=True, window_size=(64, 0)))
        _, cp
    """
    if not isinstance(mesh, Mesh):
        raise LayoutError(f"balanced_layout's first argument is a Mesh, not {mesh!r}.")
    mesh.check_axis(axis, "balanced_layout")
    size, batch = integer(seq_len, "seq_len", 0), _batch_size(mask)
    bounds = mask_for(batch, size, size, **mask).bounds(span_of([range(batch)]), span_of([range(size)]))
    before = np.pad(np.diff(bounds).sum((0, 1, 3)).cumsum(), (1, 0))
    tried = []
    for spans in _candidates(before, mesh, axis):
        busiest = max(sum(int(before[part.stop] - before[part.start]) for part in span) for span in spans)
        tried.append((busiest, spans))
        if busiest * len(spans) <= _ENOUGH * before[-1]:
            break
    return Layout.of(mesh, [WHOLE, partition_with(min(tried, key=lambda pair: pair[0])[1], (axis,), mesh)])


def _batch_size(mask: dict[str, Any]) -> int:
    """Return the batch size that the mask options imply, or 1 if none of them has a batch dim."""
    shapes = {name: x.shape if isinstance(x, Tensor) else np.shape(np.array(x, object)) for name, x in mask.items()}
    return max((shape[0] for name, shape in shapes.items() if len(shape) > (name != "key_leftpad")), default=1)


def _candidates(before: np.ndarray, mesh: Mesh, axis: str) -> Iterator[Sequence[Span]]:
    """Yield ever finer ways to shard the sequence. `before[i]` is the total work of the queries before query i."""
    size, count = len(before) - 1, mesh.count([axis])
    yield Partition.of(Split("chunk", (axis,))).spans(size, mesh)
    yield Partition.of(Split("zigzag", (axis,))).spans(size, mesh)
    parts_per_rank = 1
    while parts_per_rank * count < size:
        parts_per_rank *= 2
        yield _assign_greedily(even_parts(size, parts_per_rank * count), before, count)


def _assign_greedily(parts: list[range], before: np.ndarray, count: int) -> list[Span]:
    """In each round, give every rank one of the heaviest parts left, and the least loaded rank the very heaviest."""
    work = np.array([before[part.stop] - before[part.start] for part in parts])
    loads, owners = np.zeros(count, np.int64), np.empty(len(parts), np.int64)
    for heaviest in np.argsort(-work, kind="stable").reshape(-1, count):
        owners[heaviest] = takers = np.argsort(loads, kind="stable")
        loads[takers] += work[heaviest]
    return [span_of(parts[i] for i in np.flatnonzero(owners == rank)) for rank in range(count)]
