"""Rules for views, and for the operators of their backward passes."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import torch

from meshwright.base.torch_compat import Operator
from meshwright.placement.dim_cut import dim_cut
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Partition
from meshwright.placement.views import held_before, padded, reshaped, sliced, split_again
from meshwright.tensor.dispatch.call import OpCall, OpStrategy, argument, splits
from meshwright.tensor.dispatch.propagate import sized
from meshwright.tensor.dispatch.registry import decomposition_for, rule, rule_for
from meshwright.tensor.dispatch.signature import Labels, Signature, aligned, whole_in
from meshwright.tensor.spec import spec_for

aten = torch.ops.aten


@rule_for(aten.alias.default)
def _alias(call: OpCall) -> OpStrategy:
    return OpStrategy([call.operands[0].layout], [call.operands[0].layout])


@rule_for(
    aten.view.default,
    aten._unsafe_view.default,
    aten._reshape_alias.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
def _reshape(call: OpCall) -> OpStrategy:
    [x], shape = call.operands, call.shape
    # Try as it is, then with one dim gathered, inner ones first, then with all.
    options = [x.layout, *(x.layout.with_partition(dim) for dim, _ in reversed(x.layout.dims))]
    options.append(Layout.of(call.mesh, (), x.layout.partials))
    for source in options if shape or not x.shape else [call.replicated]:
        if target := reshaped(source, x.shape, shape):
            break
    assert target is not None
    if source != x.layout and shape:
        source, target = split_again(x.layout, source, x.shape, shape) or (source, target)
    spec = spec_for(shape, None, target, False)
    return OpStrategy([source], [target], lambda args, _, rank: args[0].reshape(spec.local_shape(rank)))


@rule_for(aten.t.default, aten.transpose.int, aten.permute.default)
def _permute(call: OpCall) -> Signature:
    ndim = len(call.shape)
    order = list(range(ndim))
    if call.op is aten.permute.default:
        order = [dim % ndim for dim in call["dims"]]
    elif ndim > 1:
        a, b = (0, 1) if call.op is aten.t.default else (call.dim("dim0"), call.dim("dim1"))
        order[a], order[b] = b, a
    return Signature([range(ndim)], [order], linear_in=(0,))


@rule_for(aten.expand.default)
def _expand(call: OpCall) -> Signature:
    return Signature([aligned(call.operands[0].ndim)], [aligned(len(call.shape))], linear_in=(0,), kernel=sized(1))


_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor)


@rule_for(*_SPLITS)
def _split(call: OpCall) -> Signature:
    labels = whole_in([call["dim"]], call.operands[0].ndim)
    return Signature([labels], [labels] * len(call.outputs), linear_in=(0,))


@decomposition_for(*_SPLITS)
def _split_a_split_dim(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Slices stay where they are. So each section of a fused weight comes out evenly split, with no message."""
    x, dim = args[0], argument(op, args, kwargs, "dim")
    if not splits(x, dim):
        return NotImplemented
    ends = accumulate(part.shape[dim] for part in op(torch.empty(x._spec.shape, device="meta"), *args[1:], **kwargs))
    return [aten.slice.Tensor(x, dim, start, stop) for start, stop in pairwise([0, *ends])]


@rule_for(aten.slice.Tensor, aten.slice_backward.default)
def _slice(call: OpCall) -> OpStrategy:
    """A run of a split dim stays where it is, and so does its gradient. A strided slice needs the dim whole."""
    [x], op, mesh, shape = call.operands, call.op, call.mesh, call.shape
    dim, step, forward = call.dim(), call["step"], call.op is aten.slice.Tensor
    size = (x.shape if forward else shape)[dim]
    window = range(size)[call["start"] : call["end"]]
    stays = step == 1 and (forward or not _is_edge(x.partitions[dim], len(window), size, mesh))
    source = x.layout if stays else x.layout.with_partition(dim)
    given = source.partitions(x.ndim)[dim]
    derived = (sliced if forward else padded)(given, size, window, mesh)
    target = source.with_partition(dim, derived)
    uncut, spec = given if forward else derived, spec_for(shape, None, target, False)

    @cache
    def local_arguments(rank: int) -> tuple[Any, ...]:
        bounds = [held_before(uncut, size, bound, mesh, rank) for bound in (window.start, window.stop)]
        return *([] if forward else [spec.local_shape(rank)]), dim, *bounds, step

    return OpStrategy([source], [target], lambda args, _, rank: op(args[0], *local_arguments(rank)))


