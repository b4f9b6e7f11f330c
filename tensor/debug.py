"""Lets users see communication, or forbid it: `trace`, `strict`, and the warning that an operator fell back."""

import contextlib
import io
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

import torch

from meshwright.base import torch_compat
from meshwright.base.errors import UnsupportedError
from meshwright.base.injection import injectable
from meshwright.base.torch_compat import Operator
from meshwright.comm.communicator import Watcher
from meshwright.comm.world import communicator
from meshwright.placement.layout import Layout, Shape
from meshwright.reshard.planner.plan import Plan
from meshwright.reshard.watcher import ReshardWatcher

F = TypeVar("F", bound=Callable[..., Any])

_LIBRARIES = {name.partition(".")[0] for name in (__name__, torch.__name__, contextlib.__name__)}
"""The packages whose frames are not the user's."""

_dispatchers: dict[int, CodeType] = {}
"""They are kept by id, since code that torch.compile has rewritten may have no hash."""


class FallbackWarning(UserWarning):
    """An operator has no rule, so every rank gathers its inputs and computes all of it. The result is right."""


class ImplicitTag(str):
    """The tag of a reshard that the user did not ask for. Its text names the operator that needs the reshard."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class TraceEvent:
    """One communication, as this rank saw it. One that is no reshard, such as a ring's, has no shape or layouts."""

    operator: str
    source: str
    """This is the innermost line outside this library and torch, as "file:number"."""
    bytes_received: int
    shape: Shape | None = None
    src: Layout | None = None
    dst: Layout | None = None


@dataclass(repr=False)
class Trace:
    """The `events` of a `with trace()` block. Printing it gives a table, in which equal events share a row."""

    events: list[TraceEvent] = field(default_factory=list)

    def __repr__(self) -> str:
        from rich import box
        from rich.console import Console
        from rich.table import Column, Table

        counts: dict[TraceEvent, int] = {}
        for event in self.events:
            counts[event] = counts.get(event, 0) + 1
        numbers = (Column(name, justify="right") for name in ("times", "bytes received"))
        table = Table("operator", "line", "shape", "from", "to", *numbers, box=box.SIMPLE_HEAD, show_edge=False)
        for event, count in counts.items():
            shape, src, dst = event.shape, event.src, event.dst
            move = ["", "", ""]
            if shape is not None and src and dst:
                mesh = "" if src.mesh == dst.mesh else f" on {dst.mesh}"
                move = [str(shape), src.notation(len(shape)), dst.notation(len(shape)) + mesh]
            table.add_row(
                event.operator, Path(event.source).name, *move, str(count), f"{count * event.bytes_received:,}"
            )
        table.add_row("in all", *[""] * 4, str(len(self.events)), f"{sum(e.bytes_received for e in self.events):,}")
        out = io.StringIO()
        Console(file=out, width=10_000, markup=False, emoji=False, color_system=None, force_jupyter=False).print(table)
        return "\n".join(line[1:].rstrip() for line in out.getvalue().splitlines())


@dataclass
class _TraceWatcher(ReshardWatcher):
    events: list[TraceEvent]

    def reshards(self, tag: str, plans: Sequence[Plan]) -> None:
        rank, operator, source = communicator().rank, operator_name(tag), user_source_line()
        for plan in plans:
            if (received := plan.bytes_received.get(rank)) is not None:
                self.events.append(TraceEvent(operator, source, received, plan.shape, plan.src, plan.dst))

    def messages(self, tag: str, bytes_received: int) -> None:
        self.events.append(TraceEvent(operator_name(tag), user_source_line(), bytes_received))


@dataclass
class _StrictWatcher(ReshardWatcher):
    communication: bool

    def reshards(self, tag: str, plans: Sequence[Plan]) -> None:
        if self.communication and isinstance(tag, ImplicitTag):
            plan, ndim = plans[0], len(plans[0].shape)
            raise UnsupportedError(
                f"{operator_name(tag)} would reshard a tensor of shape {plan.shape} "
                f'from "{plan.src.notation(ndim)}" to "{plan.dst.notation(ndim)}", '
                "and strict mode forbids implicit communication. Reshard it yourself."
            )


