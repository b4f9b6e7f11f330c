"""The arithmetic of pending reductions, for every dtype that has any."""

import math
from collections.abc import Callable, Sequence

import torch

from meshwright.base.errors import LayoutError

_COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}

# torch can convert these, but not add or compare them.
_WIDER = {
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
}
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def check_reduction(dtype: torch.dtype, axis: str, op: str) -> None:
    inexact = dtype.is_floating_point or dtype.is_complex
    # Packed and exponent-only formats, such as float4_e2m1fn_x2 and float8_e8m0fnu, have no zero to add.
    counts = dtype in (*_INTEGERS, *_WIDER) or (inexact and dtype.is_signed and "_x" not in str(dtype)[-3:])
    if not counts or (op == "avg" and not inexact) or (op in ("max", "min") and dtype.is_complex):
        raise LayoutError(f"A {dtype} tensor cannot hold the pending reduction {op}({axis}).")


def pad(term: torch.Tensor, op: str) -> torch.Tensor:
    """Fill a term with the value that leaves a result as it is."""
    dtype = term.dtype
    if op in ("sum", "avg"):
        return term.zero_()
    if dtype == torch.bool:
        return term.fill_(op == "min")
    if dtype.is_floating_point and "fn" not in str(dtype):  # "fn" marks the formats that have no infinity.
        return term.fill_(-math.inf if op == "max" else math.inf)
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return term.fill_(limits.min if op == "max" else limits.max)


def accumulator(dtype: torch.dtype, terms: int, divisor: int) -> torch.dtype | None:
    """The dtype in which to reduce, if that takes memory of its own: two tensors of the terms' shape."""
    if terms == 1 and divisor == 1:
        return None
    if dtype.is_floating_point and dtype.itemsize < 4:
        # One addition of 16-bit floats is done in float32 anyway, and rounded once.
        return None if (dtype.itemsize, terms, divisor) == (2, 2, 1) else torch.float32
    if dtype.is_complex and dtype.itemsize < 8:
        return torch.complex64
    return _WIDER.get(dtype, dtype if terms == 1 else None)


def combine(op: str, divisor: int, terms: Sequence[torch.Tensor], out: torch.Tensor) -> torch.Tensor:
    """Reduce the terms in order, so that all replicas get the same bits.

    The result is `out`, which may be one of the first two terms, or else it is in the accumulator's dtype.
    """
    operator = _COMBINE[op]
    if wide := accumulator(out.dtype, len(terms), divisor):
        # With its top bit flipped, a uint64 compares as an int64 does.
        flip = -(2**63) if out.dtype == torch.uint64 and op != "sum" else 0
        total, widened = (out.new_empty(out.shape, dtype=wide) for _ in range(2))
        total.copy_(terms[0])
        for term in terms[1:]:
            widened.copy_(term)
            if flip:
                operator(total.bitwise_xor_(flip), widened.bitwise_xor_(flip), out=total).bitwise_xor_(flip)
            else:
                operator(total, widened, out=total)
    else:
        total = operator(terms[0], terms[1], out=out)
        for term in terms[2:]:
            operator(total, term, out=total)
    return total if divisor == 1 else total.div_(divisor)


def reduces_at_once(dtype: torch.dtype, divisor: int) -> bool:
    """Whether `combine_rows` takes one kernel. torch's own reductions of these floats add in float32 or wider."""
    return divisor == 1 and dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def combine_rows(op: str, divisor: int, terms: torch.Tensor) -> torch.Tensor:
    """`combine` for terms that are the rows of one tensor, which it may overwrite."""
    if reduces_at_once(terms.dtype, divisor):
        return terms.amax(0) if op == "max" else terms.amin(0) if op == "min" else terms.sum(0, dtype=terms.dtype)
    rows = terms.unbind()
    return combine(op, divisor, rows, rows[0])
