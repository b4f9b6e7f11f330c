"""What a capture traces in place of the public functions that take layouts. Each becomes one node of the graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.base.torch_compat import constant_for_compiler
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.placement.placements import Partial, Replicate, Shard, Zigzag
from meshwright.tensor.compile.opaque import GraphFunction, call_in_graph, graph_functions, substitutes
from meshwright.tensor.convert import distribute

_numbers: dict[object, int] = {}
_values: list[Any] = []
"""A graph can hold only numbers, so it names layouts and topologies by their places here."""


@constant_for_compiler
def _number_of(value: object) -> int:
    if value not in _numbers:
        _numbers[value] = len(_values)
        _values.append(value)
    return _numbers[value]


def interned(value: object) -> object:
    """Return the first layout or mesh that was equal to this one, since Dynamo tells them apart by identity."""
    return _values[_number_of(value)] if type(value) in (Layout, Mesh) else value


def _reshard(
    x: Tensor, layout: Layout, *, topology: Any = None, memory_limit: int | None = None, copy: bool = False
) -> Tensor:
    return call_in_graph("reshard", x, _number_of(layout), _number_of(topology), memory_limit, copy)


def _local_reshape(x: Tensor, shape: Sequence[int], layout: Layout) -> Tensor:
    return call_in_graph("local_reshape", x, tuple(shape), _number_of(layout))


def _full(x: Tensor, grad_layout: Layout | None = None) -> Tensor:
    return call_in_graph("full", x, _number_of(grad_layout))


def _distribute(tensor: Tensor, layout: Layout) -> Tensor:
    return call_in_graph("distribute", tensor, _number_of(layout))


def _new_like(x: Tensor, *_: Any) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


METHODS: dict[str, Callable[..., Tensor]] = {"reshard": _reshard, "local_reshape": _local_reshape, "full": _full}

graph_functions |= {
    "reshard": GraphFunction(
        lambda x, to, topology, limit, copy: x.reshard(
            _values[to], topology=_values[topology], memory_limit=limit, copy=copy
        ),
        _new_like,
    ),
    "local_reshape": GraphFunction(
        lambda x, shape, layout: x.local_reshape(shape, _values[layout]), lambda x, shape, _: _new_like(x).view(shape)
    ),
    "full": GraphFunction(lambda x, layout: x.full(_values[layout]), _new_like),
    "distribute": GraphFunction(lambda x, layout: distribute(x, _values[layout]), _new_like),
}
substitutes[distribute] = _distribute

MAY_ALIAS = *METHODS, "distribute"
"""Under some layouts these return their operand's memory, although their fakes never do."""

CONSTANT_CLASSES = Layout, Mesh, Partial, Replicate, Shard, Zigzag
