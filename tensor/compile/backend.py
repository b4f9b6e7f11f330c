"""Hands a rank's records to a back end of `torch.compile`. Records that differ only in sizes share one compilation."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from meshwright.base import dynamo_compat, torch_compat
from meshwright.tensor.compile.local_graph import CallState, EagerCall, LocalGraph, Node, function_of
from meshwright.tensor.compile.options import CompileOptions
from meshwright.tensor.dist_tensor import local_of

Runner = Callable[[CallState, Sequence[Tensor]], list[Tensor]]

_MOST_COMPILED = 64


class _RunningCalls(threading.local):
    calls: Sequence[EagerCall] = ()
    state: CallState | None = None


_running = _RunningCalls()

_library = torch.library.Library("meshwright", "DEF")
_library.define(
    "eager_call(Tensor[] operands, Tensor token, int number, SymInt[] sizes, str results) -> Tensor[]",
    tags=[torch.Tag.flexible_layout],
)


def _eager_call(operands: list[Tensor], token: Tensor, number: int, sizes: list[int], results: str) -> list[Tensor]:
    """Run communication or attention for compiled code. Each call takes the last one's token, which keeps the order."""
    calls, state = _running.calls, _running.state
    assert state is not None
    known = set(state.saved)
    with torch_compat.with_autograd():
        found = calls[number](state, operands)
    # Compiled code reuses the memory of its own tensors, so what an opaque call saves must not lie there.
    if new := state.saved.keys() - known:
        inputs = {torch_compat.memory_id(local_of(x)) for x in state.args if isinstance(x, Tensor)}
        reused = set(map(torch_compat.memory_id, [*operands, *found])) - inputs
        for key in new:
            state.saved[key] = [x.clone() if torch_compat.memory_id(x) in reused else x for x in state.saved[key]]
    return [*found, torch.empty_like(token)]


def _fake_call(operands: list[Tensor], token: Tensor, number: int, sizes: list[int], results: str) -> list[Tensor]:
    supply, found = iter(sizes), []
    for ndim, dtype, device in map(str.split, filter(None, results.split(","))):
        found.append(torch.empty([*islice(supply, int(ndim))], dtype=getattr(torch, dtype), device=device))
    return [*found, torch.empty_like(token)]


_library.impl("eager_call", _eager_call, "CompositeExplicitAutograd")
torch.library.register_fake("meshwright::eager_call", _fake_call, lib=_library)


@dataclass(eq=False)
class _Compiled:
    """The compiled code for records with one text, in which some integers vary."""

    integers: Sequence[int]
    """These are the first record's input sizes and integer arguments."""
    sources: Sequence[int | None]
    """For each of them, this has the first one that has always been equal to it, or None if it has never changed."""
    function: Callable[..., Any] | None = None

    def admit(self, integers: Sequence[int]) -> None:
        """Let those integers vary that must for this record, and drop the code if there are new ones."""
        firsts: dict[tuple[object, ...], int] = {}
        sources = [
            None if source is None and new == old else firsts.setdefault((source, old, new), i)
            for i, (source, old, new) in enumerate(zip(self.sources, self.integers, integers, strict=True))
        ]
        if sources != self.sources:
            self.sources, self.function = sources, None


_compiled: dict[tuple[CompileOptions, str], _Compiled] = {}


def compiled(graph: LocalGraph, examples: Sequence[Tensor], options: CompileOptions) -> Runner:
    """Return a function that runs the graph as the back end compiles it, on inputs like `examples`."""
    constants, calls = list(graph.constants.values()), graph.calls
    shapes = [x.shape for x in (*examples, *constants)]
    integers = [size for shape in shapes for size in shape]
    lines = _statements(graph, lambda value: (integers.append(value), "#")[1])  # type: ignore[func-returns-value]
    key = options, "\n".join([str(list(map(len, shapes))), *lines])
    entry = _compiled.pop(key) if key in _compiled else _Compiled(integers, [None] * len(integers))
    _compiled[key] = entry
    if len(_compiled) > _MOST_COMPILED:
        del _compiled[next(iter(_compiled))]
    entry.admit(integers)
    sizes = [f"x{i}.size({dim})" for i, shape in enumerate(shapes) for dim in range(len(shape))]
    varying = sorted({source for source in entry.sources if source is not None and source >= len(sizes)})
    if entry.function is None:
        texts = [
            str(value) if source is None else sizes[source] if source < len(sizes) else f"n{source}"
            for value, source in zip(integers, entry.sources, strict=True)
        ]
        dynamic = any(source is not None for source in entry.sources)
        facts = [
            f"assume({size} == {text})" for size, text in zip(sizes, texts, strict=False) if dynamic and size != text
        ]
        supply = iter(texts[len(sizes) :])
        body = [*facts, *_statements(graph, lambda _: next(supply)), "return [*outputs, token]"]
        parameters = ["token", *(f"x{i}" for i in range(len(shapes))), *(f"n{source}" for source in varying)]
        scope = {"assume": torch_compat.assume, "call": torch.ops.meshwright.eager_call.default, **graph.operators()}
        function = function_of(", ".join(parameters), body, scope)
        entry.function = torch.compile(function, **replace(options, fullgraph=True, dynamic=dynamic).as_dict())
    function, extra, token = entry.function, [integers[i] for i in varying], torch.empty(1, device="cpu")

    def run(state: CallState, inputs: Sequence[Tensor]) -> list[Tensor]:
        outer = _running.calls, _running.state
        _running.calls, _running.state = calls, state
        restore = dynamo_compat.set_separate_sizes()
        try:
            return function(token, *[x.detach() for x in inputs], *constants, *extra)[:-1]
        finally:
            restore()
            _running.calls, _running.state = outer

    return run


def _statements(graph: LocalGraph, integer: Callable[[int], str]) -> list[str]:
    def call(node: Node, operands: str, results: str) -> str:
        sizes = ", ".join(integer(size) for meta in node.metas for size in meta.shape)
        kinds = ",".join(f"{len(x.shape)} {str(x.dtype).removeprefix('torch.')} {x.device}" for x in node.metas)
        return (
            f"[{results}{', ' * bool(results)}token] = call([{operands}], token, {node.target}, [{sizes}], {kinds!r})"
        )

    return graph.statements(integer, call)
