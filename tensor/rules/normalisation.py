"""Rules for layer, RMS, group and batch normalisation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.base.torch_compat import Operator, arguments
from meshwright.tensor.dispatch.call import Kernel, OpCall, OpStrategy, argument, splits
from meshwright.tensor.dispatch.registry import decomposition_for, rule_for
from meshwright.tensor.dispatch.signature import Labels, Signature
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.redistribute import reshard_for
from meshwright.tensor.rules.statistics import variance_and_mean, widened, without_partials

aten = torch.ops.aten


@rule_for(
    aten.native_layer_norm.default,
    aten.native_layer_norm_backward.default,
    aten._fused_rms_norm.default,
    aten._fused_rms_norm_backward.default,
)
def _by_rows(call: OpCall) -> Signature:
    """Tensors with leading dims go row by row. The weight and bias have none, so their gradients sum over them."""
    inner = len(call["normalized_shape"])

    def labels(ndim: int) -> Labels:
        return [*range(ndim - inner), *[None] * inner]

    outputs = [() if out is None else labels(out.ndim) for out in call.outputs]
    return Signature([labels(operand.ndim) for operand in call.operands], outputs)


def _normalized_dims(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[int]:
    """Return the dims that a layer or RMS norm reduces if its input is split along them, and otherwise none."""
    x, shape = (argument(op, args, kwargs, name) for name in ("input", "normalized_shape"))
    dims = list(range(-len(shape), 0))
    operands = (argument(op, args, kwargs, name) for name in ("weight", "bias"))
    # The operator's own rule reports what does not fit.
    fits = [*x.shape[-len(shape) :]] == [*shape] and all(t is None or [*t.shape] == [*shape] for t in operands)
    return dims if dims and fits and splits(x, *dims) and x.numel() and x.is_floating_point() else []


def _mean(x: Tensor, dims: list[int]) -> Tensor:
    return without_partials(x.mean(dims, keepdim=True))


@decomposition_for(aten.native_layer_norm.default)
def _layer_norm(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Over split dims, as in a norm over all heads, only each row's mean and variance travel."""
    if not (dims := _normalized_dims(op, args, kwargs)):
        return NotImplemented
    x, _, weight, bias, eps = args
    wide = widened(x)
    variance, mean = variance_and_mean(wide, dims, 0)
    scale = (variance + eps).rsqrt()
    out = (wide - mean) * scale
    out = out if weight is None else out * weight
    return (out if bias is None else out + bias).to(x.dtype).contiguous(), mean, scale


