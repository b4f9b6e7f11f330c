"""An operator call as a rule sees it, shapes and layouts without values, and what a rule answers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from meshwright.base.errors import LayoutError
from meshwright.base.torch_compat import Operator, arguments
from meshwright.placement.layout import Layout, Shape
from meshwright.placement.partition import Partition
from meshwright.tensor.dist_tensor import DistTensor

Kernel = Callable[[list[Any], dict[str, Any], int], Any]
"""Computes a rank's results from (its local arguments, keyword arguments, the rank)."""


@dataclass(frozen=True, slots=True)
class OpStrategy:
    """With its operands in the `inputs` layouts, each rank can compute its piece of results in `outputs`."""

    inputs: Sequence[Layout]
    outputs: Sequence[Layout] = ()
    kernel: Kernel | None = None
    """By default, the operator itself."""


@dataclass(frozen=True, slots=True)
class Operand:
    shape: Shape
    dtype: torch.dtype
    layout: Layout
    slot: int
    """Which of the operator's tensor parameters it fills. The tensors of a list share one."""
    written: bool

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def partitions(self) -> list[Partition]:
        return self.layout.partitions(len(self.shape))


class OpCall:
    def __init__(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.op, self._args, self._kwargs = op, args, kwargs
        names = [argument.name for argument in arguments(op)]
        given = [*zip(names, args, strict=False), *kwargs.items()]
        tensors = [(name, tensor) for name, value in given for tensor in tensors_in(value)]
        distributed = [tensor for _, tensor in tensors if isinstance(tensor, DistTensor)]
        self.mesh = next((x for x in distributed if x._spec.shape), distributed[0]).layout.mesh
        self.own_batches = any(tensor._spec.own_batches for tensor in distributed)
        for x in distributed:
            # A scalar is the same on any mesh of its ranks. Gradient clipping joins those of experts and dense layers.
            other, scalar = x.layout.mesh, not x._spec.shape and not x.layout.partials
            if other != self.mesh and not (scalar and {*other.ranks} == {*self.mesh.ranks}):
                raise LayoutError(f"{op} got tensors on {self.mesh} and on {other}. Reshard one to the other's mesh.")
        self.meta_operands = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for _, t in tensors
        ]
        self.replicated = Layout.of(self.mesh)
        slots = {a.name: (i, a.written) for i, a in enumerate(a for a in arguments(op) if a.takes_tensors)}
        self.operands = [Operand(tuple(t.shape), t.dtype, self._layout(t), *slots[name]) for name, t in tensors]

    def _layout(self, x: torch.Tensor) -> Layout:
        return x.layout if isinstance(x, DistTensor) and x.layout.mesh == self.mesh else self.replicated

    def __getitem__(self, name: str) -> Any:
        return argument(self.op, self._args, self._kwargs, name)

    def dim(self, name: str = "dim") -> int:
        """An argument that names a dim of the first operand, as a non-negative number."""
        return self[name] % max(self.operands[0].ndim, 1)

    @cached_property
    def meta_result(self) -> Any:
        """The call on meta tensors of the global shapes. A wrong call fails here as it would on one device."""

        operands = iter(self.meta_operands)

        def meta(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return next(operands)
            if isinstance(value, torch.device):
                return torch.device("meta")
            return list(map(meta, value)) if isinstance(value, list | tuple) else value

        kwargs = {name: meta(value) for name, value in self._kwargs.items() if name != "pin_memory"}
        return self.op(*meta(self._args), **kwargs)

    def declare_result(self, shape: Shape, dtype: torch.dtype) -> None:
        """For a rule whose operator has no meta kernel that takes every valid call. The rule checks the shapes."""
        self.meta_result = torch.empty(shape, dtype=dtype, device="meta")

    @property
    def outputs(self) -> list[torch.Tensor | None]:
        return as_list(self.meta_result)

    @property
    def shape(self) -> Shape:
        """The global shape of the first result."""
        return tuple(as_list(self.meta_result)[0].shape)


def argument(op: Operator, args: Sequence[Any], kwargs: dict[str, Any], name: str) -> Any:
    """An argument by name, however it was passed; None if the operator has no such parameter."""
    for position, parameter in enumerate(arguments(op)):
        if parameter.name == name:
            return args[position] if position < len(args) else kwargs.get(name, parameter.default)
    return None


def splits(x: torch.Tensor, *dims: int) -> bool:
    """Whether ranks differ in what they hold of any of these dims, which may be negative; with none, of any dim."""
    if type(x) is not DistTensor:
        return False
    return not x._spec.split_dims.isdisjoint(dims) if dims else bool(x._spec.split_dims)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]