def _is_edge(partition: Partition, length: int, size: int, mesh: Mesh) -> bool:
    """Return whether a slice is so short that only some ranks hold it, as the part that a shift wraps around is.

    Its gradient does not show how the rest was split. If those ranks took all the zeros around it, adding another
    gradient would move the whole dim. So it is gathered, and each rank later keeps the zeros that it needs.
    """
    return (
        bool(partition) and length * mesh.count(partition.axes) <= size and dim_cut(partition, length, mesh).has_empty
    )


def with_dim(ndim: int, dim: int) -> tuple[Labels, Labels]:
    """Return labels for a tensor of `ndim` dims with `dim` whole, and labels for the same tensor without that dim."""
    return [None if i == dim % ndim else i for i in range(ndim)], [i for i in range(ndim) if i != dim % ndim]


@rule_for(aten.select.int, aten.unbind.int)
def _select(call: OpCall) -> Signature:
    outputs = call.outputs
    larger, smaller = with_dim(call.operands[0].ndim, call["dim"])
    return Signature([larger], [smaller] * len(outputs), linear_in=(0,))


@decomposition_for(aten.select.int)
def _select_from_split_dim(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Slice first, so that only the selected part has to move."""
    x, dim, index = args
    shape = x._spec.shape
    if not -len(shape) <= dim < len(shape) or dim % len(shape) not in dict(x.layout.dims):
        return NotImplemented
    if shape[dim] == 1 or not -shape[dim] <= index < shape[dim]:
        return NotImplemented
    return op(aten.slice.Tensor(x, dim, index % shape[dim], index % shape[dim] + 1), dim, 0)


@rule_for(aten.select_backward.default)
def _select_backward(call: OpCall) -> Signature:
    larger, smaller = with_dim(len(call.shape), call["dim"])
    return Signature([smaller], [larger], linear_in=(0,), kernel=sized(1))


@rule_for(aten.diagonal.default, aten.diagonal_backward.default)
def _diagonal(call: OpCall) -> Signature:
    forward = call.op is aten.diagonal.default
    matrix = whole_in([call["dim1"], call["dim2"]], call.operands[0].ndim if forward else len(call.shape))
    line = [*(label for label in matrix if label is not None), None]
    return Signature([matrix], [line], (0,)) if forward else Signature([line], [matrix], (0,), kernel=sized(1))


@rule_for(aten.unfold.default, aten.unfold_backward.default)
def _unfold(call: OpCall) -> Signature | None:
    forward = call.op is aten.unfold.default
    ndim = call.operands[0].ndim if forward else len(call.shape)
    line = whole_in([call["dimension" if forward else "dim"]], ndim)
    if not ndim:
        return None
    windows = [*line, None]
    return Signature([line], [windows], (0,)) if forward else Signature([windows], [line], (0,), kernel=sized(1))


rule(aten._conj.default, "... -> ...", linear_in=(0,))
rule(aten._neg_view.default, "... -> ...", linear_in=(0,))
rule(aten.view_as_real.default, "... -> ... _")
rule(aten.view_as_complex.default, "... _ -> ...")


@rule_for(aten.view.dtype)
def _reinterpret(call: OpCall) -> Signature:
    [x] = call.operands
    labels = whole_in([] if x.shape == call.shape else [-1], x.ndim)
    return Signature([labels], [labels])
