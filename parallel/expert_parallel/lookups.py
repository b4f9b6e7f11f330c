"""Reads and writes the rows of the tokens that an index selects, each on the rank that holds it.

Each function returns NotImplemented for a call that it does not cover.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright.parallel.expert_parallel.lazy import Lazy, LoopCall, Rows, computed, joined, unseen_use
from meshwright.parallel.expert_parallel.row_functions import node_of, subscript
from meshwright.parallel.expert_parallel.schedule import RowNode, RowStep
from meshwright.parallel.expert_parallel.selection import CHOICES, Hits, Selection
from meshwright.placement.layout import Layout
from meshwright.tensor.aliasing import AliasSet
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.redistribute import reshard


class Lookups:
    """The lookups of one call. A write to a tensor waits for `finish`, like the steps that compute its values."""

    def __init__(self, call: LoopCall) -> None:
        self.call, self.tokens = call, call.tokens
        self._written: dict[AliasSet, tuple[Tensor, RowNode]] = {}
        """It has each tensor with writes to come, by its memory, and the node of its rows after them."""

    def waits(self, x: Tensor) -> bool:
        """Return whether there are writes to come to a tensor's memory."""
        return bool(self._written) and isinstance(x, DistTensor) and _memory(x) in self._written

    def finish_for(self, *tensors: Tensor) -> None:
        """Make sure that these tensors can be read."""
        if any(map(self.waits, tensors)):
            self.finish()

    def finish(self) -> None:
        """Run all steps, and carry out the writes."""
        if self._written:
            with self.call.in_own_state():
                written = self.abandon()
                for target, node in written:
                    target.copy_(joined(self.call, node).reshape(target.shape))

    def abandon(self) -> list[tuple[Tensor, RowNode]]:
        written, self._written = self._written, {}
        for memory in written:
            memory.refuse_reads(None)
        return list(written.values())

    def nonzero(self, mask: Tensor, as_tuple: bool = False) -> Any:
        if type(mask) is not DistTensor or mask.layout.mesh != self.tokens.mesh or self.waits(mask):
            return NotImplemented
        if (hits := self.tokens.hits(mask)) is None:
            return NotImplemented
        if as_tuple:
            return tuple(self._coordinate(hits, dim) for dim in range(mask.ndim))
        node = RowNode(hits.selection, (mask.ndim,), torch.int64, coordinate=(hits, 0) if mask.ndim == 1 else None)
        return Rows.of(self.call, node.set(torch.stack([hits.coordinate(dim) for dim in range(mask.ndim)], 1)))

    def read(self, x: Tensor, index: Any) -> Any:
        """Do what `x[index]` does."""
        entries = list(index) if type(index) is tuple else [index]
        lifted = bool(entries) and entries[0] is None
        indices, rest = _leading_indices(entries[lifted:])
        if any(type(entry) is not slice and entry is not None and entry is not ... for entry in rest):
            return NotImplemented
        if (found := self._located(x, indices)) is None:
            return NotImplemented
        selection, positions, dims = found
        shape = tuple(x.shape[dims:])
        step = RowStep(
            RowNode(selection, shape, x.dtype), [self._rows_of(x, dims)], lambda own: _merged(own, shape)[positions]
        )
        rows = Rows.of(self.call, self.call.schedule.add(step), (1, selection.size) if lifted else None)
        return subscript(self.call, rows, (*[slice(None)] * (1 + lifted), *rest)) if rest else rows

    def write(self, x: Tensor, index: Any, values: Any, *, adds: bool, in_place: bool = True) -> Any:
        """Set `x[index]` to the values, or add them to it."""
        indices, rest = _leading_indices(list(index) if type(index) is tuple else [index])
        if not any(isinstance(part, Rows) for part in (values, *indices)) or not isinstance(values, Tensor):
            return NotImplemented
        if any(entry is not ... and entry != slice(None) for entry in rest) or values.dtype != x.dtype:
            return NotImplemented
        if (in_place and isinstance(x, Lazy)) or (found := self._located(x, indices)) is None:
            return NotImplemented
        selection, positions, dims = found
        if values.shape != (selection.size, *(shape := tuple(x.shape[dims:]))):
            return NotImplemented
        is_aligned = isinstance(values, Rows) and len(values.lead) == 1 and values.node.selection.equals(selection)
        self.finish_for(values, *([] if in_place else [x]))
        source = values.node if isinstance(values, Rows) and is_aligned else node_of(values, selection, shape)

        def then(function: Callable[..., Tensor], *inputs: RowNode) -> RowNode:
            result = RowNode(self.tokens.all(prod(x.shape[:dims])), shape, x.dtype)
            return self.call.schedule.add(RowStep(result, inputs, function))

        def written(own: Tensor, rows: Tensor) -> Tensor:
            own = _merged(own, shape)
            return own.index_add_(0, positions, rows) if adds else own.index_put_((positions,), rows)

        # All the writes to a tensor go to one copy of this rank's rows.
        node = self._rows_of(x, dims)
        node = then(written, node if self.waits(x) else then(lambda own: _merged(own, shape).clone(), node), source)
        if not in_place:
            return Rows.of(self.call, node, tuple(x.shape[:dims]))
        if not isinstance(x, DistTensor):  # Nothing would tell when a plain tensor is read.
            return x.copy_(joined(self.call, node).reshape(x.shape))
        self._written[_memory(x)] = x, node
        _memory(x).refuse_reads(unseen_use)
        return x

    def _coordinate(self, hits: Hits, dim: int) -> Rows:
        node = RowNode(hits.selection, (), torch.int64, coordinate=(hits, dim))
        return Rows.of(self.call, node.set(hits.coordinate(dim)))

    def _rows_of(self, x: Tensor, dims: int) -> RowNode:
        """Return a node of all this rank's rows of x, as the writes so far have left them."""
        selection = self.tokens.all(prod(x.shape[:dims]))
        if isinstance(x, Rows) and x.node.selection.layouts:
            return x.node
        if isinstance(x, DistTensor) and self.waits(x):
            target, node = self._written[_memory(x)]
            if target is x:
                return node
            self.finish()
        return RowNode(selection, tuple(x.shape[dims:]), x.dtype).set(self.tokens.local(computed(x), dims))

    def _located(self, x: Tensor, indices: Sequence[Any]) -> tuple[Selection, Tensor, int] | None:
        """Return the rows that indices select, their places among this rank's, and how many dims of x they take."""
        if len(indices) == 1 and isinstance(mask := indices[0], Tensor) and mask.dtype == torch.bool:
            if mask.shape != x.shape[: mask.ndim] or not mask.ndim or mask.numel() % self.tokens.count:
                return None
            found = self.nonzero(mask, as_tuple=True)
            indices = computed(mask).nonzero(as_tuple=True) if found is NotImplemented else found
        dims, shape = len(indices), tuple(x.shape[: len(indices)])
        if not indices or len(shape) < dims or not x.numel() or prod(shape) % self.tokens.count:
            return None
        if any(isinstance(i, Tensor) and (i.ndim > 1 or i.dtype not in (torch.int32, torch.int64)) for i in indices):
            return None
        if _is_scalar(indices[0]) or x.device != self.tokens.device:
            return None
        if type(x) is DistTensor and x.layout.mesh != self.tokens.mesh:
            return None
        if located := self._located_by_hits(shape, indices):
            return *located, dims
        if type(x) is Tensor and not any(isinstance(i, Lazy | DistTensor) for i in indices):
            return None
        numbers = [self.on_host(i) for i in indices]
        if not all(((-size <= i) & (i < size)).all() for i, size in zip(numbers, shape, strict=True)):
            return None
        return *self.tokens.select(np.ravel_multi_index(numbers, shape, "wrap"), prod(shape)), dims

    def _located_by_hits(self, shape: Sequence[int], indices: Sequence[Any]) -> tuple[Selection, Tensor] | None:
        """Indices that come from one `nonzero`, with the tokens' first, select only rows that their rank holds."""
        origins = [i.node.coordinate if isinstance(i, Rows) else None for i in indices]
        if origins[0] is None:
            return None
        hits, covered, flat = origins[0][0], 1, torch.zeros_like(origins[0][0].flat)
        for place, (index, origin, size) in enumerate(zip(indices, origins, shape, strict=True)):
            is_hit = origin is not None and origin[0] is hits and hits.shape[origin[1]] <= size
            if covered % self.tokens.count or not place:
                if not (origin and is_hit and origin[1] == hits.start + place and hits.shape[origin[1]] == size):
                    return None
                covered *= size
            elif not is_hit and not (type(index) is int and -size <= index < size):
                return None
            flat = flat * size + (index.node.local if is_hit else index % size)
        each = prod(shape) // self.tokens.count
        return hits.selection, hits.tokens * each + flat % each

    def on_host(self, index: Any) -> Any:
        """Return integers as an array that every rank has."""
        if isinstance(index, Tensor):
            self.finish_for(index)
            index = computed(index)
            if isinstance(index, DistTensor):
                index = reshard(index, Layout.of(index.layout.mesh), CHOICES).to_local()
            return index.cpu().numpy().astype(np.int64)
        return np.asarray(index, np.int64)


def _leading_indices(entries: list[Any]) -> tuple[list[Any], list[Any]]:
    """Cut a subscript after its first tensors, integers and lists of integers."""

    def is_index(entry: Any) -> bool:
        return isinstance(entry, Tensor) or type(entry) is int or (type(entry) is list and {*map(type, entry)} <= {int})

    count = next((i for i, entry in enumerate(entries) if not is_index(entry)), len(entries))
    return entries[:count], entries[count:]


def _is_scalar(index: Any) -> bool:
    return type(index) is int or (isinstance(index, Tensor) and not index.ndim)


def _merged(rows: Tensor, shape: Sequence[int]) -> Tensor:
    return rows if rows.shape[1:] == shape else rows.reshape(rows.numel() // prod(shape), *shape)


def _memory(x: DistTensor) -> AliasSet:
    aliases = x._aliases
    while aliases.copied_view:
        aliases = aliases.copied_view.base.aliases
    return aliases
