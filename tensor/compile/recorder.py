"""Records a `LocalGraph` while the ordinary dispatch runs a call on real tensors. So it has no rules of its own."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from meshwright.base import torch_compat
from meshwright.base.injection import injectable, injected
from meshwright.base.kept_results import current_pass, is_worth_keeping
from meshwright.base.torch_compat import Operator
from meshwright.comm.communicator import Communicator, Tag
from meshwright.comm.order_check import agree_on_call
from meshwright.comm.world import communicator
from meshwright.reshard.executor import begin
from meshwright.reshard.planner.plan import Plan
from meshwright.tensor.compile.detached_graph import spec_of, wrapped
from meshwright.tensor.compile.local_graph import (
    CallState,
    EagerCall,
    LocalGraph,
    Node,
    ResultMeta,
    Value,
    View,
    can_write,
)
from meshwright.tensor.compile.opaque import Function, OpaqueTensor, is_recording, run_opaque
from meshwright.tensor.compile.opaque_call import OpaqueBackward, OpaqueCall, RecordedOperand
from meshwright.tensor.debug import report_fallback
from meshwright.tensor.dispatch.flops import Product, report_product
from meshwright.tensor.dist_tensor import DistTensor, local_of

aten = torch.ops.aten

_READS_VALUES = frozenset([torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape])

_OFFSETS = {aten.as_strided.default: 3, aten.as_strided_copy.default: 3, aten.as_strided_scatter.default: 4}
"""These operators take a storage offset, at this place among their arguments."""

_computed = WeakTensorKeyDictionary()
"""Some record has computed these tensors. If another one meets them, they are no constants."""


class Recorder(torch_compat.DispatchMode):
    """Records one forward or one backward. That runs as usual, also if it turns out that it cannot be replayed."""

    def __init__(self, state: CallState) -> None:
        super().__init__()
        self.state, self.graph = state, LocalGraph()
        self.failure = ""
        """It says why the graph must not be replayed, if there is a reason."""
        self.has_used_stale_tensor = False
        """Whether it has used a tensor that an earlier recorded call has computed."""
        self.saving_nodes = 0
        """After this many of the graph's nodes, all that backward needs has been computed."""
        self.products: list[Product] = []
        """Watchers are told of these again at a replay. The eager calls report their own."""
        self.saving_entries = 0
        """By then, selective checkpointing had kept the results of this many calls."""
        self._costly: dict[int, list[Any]] = {}
        """It has the results of the operators that are worth keeping, by the numbers of their nodes."""
        self._written: set[int | None] = set()
        self._values: dict[int, tuple[Value, Tensor]] = {}
        self._numbers = count()
        self._viewed: dict[Value, tuple[Value, int]] = {}
        """For each input and each view of one, this has that input and its storage offset."""
        self._constant_memory: set[int | None] = set()

    def mark_save(self) -> None:
        self.saving_nodes = len(self.graph.nodes)
        self.saving_entries = len(current.entries) if (current := current_pass()) else 0

    def worth_keeping(self) -> dict[int, list[Tensor]]:
        """Return the results that a recomputation should be given, by the numbers of their nodes."""
        return {
            number: results
            for number, results in self._costly.items()
            if number < self.saving_nodes and self._written.isdisjoint(map(torch_compat.memory_id, results))
        }

    def add_input(self, x: Tensor) -> Any:
        """Return a new tensor for a plain one or a DistTensor, which shares its memory and is an input of the graph."""
        local = local_of(x).detach()
        self.graph.inputs.append(value := self._define(local))
        self._viewed[value] = value, int(local.storage_offset())
        return wrapped(local, spec_of(x))

    def add_outputs(self, tensors: Sequence[Tensor], *, own_memory: bool) -> list[Tensor]:
        """Make the local tensors of these outputs of the graph, and return them.

        With `own_memory`, one is copied if it shares memory with an input, a constant or an earlier output.
        """
        known = {*self.graph.inputs, *self.graph.outputs}
        taken = {torch_compat.memory_id(x) for value, x in self._values.values() if value in known}
        found = []
        for x in map(local_of, tensors):
            self._value_of(x)
            if own_memory and torch_compat.memory_id(x) in taken | self._constant_memory:
                x = x.clone()
            taken.add(torch_compat.memory_id(x))
            self.graph.outputs.append(self._value_of(x))
            found.append(x)
        return found

    @contextmanager
    def recording(self) -> Iterator[None]:
        replacements: dict[Function, Function] = {
            is_recording: lambda: True,
            run_opaque: self._run_opaque,
            begin: self._reshard,
            Communicator.compare: self._compare,
            report_fallback: lambda op: self.call(lambda *_: report_fallback(op) or [], []),
            report_product: self._report_product,
            agree_on_call: self._unknown_call,
            _current: lambda: self,
        }
        with torch_compat.dispatch_mode_on(self), injected(replacements):
            yield
        for value, x in self._values.values():
            if value not in self.graph.constants and torch_compat.memory_id(x) not in self._constant_memory:
                _computed[x] = True
        self._values = {}

    def call(self, function: EagerCall, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run an eager call, and add it to the graph."""
        values = list(map(self._value_of, operands))
        with torch_compat.without_dispatch_modes_only(), injected({}):
            results = function(self.state, operands)
        metas = [ResultMeta(tuple(x.shape), x.dtype, x.device) for x in results]
        self.graph.nodes.append(Node(len(self.graph.calls), values, {}, list(map(self._define, results)), True, metas))
        self.graph.calls.append(function)
        return results

    def __torch_dispatch__(self, op: Operator, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in op.tags and _draws(op, args, kwargs):
            return self._draw(op, args, kwargs)
        if any(issubclass(kind, DistTensor | OpaqueTensor) for kind in types):
            return NotImplemented
        result = op(*args, **kwargs)
        results = list(result) if isinstance(result, list | tuple) else [] if result is None else [result]
        if any(isinstance(x, Tensor) and x.is_meta for x in results):
            return result  # The dispatch is working out a result's shape.
        if op in (aten.new_empty.default, aten.new_zeros.default) and args[0].is_meta:
            factory = aten.empty.memory_format if op is aten.new_empty.default else aten.zeros.default
            op, args, kwargs = factory, args[1:], {"dtype": result.dtype, "device": result.device}
        if op in (aten.detach.default, aten.alias.default):
            self._values[id(result)] = self._value_of(args[0]), result
            return result
        operands, options = self._operands(args), dict(zip(kwargs, self._operands(kwargs.values()), strict=True))
        self._check(op, args, kwargs)
        if op is aten.lift_fresh.default:  # `torch.tensor` has made a constant, and the program may write to it.
            op, results = aten.clone.default, [result := result.clone()]
        values = [self._define(x) if isinstance(x, Tensor) else None for x in results]
        if operands and isinstance(operands[0], Value) and (viewed := self._viewed.get(operands[0])):
            self._viewed |= {value: viewed for value in values if value and op.is_view}
            # The next call's input may begin elsewhere in its storage, so offsets are counted from its start.
            if (place := _OFFSETS.get(op, len(operands))) < len(operands) and operands[place] is not None:
                operands[place] -= viewed[1]
                self.graph.addressed.add(viewed[0])
        if (op.is_view or op is aten._unsafe_view.default) and _begins_at(result, args[0]) and values[0]:
            views = self.graph.views
            base = views.setdefault(operands[0], View(operands[0], tuple(args[0].shape), args[0].stride())).base
            views[values[0]] = View(base, tuple(result.shape), result.stride())
        if is_worth_keeping(op, args, kwargs):
            self._costly[len(self.graph.nodes)] = [x for x in results if isinstance(x, Tensor)]
        self.graph.nodes.append(Node(op, operands, options, values, isinstance(result, list | tuple)))
        return result

    def _check(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        given = dict(zip((x.name for x in torch_compat.arguments(op)), args, strict=False)) | kwargs
        written = [given.get(x.name) for x in torch_compat.arguments(op) if x.written]
        for target in written:
            targets = target if isinstance(target, list | tuple) else [target]
            self._written.update(torch_compat.memory_id(x) for x in targets if isinstance(x, Tensor))
        # Indexing has a dynamic shape only with a mask.
        indices = args[1] if op is aten.index.Tensor else None
        by_integers = indices and all(x is None or x.dtype not in (torch.bool, torch.uint8) for x in indices)
        if _READS_VALUES.intersection(op.tags) and not by_integers:
            self.failure = f"Under these layouts it needs {op}, which reads a tensor's values on the host."
        elif torch.Tag.inplace_view in op.tags:
            self.failure = f"It changes a tensor's shape in place, by {op}."
        elif any(isinstance(x, Tensor) and torch_compat.memory_id(x) in self._constant_memory for x in written):
            self.failure = f"{op} writes to a tensor that is not among its inputs."

    def _define(self, x: Tensor) -> Value:
        self._values[id(x)] = (value := Value(next(self._numbers))), x
        return value

    def _value_of(self, x: Tensor) -> Value:
        if known := self._values.get(id(x)):
            return known[0]
        memory = torch_compat.memory_id(x)
        is_shared = memory not in self._constant_memory and any(
            torch_compat.memory_id(other) == memory for _, other in self._values.values()
        )
        self.has_used_stale_tensor |= x in _computed
        if is_shared or x in _computed or type(x) is not Tensor:
            self.failure = "It uses a tensor that is not among its inputs, and may differ at the next call."
        self._constant_memory.add(memory)
        self.graph.constants[value := self._define(x)] = x
        return value

    def _operands(self, values: Any) -> list[Any]:
        found = []
        for value in values:
            if isinstance(value, Tensor):
                value = self._value_of(value)
            elif isinstance(value, list | tuple):
                value = self._operands(value)
            elif not can_write(value):
                self.failure = f"It passes an operator a {type(value).__name__}."
            found.append(value)
        return found

    def _reshard(
        self,
        plans: Sequence[Plan],
        shards: Sequence[Tensor],
        into: Sequence[Tensor] | None = None,
        tag: str = "reshard",
    ) -> Callable[[], list[Tensor]]:
        """Stand in for `begin`. Plans that send nothing are only copies, which are recorded as operators."""
        moving, results = [i for i, plan in enumerate(plans) if plan.rounds], list(shards)
        for i in sorted({*range(len(plans))} - {*moving}):
            [results[i]] = inspect.unwrap(begin)([plans[i]], [shards[i]], [into[i]] if into else None, tag)()
        if moving:
            send = partial(_send, [plans[i] for i in moving], tag)
            for i, x in zip(moving, self.call(send, [shards[i] for i in moving]), strict=True):
                results[i] = into[i].copy_(x) if into else x
        return lambda: results

    def _compare(self, _: Communicator, ranks: Sequence[int], tag: Tag) -> None:
        self.call(partial(_compare, ranks, tag), [])

    def _report_product(self, product: Product) -> None:
        self.products.append(product)
        inspect.unwrap(report_product)(product)

    def _unknown_call(self, group: Any, tag: object, kind: str) -> None:
        self.failure = f"It communicates for {tag}."
        inspect.unwrap(agree_on_call)(group, tag, kind)

    def _draw(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make a random operator an eager call, so that it draws as it does without compiling."""
        if not (args and torch_compat.arguments(op)[0].written):
            return self._run_opaque(partial(op, **kwargs), *args)
        drawn = self._run_opaque(lambda x, *rest: op(x.clone(), *rest, **kwargs), *args)
        with torch_compat.dispatch_mode_on(self):
            return args[0].copy_(drawn)

    def _run_opaque(self, function: Function, *args: Any) -> Any:
        """Stand in for `run_opaque`."""
        call = OpaqueCall(function, args, self.state)
        tensors = [x for x, arg in zip(args, call.args, strict=True) if isinstance(arg, RecordedOperand)]
        results = _Opaque.apply(call, *tensors) if call.trained else _Opaque.record(call, tensors)
        return tuple(results) if call.returns_many else results[0]


@injectable
def _current() -> Recorder:
    """Return the recorder that is active. An opaque call's part of an autograd graph never runs without one."""
    raise AssertionError("No recorder is active.")


class _Opaque(torch.autograd.Function):
    @staticmethod
    def record(call: OpaqueCall, tensors: Sequence[Tensor]) -> list[Tensor]:
        return list(map(wrapped, _current().call(call.forward, list(map(local_of, tensors))), call.results))

    @staticmethod
    def forward(ctx: Any, call: OpaqueCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = _Opaque.record(call, tensors)
        _current().mark_save()
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x, on in zip(results, call.differentiable, strict=True) if not on))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Any, ...]:
        call = OpaqueBackward(ctx.call, tangents)
        found = _current().call(call.backward, [local_of(x) for x in tangents if x is not None])
        grads = map(wrapped, found, call.results)
        return None, *(next(grads) if needed else None for needed in ctx.needs_input_grad[1:])


def _begins_at(view: object, base: Tensor) -> bool:
    """Return whether `view` differs from `base` only in sizes and strides."""

    def start(x: Tensor) -> tuple[object, ...]:
        return torch_compat.memory_id(x), x.storage_offset(), x.dtype, x.is_conj(), x.is_neg()

    return isinstance(view, Tensor) and view.layout == torch.strided and view.numel() > 0 and start(view) == start(base)


def _send(plans: Sequence[Plan], tag: str, _: CallState, shards: Sequence[Tensor]) -> list[Tensor]:
    return begin(plans, shards, None, tag)()


def _compare(ranks: Sequence[int], tag: Tag, *_: Any) -> list[Tensor]:
    communicator().compare(ranks, tag)
    return []


def _draws(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether an operator that may be random is so in this call. Attention is only with dropout."""
    given = {x.name: x.default for x in torch_compat.arguments(op)}
    given |= dict(zip(given, args, strict=False)) | kwargs
    return given.get("dropout_p") != 0
