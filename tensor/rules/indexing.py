"""Rules for operators that read or write at given indices.

Where the indexed dim is split, a rank looks up the indices that it holds and gives zeros for the rest. The result
is then a Partial sum.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from meshwright.base import torch_compat
from meshwright.base.errors import UnsupportedError
from meshwright.base.torch_compat import Operator
from meshwright.comm.world import communicator
from meshwright.placement.layout import Layout
from meshwright.placement.partition import WHOLE
from meshwright.placement.region import Span, length, locate
from meshwright.tensor.convert import from_local
from meshwright.tensor.dispatch.call import Kernel, OpCall, OpStrategy, splits
from meshwright.tensor.dispatch.registry import decomposition_for, overloads_of, rule, rule_for
from meshwright.tensor.dispatch.signature import Labels, Signature, aligned, read_signature, whole_in
from meshwright.tensor.dispatch.torch_function import torch_function_override
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.redistribute import reshard_for
from meshwright.tensor.spans import indices

aten = torch.ops.aten


def local_positions(index: Tensor, span: Span, size: int) -> Tensor:
    """Return the position of each index in the local shard that holds `span`, or -1 if it is not there.

    An index outside the dim fails as it would on one device: at once on the CPU, and by a device-side assert on a GPU.
    """
    return _table(span, size, index.device).index_select(0, index.flatten()).view(index.shape)


@lru_cache(maxsize=16)
def _table(span: Span, size: int, device: torch.device) -> Tensor:
    # The table outlives this call, so a dispatch mode that fakes tensors must not see it made.
    with torch_compat.without_dispatch_modes():
        table = torch.full((size,), -1, device=device)
        return table.index_copy_(0, indices(span, device), torch.arange(length(span), device=device))


rule(aten.embedding.default, "_ h, ... -> ... h", linear_in=(0,))


@rule_for(aten.embedding_dense_backward.default)
def _embedding_backward(call: OpCall) -> Signature | None:
    # Scaling by frequency needs every rank's indices.
    return None if call["scale_grad_by_freq"] else read_signature("... h, ... -> _ h", call, linear_in=(0,))


@torch_function_override(F.embedding)
def _embedding_by_rows(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, max_norm: float | None = None, **options: Any
) -> Any:
    """Look up in a table whose vocabulary is sharded. torch's backward would build the whole gradient on every rank."""
    if options.get("sparse") and weight.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError("A DistTensor has no sparse gradients. Give the embedding sparse=False.")
    if not isinstance(weight, DistTensor) or weight.ndim != 2 or not splits(weight, 0) or weight._spec.own_batches:
        return NotImplemented
    mesh, rank, size = weight.layout.mesh, communicator().rank, weight.shape[0]
    table, ids = weight.layout.with_partials(), input.layout if isinstance(input, DistTensor) else Layout.of(mesh)
    plain = max_norm is None and not options.get("scale_grad_by_freq")
    clash = ids.mesh != mesh or ids.partials or set(ids.split_axes) & set(table.split_axes)
    if not plain or clash or torch_compat.in_function_transform() or torch_compat.in_forward_mode():
        return NotImplemented
    if not -size <= (padding_idx or 0) < size:
        return NotImplemented
    rows, columns = table.partitions(2)
    # Ranks that look up different indices each have a partial value of the gradient.
    shard = reshard_for("embedding", weight, table).to_local(table.with_partials((a, "sum") for a in ids.split_axes))
    out = shard.sum(0)  # Without rows there is nothing to look up, but backward must still come this way.
    if rank in mesh:
        span, own = rows.span(size, mesh, rank), input.to_local() if isinstance(input, DistTensor) else input
        at = local_positions(own, span, size)
        padding = () if padding_idx is None else locate(span, (range(padding_idx % size, padding_idx % size + 1),))
        found = F.embedding(at.clamp(min=0), shard, padding[0].start if padding else None) if span else out
        out = found.masked_fill((at < 0).unsqueeze(-1), 0)
    layout = Layout.of(mesh, [*ids.partitions(input.ndim), columns], [(axis, "sum") for axis in rows.axes])
    return from_local(out, layout, (*input.shape, weight.shape[1]))


def _lookup_kernel(call: OpCall, strategy: OpStrategy) -> Kernel | None:
    """Make the kernel of `gather` or `index_select`, which gives zeros for the indices that other ranks hold."""
    op, dim, mesh, (x, _) = call.op, call.dim(), call.mesh, call.operands
    partition = strategy.inputs[0].partitions(x.ndim)[dim] if x.ndim else WHOLE

    def kernel(args: list[Any], kwargs: dict[str, Any], rank: int) -> Tensor:
        at = local_positions(args[2], partition.span(x.shape[dim], mesh, rank), x.shape[dim])
        missing = at < 0 if op is aten.gather.default else (at < 0).view(-1, *[1] * (x.ndim - dim - 1))
        return op(args[0], dim, at.clamp(min=0), **kwargs).masked_fill_(missing, 0)

    return kernel if partition else None


