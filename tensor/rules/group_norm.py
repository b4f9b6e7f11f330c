"""Group norm over a split image or sequence. Only each group's statistics travel."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from meshwright.base.torch_compat import Operator
from meshwright.tensor.dispatch.call import splits
from meshwright.tensor.dispatch.registry import decomposition_for
from meshwright.tensor.redistribute import reshard_for
from meshwright.tensor.rules.statistics import variance_and_mean, widened, without_partials

aten = torch.ops.aten


def _has_split_image(x: Tensor) -> bool:
    return x.ndim > 2 and splits(x, *range(2, x.ndim)) and x.numel() > 0 and x.is_floating_point()


def _grouped(x: Tensor, groups: int) -> Tensor:
    """Return `x` as (batch, groups, channels of a group, ...), in float32 at least."""
    return widened(x).reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])


def _per_channel(values: Tensor, grouped: Tensor) -> Tensor:
    return values.reshape(*grouped.shape[1:3], *[1] * (grouped.ndim - 3))


@decomposition_for(aten.native_group_norm.default)
def _group_norm(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    x, weight, bias, *_, groups, eps = args
    if not _has_split_image(x):
        return NotImplemented
    wide = _grouped(x, groups)
    variance, mean = variance_and_mean(wide, list(range(2, wide.ndim)), 0)
    scale = (variance + eps).rsqrt()
    out = (wide - mean) * scale
    out = out if weight is None else out * _per_channel(weight, wide)
    out = out if bias is None else out + _per_channel(bias, wide)
    return out.to(x.dtype).reshape(x.shape).contiguous(), mean.flatten(1), scale.flatten(1)


@decomposition_for(aten.native_group_norm_backward.default)
def _group_norm_backward(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    grad, x, mean, scale, weight, *_, groups, wanted = args
    if not _has_split_image(x):
        return NotImplemented
    wide = _grouped(x, groups)
    mean, scale = (values.reshape(len(x), groups, *[1] * (x.ndim - 1)) for values in (mean, scale))
    normal, within = (wide - mean) * scale, list(range(2, wide.ndim))
    grad = _grouped(reshard_for(op, grad, x.layout.with_partials()), groups)

    def average(values: Tensor) -> Tensor:
        return without_partials(values.sum(within, keepdim=True)) / prod(wide.shape[2:])

    def of_input() -> Tensor:
        scaled = grad if weight is None else grad * _per_channel(weight, wide)
        return ((scaled - average(scaled) - normal * average(scaled * normal)) * scale).to(x.dtype).reshape(x.shape)

    def summed(values: Tensor) -> Tensor:
        return values.sum([0, *within[1:]]).flatten().to((x if weight is None else weight).dtype)

    return (
        of_input() if wanted[0] else None,
        summed(grad * normal) if wanted[1] else None,
        summed(grad) if wanted[2] else None,
    )
