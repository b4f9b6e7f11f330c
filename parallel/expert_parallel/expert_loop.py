"""Runs a model's own loop over its experts so that each rank computes only its own, on the tokens that chose them.

The loop's code runs as it is written, under a torch function mode. That knows a few things that such loops do: find an
expert's tokens, take their rows, multiply those by the expert's weights, and add the results to an output. It notes
them in a `Schedule`. Any other function first has its operands computed, and runs on DistTensors as it does anywhere.
So the mode decides what is sent, and never what is computed.
"""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from meshwright.base import torch_compat
from meshwright.parallel.containers import replaced, tensor_paths
from meshwright.parallel.expert_parallel.experts import expert_axes
from meshwright.parallel.expert_parallel.forms import Experts, experts_in, layout_of
from meshwright.parallel.expert_parallel.lazy import (
    Function,
    Lazy,
    LoopCall,
    Rows,
    Weight,
    Zeros,
    call_computed,
    computed,
    mapped,
    on_mesh,
    reads_metadata,
    refuse_missed_gradient,
    tensors_of,
    writes,
)
from meshwright.parallel.expert_parallel.lookups import Lookups
from meshwright.parallel.expert_parallel.routing import FROM_EXPERTS, TO_EXPERTS
from meshwright.parallel.expert_parallel.row_functions import (
    has_tensor,
    name_of,
    node_of,
    on_rows,
    product,
    sections,
    with_views_noted,
)
from meshwright.parallel.expert_parallel.schedule import Expert
from meshwright.parallel.forward_wrapper import Args, Kwargs, Method
from meshwright.parallel.model_adapter import ModelAdapter
from meshwright.placement.layout import Layout, Shape
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import WHOLE, Partition
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.redistribute import reshard

_is_inside: ContextVar[bool] = ContextVar("in_expert_loop", default=False)
in_expert_loop = _is_inside.get

_GROUPED = {"rows", "matrices", "offs"}
_TRANSPOSES = Tensor.T.__get__, Tensor.mT.__get__, Tensor.t, torch.t  # type: ignore[attr-defined]


@dataclass(frozen=True, eq=False)
class ExpertLoop:
    """A wrapper of the methods of a module that routes tokens to experts."""

    module: nn.Module
    adapter: ModelAdapter
    expert_mesh: Mesh
    mesh: Mesh

    def __call__(self, method: Method, args: Args, kwargs: Kwargs) -> Any:
        hidden = next((x for _, x in tensor_paths((args, kwargs)) if x.is_floating_point() and x.ndim > 1), None)
        if in_expert_loop() or hidden is None or not hidden.numel():
            return method(*args, **kwargs)
        if isinstance(hidden, DistTensor) and hidden.layout.mesh != self.mesh:
            return method(*args, **kwargs)
        if torch_compat.has_backward_hooks(self.module):  # torch runs those by an autograd function.
            return method(*args, **kwargs)
        mode = _LoopMode(LoopCall(hidden, self.expert_mesh, self.mesh), list(experts_in(self.module, self.adapter)))
        outer = _is_inside.set(True)
        try:
            with mode:
                output = method(*args, **kwargs)
            mode.lookups.finish()
        finally:
            _is_inside.reset(outer)
            mode.lookups.abandon()
        for name, buffer in list(self.module.named_buffers(remove_duplicate=False)):
            if isinstance(buffer, Lazy):
                owner, _, key = name.rpartition(".")
                setattr(self.module.get_submodule(owner), key, buffer.computed())
        return replaced(output, computed) if any(isinstance(x, Lazy) for _, x in tensor_paths(output)) else output


