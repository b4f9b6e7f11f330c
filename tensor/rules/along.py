"""Rules for operators that need some dims whole, and treat the others as a batch."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from meshwright.base.torch_compat import Operator, is_composite
from meshwright.tensor.dispatch.call import OpCall, splits
from meshwright.tensor.dispatch.propagate import sized
from meshwright.tensor.dispatch.registry import decomposition_for, rule, rule_for
from meshwright.tensor.dispatch.signature import Signature, aligned, whole_in

aten = torch.ops.aten

_LINEAR = (aten.cumsum.default, aten.roll.default)


@rule_for(
    *_LINEAR,
    aten._softmax.default,
    aten._safe_softmax.default,
    aten._log_softmax.default,
    aten._softmax_backward_data.default,
    aten._log_softmax_backward_data.default,
    aten.cumprod.default,
    aten.cummax.default,
    aten.cummin.default,
    aten.logcumsumexp.default,
    aten.sort.default,
    aten.sort.stable,
    aten.topk.default,
    aten.glu.default,
    aten.glu_backward.default,
    aten.slice_scatter.default,
    aten._fft_c2c.default,
    aten._fft_c2r.default,
    aten._fft_r2c.default,
)
def _along_named_dims(call: OpCall) -> Signature:
    """All operands and results have the same dims. A roll that names none takes the tensor as flat."""
    ndim, named = call.operands[0].ndim, call["dims"] if call["dim"] is None else call["dim"]
    labels = whole_in([named] if isinstance(named, int) else named or range(ndim), ndim)
    return Signature([labels] * len(call.operands), [labels] * len(call.outputs), (0,) if call.op in _LINEAR else ())


@rule_for(aten.repeat.default)
def _repeat(call: OpCall) -> Signature:
    ndim = call.operands[0].ndim
    labels = [dim if times == 1 else None for dim, times in zip(aligned(len(call.shape)), call["repeats"], strict=True)]
    inner = labels[len(labels) - ndim :]
    return Signature([inner], [[None] * (len(labels) - ndim) + inner], linear_in=(0,))


@decomposition_for(aten.repeat.default)
def _repeat_split_dims(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Each rank repeats its own shard, so a split dim becomes a product of the copies and the old dim."""
    x, repeats = args
    new, own = repeats[: len(repeats) - x.ndim], repeats[len(repeats) - x.ndim :]
    if len(own) < x.ndim or 0 in repeats or not any(times > 1 and splits(x, dim) for dim, times in enumerate(own)):
        return NotImplemented
    apart = x.reshape([n for size in x.shape for n in (1, size)])
    if any(times > 1 and splits(apart, 2 * dim) for dim, times in enumerate(own)):
        return NotImplemented  # The split of a dim of size 1 has gone to the dim for its copies.
    copies = op(apart, [*new, *(n for times in own for n in (times, 1))])
    return copies.view([*new, *(times * size for times, size in zip(own, x.shape, strict=True))])


@rule_for(aten.searchsorted.Tensor)
def _searchsorted(call: OpCall) -> Signature:
    """Each value is looked up alone, in its row's boundaries or in the only ones."""
    boundaries, values = call.operands[0].ndim, list(range(call.operands[1].ndim))
    rows = whole_in([-1], boundaries)
    return Signature([values if x.slot == 1 else rows for x in call.operands], [values])


rule(aten.bucketize.Tensor, "..., _ -> ...")
rule(aten.linalg_solve_triangular.default, "... _ _, ... _ _ -> ... _ _")

for _triangle in (aten.tril, aten.tril_, aten.triu, aten.triu_):
    rule(_triangle.default, "... _ _ -> ... _ _", linear_in=(0,))

_ON_IMAGES = re.compile(
    r"aten::_?(adaptive_(avg|max)_pool|max_unpool|upsample_[a-z_]+)(?P<dims>[123])d(_aa)?(_backward)?"
)


@rule_for(lambda op: bool(_ON_IMAGES.fullmatch(op.name())) and not is_composite(op))
def _on_images(call: OpCall) -> Signature:
    """Adaptive pooling, unpooling and resizing work on the last dims, for each image and channel alone."""
    match = _ON_IMAGES.fullmatch(call.op.name())
    assert match
    labels = whole_in(range(-int(match["dims"]), 0), len(call.shape))
    kernel = None if call["input_size"] is None else sized(2)
    return Signature([labels] * len(call.operands), [labels] * len(call.outputs), kernel=kernel)
