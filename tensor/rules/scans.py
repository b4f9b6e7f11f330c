"""Rules for `cumsum` and the other scans along a split dim, and for their gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshwright.base import torch_compat
from meshwright.base.torch_compat import Operator
from meshwright.tensor.carry import Scan, Scanned, scan_shards
from meshwright.tensor.debug import ImplicitTag
from meshwright.tensor.dispatch.call import argument, splits
from meshwright.tensor.dispatch.registry import decomposition_for
from meshwright.tensor.dispatch.torch_function import torch_function_override
from meshwright.tensor.dist_tensor import local_of, with_layout, wrap
from meshwright.tensor.redistribute import reshard_for
from meshwright.tensor.rules.statistics import positions, widened

aten = torch.ops.aten


def _of_values(op: Operator, combine: Callable[[Tensor, Tensor], Tensor]) -> Scan:
    return Scan(lambda scanned, dim: [op(scanned[0], dim)], lambda carry, own: [combine(carry[0], own[0])])


def _of_extremes(op: Operator, reaches: Callable[[Tensor, Tensor], Tensor]) -> Scan:
    """Scan values with their global indices. As in torch, NaN wins, and so does the later of two equal values."""

    def along(scanned: Scanned, dim: int) -> Scanned:
        values, at = op(scanned[0], dim)
        return [values, scanned[1].gather(dim, at)]

    def combine(carry: Scanned, own: Scanned) -> Scanned:
        wins = reaches(own[0], carry[0]) | own[0].isnan()
        return [new.where(wins, old) for new, old in zip(own, carry, strict=True)]

    return Scan(along, combine)


_SCANS = {
    aten.cumsum.default: _of_values(aten.cumsum.default, torch.add),
    aten.cumprod.default: _of_values(aten.cumprod.default, torch.mul),
    aten.logcumsumexp.default: _of_values(aten.logcumsumexp.default, torch.logaddexp),
    aten.cummax.default: _of_extremes(aten.cummax.default, torch.ge),
    aten.cummin.default: _of_extremes(aten.cummin.default, torch.le),
}


@decomposition_for(*_SCANS)
def _scan_split_dim(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    x: Any = args[0]
    dim = argument(op, args, kwargs, "dim")
    if not (splits(x, dim) and x.numel()):
        return NotImplemented
    spec, dim = with_layout(x._spec, x.layout.with_partials()), dim % x.ndim
    shard = local_of(reshard_for(op, x, spec.layout))
    # One element shows the results' dtypes. If torch refuses the dtype, it does so on ranks with empty shards too.
    sample = op(shard.new_zeros(1), 0, **kwargs)
    if isinstance(sample, Tensor):
        dtypes, given = [sample.dtype], [shard.to(sample.dtype).to(_accumulator(sample))]
    else:
        dtypes, given = [each.dtype for each in sample], [shard, local_of(positions(x, dim)).expand(shard.shape)]
    found = scan_shards(_SCANS[op], given, spec.shape, spec.layout, dim, ImplicitTag(op))
    results = [wrap(each.to(dtype, copy=each is shard), spec) for each, dtype in zip(found, dtypes, strict=True)]
    return tuple(results) if len(results) > 1 else results[0]


def _accumulator(result: Tensor) -> torch.dtype:
    """Return the dtype to scan in, so that a result is rounded once. On the CPU, torch scans float32 in float64."""
    if not result.is_floating_point():
        return result.dtype
    return torch.promote_types(result.dtype, torch.float64 if result.is_cpu else torch.float32)


@decomposition_for(aten.cumsum_.default, aten.cumprod_.default)
def _scan_in_place(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    x, dim = args
    if not splits(x) or kwargs.get("dtype") not in (None, x.dtype) or x.dtype == torch.bool:
        return NotImplemented
    return x.copy_((torch.cumsum if op is aten.cumsum_.default else torch.cumprod)(x, dim, dtype=x.dtype))


def _takes_own_gradient(x: Any, dim: Any, options: dict[str, Any]) -> bool:
    if options or type(dim) is not int or not (splits(x, dim) and x.numel() and x.is_floating_point()):
        return False
    if torch_compat.in_function_transform() or torch_compat.in_forward_mode():
        return False
    return torch.is_grad_enabled() and bool(x.requires_grad)


@torch_function_override(torch.cumprod)
@torch_function_override(Tensor.cumprod)
def _cumprod(input: Any, dim: Any = None, **options: Any) -> Any:
    return _Cumprod.apply(input, dim) if _takes_own_gradient(input, dim, options) else NotImplemented


class _Cumprod(torch.autograd.Function):
    """For a tensor subclass, torch's gradient takes a scan for each index of the dim."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        ctx.dim = dim
        ctx.save_for_backward(x, out := x.cumprod(dim))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (x, out), dim = ctx.saved_tensors, ctx.dim
        if torch.is_grad_enabled():
            return aten.cumprod_backward.default(grad, x.to(out.dtype), dim, out), None

        def sum_of_later(products: Tensor) -> Tensor:
            return (widened(grad) * products).flip(dim).cumsum(dim).flip(dim)

        # Up to the first zero, each result is divided by x. That zero gets the products without it, and the rest none.
        x = widened(x)
        is_zero = x == 0
        is_first = is_zero & (is_zero.cumsum(dim) == 1)
        of_first = sum_of_later(x.masked_fill(is_first, 1).cumprod(dim))
        return of_first.where(is_first, sum_of_later(out) / x.masked_fill(is_zero, 1)), None


