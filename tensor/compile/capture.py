"""Lets Dynamo capture the one-device graph of a function, in which DistTensors look like plain tensors."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from meshwright.base import dynamo_compat, torch_compat
from meshwright.base.errors import UnsupportedError
from meshwright.base.kept_results import current_pass, not_watching_operators
from meshwright.tensor.compile.layout_methods import CONSTANT_CLASSES, MAY_ALIAS, METHODS, interned
from meshwright.tensor.compile.lowering import LoweredGraph
from meshwright.tensor.compile.opaque import Function, OpaqueTensor, Report, call_in_graph, capturing, substitutes
from meshwright.tensor.compile.options import CompileOptions
from meshwright.tensor.compile.unused_results import without_zero_gradients
from meshwright.tensor.dist_tensor import DistTensor


class NotCaptured(Exception):
    """A function cannot be one graph, and nothing of it has run. The text gives the line and the cause."""


class NotTraced(Exception):
    """torch's compiler is switched off for this call, as by a stance or a dispatch mode. Nothing has run."""


def call_compiled(
    function: Function, args: Sequence[Any], kwargs: dict[str, Any], options: CompileOptions, report: Report
) -> Any:
    """Call a function as one graph, or raise `NotCaptured` or `NotTraced`.

    Functions with the same code share their graphs. `report` is told the line and the cause if the graph turns out to
    run eagerly.
    """
    with not_watching_operators():
        return _call_compiled(function, args, kwargs, options, report)


def _call_compiled(
    function: Function, args: Sequence[Any], kwargs: dict[str, Any], options: CompileOptions, report: Report
) -> Any:
    # A dispatch mode must see the operators on DistTensors, and torch 2.11 never compiles a frame that it has skipped.
    if torch_compat.has_dispatch_mode() or dynamo_compat.is_backend_replaced():
        raise NotTraced
    code = getattr(inspect.unwrap(getattr(function, "__func__", function)), "__code__", None)
    entry, outer = _entry(code or type(function).__qualname__, options, bool(current_pass())), capturing.report
    start = f"At {code.co_filename}:{code.co_firstlineno}: " if code else ""
    capturing.active, capturing.report = True, lambda cause: report(start + cause)
    restore = dynamo_compat.set_capture_settings()
    try:
        return entry(function, tuple(map(interned, args)), {name: interned(x) for name, x in kwargs.items()})
    except dynamo_compat.CaptureErrors as error:
        if not capturing.active:
            raise
        line, cause = dynamo_compat.describe(error)
        raise NotCaptured(f"At {line}: {cause}" if line else start + cause) from error
    finally:
        capturing.active, capturing.report = False, outer
        restore()


