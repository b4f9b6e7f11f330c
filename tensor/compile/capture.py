"""Lets Dynamo capture the one-device graph of a function, in which DistTensors look like plain tensors."""

import inspect
from collections.abc import Sequence
from functools import lru_cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from meshwright.base import dynamo_compat, torch_compat
from meshwright.base.errors import UnsupportedError
from meshwright.tensor.compile.layout_methods import CONSTANT_CLASSES, METHODS, interned
from meshwright.tensor.compile.lowering import LoweredGraph
from meshwright.tensor.compile.opaque import Function, OpaqueTensor, Report, call_in_graph, capturing, substitutes
from meshwright.tensor.compile.options import CompileOptions
from meshwright.tensor.dist_tensor import DistTensor


class NotCaptured(Exception):
    """A function cannot be one graph, and nothing of it has run. The text gives the line and the cause."""


def call_compiled(
    function: Function, args: Sequence[Any], kwargs: dict[str, Any], options: CompileOptions, report: Report
) -> Any:
    """Call a function as one graph, or raise `NotCaptured`. Functions with the same code share their graphs.

    `report` is told the line and the cause if the graph turns out to run eagerly.
    """
    code = getattr(inspect.unwrap(getattr(function, "__func__", function)), "__code__", None)
    entry, outer = _entry(code or type(function).__qualname__, options), capturing.report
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
    return function(*args, **kwargs)


@lru_cache(maxsize=256)
def _entry(code: Any, options: CompileOptions) -> Function:
    """Return a compiled copy of `_call`. Dynamo keeps its graphs, and counts them against its limit, by code object."""
    own = FunctionType(_call.__code__.replace(), {"__name__": "compiled_function", "__builtins__": __builtins__})
    return torch.compile(own, backend=partial(_backend, options), fullgraph=True, dynamic=options.dynamic)


def _backend(options: CompileOptions, graph: fx.GraphModule, examples: Sequence[Any]) -> Function:
    """Lower a graph for each rank. One of plain tensors alone, as under `fully_shard`, goes right to the back end."""
    is_plain = not any(isinstance(x, DistTensor | OpaqueTensor) for x in examples)
    if is_plain and not any(node.target is call_in_graph for node in graph.graph.nodes):
        return _not_capturing(dynamo_compat.backend_for(options.as_dict())(graph, examples))
    if dynamo_compat.has_read("DistTensor"):
        raise UnsupportedError("It asks whether a tensor is a DistTensor, which only the running program knows.")
    if operators := dynamo_compat.higher_order_operators(graph) - {"autograd_function_apply"}:
        raise UnsupportedError(f"It uses {', '.join(sorted(operators))}, which cannot take DistTensors.")
    inputs, outputs = dynamo_compat.fakes_of(graph)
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
    written = [i for i, x in enumerate(inputs) if isinstance(x, Tensor) and torch_compat.version(x)]
    trains = any(isinstance(x, Tensor) and x.requires_grad for x in outputs)
    if not passed:
        return _not_capturing(LoweredGraph(graph.forward, options, written, trains))

    def others(*args: Any) -> list[Any]:
        return [x for i, x in enumerate(graph.forward(*args)) if i not in passed]

    def with_passed(*args: Any) -> list[Any]:
        found = iter(lowered(*args))
        return [args[passed[i]] if i in passed else next(found) for i in range(len(outputs) + len(passed))]

    lowered = LoweredGraph(others, options, written, trains)
    return _not_capturing(with_passed)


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


def _flatten(x: Tensor) -> tuple[list[str], Any]:
    x = x._local if type(x) is DistTensor else x  # Guards call this for each argument, and the shard answers faster.
    return [], (x.dtype, x.device)


def _unflatten(inner: Any, context: Any, shape: Sequence[int], stride: Sequence[int]) -> Tensor:
    return dynamo_compat.fake_like(shape, stride, *context)


# By this protocol, Dynamo takes them for tensors that hold no others, and whose fakes are plain.
for _class in (DistTensor, OpaqueTensor):
    dynamo_compat.hide_views(_class, lambda: capturing.active)
    setattr(_class, "__tensor_flatten__", _WhileCapturing(_flatten))  # noqa: B010
    setattr(_class, "__tensor_unflatten__", _WhileCapturing(staticmethod(_unflatten)))  # noqa: B010
torch.compiler.allow_in_graph(call_in_graph)
dynamo_compat.extend(lambda: capturing.active, substitutes, CONSTANT_CLASSES, METHODS, ["layout", "to_local"])
