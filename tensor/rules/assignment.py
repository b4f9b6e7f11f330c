"""Implements `x.data = y`, which torch carries out without any operator, for each mix of plain tensor and DistTensor.

x stays the kind of tensor that it is, since optimizers and modules hold the object.
"""

from typing import Any

import torch
from torch import Tensor

from meshwright.base import torch_compat
from meshwright.base.errors import LayoutError
from meshwright.placement.layout import Layout, Shape
from meshwright.placement.partition import Partition
from meshwright.tensor.dispatch.torch_function import torch_function_override
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.redistribute import reshard_for
from meshwright.tensor.spec import spec_for

_TORCHS_DATA: Any = Tensor.data


@torch_function_override(_TORCHS_DATA.__set__)
def _assign_data(tensor: DistTensor, value: Any) -> Any:
    """Assign to a DistTensor. It keeps its layout, unless it is no parameter and gets a DistTensor of another shape."""
    if not isinstance(value, Tensor):
        return NotImplemented
    if value is tensor:
        return None
    value, shape = value.detach(), tuple(value.shape)
    if shape == tensor._spec.shape:
        value = reshard_for("x.data = y", value, tensor.layout)
    elif isinstance(tensor, torch.nn.Parameter) or not isinstance(value, DistTensor):
        value = reshard_for("x.data = y", value, fitted(tensor.layout, shape))
    spec = spec_for(shape, value._spec.stride, value.layout, tensor._spec.own_batches)
    with torch_compat.without_torch_function():
        _TORCHS_DATA.__set__(tensor, value)
    tensor._local, tensor._spec, tensor._aliases = value._local, spec, value._aliases
    return None


def fitted(layout: Layout, shape: Shape) -> Layout:
    """Return a layout for another shape that splits the same dims: as before where that fits, and else in chunks."""
    partitions = layout.partitions(len(shape))
    for dim, (partition, size) in enumerate(zip(partitions, shape, strict=True)):
        try:
            partition.spans(size, layout.mesh)
        except LayoutError:
            partitions[dim] = Partition.chunks(partition.axes)
    return Layout.of(layout.mesh, partitions)


class _Data:
    """Stands in for the `data` attribute of all tensors, so that a plain one that is given a DistTensor gets it whole.

    torch asks only the left side of the assignment for `__torch_function__`. It would give the plain tensor the
    DistTensor's storage, which has no memory, and the next read would end the process. `Tensor.data` is still torch's.
    """

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        return _TORCHS_DATA.__get__(tensor, owner)

    def __set__(self, tensor: Tensor, value: Any) -> None:
        if isinstance(value, DistTensor) and not isinstance(tensor, DistTensor):
            value = reshard_for("x.data = y", value.detach(), Layout.of(value.layout.mesh)).full()
        _TORCHS_DATA.__set__(tensor, value)

    def __delete__(self, tensor: Tensor) -> None:
        _TORCHS_DATA.__delete__(tensor)


for _member in vars(_Data).values():
    torch_compat.keep_from_compiler(_member)
Tensor.data = _Data()  # type: ignore[assignment]