class _LoopMode(TorchFunctionMode):
    def __init__(self, call: LoopCall, experts: Sequence[Experts]) -> None:
        super().__init__()
        self.call, self.lookups, self.mesh = call, Lookups(call), call.schedule.mesh
        self._stacked = [x for x in experts if x.names]
        self._listed = {id(x): Expert(i, own.count) for own in experts for x, i in own.parameters() if i is not None}
        self._batch_layout: Layout | None = None
        """The layout that the rows of a batched product had before they were sent to their experts."""

    def __torch_function__(
        self, function: Function, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, kwargs = tuple(args), dict(kwargs or {})
        if reads_metadata(function):
            return function(*args, **kwargs)
        if function is torch.zeros and (zeros := Zeros.of(self.call, args, kwargs)) is not None:
            return zeros
        tensors = tensors_of((args, kwargs))
        if not all(type(x) in (Tensor, Zeros) for x in tensors):
            for x in tensors:
                if isinstance(x, Zeros):
                    x.make_distributed()
            refuse_missed_gradient(function, args, kwargs)
        args, kwargs = mapped((args, kwargs), self._current)
        tensors = tensors_of((args, kwargs))
        is_plain = all(type(x) is Tensor for x in tensors)
        if not is_plain and (result := self._noted(function, args, kwargs)) is not NotImplemented:
            for x in tensors:
                if isinstance(x, Rows) and x is not result:
                    x.was_read = True
            return with_views_noted(function, args, kwargs, result)
        self.lookups.finish_for(*tensors)
        if tensors and type(tensors[0]) is DistTensor and writes(function, kwargs):
            self.call.before_write(tensors[0])
        if self.mesh != self.call.tokens.mesh and len(tensors) > 1 and not writes(function, kwargs):
            args, kwargs = mapped((args, kwargs), lambda x: on_mesh(x, self.call.tokens.mesh))
        return call_computed(function, args, kwargs)

    def _current(self, x: Tensor) -> Tensor:
        """Return what a lazy tensor has turned into, if it has. Zeros, and one of an earlier call, must do so now."""
        is_due = isinstance(x, Lazy) and (x.is_due() or x.call is not self.call)
        return computed(x) if is_due else x

    def _noted(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        name, first = name_of(function), args[0] if args else None
        if name in ("nonzero", "where") and len(args) == 1 and kwargs.keys() <= {"as_tuple"}:
            return self.lookups.nonzero(args[0], name == "where" or kwargs.get("as_tuple", False))
        if "out" in kwargs or (name == "get" and function not in _TRANSPOSES) or not self.call.is_in_own_state():
            return NotImplemented
        if isinstance(first, Tensor):
            for attempt in (self._of_weights, self._product, self._grouped_product, self._lookup):
                if (result := attempt(function, name, args, kwargs)) is not NotImplemented:
                    return result
        tensors = tensors_of((args, kwargs))
        if not any(isinstance(x, Rows) for x in tensors) or any(map(self.lookups.waits, tensors)):
            return NotImplemented
        if writes(function, kwargs) and not isinstance(first, Rows):
            return NotImplemented
        return on_rows(self.call, function, *mapped((args, kwargs), self._as_weight))

    def _as_weight(self, x: Tensor) -> Tensor:
        if (expert := self._listed.get(id(x))) is None:
            return x
        return Weight.of(self.call, x, layout_of(len(x), expert.total, expert.number, self.mesh), expert, None)

    def _stack_of(self, x: Tensor) -> tuple[Tensor, int] | None:
        """Return the parameter of all experts that x is or views, with their number."""
        if type(x) is DistTensor:
            # An adapter may have put another tensor in the parameter's place since the call began.
            for experts in self._stacked:
                for parameter, _ in experts.parameters():
                    if isinstance(parameter, DistTensor) and parameter._aliases is x._aliases:
                        return parameter, experts.count
        return None

    def _of_weights(self, function: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
        """Transpose an expert's matrix, or take an expert out of a parameter that holds them all."""
        x = args[0]
        if isinstance(weight := self._as_weight(x), Weight):
            swaps = function in (Tensor.transpose, torch.transpose) and {dim % 2 for dim in args[1:]} == {0, 1}
            return weight.transposed() if x.ndim == 2 and (swaps or function in _TRANSPOSES) else NotImplemented
        if name not in ("getitem", "unbind") or kwargs or not (stack := self._stack_of(x)):
            return NotImplemented
        parameter, total = stack
        if (x.numel(), x.dtype) != (parameter.numel(), parameter.dtype) or not x.is_contiguous() or len(x) % total:
            return NotImplemented
        if self.call.grad_enabled and parameter.requires_grad and x is not parameter and x.grad_fn is None:
            return NotImplemented  # It was detached.

        def expert(number: int, shape: Shape) -> Weight:
            layout = layout_of(len(parameter), total, None, self.mesh)
            return Weight.of(self.call, parameter, layout, Expert(number, total), shape)

        index, each = args[1] if len(args) > 1 else 0, len(x) // total
        if name == "unbind":
            return (
                tuple(expert(i, tuple(x.shape[1:])) for i in range(total))
                if (index, each) == (0, 1)
                else NotImplemented
            )
        if type(index) is slice:
            rows = range(len(x))[index]
            is_one = len(rows) == each and rows.step == 1 and rows.start % each == 0
            return expert(rows.start // each, (each, *x.shape[1:])) if is_one else NotImplemented
        if isinstance(index, Tensor) and not index.ndim and index.dtype in (torch.int32, torch.int64):
            index = int(index)
        is_one = type(index) is int and each == 1 and -total <= index < total
        return expert(index % total, tuple(x.shape[1:])) if is_one else NotImplemented

    def _product(self, function: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
        if (function is not F.linear and (name not in ("matmul", "mm", "bmm") or kwargs)) or len(args) < 2:
            return NotImplemented
        rows, [weight, *bias] = args[0], mapped([*args[1:], *kwargs.values()], self._as_weight)
        if not isinstance(weight, Weight):
            stack = None if function is F.linear or isinstance(rows, Lazy) else self._stack_of(weight)
            is_batched = stack and rows.ndim == weight.ndim == 3 and len(rows) == len(weight) == stack[1]
            return self._batched_product(function, rows, weight) if is_batched else NotImplemented
        if isinstance(rows, Weight) or weight.ndim != 2 or rows.ndim < 2 or (name == "mm" and rows.ndim > 2):
            return NotImplemented
        if not isinstance(rows, Rows) or len(rows.node.row_shape) != 1:
            if not (size := prod(rows.shape[:-1])) or size % self.call.tokens.count:
                return NotImplemented
            self.lookups.finish_for(rows)
            node = node_of(rows, self.call.tokens.all(size), tuple(rows.shape[-1:]))
            rows = Rows.of(self.call, node, tuple(rows.shape[:-1]))
        return product(self.call, rows, weight.transposed() if function is F.linear else weight, *bias)

    def _grouped_product(self, function: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
        """Do what `grouped_mm` does to rows that are sorted by expert."""
        given = dict(zip(("rows", "matrices", "offs"), args, strict=False)) | kwargs
        if name != "grouped_mm" or len(args) > 3 or {key for key, x in given.items() if x is not None} != _GROUPED:
            return NotImplemented
        rows, matrices = given["rows"], given["matrices"]
        if not (isinstance(rows, Rows) and rows.ndim == 2 and matrices.ndim == 3 and rows.dtype == matrices.dtype):
            return NotImplemented
        is_transposed = not matrices.is_contiguous()
        weights = self._of_weights(Tensor.unbind, "unbind", (matrices.mT if is_transposed else matrices,), {})
        edges = [0, *self.lookups.on_host(given["offs"]).tolist()]
        if (
            weights is NotImplemented
            or len(edges) != len(weights) + 1
            or edges != sorted(edges)
            or edges[-1] != len(rows)
        ):
            return NotImplemented
        pairs = zip(sections(self.call, rows, edges), weights, strict=True)
        parts = [product(self.call, part, x.transposed() if is_transposed else x) for part, x in pairs]
        return NotImplemented if parts[0] is NotImplemented else on_rows(self.call, torch.cat, (parts,), {})

    def _batched_product(self, function: Function, rows: Tensor, matrices: DistTensor) -> Any:
        """Multiply equally many rows for each expert, at the experts. They return once they have the tokens' width."""
        axes, layout = expert_axes(self.mesh), rows.layout if isinstance(rows, DistTensor) else None
        is_apart = self.mesh != self.call.tokens.mesh
        self.lookups.finish_for(rows)
        if is_apart or (layout and any(dim and {*part.axes} & {*axes} for dim, part in layout.dims)):
            self._batch_layout = layout or Layout.of(self.call.tokens.mesh)
            others = [axis for axis in self.mesh.axes if axis not in axes and self.mesh.count([axis]) > 1]
            rows = reshard(rows, Layout.of(self.mesh, [Partition.chunks(axes), Partition.chunks(others)]), TO_EXPERTS)
        out = function(rows, matrices)
        if self._batch_layout and (is_apart or out.shape[-1] == self.call.tokens.width):
            [first, tokens, _], back = self._batch_layout.partitions(3), self._batch_layout.mesh
            # Where the tokens are replicated, the sum over the experts is cheaper to reduce than its terms to gather.
            spare = [axis for axis in axes if not is_apart and axis not in tokens.axes]
            return reshard(out, Layout.of(back, [first or Partition.chunks(spare), tokens, WHOLE]), FROM_EXPERTS)
        return out

    def _lookup(self, function: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
        x, lookups = args[0], self.lookups
        if isinstance(x, Weight) or id(x) in self._listed or self._stack_of(x):
            return NotImplemented
        if name == "getitem" and not (isinstance(x, Rows) and not has_tensor(args[1])):
            return lookups.read(x, args[1])
        if name == "setitem":
            return NotImplemented if lookups.write(x, args[1], args[2], adds=False) is NotImplemented else None
        if name in ("index_select", "index_add"):
            given = dict(zip(("dim", "index", "source"), args[1:], strict=False)) | kwargs
            if (
                given.keys() - {"source"} == {"dim", "index"}
                and given["dim"] == 0
                and given["index"].dtype != torch.bool
            ):
                if name == "index_select":
                    return lookups.read(x, given["index"])
                in_place = writes(function, kwargs)
                return lookups.write(x, given["index"], given.get("source"), adds=True, in_place=in_place)
        return NotImplemented
