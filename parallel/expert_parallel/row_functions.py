"""The torch functions that treat each row alone, and so can run on selected rows wherever those are.

Each returns NotImplemented for a call that it does not cover.
"""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import accumulate, pairwise
from math import prod
from operator import itemgetter, mul
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from meshwright.parallel.expert_parallel.experts import report_experts
from meshwright.parallel.expert_parallel.lazy import (
    Function,
    LoopCall,
    Rows,
    Weight,
    computed,
    mapped,
    tensors_of,
    writes,
)
from meshwright.parallel.expert_parallel.schedule import Expert, RowNode, RowStep
from meshwright.parallel.expert_parallel.selection import Selection
from meshwright.parallel.forward_wrapper import Args, Kwargs
from meshwright.placement.layout import Layout, Shape
from meshwright.tensor.dist_tensor import DistTensor, local_of
from meshwright.tensor.factories import ones

_ELEMENTWISE = frozenset(
    """add radd iadd sub rsub isub mul rmul imul div truediv rdiv rtruediv idiv itruediv pow ipow neg abs square sqrt
    rsqrt exp log erf tanh sigmoid relu relu6 leaky_relu elu selu gelu silu mish softplus hardtanh hardswish clamp clip
    clamp_min clamp_max maximum minimum where masked_fill to type float double half bfloat16 contiguous
    clone""".split()  # noqa: SIM905
)
_ALONG_DIM = {"sum": 1, "mean": 1, "softmax": 1, "glu": 1, "unsqueeze": 1, "squeeze": 1, "chunk": 2, "split": 2}
"""It gives the position of each function's `dim`."""
_RESHAPES = "view", "reshape", "flatten", "view_as", "reshape_as"


def name_of(function: Function) -> str:
    """Return a name that a function shares with its operator and its in-place form."""
    return str(getattr(function, "__name__", "")).strip("_")


