"""Says which dtypes can be reduced, and in which dtype the executor accumulates. Memory estimates depend on that."""

import torch

from meshwright.base.errors import LayoutError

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
        raise LayoutError(f"A {dtype} tensor cannot hold the partial reduction {op}({axis}).")


def accumulator(dtype: torch.dtype, operands: int, divisor: int) -> torch.dtype | None:
    """Return the dtype in which to reduce, if that needs two more tensors of the operands' shape, or else None."""
    if operands == 1 and divisor == 1:
        return None
    if dtype.is_floating_point and dtype.itemsize < 4:
        # One addition of 16-bit floats is done in float32 anyway, and rounded once.
        return None if (dtype.itemsize, operands, divisor) == (2, 2, 1) else torch.float32
    if dtype.is_complex and dtype.itemsize < 8:
        return torch.complex64
    return _WIDER.get(dtype, dtype if operands == 1 else None)


def reduces_at_once(dtype: torch.dtype, divisor: int) -> bool:
    """Return whether `combine_rows` takes one kernel. torch's reductions of these floats add in float32 or wider."""
    return divisor == 1 and dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
