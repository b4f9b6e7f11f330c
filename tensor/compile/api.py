"""`mw.compile`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import nn

from meshwright.base import torch_compat
from meshwright.base.errors import UnsupportedError
from meshwright.tensor.compile.options import CompileOptions
from meshwright.tensor.debug import warn_at_caller

F = TypeVar("F", bound=Callable[..., Any])


class CompiledOrEager:
    """Calls functions as one graph each, until one cannot be captured. From then on it calls them eagerly."""

    def __init__(self, options: CompileOptions, reported: set[str]) -> None:
        """`reported` collects the warnings that have been given, so that those who share it give each only once."""
        self._options, self._reported = options, reported
        self._has_failed = False
        self._was_compiled = False
        """Whether the latest call was. Its recomputation in backward must save the same tensors, and so be alike."""

    def is_wanted(self) -> bool:
        if torch_compat.in_backward():
            return self._was_compiled
        self._was_compiled &= not self._has_failed
        return not self._has_failed

    def __call__(self, name: str, compiled: Callable[[Any], Any], eager: Callable[[], Any]) -> Any:
        """Run `compiled`, which gets a function to call its code with, or else `eager`."""
        from meshwright.tensor.compile.capture import NotCaptured, NotTraced, call_compiled

        report = functools.partial(self._report, name)
        try:
            result = compiled(functools.partial(call_compiled, options=self._options, report=report))
            self._was_compiled = True
            return result
        except NotCaptured as error:
            cause = str(error)
        except NotTraced:
            cause = ""
        self._was_compiled = False
        if not cause:
            return eager()
        if self._options.fullgraph:
            report(cause)
        # A mistake in the program fails the capture too, and gets its own error here.
        result = eager()
        self._has_failed = True
        report(cause)
        return result

    def _report(self, name: str, cause: str) -> None:
        if self._options.fullgraph:
            raise UnsupportedError(f"{name} cannot be compiled as one graph, and fullgraph=True. {cause}")
        if cause not in self._reported:
            self._reported.add(cause)
            warn_at_caller(f"{name} runs eagerly, since it cannot be compiled as one graph. {cause}")


def compile(fn: F, **options: Any) -> F:
    """Compile a function of DistTensors. It gives the eager result, and sends the same messages in the same order.

    The function is captured as one graph, which serves all layouts and sizes. It may call `reshard`, `local_reshape`,
    `full`, `distribute` and `ring_attention`. If it cannot be captured, it runs eagerly, after a warning that says why.

    Args:
        fn: The function. For a model, pass `compile=True` to `parallelize` or `fully_shard` instead.
        options: Those of `torch.compile`, such as `backend`. With `fullgraph=True`, that warning is an error.

    Example:
        >>> mesh = mw.Mesh({"tp": 2})
        >>> rows, columns = mw.Layout(mesh, "tp, _"), mw.Layout(mesh, "_, tp")
        >>> step = mw.compile(lambda x: (x * 2).reshard(columns) + 1, backend="aot_eager", fullgraph=True)
        >>> mw.simulate(lambda: step(mw.ones((2, 2), rows)).to_local().tolist(), 2)[0]
        [[3.0], [3.0]]
    """
    if isinstance(fn, nn.Module) or not callable(fn):
        raise TypeError(f"mw.compile takes a function, not a {type(fn).__name__}. Give a model's wrapper compile=True.")
    if (checked := CompileOptions.of(options)) is None:
        return fn
    runner, name = CompiledOrEager(checked, set()), getattr(fn, "__qualname__", type(fn).__name__)

    def compiled(*args: Any, **kwargs: Any) -> Any:
        if not runner.is_wanted():
            return fn(*args, **kwargs)
        return runner(name, lambda call: call(fn, args, kwargs), lambda: fn(*args, **kwargs))

    torch_compat.keep_from_compiler(compiled)
    return cast(F, functools.update_wrapper(compiled, fn, updated=()))
