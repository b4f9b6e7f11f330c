"""`LazyLogits` stands for the result of a model's head, and follows what the model does on the way to its loss.

So the model's own code still shifts the labels, scales the logits and divides by the number of items. Whatever else it
tries with the logits is an error, and never gives another loss.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from meshwright.base import torch_compat
from meshwright.parallel.containers import replaced
from meshwright.parallel.fused_loss.cross_entropy import refusal, token_losses
from meshwright.tensor.dispatch.torch_function import autocasts

_ELEMENTWISE = {"mul", "div", "truediv", "true_divide", "add", "sub", "neg", "tanh", "sigmoid", "clamp", "clip"}
_CASTS = {"to", "type_as", "float", "double", "half", "bfloat16"}
_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze"}


@dataclass(frozen=True, eq=False)
class Logits:
    """The logits are `hidden @ weight.T + bias`, after `transforms`."""

    hidden: Tensor
    """It has the logits' shape, with the features in place of the classes."""
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    on_loss: Callable[[], None]
    """It is called just before a loss is computed."""
    dim: int = -1
    """The dim of the classes, as a negative number."""
    transforms: tuple[Callable[[Tensor], Tensor], ...] = ()
    is_detached: bool = False
    """Whether any step so far ran with gradients off, as in `no_grad` or in the forward of an autograd function."""

    @property
    def requires_grad(self) -> bool:
        return not self.is_detached and any(
            x is not None and x.requires_grad for x in (self.hidden, self.weight, self.bias)
        )


class LazyLogits(Tensor):
    """A tensor without memory. Of all functions that need its values, it can serve only cross entropy."""

    logits: Logits
    has_views: bool

    @staticmethod
    def __new__(cls: type["LazyLogits"], logits: Logits) -> "LazyLogits":
        shape = list(logits.hidden.shape)
        shape[logits.dim] = len(logits.weight)
        self = torch_compat.make_wrapper(cls, shape, dtype=logits.dtype, device=logits.hidden.device)
        self.logits, self.has_views = _in_grad_mode(logits), False
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyLogits(shape={tuple(self.shape)})"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if function is F.cross_entropy:
            return _cross_entropy(*args, **kwargs)
        if getattr(function, "__self__", None) is Tensor.requires_grad:  # Else backward hooks would just be left out.
            return args[0].logits.requires_grad
        if name in ("add", "mul") and len(args) == 2 and not kwargs and not isinstance(args[0], cls):
            args = args[::-1]
        if args and isinstance(args[0], cls) and (found := _followed(function, name, *args, **kwargs)) is not None:
            return found
        with torch_compat.without_torch_function():  # A shape or a dtype is answered, and an operator is refused.
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise refusal(f"it needs the logits for {op.overloadpacket.__name__}")


def _in_grad_mode(logits: Logits) -> Logits:
    return logits if torch.is_grad_enabled() else replace(logits, is_detached=True)


def _followed(function: Any, name: str, x: LazyLogits, /, *args: Any, **kwargs: Any) -> LazyLogits | None:
    """Return the result of a function whose first argument is `x`, or None if it cannot stay lazy."""
    logits, word = x.logits, name.strip("_")
    operator = word[1:] if name.startswith(("__i", "__r")) else word
    if word in ("contiguous", "clone"):
        return x if word == "contiguous" else LazyLogits(logits)
    if word in _CASTS:
        empty = partial(torch.empty, 0)
        others = (empty(dtype=y.dtype, device=y.device) if isinstance(y, Tensor) else y for y in args)
        cast = function(original := empty(dtype=x.dtype, device=x.device), *others, **kwargs)
        if cast.device != x.device or not cast.is_floating_point():
            return None
        return x if cast is original else LazyLogits(_then(logits, lambda y: y.to(cast.dtype), cast.dtype))
    if operator in _ELEMENTWISE:
        writes = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        changed = _elementwise(function, operator, logits, writes, args, kwargs)
        if changed is None or (writes and x.has_views):
            return None
        x = x if writes else LazyLogits(changed)
        x.logits = _in_grad_mode(changed)
        return x
    if (viewed := _viewed(function, word, x, args, kwargs)) is None:
        return None
    view = LazyLogits(viewed)
    x.has_views = view.has_views = True
    return view