def _call(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # Where Dynamo skips this frame, the function would compute its results with the stand-ins for fake tensors.
    if not torch.compiler.is_dynamo_compiling():
        raise NotTraced
    return function(*args, **kwargs)


@lru_cache(maxsize=256)
def _entry(code: Any, options: CompileOptions, is_selective: bool) -> Function:
    """Return a compiled copy of `_call`. Dynamo keeps its graphs, and counts them against its limit, by code object."""
    scope = {"__name__": "compiled_function", "__builtins__": __builtins__, "torch": torch, "NotTraced": NotTraced}
    own = FunctionType(_call.__code__.replace(), scope)
    return torch.compile(own, backend=partial(_backend, options, is_selective), fullgraph=True, dynamic=options.dynamic)


def _backend(options: CompileOptions, is_selective: bool, graph: fx.GraphModule, examples: Sequence[Any]) -> Function:
    """Lower a graph for each rank. One of plain tensors alone, as under `fully_shard`, goes right to the back end.

    Under selective checkpointing that too is lowered if it can be, since only a record can take kept results.
    """
    is_plain = not any(isinstance(x, DistTensor | OpaqueTensor) for x in examples)
    if not is_plain or any(node.target is call_in_graph for node in graph.graph.nodes):
        return _lowered(options, graph, examples)
    if is_selective:
        with suppress(UnsupportedError):
            return _lowered(options, graph, examples)
    backend = dynamo_compat.backend_for(options.as_dict())
    return _not_capturing(without_zero_gradients(graph, partial(backend, graph, examples)))


def _lowered(options: CompileOptions, graph: fx.GraphModule, examples: Sequence[Any]) -> Function:
    if dynamo_compat.has_read_watched_class():
        raise UnsupportedError("It asks whether a tensor is a DistTensor, which only the running program knows.")
    if operators := dynamo_compat.higher_order_operators(graph) - {"autograd_function_apply", "flex_attention"}:
        raise UnsupportedError(f"It uses {', '.join(sorted(operators))}, which cannot take DistTensors.")
    inputs, outputs = dynamo_compat.fakes_of(graph)
    written = {i for i, x in enumerate(inputs) if isinstance(x, Tensor) and torch_compat.version(x)}
    hidden = _written_through_aliases(graph, inputs) - written
    if any(type(examples[i]) is not Tensor or examples[i].requires_grad for i in hidden):
        raise UnsupportedError("It writes to one of its arguments, through `.data` or a reshard that may not copy.")
    # After `self.count += 1`, the graph returns that buffer, to be assigned again.
    places = {id(x): i for i, x in enumerate(inputs) if isinstance(x, Tensor)}
    passed = {i: places[id(x)] for i, x in enumerate(outputs) if id(x) in places}
    outputs = [x for i, x in enumerate(outputs) if i not in passed]
    memory = [torch_compat.memory_id(x) for x in outputs if isinstance(x, Tensor)]
    given = {torch_compat.memory_id(x) for x in inputs if isinstance(x, Tensor)}
    if len(set(memory)) < len(memory) or not given.isdisjoint(memory):
        # A record's results have memory of their own, so a later write would not reach the other view.
        def run(*args: Any) -> Any:
            capturing.report("It returns a view of an argument or of another result.")
            return graph.forward(*args)

        return _not_capturing(run)
    trains = any(isinstance(x, Tensor) and x.requires_grad for x in outputs)
    if not passed:
        return _not_capturing(LoweredGraph(graph.forward, options, written | hidden, trains))

    def others(*args: Any) -> list[Any]:
        return [x for i, x in enumerate(graph.forward(*args)) if i not in passed]

    def with_passed(*args: Any) -> list[Any]:
        found = iter(lowered(*args))
        return [args[passed[i]] if i in passed else next(found) for i in range(len(outputs) + len(passed))]

    lowered = LoweredGraph(others, options, written | hidden, trains)
    return _not_capturing(with_passed)


def _written_through_aliases(graph: fx.GraphModule, inputs: Sequence[Any]) -> set[int]:
    """Return the places of the inputs whose memory the graph may write to or replace, whatever their versions say."""
    owners: defaultdict[int | None, set[int]] = defaultdict(set)
    for i, x in enumerate(inputs):
        if isinstance(x, Tensor):
            owners[torch_compat.memory_id(x)].add(i)
    found: set[int] = set()
    for node in graph.graph.nodes:
        if dynamo_compat.assigns_data(node):
            found |= owners[torch_compat.memory_id(dynamo_compat.fake_of(node.args[0]))]
        if not isinstance(x := dynamo_compat.fake_of(node), Tensor):
            continue
        memory = torch_compat.memory_id(x)
        if node.target is call_in_graph and node.args[0] in MAY_ALIAS:
            owners[memory] |= owners[torch_compat.memory_id(dynamo_compat.fake_of(node.args[1]))]
        if torch_compat.version(x):
            found |= owners[memory]
    return found


def _not_capturing(function: Function) -> Function:
    def run(*args: Any) -> Any:
        capturing.active = False
        result = function(*args)
        capturing.active = True
        return result

    return run


class _WhileCapturing:
    """A class attribute that exists only during our capture, so that any other use of the compiler does not see it."""

    def __init__(self, member: Any) -> None:
        self._member = member

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if not capturing.active:
            raise AttributeError("This attribute exists only while Meshwright captures a graph.")
        return self._member.__get__(instance, owner)


_INNER = {} if dynamo_compat.takes_subclass_without_tensors() else {"_unused_inner": torch.empty(0, device="cpu")}
"""Older releases of torch need a subclass to hold at least one tensor."""


def _flatten(x: Tensor) -> tuple[list[str], Any]:
    x = x._local if type(x) is DistTensor else x  # Guards call this for each argument, and the shard answers faster.
    return list(_INNER), (x.dtype, x.device)


def _unflatten(inner: Any, context: Any, shape: Sequence[int], stride: Sequence[int]) -> Tensor:
    return dynamo_compat.fake_like(shape, stride, *context)


# By this protocol, Dynamo takes them for tensors that hold no others, and whose fakes are plain.
for _class in (DistTensor, OpaqueTensor):
    dynamo_compat.hide_views(_class, lambda: capturing.active)
    for _name, _inner in _INNER.items():
        setattr(_class, _name, _inner)
    setattr(_class, "__tensor_flatten__", _WhileCapturing(_flatten))  # noqa: B010
    setattr(_class, "__tensor_unflatten__", _WhileCapturing(staticmethod(_unflatten)))  # noqa: B010
torch.compiler.allow_in_graph(call_in_graph)
dynamo_compat.extend(
    lambda: capturing.active, substitutes, CONSTANT_CLASSES, METHODS, ["layout", "to_local"], DistTensor
)
