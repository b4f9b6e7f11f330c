"""Reads from their code which of a module's methods, other than `forward`, use its parameters or call its children.

One that computes with a parameter, as timm's `forward_features` does, is best given it unsharded from the start.
Others, such as `reset_parameters`, need the shards, and one rank may call them alone. Only their code tells the two
kinds apart before they run. If one of the first kind is missed, it gathers a shard when that meets a plain tensor.
"""

import dis
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import CodeType, FunctionType, MethodType
from typing import NamedTuple

from torch import nn

from meshwright.parallel.forward_wrapper import unwrapped

_LOADS = frozenset(["LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL"])
_METADATA = frozenset(["device", "dim", "dtype", "ndim", "numel", "requires_grad", "shape", "size"])
_BACKWARD = frozenset(["backward", "manual_backward"])
_FOR_SHARDS = frozenset(["DistTensor", "Parameter", "copy_", "full", "init", "reshard", "to_local"])
"""Code that has one of these names was written for the shards, or sets the parameters."""


class Usage(NamedTuple):
    """What a function's code shows of how it uses a module."""

    names: frozenset[str]
    """All attributes that it looks up, with "forward" if it calls the module itself."""
    reads: frozenset[str]
    """The attributes of which it may read more than the shape, dtype or device."""
    writes: frozenset[str]
    """The attributes that it may write to, or whose gradients it reads."""


def own_methods(module: nn.Module) -> Iterator[tuple[str, Usage]]:
    """Yield the methods that a module has beyond torch's, by name."""
    methods = dict(_usages(module))
    may_train = any(usage.names & _BACKWARD for usage in methods.values())
    for name, usage in methods.items():
        # After an optimizer's step, a parameter that was gathered for the whole call would be out of date.
        yield name, usage._replace(writes=usage.names) if may_train and _trains(name, methods) else usage


def _trains(name: str, methods: Mapping[str, Usage]) -> bool:
    """Return whether a method runs a backward pass and an optimizer's step, itself or through the others."""
    names, pending = {name}, [name]
    while pending:
        new = methods[pending.pop()].names - names
        names |= new
        pending += new & methods.keys()
    return "step" in names and not names.isdisjoint(_BACKWARD)


def _usages(module: nn.Module) -> Iterator[tuple[str, Usage]]:
    for name, function in _class_methods(type(module)):  # type: ignore[arg-type]
        if name not in vars(module) or getattr(unwrapped(vars(module)[name]), "__func__", None) is function:
            yield name, _usage(function)
    for name, value in list(vars(module).items()):
        method = unwrapped(value)
        if isinstance(method, MethodType) and method.__self__ is module and not hasattr(type(module), name):
            yield name, _usage(method.__func__)


@lru_cache(maxsize=1024)
def _class_methods(cls: type) -> list[tuple[str, FunctionType]]:
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    return [
        (name, value)
        for name, value in members.items()
        if isinstance(value, FunctionType)
        and not (hasattr(nn.Module, name) or name.startswith("__") or name == "generate")
        and not (str(value.__module__).startswith("torch.") or inspect.isgeneratorfunction(inspect.unwrap(value)))
    ]


def _usage(function: object) -> Usage:
    inner = inspect.unwrap(function)  # type: ignore[arg-type]
    if not isinstance(inner, FunctionType):
        return Usage(frozenset(), frozenset(), frozenset())
    return _usage_of_code(inner.__code__, inner is not function)


@lru_cache(maxsize=8192)
def _usage_of_code(code: CodeType, decorated: bool) -> Usage:
    lines: dict[int | None, set[str]] = defaultdict(set)
    names, reads, stored, of_torch = set(), set(), set(), set()
    instructions = list(_instructions(code))
    for before, now, after in zip(instructions, instructions[1:], instructions[2:], strict=False):
        name = now.argval if now.opcode in dis.hasname else now.opname
        line = lines[now.positions.lineno if now.positions else None]
        line.add(name)
        if now.opname == "STORE_ATTR":
            stored.add(name)
        elif now.opname in _LOADS and (before.opname, before.argval) == ("LOAD_GLOBAL", "torch"):
            of_torch.add(name)
        elif now.opname in _LOADS:
            names.add(name)
            if not _takes_metadata(after, line):
                reads.add(name)
        elif "PUSH_NULL" in (before.opname, after.opname) and after.opname not in _LOADS:
            names.update(["forward"] if now.argval in code.co_varnames[:1] else [])
    if names & _FOR_SHARDS or "data" in stored:
        stored |= names
    # Autograd refuses `parameter[i] = x`, so that can be a write only where gradients may be off.
    marks = {"data", "grad", *(["STORE_SUBSCR"] if decorated or "no_grad" in of_torch else [])}
    for line in lines.values():
        if line & marks or any(name.endswith("_") and not name.endswith("__") for name in line):
            stored |= line
    return Usage(frozenset(names), frozenset(reads), frozenset(stored))


def _takes_metadata(after: dis.Instruction, line: set[str]) -> bool:
    """Return whether the instruction after an attribute's lookup leaves its values alone. `line` precedes it."""
    if after.opname in _LOADS:
        return after.argval in _METADATA or after.argval.startswith("new_")
    is_argument = after.opname in ("PRECALL", "CALL") and not line.isdisjoint(["to", "type_as"])
    return is_argument or after.opname.endswith("_NONE") or (after.opname, after.argval) == ("LOAD_CONST", None)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of a function, and of the lambdas and comprehensions in it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
