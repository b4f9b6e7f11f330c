"""Finds the methods and hooks that compute with a module's parameters, as timm's `forward_features` does.

They need the parameters unsharded, as `forward` does. Others, such as `reset_parameters`, need the shards, and one rank
may call them alone. Nothing but their code tells the two kinds apart before they run, so that is read. A method that is
missed gets the shards, which give the right result or an error.
"""

import dis
import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from meshwright.parallel.containers import tensor_paths
from meshwright.parallel.forward_wrapper import Args, Kwargs, Method, WrappedMethod

_FACTORIES = frozenset("arange as_tensor eye from_numpy full linspace ones rand randint randn tensor zeros".split())  # noqa: SIM905
_LOADS = frozenset(["LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL"])
_METADATA = frozenset(["device", "dim", "dtype", "ndim", "numel", "requires_grad", "shape", "size"])
_FOR_SHARDS = frozenset(["DistTensor", "Parameter", "copy_", "full", "reshard", "to_local"])
"""Code that has one of these names was written for the shards, or sets the parameters."""


class Usage(NamedTuple):
    """What a function's code shows of how it uses a module."""

    reads: frozenset[str]
    """The attributes that it reads."""
    writes: frozenset[str]
    """The attributes that it may write to, or whose gradients it reads."""
    makes_tensors: bool

    def computes_with(self, names: Collection[str]) -> bool:
        """Return whether it reads a parameter with one of these names, and writes to none."""
        return not self.reads.isdisjoint(names) and self.writes.isdisjoint(names)


def parameter_methods(module: nn.Module, names: Collection[str]) -> Iterator[tuple[str, Usage]]:
    """Yield the module's methods, other than `forward`, that compute with parameters of these attribute names."""
    return ((name, usage) for name, usage in _methods(type(module)).items() if usage.computes_with(names))  # type: ignore[arg-type]


def hook_computes_with(hook: Callable[..., Any], names: Collection[str]) -> bool:
    """Return whether a forward hook computes with parameters of these attribute names."""
    while isinstance(hook, partial):
        hook = hook.func
    if type(hook).__module__.startswith("torch.nn.utils"):
        return True  # Pruning and the norms of weights look their parameters up by a string.
    function = hook if inspect.isroutine(hook) else type(hook).__call__
    return _usage(getattr(function, "__func__", function)).computes_with(names)


def makes_tensors(module: nn.Module, method: str) -> bool:
    """Return whether a method makes plain tensors of its own, as one that draws samples does."""
    return _methods(type(module))[method].makes_tensors  # type: ignore[arg-type]


def only_with_tensors(method: Method, args: Args, kwargs: Kwargs) -> Any:
    """Go on to a method's other wrappers if it is given a tensor that is no parameter, and otherwise skip them."""
    if all(isinstance(x, nn.Parameter) for _, x in tensor_paths((args, kwargs))):
        while isinstance(method, WrappedMethod):
            method = method.method
    return method(*args, **kwargs)


@lru_cache(maxsize=1024)
def _methods(cls: type) -> dict[str, Usage]:
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    return {
        name: _usage(value)
        for name, value in members.items()
        if isinstance(value, FunctionType)
        and not (hasattr(nn.Module, name) or name.startswith("__") or name == "generate")
        and not (str(value.__module__).startswith("torch.") or inspect.isgeneratorfunction(value))
    }


def _usage(function: Callable[..., Any]) -> Usage:
    inner = inspect.unwrap(function)
    if not isinstance(inner, FunctionType):
        return Usage(frozenset(), frozenset(), False)
    return _usage_of_code(inner.__code__, inner is not function)


@lru_cache(maxsize=8192)
def _usage_of_code(code: CodeType, decorated: bool) -> Usage:
    lines: dict[int | None, set[str]] = defaultdict(set)
    attributes, stored, of_torch = set(), set(), set()
    instructions = list(_instructions(code))
    for before, now, after in zip(instructions, instructions[1:], instructions[2:], strict=False):
        name = now.argval if now.opcode in dis.hasname else now.opname
        lines[now.positions.lineno if now.positions else None].add(name)
        if now.opname == "STORE_ATTR":
            stored.add(name)
        elif now.opname in _LOADS and (before.opname, before.argval) == ("LOAD_GLOBAL", "torch"):
            of_torch.add(name)
        elif now.opname in _LOADS and not (after.opname in _LOADS and after.argval in _METADATA):
            attributes.add(name)
    if attributes & _FOR_SHARDS or "data" in stored:
        return Usage(frozenset(attributes), frozenset(attributes), False)
    # Autograd refuses `parameter[i] = x`, so that can be a write only where gradients may be off.
    marks = {"data", "grad", *(["STORE_SUBSCR"] if decorated or "no_grad" in of_torch else [])}
    for names in lines.values():
        if names & marks or any(name.endswith("_") and not name.endswith("__") for name in names):
            stored |= names
    return Usage(frozenset(attributes), frozenset(stored), bool(of_torch & _FACTORIES))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of a function, and of the lambdas and comprehensions in it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
