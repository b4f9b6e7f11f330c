"""Lets code that the compiler must not look into appear as one call: in Dynamo's graph, and in a rank's record."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from meshwright.base import torch_compat
from meshwright.base.injection import injectable

Function = Callable[..., Any]
Report = Callable[[str], None]


class _Capturing(threading.local):
    active = False
    """This is true while Dynamo traces for us or checks its guards, and not while a graph runs."""
    report: Any = None
    """During a compiled call, this is told why a part of it runs eagerly."""


capturing = _Capturing()


@torch_compat.constant_for_compiler
def is_capturing() -> bool:
    """Return whether this code is being traced for `compile`. DistTensors then look like plain tensors."""
    return capturing.active


class GraphFunction(NamedTuple):
    run: Function
    fake: Function
    """It takes fake plain tensors, and returns some with the shapes and strides of the results."""


graph_functions: dict[str, GraphFunction] = {}
"""These functions can be single nodes of a captured graph, by name."""

substitutes: dict[object, Function] = {}
"""A capture traces each of these in place of the public function or class that is its key."""


def call_in_graph(name: str, *args: Any, **kwargs: Any) -> Any:
    """Call one of `graph_functions`. Its arguments must be tensors, numbers, strings, or tuples of those."""
    function = graph_functions[name]
    return (function.fake if capturing.active else function.run)(*args, **kwargs)


@injectable
def is_recording() -> bool:
    return False


@injectable
def run_opaque(function: Function, *args: Any) -> Any:
    """Call a function. A record has it as one call, which runs eagerly at every replay, backward included.

    So it may read values, draw random numbers and communicate as it likes. It must get all its tensors as `args`, write
    to none, and return a tensor or a tuple of tensors whose shapes follow from theirs.
    """
    return function(*args)


class OpaqueTensor(Tensor):
    """A tensor without memory that stands for a Python value, such as a mask's rule. A graph takes it as an input."""

    def identity(self) -> object:
        """Return an object that it shares with its aliases, and with nothing else."""
        raise NotImplementedError

    def signature(self) -> Hashable:
        """Return all of its value that code outside `run_opaque` may depend on."""
        raise NotImplementedError