@decomposition_for(aten._fused_rms_norm.default)
def _rms_norm(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not (dims := _normalized_dims(op, args, kwargs)):
        return NotImplemented
    x, _, weight, eps = args
    wide = widened(x)
    scale = (_mean(wide.square(), dims) + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * scale if weight is None else wide * scale * weight).to(x.dtype).contiguous(), scale


@decomposition_for(aten.native_layer_norm_backward.default, aten._fused_rms_norm_backward.default)
def _norm_backward(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not (dims := _normalized_dims(op, args, kwargs)):
        return NotImplemented
    x, mean, scale, weight, bias, wanted = (
        argument(op, args, kwargs, name) for name in ("input", "mean", "rstd", "weight", "bias", "output_mask")
    )
    normal = (widened(x) if mean is None else widened(x) - mean) * scale
    grad = widened(reshard_for(op, args[0], normal.layout))

    def of_input() -> Tensor:
        scaled = grad if weight is None else grad * weight
        centred = scaled if mean is None else scaled - _mean(scaled, dims)
        return ((centred - normal * _mean(scaled * normal, dims)) * scale).to(x.dtype)

    def summed(values: Tensor, like: Tensor) -> Tensor:
        return (values.sum(list(range(x.ndim - len(dims)))) if x.ndim > len(dims) else values.clone()).to(like.dtype)

    return (
        of_input() if wanted[0] else None,
        summed(grad * normal, weight) if wanted[1] and weight is not None else None,
        summed(grad, bias) if bias is not None and wanted[2] else None,
    )[: len(wanted)]


@rule_for(aten.native_group_norm.default, aten.native_group_norm_backward.default)
def _by_samples(call: OpCall) -> Signature:
    """Group norm treats each sample separately. Only the weight, the bias and their gradients have one dim."""

    def labels(ndim: int) -> Labels:
        return ["n", *[None] * (ndim - 1)] if ndim > 1 else [None] * ndim

    def kernel_for(call: OpCall, _: OpStrategy) -> Kernel:
        op, position = call.op, [parameter.name for parameter in arguments(call.op)].index("N")

        def kernel(args: list[Any], kwargs: dict[str, Any], _: int) -> Any:
            args = [arg.contiguous() if isinstance(arg, Tensor) else arg for arg in args]
            return op(*args[:position], len(args[0]), *args[position + 1 :], **kwargs)

        return kernel

    outputs = [() if out is None else labels(out.ndim) for out in call.outputs]
    return Signature([labels(operand.ndim) for operand in call.operands], outputs, kernel=kernel_for)


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return widened(values).view(-1, *[1] * (like.ndim - 2))


def _any_sharded_or_partial(args: Sequence[Any]) -> bool:
    return any(splits(x) or x.layout.partials for x in args if isinstance(x, DistTensor))


@decomposition_for(aten.native_batch_norm.default)
def _batch_norm(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The statistics are those of the whole batch, as on one device."""
    x, weight, bias, running_mean, running_var, training, momentum, eps = args
    if not _any_sharded_or_partial(args) or not x.numel():
        return NotImplemented
    wide, dims = widened(x), [0, *range(2, x.ndim)]
    if training:
        variance, mean = (value.flatten() for value in variance_and_mean(wide, dims, 0))
        count = x.numel() // x.shape[1]
        for running, value in ((running_mean, mean), (running_var, variance * count / (count - 1))):
            if running is not None:
                running.copy_(widened(running) * (1 - momentum) + value * momentum)
    else:
        variance, mean = widened(running_var), running_mean
    scale = (variance + eps).rsqrt()
    out = (wide - _per_channel(mean, x)) * _per_channel(scale if weight is None else scale * weight, x)
    out = out if bias is None else out + _per_channel(bias, x)
    saved = (mean, scale) if training else (x.new_empty(0), x.new_empty(0))
    return out.to(x.dtype), *saved


@decomposition_for(aten.native_batch_norm_backward.default)
def _batch_norm_backward(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    grad, x, weight, running_mean, running_var, mean, scale, training, eps, wanted = args
    if not _any_sharded_or_partial(args) or not x.numel():
        return NotImplemented
    if not training:
        mean, scale = running_mean, (widened(running_var) + eps).rsqrt()
    dims, count = [0, *range(2, x.ndim)], x.numel() // x.shape[1]
    normal, grad = (widened(x) - _per_channel(mean, x)) * _per_channel(scale, x), widened(grad)
    of_weight, of_bias = without_partials((grad * normal).sum(dims)), without_partials(grad.sum(dims))
    if training:
        grad = grad - (normal * _per_channel(of_weight, x) + _per_channel(of_bias, x)) / count
    of_input = grad * _per_channel(scale if weight is None else scale * weight, x)
    dtypes = (x.dtype, *[(x if weight is None else weight).dtype] * 2)
    found = zip((of_input, of_weight, of_bias), dtypes, wanted, strict=True)
    return tuple(value.to(dtype) if needed else None for value, dtype, needed in found)


@decomposition_for(aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default)
def _vendor_batch_norm(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """These save the mean and the inverse standard deviation too. cuDNN's fourth result is a workspace for backward."""
    results = aten.native_batch_norm.default(*args)
    return (*results, args[0].new_empty(0, dtype=torch.uint8)) if op is aten.cudnn_batch_norm.default else results


@decomposition_for(aten.cudnn_batch_norm_backward.default, aten.miopen_batch_norm_backward.default)
def _vendor_batch_norm_backward(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Autograd calls these only for a forward in training mode."""
    x, grad, weight, *statistics, eps = args[:8]
    return aten.native_batch_norm_backward.default(grad, x, weight, *statistics, True, eps, [True] * 3)
