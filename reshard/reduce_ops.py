"""The arithmetic of pending reductions, for every dtype that has any."""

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


def combine_rows(op: str, divisor: int, terms: torch.Tensor) -> torch.Tensor:
    """`combine` for terms that are the rows of one tensor, which it may overwrite."""
    if reduces_at_once(terms.dtype, divisor):
        return terms.amax(0) if op == "max" else terms.amin(0) if op == "min" else terms.sum(0, dtype=terms.dtype)
    rows = terms.unbind()
    return combine(op, divisor, rows, rows[0])
