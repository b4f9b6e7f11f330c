"""Rules for convolutions. Any dim may stay split, except those of the kernel itself and the channels within a group."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from meshwright.base.torch_compat import Operator, arguments
from meshwright.placement.views import resized
from meshwright.tensor.dispatch.call import Kernel, OpCall, OpStrategy, splits
from meshwright.tensor.dispatch.registry import decomposition_for, rule_for
from meshwright.tensor.dispatch.signature import Derived, Labels, Signature
from meshwright.tensor.rules.sliding import SplitImage, Windows, image_labels, image_of, is_backward, per_dim
from meshwright.tensor.windows import Sliding, Transposed, Window

aten = torch.ops.aten


@rule_for(aten.convolution.default, aten.convolution_backward.default)
def _convolution(call: OpCall) -> Signature:
    results, windows = call.outputs, _windows(call)  # The meta kernel comes first, since it checks the arguments.
    image, result = image_labels(call, len(windows), windows)
    inner, outer, filters = _channels(call)
    x: Labels = ["n", inner, *image]
    weight: Labels = [*filters, *[None] * len(windows)]
    out: Labels = ["n", outer, *result]
    common: dict[str, Any] = {"kernel": partial(_kernel, windows), "has_halo": True}
    if is_backward(call):
        grads = zip(results, (x, weight, (None,)), strict=True)
        return Signature([out, x, weight], [() if grad is None else labels for grad, labels in grads], **common)
    if call["bias"] is None:
        return Signature([x, weight], [out], (0, 1), **common)
    return Signature([x, weight, [outer]], [out], **common)


def _windows(call: OpCall) -> Windows:
    sizes = call["weight"].shape[2:]
    options = (per_dim(call[name], len(sizes)) for name in ("dilation", "stride", "padding", "output_padding"))
    windows: dict[int, Window] = {}
    for dim, (size, dilation, stride, padding, extra) in enumerate(zip(sizes, *options, strict=False), 2):
        common = (size - 1) * dilation + 1, stride, padding
        windows[dim] = Transposed(*common, extra) if call["transposed"] else Sliding(*common)
    return windows


def _channels(call: OpCall) -> tuple[str | Derived | None, str | Derived | None, Labels]:
    """Return the labels of the input's channels, of the result's, and of the weight's first two dims."""
    groups, mesh = call["groups"], call.mesh
    if groups == 1:
        # With the input's channels split, every rank would add the bias.
        summed = "in" if call["bias"] is None else None
        return summed, "out", [summed, "out"] if call["transposed"] else ["out", summed]

    def in_groups(size: int) -> Derived | None:
        """A group that is divided between ranks goes to the one that has its last channel."""
        width, rest = divmod(size, groups)
        if rest or not width:
            return None  # The meta kernel lets this pass. On whole channels, the real one raises.
        return Derived(
            "groups",
            lambda partition: resized(partition, groups, size, lambda edges: edges * width, mesh),
            lambda partition: resized(partition, size, groups, lambda edges: edges // width, mesh),
        )

    result = call.operands[0].shape if is_backward(call) else call.shape
    inner, outer = in_groups(image_of(call).shape[1]), in_groups(result[1])
    if inner is None or outer is None:
        return None, None, [None, None]
    return inner, outer, [inner if call["transposed"] else outer, None]


def _kernel(windows: Windows, call: OpCall, strategy: OpStrategy) -> Kernel:
    op, names = call.op, [parameter.name for parameter in arguments(call.op)]
    at_groups, at_weight = names.index("groups"), names.index("weight")
    groups, filters = call["groups"], call["weight"].shape[0]

    def local(args: list[Any], kwargs: dict[str, Any], _: int) -> Any:
        if groups > 1 and filters:
            args[at_groups] = groups * len(args[at_weight]) // filters
        return op(*args, **kwargs)

    return SplitImage(call, strategy, windows).kernel(
        local, reads_image=not is_backward(call) or call["output_mask"][1]
    )


@decomposition_for(aten.convolution.default)
def _convolve_then_add_bias(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Where the input's channels are split, the result is a Partial sum, to which the bias is added once."""
    x, weight, bias, *options = args
    transposed, groups = options[3], options[5]
    by_input = splits(weight, 0 if transposed else 1) or (splits(x, 1) and not splits(weight))
    if bias is None or groups > 1 or not by_input:
        return NotImplemented
    return op(x, weight, None, *options) + bias.view(-1, *[1] * (x.ndim - 2))


@decomposition_for(aten.convolution_backward.default)
def _bias_gradient_apart(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Compute the bias's gradient separately.

    It is equal on the ranks that shard the input's channels, which a signature cannot say.
    """
    grad, x, weight, _, *options, wanted = args
    if not wanted[2]:
        return NotImplemented
    found = op(grad, x, weight, None, *options, [*wanted[:2], False]) if any(wanted[:2]) else (None, None)
    return found[0], found[1], grad.sum([0, *range(2, grad.ndim)])
