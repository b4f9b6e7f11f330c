"""The eager calls that `run_opaque` leaves in a rank's records, for its forward and its backward."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.base import torch_compat
from meshwright.tensor.compile.detached_graph import DetachedGraph, spec_of, wrapped
from meshwright.tensor.compile.local_graph import CallState
from meshwright.tensor.compile.opaque import Function, OpaqueTensor
from meshwright.tensor.dispatch.torch_function import autocasts
from meshwright.tensor.dist_tensor import DistTensor, local_of
from meshwright.tensor.redistribute import reshard
from meshwright.tensor.spec import Spec, spec_for


class RecordedOperand(NamedTuple):
    """It stands for a tensor, whose local shard the record supplies."""

    spec: Spec | None
    trains: bool


class _OpaqueArgument(NamedTuple):
    """It stands for an `OpaqueTensor`, by its place among the compiled function's arguments."""

    place: int


class OpaqueCall:
    """One call of a function. Its first run shows the results' layouts, and later runs are held to them."""

    def __init__(self, function: Function, args: Sequence[Any], state: CallState) -> None:
        places = {id(x.identity()): i for i, x in enumerate(state.args) if isinstance(x, OpaqueTensor)}
        self.args = [
            _OpaqueArgument(places[id(x.identity())])
            if isinstance(x, OpaqueTensor)
            else RecordedOperand(spec_of(x), x.requires_grad and torch.is_grad_enabled())
            if isinstance(x, Tensor)
            else x
            for x in args
        ]
        self._function, self._trains = function, [isinstance(x, RecordedOperand) and x.trains for x in self.args]
        self.trained = [
            (spec_of(x), local_of(x).shape, x.dtype, x.device) for x, on in zip(args, self._trains, strict=True) if on
        ]
        devices = {x.device.type for x in args if isinstance(x, Tensor)}
        self._autocast = [(kind, torch.get_autocast_dtype(kind)) for kind in devices if autocasts(torch.device(kind))]
        self.results: list[Spec | None] = []
        self.differentiable: list[bool] = []
        self.returns_many = False

    def forward(self, state: CallState, operands: Sequence[Tensor]) -> list[Tensor]:
        supply = iter(operands)
        args = [
            wrapped(next(supply), x.spec)
            if isinstance(x, RecordedOperand)
            else state.args[x.place]
            if type(x) is _OpaqueArgument
            else x
            for x in self.args
        ]
        graph = DetachedGraph()
        results, saved = graph.forward(self._run, args, self._trains)
        if self.trained:
            state.graphs[self], state.saved[self] = graph, saved
        if not self.results:
            self.results, self.differentiable = list(map(spec_of, results)), graph.differentiable
        return _held_to(results, self.results, operands)

    def _run(self, *args: Any) -> Sequence[Tensor]:
        # A replay runs without autocast, whose casts are in the record.
        with torch.autocast(*self._autocast[0]) if self._autocast else nullcontext():
            result = self._function(*args)
        self.returns_many = not isinstance(result, Tensor)
        return result if self.returns_many else [result]


class OpaqueBackward:
    """The backward of an `OpaqueCall`, for gradients in given layouts."""

    def __init__(self, call: OpaqueCall, tangents: Sequence[Tensor | None]) -> None:
        self._call, self._tangents = call, [(x is not None, spec_of(x)) for x in tangents]
        self.results: list[Spec | None] = []

    def backward(self, state: CallState, operands: Sequence[Tensor]) -> list[Tensor]:
        call, supply = self._call, iter(operands)
        tangents, graph = (
            [wrapped(next(supply), spec) if on else None for on, spec in self._tangents],
            state.graphs[call],
        )
        found = graph.backward(
            state.saved[call], [x for x, on in zip(tangents, graph.differentiable, strict=True) if on]
        )
        grads = [
            wrapped(torch.zeros(shape, dtype=dtype, device=device), _without_partials(spec)) if grad is None else grad
            for grad, (spec, shape, dtype, device) in zip(found or repeat(None), call.trained, strict=False)
        ]
        self.results = self.results or list(map(spec_of, grads))
        return _held_to(grads, self.results, operands)


def _without_partials(spec: Spec | None) -> Spec | None:
    return spec and spec_for(spec.shape, None, spec.layout.with_partials(), spec.own_batches)


def _held_to(results: Sequence[Tensor], specs: Sequence[Spec | None], operands: Sequence[Tensor]) -> list[Tensor]:
    """Return the results' local shards in the recorded layouts, contiguous and each in memory of its own."""
    taken, found = set(map(torch_compat.memory_id, operands)), []
    with torch.no_grad():
        for x, spec in zip(results, specs, strict=True):
            if spec and not (isinstance(x, DistTensor) and x._spec.layout == spec.layout):
                x = reshard(x, spec.layout)
            elif not spec and isinstance(x, DistTensor):
                x = x.full()
            local = local_of(x).detach()
            if torch_compat.memory_id(local) in taken or not local.is_contiguous() or local.storage_offset():
                local = local.clone(memory_format=torch.contiguous_format)
            taken.add(torch_compat.memory_id(local))
            found.append(local)
    return found