@contextmanager
def trace() -> Iterator[Trace]:
    """Record each communication of this rank, with its operator, source line, layouts and bytes.

    The context gives an object with a list of `events`. Printing that object gives a table.

    Example:
        >>> def program():
        ...     x = mw.ones((4, 4), mw.Layout(mw.Mesh({"tp": 2}), "tp, _"))
        ...     with mw.trace() as trace:
        ...         x @ x.T
        ...     return [(event.operator, event.bytes_received) for event in trace.events]
        >>> mw.simulate(program, 2)[0]
        [('aten.mm.default', 32)]
    """
    found = Trace()
    with watching(_TraceWatcher(found.events)):
        yield found


@contextmanager
def strict(*, communication: bool = False) -> Iterator[None]:
    """Raise `UnsupportedError` inside the context if an operator has no rule and would gather its inputs.

    Args:
        communication: Whether to raise also for every reshard that an operator needs. Reshards that you ask for
            yourself stay allowed.

    Example:
        >>> def program():
        ...     x = mw.ones((4,), mw.Layout(mw.Mesh({"dp": 2}), "dp"))
        ...     with mw.strict():
        ...         x.median()
        >>> mw.simulate(program, 2)
        Traceback (most recent call last):
        meshwright.UnsupportedError: rank 0: aten.median.default has no rule for these layouts...
    """
    with watching(_StrictWatcher(communication)):
        yield


@dataclass
class _FallbackWatcher(Watcher):
    operators: set[str]


@contextmanager
def fallbacks() -> Iterator[set[str]]:
    """Collect the operators that take the fallback, in place of warning of them."""
    watcher = _FallbackWatcher(set())
    with watching(watcher):
        yield watcher.operators


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    # Watchers belong to the rank, not to the thread: backward may run on another.
    here = communicator()
    before, here.watchers = here.watchers, (*here.watchers, watcher)
    try:
        yield
    finally:
        here.watchers = before


warned: set[Operator] = set()
_shown: dict[Any, Any] = {}


@injectable
def report_fallback(op: Operator) -> None:
    """Warn once per operator that it gathers its inputs. Under `strict` raise, and under `fallbacks` record it."""
    message = f"{op} has no rule for these layouts, so every rank gathers its inputs and computes all of it."
    if any(isinstance(watcher, _StrictWatcher) for watcher in communicator().watchers):
        raise UnsupportedError(f"{message} Strict mode forbids that; see register_rule and local_map.")
    collectors = [watcher for watcher in communicator().watchers if isinstance(watcher, _FallbackWatcher)]
    for collector in collectors:
        collector.operators.add(str(op))
    if op not in warned and not collectors:
        warn_at_caller(message, FallbackWarning)
        warned.add(op)


def warn_at_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, naming the user's line, however deep inside this library and torch the caller is."""
    file, _, line = user_source_line().rpartition(":")
    warnings.warn_explicit(message, category, file, int(line), registry=None if category is FallbackWarning else _shown)


def dispatches_operators(function: F) -> F:
    """Mark a function whose first argument is the operator that it runs, so that traces and errors can name it.

    The operator is read from the function's frame only when it is asked for. The hot path therefore pays nothing.
    """
    _dispatchers[id(function.__code__)] = function.__code__
    return function


def operator_name(tag: str) -> str:
    """Return the name of the outermost operator being dispatched, or `tag` if there is none.

    That is the operator that the user called. A decomposition may have rewritten it into the one that communicates.
    """
    name = tag
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if id(frame.f_code) in _dispatchers:
            name = str(frame.f_locals[frame.f_code.co_varnames[0]])
    node = torch_compat.backward_node()
    return f"{name} in {node}" if node else name


def user_source_line() -> str:
    """Return the innermost line of the user's code as "file:number". Autograd's own threads have no such line."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{number}"
    return "backward:0"
