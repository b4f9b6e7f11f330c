"""Computes random operators from each element's random bits. Those not listed take the fallback, with a shared seed."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.base.torch_compat import Operator, arguments, assert_on_device
from meshwright.comm.world import communicator
from meshwright.tensor.dispatch.call import argument
from meshwright.tensor.dispatch.registry import decomposition_for, overloads_of
from meshwright.tensor.dist_tensor import DistTensor, local_of, record_write
from meshwright.tensor.random import draw_key, fill, fill_bernoulli, mixed, uniform

aten = torch.ops.aten


def _between(bits: Tensor, dtype: torch.dtype, low: float, high: float) -> Tensor:
    """Draw uniform values from `low` up to `high`. Rounding to `dtype` must not reach the upper end."""
    if dtype.is_complex:
        return torch.complex(*(_between(part, dtype.to_real(), low, high).double() for part in (bits, mixed(bits))))
    values = uniform(bits).mul_(high - low).add_(low).to(dtype)
    return values.masked_fill_(values == high, low)


def _normal(bits: Tensor, dtype: torch.dtype, mean: float, std: float) -> Tensor:
    if dtype.is_complex:
        return torch.complex(*(_normal(part, torch.float64, mean, std / math.sqrt(2)) for part in (bits, mixed(bits))))
    return torch.special.ndtri(uniform(bits)).mul_(std).add_(mean)


def _integers(bits: Tensor, dtype: torch.dtype, low: int = 0, high: int | None = None) -> Tensor:
    """Draw integers from `low` up to `high`, or by default up to the largest that `dtype` holds without gaps."""
    if high is None and dtype.is_floating_point:
        high = round(2 / torch.finfo(dtype).eps) + 1
    elif high is None:
        high = 2 if dtype == torch.bool else torch.iinfo(dtype).max + 1
    if high - low < 2**63:
        return bits.remainder(high - low).add_(low)
    # More than half of all 64-bit values are wanted. Those outside are folded in.
    return bits.where((bits >= low) & (bits <= high - 1), (bits & (2**63 - 1)).add_(low))


_DISTRIBUTIONS: dict[Operator, Callable[..., Tensor]] = {
    aten.uniform_.default: _between,
    aten.normal_.default: _normal,
    aten.log_normal_.default: lambda bits, dtype, mean, std: _normal(bits, dtype, mean, std).exp_(),
    aten.exponential_.default: lambda bits, _, rate: uniform(bits).log_().div_(-rate),
    aten.geometric_.default: lambda bits, _, p: uniform(bits).log_().div_(math.log1p(-p)).ceil_(),
    aten.cauchy_.default: lambda bits, _, median, sigma: (
        (uniform(bits) - 0.5).mul_(math.pi).tan_().mul_(sigma) + median
    ),
    aten.random_.default: _integers,
    aten.random_.to: lambda bits, dtype, high: _integers(bits, dtype, 0, high),
    getattr(aten.random_, "from"): _integers,
}


@decomposition_for(*_DISTRIBUTIONS, aten.bernoulli_.float)
def _draw_in_place(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> DistTensor:
    x = args[0]
    if x.layout.partials:
        return x.copy_(op(torch.empty_like(x), *args[1:], **kwargs))
    shard, shape = local_of(x), x._spec.shape
    parameters = [argument(op, args, kwargs, p.name) for p in arguments(op)[1:] if p.name != "generator"]
    # torch checks the parameters and the dtype, also on ranks whose shards are empty.
    op(torch.empty(1, dtype=shard.dtype, device="cpu"), *parameters, generator=torch.Generator())
    key = draw_key(x.layout, kwargs.get("generator"))
    if (region := x.layout.region(shape, communicator().rank)) is not None and not shard.is_meta:
        if op is aten.bernoulli_.float:
            fill_bernoulli(shard, region, shape, key, *parameters)
        else:
            fill(shard, region, shape, key, lambda bits: _DISTRIBUTIONS[op](bits, shard.dtype, *parameters))
    record_write(x, op)
    return x


@decomposition_for(overloads_of("rand_like", "randn_like", "randint_like"))
def _draw_like(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    options = dict(kwargs)
    generator, out = options.pop("generator", None), aten.empty_like(args[0], **options)
    if op.overloadpacket is aten.randint_like:
        return out.random_(*map(int, args[1:]), generator=generator)
    return (
        out.uniform_(generator=generator) if op.overloadpacket is aten.rand_like else out.normal_(generator=generator)
    )


def _require(condition: Tensor | bool, message: str) -> None:
    """Check a condition, on an accelerator by a device-side assert. A rank outside the mesh has nothing to check."""
    if isinstance(condition, Tensor):
        assert_on_device(local_of(condition.all()).all(), message)
    elif not condition:
        raise RuntimeError(message)


def _noise(like: Tensor, *others: Any) -> Tensor:
    """Allocate a tensor with the shape and the layout that an elementwise result of these operands would have."""
    for other in others:
        like = like.where(torch.ones_like(other, dtype=torch.bool), 0) if isinstance(other, Tensor) else like
    return torch.empty_like(like)


@decomposition_for(overloads_of("normal"))
def _normal_of_tensors(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    mean, std = argument(op, args, kwargs, "mean"), argument(op, args, kwargs, "std")
    _require(std >= 0, "normal expects all elements of std >= 0.0")
    noise = _noise(mean, std) if isinstance(mean, Tensor) else _noise(std)
    return noise.normal_(generator=kwargs.get("generator")).mul_(std).add_(mean)


@decomposition_for(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli_.Tensor)
def _bernoulli(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    x, p, generator = args[0], args[-1], kwargs.get("generator")
    if not isinstance(p, Tensor):
        return torch.empty_like(x).bernoulli_(p, generator=generator)
    _require((p >= 0) & (p <= 1), "bernoulli expects all probabilities to be between 0 and 1")
    hits = _noise(x.double(), p).uniform_(generator=generator) < p
    return x.copy_(hits) if op is aten.bernoulli_.Tensor else hits.to(x.dtype)


@decomposition_for(aten.native_dropout.default)
def _dropout(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Accelerators call this operator. On the CPU torch decomposes dropout itself, and makes the same draw."""
    x, p, training = args
    if training is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    # Despite its name, this operator is just `x * kept * scale` in one kernel.
    return aten.native_dropout_backward.default(x, kept, 1 / (1 - p) if p < 1 else 0), kept