def _extremes(name: str, input: Any, dim: Any = None, **options: Any) -> Any:
    if not _takes_own_gradient(input, dim, options):
        return NotImplemented
    return getattr(torch.return_types, name)(_Extremes.apply(name, input, dim % input.ndim))


for _name in ("cummax", "cummin"):
    for _function in (getattr(torch, _name), getattr(Tensor, _name)):
        torch_function_override(_function)(partial(_extremes, _name))


class _Extremes(torch.autograd.Function):
    """torch's gradient is a scatter, which needs the dim whole. But results with one index are neighbours here."""

    @staticmethod
    def forward(ctx: Any, name: str, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        values, at = getattr(torch, name)(x, dim)
        ctx.name, ctx.dim = name, dim
        ctx.save_for_backward(at)
        ctx.mark_non_differentiable(at)
        return values, at

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
        [at], dim, tag = ctx.saved_tensors, ctx.dim, ImplicitTag(ctx.name)
        if torch.is_grad_enabled() or not splits(at, dim):
            return None, torch.zeros_like(grad).scatter_add(dim, at, grad), None
        terms, keys = widened(reshard_for(tag, grad, at.layout)).flip(dim), at.flip(dim)
        spec = with_layout(keys._spec, keys.layout)
        sums = scan_shards(_SUMS_BY_KEY, [local_of(terms), local_of(keys)], spec.shape, spec.layout, dim, tag)[0]
        return None, wrap(sums, spec).flip(dim).where(at == positions(at, dim), 0), None


def _sums_by_key(scanned: Scanned, dim: int) -> Scanned:
    """Return the cumulative sums that start anew where the key changes. Each pass doubles the terms in a sum."""
    sums, keys, distance = scanned[0].clone(), scanned[1], 1
    while (size := sums.shape[dim] - distance) > 0:
        earlier, later = ([x.narrow(dim, start, size) for x in (sums, keys)] for start in (0, distance))
        later[0].copy_(_add_if_same_key(earlier, later)[0])
        distance *= 2
    return [sums, keys]


def _add_if_same_key(carry: Scanned, own: Scanned) -> Scanned:
    return [own[0] + carry[0].where(carry[1] == own[1], 0), own[1]]


_SUMS_BY_KEY = Scan(_sums_by_key, _add_if_same_key)
