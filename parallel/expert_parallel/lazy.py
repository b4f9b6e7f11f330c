"""The tensors that a loop over experts gets in place of selected rows, and of one expert's weights.

They have the shapes that they would have on one device. Where a function does not know them, it gets a DistTensor.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from meshwright.base import torch_compat
from meshwright.base.errors import UnsupportedError
from meshwright.parallel.expert_parallel.schedule import Expert, RowNode, Schedule
from meshwright.parallel.expert_parallel.selection import Tokens
from meshwright.placement.layout import Layout, Shape
from meshwright.placement.mesh import Mesh
from meshwright.tensor.dispatch.torch_function import autocasts, writes_to_first
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.factories import zeros
from meshwright.tensor.redistribute import reshard_for

Function = Callable[..., Any]

_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cuda", "is_cpu")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.nelement, Tensor.__len__, Tensor.is_floating_point, torch.numel),
}

_ASK_FOR_GRADIENT = Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad

_REMEDY = 'Name the experts\' parameters in `plan`, as in {"*.experts.*": "_"}, and the loop runs as it is written.'


def reads_metadata(function: Function) -> bool:
    return function in _METADATA


def unseen_use() -> UnsupportedError:
    return UnsupportedError(
        "Inside a loop over experts, a custom autograd function or a function of Meshwright got a tensor that has not "
        f"been computed yet, since all experts are to run at once. {_REMEDY}"
    )


class LoopCall:
    """One call of a module that loops over experts."""

    def __init__(self, hidden: Tensor, expert_mesh: Mesh, token_mesh: Mesh) -> None:
        self.tokens = Tokens(hidden, token_mesh)
        self.schedule = Schedule(expert_mesh, token_mesh, hidden.device)
        self.grad_enabled, self.autocast = self._state()
        self._derived: dict[Hashable, Any] = {}

    def derived(self, function: Function, weight: "Weight", *args: Hashable) -> Any:
        """Return `function(self, weight, *args)`, which is computed once for all experts of the weight's parameter."""
        key = function, id(weight.parameter), weight.shape, weight.is_transposed, args
        if key not in self._derived:
            self._derived[key] = function(self, weight, *args)
        return self._derived[key]

    def before_write(self, x: DistTensor) -> None:
        """Keep a write to a parameter from reaching the steps that were noted before it."""
        if self.schedule.reads(x):
            with self.in_own_state():
                self.schedule.run()
            self.schedule.forget(x)
            self._derived.clear()

    def is_in_own_state(self) -> bool:
        """Return whether autograd and autocast are set as they will be when the steps run."""
        return self._state() == (self.grad_enabled, self.autocast)

    @contextmanager
    def in_own_state(self) -> Iterator[None]:
        if self.grad_enabled and torch_compat.in_autograd_function():
            raise unseen_use()
        with torch.set_grad_enabled(self.grad_enabled):
            if self.is_in_own_state():
                yield
                return
            with torch.autocast(self.tokens.device.type, self.autocast, self.autocast is not None):
                yield

    def _state(self) -> tuple[bool, torch.dtype | None]:
        device = self.tokens.device
        return torch.is_grad_enabled(), torch.get_autocast_dtype(device.type) if autocasts(device) else None


