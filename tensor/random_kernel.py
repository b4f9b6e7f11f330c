"""The Triton kernel that computes the bits of `random.py` in one launch. It is imported only for a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit(do_not_specialize=["first", "threshold", "count"])
def splitmix64(
    out: tl.tensor,
    first: tl.int64,
    sizes: tl.tuple,
    steps: tl.tuple,
    tables: tl.tuple,
    threshold: tl.tensor,
    count: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Dims come innermost first. A dim's table, if it has one, gives the index at each of its positions."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    state = tl.zeros([BLOCK], tl.int64) + first
    rest = offsets
    for dim in tl.static_range(len(sizes)):
        position = rest
        if dim < len(sizes) - 1:
            position = rest % sizes[dim]
            rest = rest // sizes[dim]
        if tables[dim] is None:
            state += position.to(tl.int64) * steps[dim]
        else:
            state += tl.load(tables[dim] + position, inside) * steps[dim]
    bits = state.to(tl.uint64, bitcast=True)
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    signed = (bits ^ (bits >> 31)).to(tl.int64, bitcast=True)
    if threshold is None:
        tl.store(out + offsets, signed, inside)
    else:
        tl.store(out + offsets, signed < threshold, inside)


def launch(out: torch.Tensor, first: int, dims: Sequence[tuple[int, int, Any]], threshold: int | None) -> None:
    """Fill a contiguous `out`, of at most 2**30 elements, with the bits or with whether they are below `threshold`."""
    sizes, steps, tables = zip(*dims, strict=True)
    with torch.cuda.device_of(out):
        splitmix64[(triton.cdiv(out.numel(), BLOCK),)](out, first, sizes, steps, tables, threshold, out.numel(), BLOCK)
