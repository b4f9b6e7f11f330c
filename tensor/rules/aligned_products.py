"""Rules for grouped and float8 matrix products, whose GPU kernels take only certain strides and sizes.

A rank's shards need not have those even if the whole tensors do, so they are copied into a form that fits. torch's
meta kernels for these operators refuse calls that its real kernels take, so the rules state the results' shapes.
"""

from typing import Any

import torch
from torch import Tensor

from meshwright.placement.partition import WHOLE
from meshwright.tensor.dispatch.call import Kernel, OpCall, OpStrategy
from meshwright.tensor.dispatch.registry import rule_for
from meshwright.tensor.dispatch.signature import Signature, read_signature
from meshwright.tensor.spans import indices

aten = torch.ops.aten

_ALIGNMENT = 16
"""The kernels need addresses and strides that are multiples of this many bytes."""

_GROUPED = {
    (2, 3): ("m k, _ k n, _ -> m n", 0),
    (2, 2): ("m k, k n, _ -> _ m n", 1),
    (3, 2): ("_ m k, k _, _ -> m _", None),
    (3, 3): ("g m k, g k n -> g m n", None),
}
"""The key is the matrices' numbers of dims. The value is the rule, and the dim of the first matrix that the offsets
cut, if that dim may be sharded.
"""


@rule_for(aten._grouped_mm.default)
def _grouped_mm(call: OpCall) -> Signature | None:
    a, b, offsets = call["self"], call["mat2"], call["offs"]
    if (a.ndim, b.ndim) not in _GROUPED or call["bias"] is not None or a.shape[-1] != b.shape[-2]:
        return None
    groups = {x.shape[:1] for x in (a, b) if x.ndim == 3} | (set() if offsets is None else {offsets.shape})
    if len(groups) > 1 or (offsets is None) != (a.ndim == b.ndim == 3):
        return None
    batch = groups.pop() if a.ndim == b.ndim else ()
    call.declare_result((*batch, a.shape[-2], b.shape[-1]), call["out_dtype"] or a.dtype)
    signature = read_signature(_GROUPED[a.ndim, b.ndim][0], call)
    return Signature(signature.inputs, signature.outputs, kernel=_local_groups_kernel)


def _local_groups_kernel(call: OpCall, strategy: OpStrategy) -> Kernel:
    op, mesh, (a, b, *_) = call.op, call.mesh, call.operands
    cut = _GROUPED[a.ndim, b.ndim][1]
    partition = WHOLE if cut is None else strategy.inputs[0].partitions(2)[cut]
    by_columns = [x.stride(-1) != 1 for x in call.meta_operands[:2]]
    if partition:
        # A rank's groups may start anywhere, which the kernel allows only along a dim whose stride is aligned.
        by_columns = [True, False] if cut else [False, by_columns[1]]

    def kernel(args: list[Any], kwargs: dict[str, Any], rank: int) -> Tensor:
        if partition:
            # A rank's indices ascend, so its part of each group is still consecutive.
            own = indices(partition.span(a.shape[cut or 0], mesh, rank), args[2].device)
            args[2] = torch.searchsorted(own, args[2].contiguous(), out_int32=True)
        return op(*map(_aligned, args[:2], by_columns), *args[2:], **kwargs)

    return kernel


def _aligned(x: Tensor, by_columns: bool) -> Tensor:
    """Return the matrices with each row, or each column, contiguous and at an aligned address."""
    if by_columns:
        return _aligned(x.mT, False).mT
    starts = x.data_ptr(), *(stride * x.itemsize for stride in x.stride()[:-1])
    if x.stride(-1) == 1 and x.stride(-2) >= max(x.shape[-1], 2) and not any(n % _ALIGNMENT for n in starts):
        return x
    padded = x.new_empty(*x.shape[:-1], _rounded_up(x.shape[-1], _ALIGNMENT // x.itemsize))
    return padded[..., : x.shape[-1]].copy_(x)


def _rounded_up(size: int, multiple: int) -> int:
    return size + -size % multiple


@rule_for(aten._scaled_mm.default)
def _scaled_mm(call: OpCall) -> Signature | None:
    a, b, bias, dtype = call["self"], call["mat2"], call["bias"], call["out_dtype"] or call["self"].dtype
    if (a.ndim, b.ndim) != (2, 2) or a.shape[1] != b.shape[0] or (bias is not None and bias.numel() != b.shape[1]):
        return None
    call.declare_result((a.shape[0], b.shape[1]), dtype)
    scales = call["scale_a"], call["scale_b"]
    by_rows = [x.shape for x in scales] == [(a.shape[0], 1), (1, b.shape[1])]
    if not (by_rows or all(x.numel() == 1 for x in scales)) or (bias is not None and bias.ndim != 1):
        # A shard's edge could cut through a block of elements that share a scale.
        return Signature([[None] * x.ndim for x in call.operands], [[None, None]], kernel=_with_global_strides)
    # With k split, every rank would add the bias, or round its partial sum to 8 bits.
    k = "k" if bias is None and dtype.itemsize > 1 else "_"
    scale_dims = "m _, _ n" if by_rows else "_ _, _ _"
    signature = read_signature(f"m {k}, {k} n, {scale_dims}, n, _ _ -> m n", call)
    return Signature(signature.inputs, signature.outputs, kernel=_padded_to_16)


def _with_global_strides(call: OpCall, _: OpStrategy) -> Kernel:
    op, strides = call.op, [x.stride() for x in call.meta_operands]

    def restrided(x: Tensor, stride: tuple[int, ...]) -> Tensor:
        return x if x.stride() == stride or 0 in stride else x.new_empty_strided(x.shape, stride).copy_(x)

    def kernel(args: list[Any], kwargs: dict[str, Any], _: int) -> Tensor:
        wanted = iter(strides)
        return op(*(restrided(x, next(wanted)) if isinstance(x, Tensor) else x for x in args), **kwargs)

    return kernel


def _padded_to_16(call: OpCall, _: OpStrategy) -> Kernel:
    """cuBLAS takes a row-major matrix and a column-major one, with k and n multiples of 16. Zeros add nothing."""
    op, by_rows = call.op, call["scale_a"].numel() * call["scale_b"].numel() > 1

    def kernel(args: list[Any], kwargs: dict[str, Any], _: int) -> Tensor:
        a, b, scale_a, scale_b, *rest = args
        k, n = (_rounded_up(size, 16) for size in b.shape)
        if rest and rest[0] is not None:
            rest[0] = _padded(rest[0], n)
        scales = _padded(scale_a, *scale_a.shape), _padded(scale_b, 1, n) if by_rows else scale_b
        out = op(_padded(a, len(a), k), _padded(b.t(), n, k).t(), *scales, *rest, **kwargs)
        return out if n == b.shape[1] else out[:, : b.shape[1]].contiguous()

    return kernel


def _padded(x: Tensor, *shape: int) -> Tensor:
    """Return `x` padded with zeros to `shape`, contiguous and at an aligned address."""
    if x.shape == shape and x.is_contiguous() and not x.data_ptr() % _ALIGNMENT:
        return x
    padded = x.new_zeros(shape)
    padded[tuple(map(slice, x.shape))].copy_(x)
    return padded