class Lazy(Tensor):
    """A tensor without memory, which turns into a DistTensor when its values are needed."""

    call: LoopCall
    tensor: Tensor | None
    """Once it has, it only stands for this."""

    @classmethod
    def empty(cls, call: LoopCall, shape: Shape, dtype: torch.dtype) -> Self:
        lazy: Self = torch_compat.make_wrapper(cls, shape, dtype=dtype, device=call.tokens.device)
        torch_compat.refuse_data_pointer(lazy)
        lazy.call, lazy.tensor = call, None
        return lazy

    def computed(self) -> Tensor:
        if self.tensor is None:
            with self.call.in_own_state():
                self.tensor = self._compute()
        elif self.tensor.requires_grad and torch_compat.in_autograd_function():
            raise unseen_use()  # Autograd took it for a constant.
        return self.tensor

    def _compute(self) -> Tensor:
        raise NotImplementedError

    def is_due(self) -> bool:
        """Return whether no more work on it can be put off."""
        return self.tensor is not None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(DistTensor, name):
            raise AttributeError(f"'Tensor' object has no attribute '{name}'")
        return getattr(self.computed(), name)

    @classmethod
    def __torch_function__(
        cls, function: Function, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if reads_metadata(function):
            with torch_compat.without_torch_function():
                return function(*args, **(kwargs or {}))
        refuse_missed_gradient(function, args, kwargs or {})
        return call_computed(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise unseen_use()


@dataclass(eq=False)
class _RowMemory:
    """The memory that some rows and their views would share on one device, and what has been done to it."""

    first: RowNode
    shape: Shape
    history: list[tuple[int, Callable[[Tensor], Sequence[Tensor]]]] = field(default_factory=list)
    """Each entry is a view's number, and a function that writes to that view or returns further views of it."""
    count: int = 1
    writer: int | None = None
    tensors: list[Tensor] = field(default_factory=list)

    def replayed(self, call: LoopCall) -> list[Tensor]:
        """Return all the views as DistTensors. Taking them in order gives the old values to those that are copies."""
        if not self.tensors:
            # The copy may be written to, whatever the steps have saved for backward.
            self.tensors.append(joined(call, self.first).reshape(self.shape).clone())
            for number, function in self.history:
                self.tensors += function(self.tensors[number])
        return self.tensors


class Rows(Lazy):
    """Selected rows of the tokens, or what has been computed from each. Its dims in `lead` count them."""

    node: RowNode
    lead: Shape
    was_read: bool
    """Whether a step has read its node. The gradient of that step bypasses the DistTensor that it may turn into."""
    _memory: _RowMemory | None
    """It is None until a view is taken."""
    _number: int

    @classmethod
    def of(cls, call: LoopCall, node: RowNode, lead: Shape | None = None) -> "Rows":
        lead = (node.selection.size,) if lead is None else lead
        rows = cls.empty(call, (*lead, *node.row_shape), node.dtype)
        rows.node, rows.lead, rows.was_read, rows._memory, rows._number = node, lead, False, None, 0
        return rows

    def note_views(self, views: "Sequence[Rows]", take: Callable[[Tensor], Sequence[Tensor]]) -> None:
        """Record that `take` makes these of it on one device."""
        memory = self._memory = self._own_memory()
        memory.history.append((self._number, take))
        for rows in views:
            rows._memory, rows._number = memory, memory.count
            memory.count += 1

    @property
    def is_view(self) -> bool:
        return self._number > 0

    def is_due(self) -> bool:
        """Its node is outdated once another view has been written to, or has turned into a DistTensor."""
        memory = self._memory
        return super().is_due() or bool(memory and (memory.tensors or memory.writer not in (None, self._number)))

    def assign(self, node: RowNode) -> "Rows":
        self.node, self.was_read, call = node, False, self.call

        def write(x: Tensor) -> Sequence[Tensor]:
            x.copy_(joined(call, node).reshape(x.shape))
            return ()

        if self._memory:
            self._memory.history.append((self._number, write))
            self._memory.writer = self._number
        return self

    def _own_memory(self) -> _RowMemory:
        return self._memory or _RowMemory(self.node, tuple(self.shape))

    def _compute(self) -> Tensor:
        return self._own_memory().replayed(self.call)[self._number]


def joined(call: LoopCall, node: RowNode) -> DistTensor:
    """Compute a node's rows, and return them with one leading dim."""
    node = call.schedule.move(node, None)
    call.schedule.run()
    return node.selection.joined(node.local)


class Weight(Lazy):
    """One expert's part of a parameter, perhaps transposed."""

    expert: Expert
    parameter: Tensor
    held_in: Layout
    """The layout of the parameter in which each expert is on its own ranks."""
    is_stacked: bool
    is_transposed: bool

    @classmethod
    def of(cls, call: LoopCall, parameter: Tensor, layout: Layout, expert: Expert, shape: Shape | None) -> "Weight":
        """`shape` is that of one expert in a parameter that holds them all, and None if it holds just this one."""
        weight = cls.empty(call, tuple(parameter.shape) if shape is None else shape, parameter.dtype)
        weight.expert, weight.parameter, weight.held_in = expert, parameter, layout
        weight.is_stacked, weight.is_transposed = shape is not None, False
        return weight

    def transposed(self) -> "Weight":
        other = self.empty(self.call, tuple(self.shape[::-1]), self.dtype)
        vars(other).update(vars(self), is_transposed=not self.is_transposed, tensor=None)
        return other

    @property
    def stored_shape(self) -> Shape:
        return tuple(self.shape[::-1] if self.is_transposed else self.shape)

    def _compute(self) -> Tensor:
        own = self.parameter
        if self.is_stacked:
            own = own.view(self.expert.total, *self.stored_shape)[self.expert.number]
        return on_mesh(own.T if self.is_transposed else own, self.call.tokens.mesh)


class Zeros(Lazy):
    """Zeros with rows for the tokens, as from `torch.zeros`. Each rank makes just its own if they meet a DistTensor."""

    @classmethod
    def of(cls, call: LoopCall, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Zeros | None":
        if not kwargs.keys() <= {"dtype", "device"} or torch_compat.in_autograd_function():
            return None
        shape = torch.zeros(*args, device="meta").shape
        empty = torch.zeros(0, **kwargs)
        has_tokens = len(shape) > 1 and shape.numel() and call.tokens.layout_of(tuple(shape))
        return cls.empty(call, tuple(shape), empty.dtype) if has_tokens and empty.device == call.tokens.device else None

    def computed(self) -> Tensor:
        if self.tensor is None:
            self.tensor = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        return super().computed()

    def is_due(self) -> bool:
        return True

    def make_distributed(self) -> None:
        if self.tensor is None and (layout := self.call.tokens.layout_of(tuple(self.shape))):
            self.tensor = zeros(tuple(self.shape), layout=layout, dtype=self.dtype, device=self.device)


def on_mesh(x: Tensor, mesh: Mesh) -> Tensor:
    """Gather a tensor from the experts' own mesh, for a function that meets it with the tokens."""
    return reshard_for("experts", x, Layout.of(mesh)) if type(x) is DistTensor and x.layout.mesh != mesh else x


def mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """Return a torch function's arguments with each tensor changed."""
    if type(value) in (list, tuple):
        return type(value)(mapped(part, change) for part in value)
    if type(value) is dict:
        return {key: mapped(part, change) for key, part in value.items()}
    return change(value) if isinstance(value, Tensor) else value


def tensors_of(value: Any) -> list[Tensor]:
    """Return the tensors among a torch function's arguments, in the order of `mapped`."""
    found: list[Tensor] = []
    mapped(value, found.append)
    return found


def computed(x: Tensor) -> Tensor:
    return x.computed() if isinstance(x, Lazy) else x


def writes(function: Function, kwargs: Mapping[str, Any]) -> bool:
    return writes_to_first(function) or bool(kwargs.get("inplace"))


def refuse_missed_gradient(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise if a call asks for the gradient of rows, of which it would get only a part."""
    if function in _ASK_FOR_GRADIENT:
        asked = (args[1:2], kwargs.get("inputs")) if function is torch.autograd.grad else args[0]
        if any(isinstance(x, Rows) and x.was_read for x in tensors_of(asked)):
            raise UnsupportedError(
                f"Inside a loop over experts, {function.__name__} got rows that have been used already, in work that "
                f"is put off so that all experts run at once. {_REMEDY}"
            )


def call_computed(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a function on DistTensors in place of the lazy tensors."""
    args, kwargs = mapped((tuple(args), dict(kwargs)), computed)
    return function(*args, **kwargs)
