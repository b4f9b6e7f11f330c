"""What replaces a module's method. Unlike a pair of hooks, it sees direct calls, and cleans up after Ctrl-C."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from meshwright.base.torch_compat import keep_from_compiler

Model = TypeVar("Model", bound=nn.Module)


@dataclass(eq=False)
class ForwardWrapper:
    """An object and not a closure, so that a copy of the model gets its own."""

    inner: Callable[..., Any]

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.inner, updated=())

    def __getstate__(self) -> dict[str, Any]:
        """A method's annotations may hold compiled code, which cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name != "__annotations__"}

    def __init_subclass__(cls) -> None:
        keep_from_compiler(cls.__call__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner(*args, **kwargs)


def replace_generate(model: nn.Module, stand_in: Callable[[Callable[..., Any]], ForwardWrapper]) -> None:
    """If the model has such a method."""
    if callable(generate := getattr(model, "generate", None)) and not isinstance(generate, nn.Module):
        vars(model)["generate"] = stand_in(generate)