def on_rows(call: LoopCall, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Run a function of which some operand is `Rows`."""
    name, first = name_of(function), args[0] if args else None
    if kwargs.keys() & {"out", "axis"} or function is Tensor.__float__:
        return NotImplemented
    if (
        name in _ELEMENTWISE
        and (isinstance(first, Rows) or name not in ("to", "type"))
        and (name, len(args)) != ("where", 1)
    ):
        if name == "to" and len(args) == 2 and isinstance(args[1], Tensor):
            args = first, args[1].device, args[1].dtype
        return row_by_row(call, function, args, kwargs)
    if name in ("cat", "concat"):
        return _cat(call, *args, **kwargs)
    if not isinstance(first, Rows):
        return NotImplemented
    if name == "type_as":
        return row_by_row(call, Tensor.to, (first, args[1].dtype), {})
    if name in ("layer_norm", "rms_norm") and len(args) > 1 and len(args[1]) <= len(first.node.row_shape):
        return row_by_row(call, function, args, kwargs)
    if name in _RESHAPES or (name, len(args)) == ("squeeze", 1):
        return _reshape(call, function, args, kwargs)
    if name in _ALONG_DIM:
        return _along_dim(call, function, args, kwargs)
    if name == "getitem":
        return subscript(call, *args)
    return _dropout(call, *args, **kwargs) if function is F.dropout else NotImplemented


def with_views_noted(function: Function, args: Args, kwargs: Kwargs, result: Any) -> Any:
    """Return the result of a function that has been put off, after recording whether it views the first operand."""
    name, (base, *rest) = name_of(function), args or [None]
    if not isinstance(base, Rows):
        return result
    if name == "contiguous" and result is base and base.is_view:  # Only the real view will tell whether this copies.
        result = Rows.of(base.call, base.node, base.lead)
        base.note_views([result], lambda x: [x.contiguous()])
    elif name in (*_RESHAPES, "squeeze", "unsqueeze"):
        shape = result.shape
        base.note_views([result], lambda x: [x.reshape(shape)])
    elif name in ("chunk", "split"):
        base.note_views(result, lambda x: function(x, *rest, **kwargs))
    elif name == "getitem" and not has_tensor(rest[0]):
        base.note_views([result], lambda x: [x[rest[0]]])
    return result


def has_tensor(index: Any) -> bool:
    return any(isinstance(x, Tensor | list) for x in (index if type(index) is tuple else [index]))


def row_by_row(call: LoopCall, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Note a function whose operands broadcast. It runs at an expert if all its rows are there, or for its weights."""
    tensors = tensors_of((args, kwargs))
    rows, in_place = [x for x in tensors if isinstance(x, Rows)], writes(function, kwargs)
    first, weights = rows[0], {x.expert for x in tensors if isinstance(x, Weight)}
    if len(weights) > 1 or (in_place and first is not args[0]) or not all(_fits(x, first) for x in tensors):
        return NotImplemented
    places: Collection[Expert | None] = weights or {x.node.expert for x in rows}
    # What `_fits` lets through has either a row for each of the first's, or none.
    by_row = [isinstance(x, Rows) or prod(x.shape[: max(x.ndim - len(first.node.row_shape), 0)]) != 1 for x in tensors]
    is_away = len(places) == 1 and (weights or sum(by_row) == len(rows))
    expert, tail = next(iter(places)) if is_away else None, len(first.node.row_shape)

    def run(operands: Sequence[Tensor]) -> Any:
        supply = iter([operands[0].clone(), *operands[1:]] if in_place else operands)
        local_args, local_kwargs = mapped((args_without_tensors, kwargs_without_tensors), lambda _: next(supply))
        return function(*local_args, **local_kwargs)

    blank = torch.empty(0, device="cpu")
    args_without_tensors, kwargs_without_tensors = mapped((args, kwargs), lambda _: blank)
    # A call without rows shows the results' shapes, and their dtypes under autocast.
    probes = [
        torch.ones((0,) * has_rows + tuple(x.shape[max(x.ndim - tail, 0) :]), dtype=x.dtype, device=x.device)
        for x, has_rows in zip(tensors, by_row, strict=True)
    ]
    probed = run(probes)
    if probed is probes[0] and not in_place:
        return first
    outputs = probed if isinstance(probed, tuple) else [probed]
    if not all(isinstance(x, Tensor) and x.device == first.device and x.shape[:1] == (0,) for x in outputs):
        return NotImplemented
    operands = [
        _node_of(call, x, first) if has_rows else _shared(call, x, tail)
        for x, has_rows in zip(tensors, by_row, strict=True)
    ]
    nodes, rest = (
        [x for x in operands if isinstance(x, RowNode)],
        [None if isinstance(x, RowNode) else x for x in operands],
    )

    def compute(number: int, *values: Tensor) -> Tensor:
        supply = iter(values)
        result = run([next(supply) if x is None else x for x in rest])
        return result[number] if isinstance(result, tuple) else result

    results = [
        call.schedule.add(
            RowStep(RowNode(first.node.selection, tuple(x.shape[1:]), x.dtype, expert), nodes, partial(compute, i))
        )
        for i, x in enumerate(outputs)
    ]
    if in_place:
        return first.assign(results[0])
    found = tuple(Rows.of(call, x, first.lead) for x in results)
    return found if isinstance(probed, tuple) else found[0]


def product(call: LoopCall, rows: Rows, matrix: Weight, bias: Tensor | None = None) -> Any:
    """Note `rows @ matrix + bias`, at the matrix's expert."""
    if matrix.ndim != 2 or rows.node.row_shape != matrix.shape[:1]:
        return NotImplemented
    if bias is not None and not (isinstance(bias, Weight) and bias.expert == matrix.expert and bias.ndim == 1):
        return NotImplemented
    dtype, other = (call.autocast if call.autocast and x.dtype != torch.float64 else x.dtype for x in (rows, matrix))
    if dtype != other:
        return NotImplemented
    report_experts(call.tokens.given, call.tokens.count, call.schedule.mesh, rows.numel() * matrix.shape[1])
    node = RowNode(rows.node.selection, tuple(matrix.shape[1:]), dtype, matrix.expert)
    if not matrix.is_stacked:
        weights = [_shared(call, x, 2) for x in (matrix.transposed(), bias) if x is not None]
        return Rows.of(call, call.schedule.add(RowStep(node, [rows.node], lambda x: F.linear(x, *weights))), rows.lead)
    matrices = call.derived(_own_matrices, matrix, dtype)
    out = Rows.of(call, call.schedule.add(RowStep(node, [rows.node], None, matrices)), rows.lead)
    return out if bias is None else row_by_row(call, _plus_bias, (out, bias), {})


def subscript(call: LoopCall, rows: Rows, index: Any) -> Any:
    """Note `rows[index]`, if that slices the rows or keeps them all."""
    entries, lead = index if type(index) is tuple else (index,), len(rows.lead)
    if not all(x is None or x is ... or type(x) in (int, slice) for x in entries):
        return NotImplemented
    if entries[:lead] == (slice(None),) * lead:
        entries = entries[lead - 1 :]
    elif lead == len(entries) == 1 and type(index) is slice and index.step in (None, 1):
        window = range(len(rows))[index]
        return sections(call, rows, [window.start, max(window.stop, window.start)])[0]
    elif entries[:1] != (...,) or sum(x is not None for x in entries[1:]) > len(rows.node.row_shape):
        return NotImplemented
    return row_by_row(call, Tensor.__getitem__, (rows, entries), {})


def _plus_bias(x: Tensor, bias: Tensor) -> Tensor:
    return x + bias.to(x.dtype)


def _own_experts(call: LoopCall, weight: Weight) -> Tensor:
    own = call.schedule.own_experts(weight.expert.total)
    stack = call.schedule.local(weight.parameter, weight.held_in).reshape(len(own), *weight.stored_shape)
    return stack.mT if weight.is_transposed else stack


def _own_matrices(call: LoopCall, weight: Weight, dtype: torch.dtype) -> Tensor:
    return _own_experts(call, weight).to(dtype)


def _own_parts(call: LoopCall, weight: Weight) -> Sequence[Tensor]:
    # The backward of a `select` would make zeros of the whole stack for each expert.
    return _own_experts(call, weight).unbind()


def _shared(call: LoopCall, x: Tensor, ndim: int) -> Tensor:
    """Return an operand without rows as a plain tensor of at most `ndim` dims. An expert's is for its ranks only."""
    if isinstance(x, Weight):
        own = call.schedule.own_experts(x.expert.total)
        if x.is_stacked:
            parts = call.derived(_own_parts, x)
            local = parts[x.expert.number - own.start] if x.expert.number in own else x.parameter
        else:
            local = call.schedule.local(x.parameter, x.held_in)
            local = local.T if x.is_transposed else local
        if x.expert.number not in own:
            return local
    else:
        # The copy keeps today's values, in case the tensor is written to before the step runs.
        tracked = isinstance(x, DistTensor) or x.requires_grad
        local = call.schedule.local(x.clone(), Layout.of(call.tokens.mesh)) if tracked else x.clone()
    return local.reshape(local.shape[-ndim:] if ndim else ()) if local.ndim > ndim else local


def _fits(x: Tensor, rows: Rows) -> bool:
    """Return whether a tensor broadcasts with some rows, and has either all their leading dims or none."""
    tail = len(rows.node.row_shape)
    if isinstance(x, Rows):
        return x.lead == rows.lead and x.ndim == rows.ndim and x.node.selection.equals(rows.node.selection)
    lead = tuple(x.shape[: max(x.ndim - tail, 0)])
    return x.ndim <= rows.ndim and (prod(lead) == 1 or (lead == rows.lead and not isinstance(x, Weight)))


def _node_of(call: LoopCall, x: Tensor, like: Rows) -> RowNode:
    return x.node if isinstance(x, Rows) else node_of(x, like.node.selection, tuple(x.shape[len(like.lead) :]))


def node_of(x: Tensor, selection: Selection, row_shape: Shape) -> RowNode:
    """Return a copy of a tensor that has one row for each of the selection."""
    return RowNode(selection, row_shape, x.dtype).set(
        selection.local(computed(x), (selection.size, *row_shape)).clone()
    )


def _along_dim(call: LoopCall, function: Function, args: Args, kwargs: Kwargs) -> Any:
    name, rows = name_of(function), args[0]
    place, lead = _ALONG_DIM[name], len(rows.lead)
    dim = args[place] if len(args) > place else kwargs.get("dim", 0 if place == 2 else None)
    if type(dim) is not int or writes(function, kwargs):
        return NotImplemented
    dim += (rows.ndim + (name == "unsqueeze")) * (dim < 0)
    if dim >= lead:
        if len(args) > place:
            return row_by_row(call, function, (*args[:place], dim - lead + 1, *args[place + 1 :]), kwargs)
        return row_by_row(call, function, args, kwargs | {"dim": dim - lead + 1})
    if name == "squeeze":
        return _reshape(call, function, args, kwargs)
    if place == 1 or (dim, lead) != (0, 1):
        return NotImplemented
    meta_args, meta_kwargs = _on_meta(args, kwargs)
    return sections(call, rows, [0, *accumulate(map(len, function(*meta_args, **meta_kwargs)))])


def _on_meta(args: Args, kwargs: Kwargs) -> Any:
    return mapped((args, kwargs), lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta") if x.ndim else int(x))


def _reshape(call: LoopCall, function: Function, args: Args, kwargs: Kwargs) -> Any:
    rows, node = args[0], args[0].node
    meta_args, meta_kwargs = _on_meta(args, kwargs)
    meta = function(*meta_args, **meta_kwargs)
    sizes = list(accumulate(meta.shape, mul))
    if meta.dtype != rows.dtype or node.selection.size not in sizes:
        return NotImplemented
    lead = sizes.index(node.selection.size) + 1
    if (shape := tuple(meta.shape[lead:])) != node.row_shape:
        if prod(shape) != prod(node.row_shape):
            return NotImplemented
        result = RowNode(node.selection, shape, node.dtype, node.expert, coordinate=node.coordinate)
        node = call.schedule.add(RowStep(result, [node], lambda x: x.reshape(len(x), *shape)))
    return Rows.of(call, node, tuple(meta.shape[:lead]))


def sections(call: LoopCall, rows: Rows, edges: Sequence[int]) -> tuple[Rows, ...]:
    """Return the runs of rows between these edges."""
    node, selection = rows.node, rows.node.selection
    before = np.concatenate([[0], (selection.holders == selection.place).cumsum()])
    found = []
    for start, stop in pairwise(edges):
        part = RowNode(Selection.of(selection.holders[start:stop], selection.mesh), node.row_shape, node.dtype)
        step = RowStep(part, [node], itemgetter(slice(int(before[start]), int(before[stop]))))
        found.append(Rows.of(call, call.schedule.add(step)))
    return tuple(found)


def _cat(call: LoopCall, tensors: Sequence[Tensor], dim: int = 0, **others: Any) -> Any:
    parts = [x for x in tensors if isinstance(x, Rows) and len(x.lead) == 1]
    if others or dim or len(parts) < len(tensors) or len({(x.node.row_shape, x.dtype) for x in parts}) > 1:
        return NotImplemented
    selection = Selection.of(np.concatenate([x.node.selection.holders for x in parts]), call.tokens.mesh)
    result = RowNode(selection, parts[0].node.row_shape, parts[0].dtype)
    return Rows.of(call, call.schedule.add(RowStep(result, [x.node for x in parts], lambda *values: torch.cat(values))))


def _dropout(call: LoopCall, rows: Rows, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """The mask is drawn at home, as for any DistTensor, so that it does not depend on the mesh."""
    if not (training and p):
        return rows
    node = rows.node
    kept = ones(
        (node.selection.size, *node.row_shape), layout=node.selection.layout, dtype=node.dtype, device=rows.device
    )
    mask = RowNode(node.selection, node.row_shape, node.dtype).set(local_of(F.dropout(kept, p)))
    result = call.schedule.add(
        RowStep(RowNode(node.selection, node.row_shape, node.dtype, node.expert), [node, mask], mul)
    )
    return rows.assign(result) if inplace else Rows.of(call, result, rows.lead)
