"""Rules for pooling, and for padding that reflects or replicates. They treat each channel of an image alone."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from meshwright.base.torch_compat import Operator, is_composite
from meshwright.placement.region import Span, length
from meshwright.tensor.dispatch.call import Kernel, OpCall, OpStrategy, splits
from meshwright.tensor.dispatch.registry import decomposition_for, rule_for
from meshwright.tensor.dispatch.signature import Signature
from meshwright.tensor.rules.indexing import local_positions
from meshwright.tensor.rules.joins import padded_dims
from meshwright.tensor.rules.sliding import SplitImage, Windows, image_labels, image_of, is_backward, per_dim
from meshwright.tensor.spans import indices
from meshwright.tensor.windows import EdgePadding, Sliding

aten = torch.ops.aten


def _named(pattern: str) -> Callable[[Operator], bool]:
    return lambda op: bool(re.fullmatch(f"aten::{pattern}(_backward)?", op.name())) and not is_composite(op)


def _image_dims(op: Operator) -> int:
    """Return the number in a name such as avg_pool2d."""
    return int(re.findall(r"\d", op.name())[0])


@rule_for(_named("(avg_pool[23]d|max_pool[23]d_with_indices)"))
def _pool(call: OpCall) -> Signature:
    count, ndim = _image_dims(call.op), len(call.shape)  # That runs the meta kernel, which checks the arguments.
    given = call["kernel_size"], call["dilation"] or [1], call["stride"] or call["kernel_size"], call["padding"]
    options = zip(*(per_dim(values, count) for values in given), strict=False)
    windows = {
        dim: Sliding((size - 1) * dilation + 1, stride, padding, call["ceil_mode"])
        for dim, (size, dilation, stride, padding) in enumerate(options, ndim - count)
    }
    return _signature(call, windows)


@rule_for(_named("(reflection|replication)_pad[123]d"))
def _pad(call: OpCall) -> Signature:
    """A dim that is cropped must be whole."""
    reflects, dims = "reflection" in call.op.name(), padded_dims(call["padding"], len(call.shape))
    windows = {dim: EdgePadding(before, after, reflects) for dim, before, after in dims if min(before, after) >= 0}
    return _signature(call, windows)


def _signature(call: OpCall, windows: Windows) -> Signature:
    count = _image_dims(call.op)
    batch = range(image_of(call).ndim - count)
    x, out = ([*batch, *labels] for labels in image_labels(call, count, windows))
    common: dict[str, Any] = {"kernel": partial(_kernel, windows), "has_halo": True}
    if is_backward(call):
        return Signature([out, x, out][: len(call.operands)], [x], **common)
    return Signature([x], [out] * len(call.outputs), **common)


def _kernel(windows: Windows, call: OpCall, strategy: OpStrategy) -> Kernel:
    """The indices of maxima count through the whole image, but those of a rank's operator through what it is given."""
    op, image, backward = call.op, SplitImage(call, strategy, windows), is_backward(call)
    whole, has_indices = {dim: image.shape[dim] for dim in windows}, "with_indices" in op.name()

    def local(args: list[Any], kwargs: dict[str, Any], rank: int) -> Any:
        if not (has_indices and (inputs := image.inputs(rank))):
            return op(*args, **kwargs)
        if backward:
            return op(*args[:-1], image.uncropped(_to_local_indices(args[-1], whole, inputs), rank), **kwargs)
        values, found = op(*args, **kwargs)
        return values, _to_global_indices(found, whole, inputs)

    return image.kernel(local, reads_image=not backward)


def _to_global_indices(flat: Tensor, whole: Mapping[int, int], inputs: Mapping[int, Span]) -> Tensor:
    given, total = [length(inputs[dim]) if dim in inputs else size for dim, size in whole.items()], flat.new_zeros(())
    for (dim, size), at in zip(whole.items(), _coordinates(flat, given), strict=True):
        total = total * size + (indices(inputs[dim], flat.device)[at] if dim in inputs else at)
    return total


def _to_local_indices(flat: Tensor, whole: Mapping[int, int], inputs: Mapping[int, Span]) -> Tensor:
    total = flat.new_zeros(())
    for (dim, size), at in zip(whole.items(), _coordinates(flat, list(whole.values())), strict=True):
        if dim in inputs:
            size, at = length(inputs[dim]), local_positions(at, inputs[dim], size).clamp(min=0)
        total = total * size + at
    return total


def _coordinates(flat: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    return [flat // prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes)]


_WITH_FIXED_WINDOWS = {
    aten._adaptive_avg_pool2d: aten.avg_pool2d,
    aten._adaptive_avg_pool3d: aten.avg_pool3d,
    aten.adaptive_max_pool2d: aten.max_pool2d_with_indices,
    aten.adaptive_max_pool3d: aten.max_pool3d_with_indices,
    aten._adaptive_avg_pool2d_backward: aten.avg_pool2d_backward,
    aten._adaptive_avg_pool3d_backward: aten.avg_pool3d_backward,
    aten.adaptive_max_pool2d_backward: aten.max_pool2d_with_indices_backward,
    aten.adaptive_max_pool3d_backward: aten.max_pool3d_with_indices_backward,
}


@decomposition_for(*(op.default for op in _WITH_FIXED_WINDOWS))
def _adaptive_pool(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """If the result's sizes divide the image's, this is ordinary pooling."""
    count, backward = _image_dims(op), op.name().endswith("_backward")
    x, sizes = (args[1], args[0].shape[-count:]) if backward else args
    if len(sizes) != count or x.ndim <= count or not x.numel() or not splits(x, *range(-count, 0)):
        return NotImplemented
    pairs = list(zip(x.shape[-count:], sizes, strict=True))
    if any(size <= 0 or whole % size for whole, size in pairs):
        return NotImplemented
    fixed, window = _WITH_FIXED_WINDOWS[op.overloadpacket].default, [whole // size for whole, size in pairs]
    if not backward:
        return fixed(x, window)
    options = ([1] * count, False, args[2]) if "max" in op.name() else (False, True, None)
    return fixed(args[0], x, window, window, [0] * count, *options)