def _source_label(call: OpCall) -> str | None:
    """The indexed dim stays split if reducing the result is cheaper than gathering the source."""
    return "source" if 0 < prod(call.shape) <= prod(call.operands[0].shape) else None


def _matched(call: OpCall) -> list[str | int | None] | None:
    """Label the dims, besides the indexed one, in which all operands of a gather or scatter have the same size."""
    first, *others = [x.shape for x in call.operands]
    if not first or any(len(shape) != len(first) for shape in others):
        return None
    unequal = [dim for dim, size in enumerate(first) if any(shape[dim] != size for shape in others)]
    return whole_in([call["dim"], *unequal], len(first))


def _with(labels: Labels, dim: int, label: str | None) -> Labels:
    return [label if i == dim else other for i, other in enumerate(labels)]


@rule_for(aten.gather.default)
def _gather(call: OpCall) -> Signature | None:
    if (labels := _matched(call)) is None:
        return None
    source, picked = _with(labels, call.dim(), _source_label(call)), _with(labels, call.dim(), "picked")
    return Signature([source, picked], [picked], (0,), kernel=_lookup_kernel)


@rule_for(aten.index_select.default)
def _index_select(call: OpCall) -> Signature | None:
    x, index = call.operands
    if not x.ndim or index.ndim != 1:
        return None
    source, picked = (_with(range(x.ndim), call.dim(), label) for label in (_source_label(call), "picked"))
    return Signature([source, ["picked"]], [picked], (0,), kernel=_lookup_kernel)


@rule_for(overloads_of(*(f"scatter{kind}{end}" for kind in ("", "_add", "_reduce") for end in ("", "_"))))
def _scatter(call: OpCall) -> Signature | None:
    labels = _matched(call)
    return None if labels is None else Signature([labels] * len(call.operands), [labels])


@rule_for(overloads_of(*(f"index_{kind}{end}" for kind in ("add", "copy", "fill", "reduce") for end in ("", "_"))))
def _write_slices(call: OpCall) -> Signature | None:
    x, index, *sources = call.operands
    labels = whole_in([call["dim"]], x.ndim)
    if any(source.ndim not in (0, x.ndim) for source in sources):
        return None
    return Signature([labels, [None] * index.ndim, *(labels[: source.ndim] for source in sources)], [labels])


def _advanced(call: OpCall) -> tuple[Labels, list[Labels], Labels] | None:
    """Return the labels of x, of each index and of x[indices]. Masks give None, as the shape then depends on values."""
    given = {dim: index for dim, index in enumerate(call["indices"]) if index is not None}
    if not given or any(index.dtype not in (torch.int32, torch.int64) for index in given.values()):
        return None
    source = whole_in(list(given), call.operands[0].ndim)
    rest = [label for label in source if label is not None]
    # As in numpy, the indices' dims take the place of the indexed ones if those are adjacent, and come first if not.
    place = min(given) if max(given) - min(given) < len(given) else 0
    picked = aligned(max(index.ndim for index in given.values()))
    return source, [aligned(index.ndim) for index in given.values()], [*rest[:place], *picked, *rest[place:]]


@rule_for(aten.index.Tensor)
def _index(call: OpCall) -> Signature | None:
    if (labels := _advanced(call)) is None:
        return None
    source, index_labels, result = labels
    return Signature([source, *index_labels], [result], linear_in=(0,))


_PUTS = (aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)


@rule_for(*_PUTS)
def _index_put(call: OpCall) -> Signature | None:
    """Any rank's part of the target may be hit by any index, so the indices are whole."""
    if (labels := _advanced(call)) is None or call.operands[-1].ndim > len(labels[2]):
        return None
    target, index_labels, result = labels
    values = [label if label in target else None for label in result][len(result) - call.operands[-1].ndim :]
    return Signature([target, *([None] * len(labels) for labels in index_labels), values], [target])


@decomposition_for(*_PUTS)
def _put_by_mask(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`x[mask] = number` works element by element."""
    x, (mask, *others), value, *accumulate = args
    if others or mask is None or mask.dtype != torch.bool or value.ndim or any(accumulate[:1]):
        return NotImplemented
    if mask.shape != x.shape[: mask.ndim] or value.dtype != x.dtype:
        return NotImplemented
    mask = mask.view(*mask.shape, *[1] * (x.ndim - mask.ndim)) if x.ndim else mask
    return x.masked_fill(mask, value) if op is aten.index_put.default else x.masked_fill_(mask, value)