def _then(logits: Logits, transform: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Logits:
    return replace(logits, transforms=(*logits.transforms, transform), dtype=dtype)


def _elementwise(
    function: Any, operator: str, logits: Logits, writes: bool, args: Sequence[Any], kwargs: dict[str, Any]
) -> Logits | None:
    tensors = [y for y in (*args, *kwargs.values()) if isinstance(y, Tensor)]
    if not any(y.ndim or y.requires_grad or type(y) is not Tensor for y in tensors):
        # The model may change its own scale before the transform runs for the last time, in backward.
        args, kwargs = replaced((args, kwargs), Tensor.clone)
        return _then(logits, lambda y: function(y.clone() if writes else y, *args, **kwargs), logits.dtype)
    bias, classes = tensors[0], len(logits.weight)
    is_bias = operator == "add" and not (kwargs or logits.transforms or isinstance(bias, LazyLogits))
    fits = logits.dim == -1 and 0 < bias.ndim <= logits.hidden.ndim and bias.shape[-1] == bias.numel() == classes
    if not (is_bias and fits):
        return None
    total = (bias.flatten().clone() if logits.bias is None else logits.bias + bias.flatten()).to(logits.dtype)
    dtype = logits.dtype if writes else torch.promote_types(logits.dtype, bias.dtype)
    return _then(replace(logits, bias=total), lambda y: y.to(dtype), dtype)


def _viewed(function: Any, word: str, x: LazyLogits, args: Sequence[Any], kwargs: dict[str, Any]) -> Logits | None:
    """Apply a view to the hidden states instead. It may rearrange and select tokens, or take a range of the classes."""
    logits, hidden, ndim = x.logits, x.logits.hidden, x.logits.hidden.ndim
    if word in ("transpose", "permute", "swapaxes", "movedim"):
        marked = torch.empty([2 if dim == logits.dim else 1 for dim in range(-ndim, 0)], device="meta")
        dim = function(marked, *args, **kwargs).shape.index(2) - ndim
        return replace(logits, hidden=function(hidden, *args, **kwargs), dim=dim)
    if logits.dim != -1:
        return None
    if word in _RESHAPES:
        shape = function(torch.empty(x.shape, device="meta"), *args, **kwargs).shape
        return (
            replace(logits, hidden=hidden.reshape(*shape[:-1], hidden.shape[-1]))
            if shape[-1:] == x.shape[-1:]
            else None
        )
    if word != "getitem":
        return None
    index = args[0] if isinstance(args[0], tuple) else (args[0],)
    used = sum(y.ndim if getattr(y, "dtype", None) is torch.bool else y is not None and y is not ... for y in index)
    reaches_classes = index[-1] is not ... and (used == ndim or any(y is ... for y in index))
    if not reaches_classes:
        return replace(logits, hidden=hidden[index]) if used < ndim else None
    if not isinstance(part := index[-1], slice):
        return None
    if part != slice(None):
        logits = replace(logits, weight=logits.weight[part], bias=None if logits.bias is None else logits.bias[part])
    return replace(logits, hidden=hidden[(*index[:-1], slice(None))])


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    if not isinstance(input, LazyLogits) or target.is_floating_point():
        raise refusal("its cross entropy has probabilities as targets")
    is_usual = size_average is None and reduce is None and reduction in ("mean", "sum", "none")
    if not is_usual or not 0 <= label_smoothing <= 1 or (label_smoothing and weight is not None):
        raise refusal("of the options of its cross entropy")
    logits = input.logits
    if input.ndim < 2 or logits.dim + input.ndim != 1:
        raise refusal("its cross entropy is not over the head's outputs")
    if logits.is_detached and torch.is_grad_enabled():
        raise refusal("its logits pass through no_grad, an autograd function or a reentrant checkpoint")
    hidden = logits.hidden.movedim(1, -1)
    if hidden.shape[:-1] != target.shape:
        raise ValueError(f"cross_entropy got logits of {tuple(input.shape)}, but targets of {tuple(target.shape)}.")
    logits.on_loss()
    hidden, counted = hidden.reshape(prod(target.shape), hidden.shape[-1]), target.flatten() != ignore_index
    classes = target.flatten().long() * counted
    losses = token_losses(hidden, logits.weight, logits.bias, classes, logits.transforms, label_smoothing)
    shares = counted if weight is None else weight[classes] * counted
    losses = (losses if weight is None else losses * shares).where(counted, 0)
    loss = losses.view(target.shape) if reduction == "none" else losses.sum()
    loss = loss / shares.sum() if reduction == "mean" else loss
    return loss if autocasts(input.device) else loss.to(input.dtype)
