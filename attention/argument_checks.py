"""The checks of attention's arguments. They read only what all ranks know, so all raise alike, before any message."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from meshwright.attention.masks.host_values import host_values
from meshwright.base.errors import LayoutError
from meshwright.tensor.dispatch.torch_function import autocasts
from meshwright.tensor.dist_tensor import DistTensor


def check_shapes(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None = None) -> None:
    if not all(isinstance(x, Tensor) and x.ndim == 4 for x in (q, k, v)):
        shapes = ", ".join(map(described, (q, k, v)))
        raise LayoutError(f"Attention takes q, k and v of 4 dims (batch, seq, heads, dim), not {shapes}.")
    shapes = f"As (batch, seq, heads, dim), q is {tuple(q.shape)}, k is {tuple(k.shape)} and v is {tuple(v.shape)}."
    if k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3] or not q.shape[3]:
        raise LayoutError(f"Attention needs one batch size, one dim for q and k, and k and v alike otherwise. {shapes}")
    if not k.shape[2] or q.shape[2] % k.shape[2]:
        raise LayoutError(f"The {q.shape[2]} query heads are not a multiple of the {k.shape[2]} KV heads. {shapes}")
    check_tensor("qv", qv, "(batch, seq, heads, value dim)", (*q.shape[:3], v.shape[3]))


def check_tensor(name: str, x: object, dims: str, *shapes: Sequence[int]) -> None:
    """Check that an optional argument is a float tensor of one of these shapes. `dims` names its dims in the error."""
    if x is None:
        return
    if not isinstance(x, Tensor) or tuple(x.shape) not in map(tuple, shapes):
        sizes = " or ".join(str(tuple(shape)) for shape in shapes[:2])
        raise LayoutError(f"{name} must be a tensor of {dims}, here {sizes}, not {described(x)}.")
    if not x.is_floating_point():
        raise LayoutError(f"{name} must have a float dtype, not {x.dtype}.")


def check_attn_mask(mask: object, shape: Sequence[int]) -> None:
    if mask is None:
        return
    sizes = mask.shape[::-1] if isinstance(mask, Tensor) and mask.ndim <= len(shape) else None
    if sizes is None or any(size not in (1, full) for size, full in zip(sizes, shape[::-1], strict=False)):
        raise LayoutError(
            f"attn_mask must broadcast to (batch, heads, queries, keys), here {tuple(shape)}, not be {described(mask)}."
        )
    assert isinstance(mask, Tensor)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise LayoutError(f"attn_mask must be bool (True keeps) or float (added to the scores), not {mask.dtype}.")


def check_mesh_and_device(tensors: dict[str, object], placed: dict[str, Tensor | None]) -> None:
    """Check that all DistTensors share a mesh, and that those of `placed`, which reach the kernels, share a device."""
    meshes = {x.layout.mesh: name for name, x in tensors.items() if isinstance(x, DistTensor)}
    if len(meshes) > 1:
        found = " and ".join(f"{name} is on {mesh}" for mesh, name in meshes.items())
        raise LayoutError(f"Attention's inputs must be on one mesh, but {found}.")
    devices = {x.device: name for name, x in placed.items() if x is not None}
    if len(devices) > 1:
        found = " and ".join(f"{name} is on {device}" for device, name in devices.items())
        raise LayoutError(f"Attention's inputs must be on one device, but {found}.")


def compute_dtype(inputs: Sequence[Tensor]) -> torch.dtype:
    """Return the dtype to compute in: that of the inputs, or autocast's if it is on, or bfloat16 for fp8."""
    dtypes, device = [x.dtype for x in inputs], inputs[0].device
    if all(dtype.is_floating_point for dtype in dtypes):
        found = {torch.bfloat16 if dtype.itemsize == 1 else dtype for dtype in dtypes}
        if autocasts(device):
            found = {dtype if dtype == torch.float64 else torch.get_autocast_dtype(device.type) for dtype in found}
        if len(found) == 1:
            return found.pop()
    raise LayoutError(f"q, k and v need one float dtype, not {', '.join(map(str, dtypes))}.")


def number(value: Any, name: str, least: float = -math.inf, most: float = math.inf) -> float:
    """Check that an argument is a finite number within these limits, or a 0-d tensor of one, and return it."""
    if isinstance(value, Tensor) and not value.ndim and not value.requires_grad:
        value = value.item() if value.is_cpu or isinstance(value, DistTensor) else _read(name, value)
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise LayoutError(f"{name} must be a finite number, not {value!r}.")
    if not least <= float(value) <= most:
        limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise LayoutError(f"{name} must be {limits}, not {value}.")
    return float(value)


def _read(name: str, value: Tensor) -> Any:
    # numpy has no bfloat16.
    return host_values(name, value, value.float() if value.dtype == torch.bfloat16 else value).item()


def described(x: object) -> str:
    return str(tuple(x.shape)) if isinstance(x, Tensor) else type(x).__name__
