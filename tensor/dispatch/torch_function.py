"""Handles a torch function on DistTensors above autograd, before it turns into operators."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Protocol, TypeVar

import torch

from meshwright.base import torch_compat
from meshwright.base.errors import LayoutError, UnsupportedError
from meshwright.placement.layout import Layout
from meshwright.tensor import convert
from meshwright.tensor.dist_tensor import USE_PLAIN, DistTensor, is_ordinary
from meshwright.tensor.redistribute import reshard_for

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

_overrides: dict[Function, Function] = {}


class ShardUse(Protocol):
    """Decides what happens when a model of `fully_shard` uses a shard in its own code, which all ranks run."""

    def gathered(self, name: str, tensor: DistTensor, plain: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return the plain tensor with which a function is called in its place, beside other plain ones."""

    def check_write(self, name: str, operands: Sequence[Any]) -> None:
        """Raise if a function may write other values to it on other ranks."""


shard_use: ContextVar[ShardUse | None] = ContextVar("shard_use", default=None)

# These call other torch functions that must be caught too, such as attention in a checkpoint's recomputation.
_TRANSPARENT = {
    torch.Tensor.backward,
    torch.autograd.backward,
    torch.autograd.grad,
    torch.nn.functional.multi_head_attention_forward,
}

# These read only the shape, dtype or device of their second tensor.
_METADATA_ONLY = {
    torch.Tensor.to,
    torch.Tensor.type_as,
    torch.Tensor.view_as,
    torch.Tensor.expand_as,
    torch.Tensor.reshape_as,
    torch.result_type,
    torch_compat.has_compatible_type,
}

_SIMPLE = frozenset([DistTensor, int, float, bool, type(None)])
"""An argument of one of these types is no plain tensor, and holds none."""

_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_WRITERS = {"__setitem__", "__set__", *(f"__i{name}__" for name in _AUGMENTED)}


def torch_function_override(function: Function) -> Callable[[F], F]:
    """Register what runs in place of a torch function when it meets a DistTensor. It may return NotImplemented."""

    def register(replacement: F) -> F:
        _overrides[function] = replacement
        return replacement

    return register


def autocasts(device: torch.device) -> bool:
    """Return whether autocast is on. An override must ask, since it replaces the function that autocast casts for."""
    kind = device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def call(function: Function, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Implement `__torch_function__`: run the function's override, or else the function itself."""
    use = shard_use.get()
    if use and writes_to_first(function):
        # The functions of `nn.init` pass their tensor by name.
        target, *operands = *args, *kwargs.values()
        if isinstance(target, DistTensor) and target._spec.own_batches:
            use.check_write(function.__name__, operands)
    if function in _overrides and (result := _overrides[function](*args, **kwargs)) is not NotImplemented:
        return result
    if function not in _TRANSPARENT:
        plain = [] if _SIMPLE.issuperset(map(type, args)) else _find(args, False)
        plain += _find(kwargs.values(), False) if kwargs else ()
        if plain and function not in _METADATA_ONLY:
            args, kwargs = _reconcile_plain(function, plain, args, kwargs)
    # torch 2.11 lacks this. Attention is then not caught in these, and takes the fallback as an operator.
    elif hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, types, tuple(args), kwargs)
    try:
        with torch_compat.without_torch_function():
            return function(*args, **kwargs)
    except RuntimeError as error:
        if torch_compat.is_about_detached_base(error):
            raise UnsupportedError(
                "This view's base was detached in place and then written to, which autograd cannot follow for a "
                "DistTensor. Take the view again, or use `x = x.detach()`."
            ) from error
        if "AsStridedOutsideItsView" in str(error):
            raise UnsupportedError(
                "This as_strided took elements outside the view that it was called on, so autograd cannot follow a "
                "write to its memory for a DistTensor. Call as_strided on the view's base."
            ) from error
        if not torch_compat.is_about_missing_memory(error):
            raise
        raise needs_memory(getattr(function, "__name__", str(function))) from error


