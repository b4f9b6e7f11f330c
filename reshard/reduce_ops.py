"""Reduces the partial values of a Partial tensor, for every dtype that can be reduced."""

import math
from collections.abc import Callable, Sequence

import torch

from meshwright.reshard.planner.reduce_dtypes import accumulator, reduces_at_once

_COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


def pad(operand: torch.Tensor, op: str) -> torch.Tensor:
    """Fill a tensor with the identity of the reduction `op`, such as 0 for a sum."""
    dtype = operand.dtype
    if op in ("sum", "avg"):
        return operand.zero_()
    if dtype == torch.bool:
        return operand.fill_(op == "min")
    if dtype.is_floating_point and "fn" not in str(dtype):  # "fn" marks the formats that have no infinity.
        return operand.fill_(-math.inf if op == "max" else math.inf)
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return operand.fill_(limits.min if op == "max" else limits.max)


def combine(op: str, divisor: int, operands: Sequence[torch.Tensor], out: torch.Tensor) -> torch.Tensor:
    """Reduce the operands in order, so that all replicas get the same bits.

    The result is `out`, which may be one of the first two operands, or else a new tensor in the accumulator's dtype.
    """
    operator = _COMBINE[op]
    if wide := accumulator(out.dtype, len(operands), divisor):
        # With its top bit flipped, a uint64 compares as an int64 does.
        flip = -(2**63) if out.dtype == torch.uint64 and op != "sum" else 0
        total, widened = (out.new_empty(out.shape, dtype=wide) for _ in range(2))
        total.copy_(operands[0])
        for operand in operands[1:]:
            widened.copy_(operand)
            if flip:
                operator(total.bitwise_xor_(flip), widened.bitwise_xor_(flip), out=total).bitwise_xor_(flip)
            else:
                operator(total, widened, out=total)
    else:
        total = operator(operands[0], operands[1], out=out)
        for operand in operands[2:]:
            operator(total, operand, out=total)
    return total if divisor == 1 else total.div_(divisor)


def combine_rows(op: str, divisor: int, operands: torch.Tensor) -> torch.Tensor:
    """Do what `combine` does, for operands that are the rows of one tensor. That tensor may be overwritten."""
    if reduces_at_once(operands.dtype, divisor):
        return (
            operands.amax(0)
            if op == "max"
            else operands.amin(0)
            if op == "min"
            else operands.sum(0, dtype=operands.dtype)
        )
    rows = operands.unbind()
    return combine(op, divisor, rows, rows[0])