def needs_memory(name: str) -> UnsupportedError:
    """Return the error for a function that would read a DistTensor's memory without an operator."""
    return UnsupportedError(f"{name} needs one block of memory, but a DistTensor is sharded. {USE_PLAIN}")


def whole(name: str, tensor: DistTensor) -> torch.Tensor:
    """Gather a DistTensor into a plain tensor on behalf of a function. It is differentiable."""
    return reshard_for(name, tensor, Layout.of(tensor.layout.mesh)).full()


def _reconcile_plain(
    function: Function, plain: list[Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Arrange that plain tensors beside DistTensors keep plain gradients."""
    if any(type(x).__name__ == "DTensor" for x in plain):
        raise LayoutError("A DistTensor has met a DTensor. Convert one, by mw.from_dtensor or mw.to_dtensor.")
    distributed = _find([*args, *kwargs.values()], True)
    target = kwargs.get("out", args[0] if args and writes_to_first(function) else None)
    writes_distributed = target is not None and bool(_find([target], True))
    if not writes_distributed and _mixes_own_batches(distributed, plain):
        return _with_whole_parameters(getattr(function, "__name__", str(function)), plain, args, kwargs)
    # A sparse tensor, or one of its kin, cannot be a local shard. The function then runs on plain tensors alone.
    gathers = not all(map(is_ordinary, plain))
    if gathers and writes_distributed:
        raise UnsupportedError(
            f"{function.__name__} cannot write a sparse, nested or quantized tensor to a DistTensor."
        )
    writes_plain = target is not None and not writes_distributed
    # A DistTensor's gradient passes through a plain tensor only if that is written to.
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in (plain + distributed if writes_plain else plain))
    # The transforms of torch.func take none of our autograd functions, and return a gradient of any type.
    if not distributed or not (gathers or (trains and not torch_compat.in_function_transform())):
        return args, kwargs
    replicated = Layout.of(distributed[0].layout.mesh)

    def reconciled(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(reconciled, value))
        if gathers or writes_plain:
            return whole(function.__name__, value) if isinstance(value, DistTensor) else value
        if isinstance(value, torch.Tensor) and not isinstance(value, DistTensor) and value.requires_grad:
            return convert.lift(value, replicated)
        return value

    return reconciled(tuple(args)), {name: reconciled(value) for name, value in kwargs.items()}


def _mixes_own_batches(distributed: list[DistTensor], plain: list[torch.Tensor]) -> bool:
    """Return whether plain tensors, which differ by rank under `fully_shard`, would be taken for replicated."""
    if not (own_batches := [t for t in distributed if t._spec.own_batches]):
        return False
    # An optimizer's step count and learning rate may be plain 0-d tensors. So is a loss, but that is differentiated.
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in own_batches)
    return trains or any(t.ndim for t in plain)


def _with_whole_parameters(
    name: str, plain: list[torch.Tensor], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    if (use := shard_use.get()) is None:
        raise LayoutError(
            f"{name} got a parameter of fully_shard and a plain tensor, which may differ by rank. A parameter is whole "
            "only in the model's own methods. Elsewhere, call .full() on it, or on what was computed from it, on all "
            "ranks."
        )

    def gathered(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(gathered, value))
        return use.gathered(name, value, plain) if isinstance(value, DistTensor) else value

    return gathered(tuple(args)), {key: gathered(value) for key, value in kwargs.items()}


@lru_cache(maxsize=4096)
def writes_to_first(function: Function) -> bool:
    name = getattr(function, "__name__", "").partition(".")[0]
    return name in _WRITERS or (name.endswith("_") and not name.endswith("__"))


def _find(values: Iterable[Any], distributed: bool) -> list[Any]:
    """Return the DistTensors among the arguments, or the plain tensors if `distributed` is false."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            if isinstance(value, DistTensor) is distributed:
                found.append(value)
        elif type(value) in (list, tuple):
            found += _find(value, distributed)
    return found
