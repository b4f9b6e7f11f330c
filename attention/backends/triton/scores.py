"""A tile's scores, weights and their gradients, which all the kernels share.

A tile is at (batch, head, top, left), the last two being its first query and key. Its queries lie along dim 0, or
with FLIPPED along dim 1.
"""

import triton
import triton.language as tl

from meshwright.attention.backends import dropout
from meshwright.attention.backends.triton.load_store import origin, vector
from meshwright.attention.backends.triton.operands import BlockOperands, Strided

LOG2_E = tl.constexpr(1.4426950408889634)
FIRST, SECOND = tl.constexpr(dropout.FIRST), tl.constexpr(dropout.SECOND)


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, total, input_precision=PRECISION)


@triton.jit
def scores_of(
    block: BlockOperands, at: tl.tuple, products: tl.tensor, MASKED: tl.constexpr, FLIPPED: tl.constexpr
) -> tl.tuple:
    """Return the scores, with -inf for hidden pairs, and the softcap's derivative."""
    scores, derivative = products, 1.0
    if block.softcap is not None:
        capped = _tanh(products * (block.scale / block.softcap), block.q.pointer.dtype.element_ty == tl.float32)
        scores, derivative = capped * block.softcap, 1.0 - capped * capped
    elif not block.late_scale:
        scores = products * block.scale
    if block.slopes is not None:
        diagonals = _of_queries(block.diagonals, block, at, products, FLIPPED).to(tl.int32)
        distances = tl.abs(diagonals - _of_keys(block.key_indices, block, at, products, FLIPPED).to(tl.int32))
        scores -= _of_queries(block.slopes, block, at, products, FLIPPED) * distances.to(tl.float32)
    if block.bias is not None:
        scores += _of_pairs(block.bias, block, at, products, FLIPPED).to(tl.float32)
    if block.shift is not None:
        scores -= _of_queries(block.shift, block, at, products, FLIPPED)
    if block.allowed is not None:
        scores = tl.where(_of_pairs(block.allowed, block, at, products, FLIPPED) != 0, scores, -float("inf"))
    if block.kept_keys is not None:
        scores = tl.where(_of_keys(block.kept_keys, block, at, products, FLIPPED) != 0, scores, -float("inf"))
    if MASKED:
        seen = _in_run(block.first_run, block, at, products, FLIPPED)
        if block.second_run is not None:
            seen = seen | _in_run(block.second_run, block, at, products, FLIPPED)
        if block.holes is not None:
            seen = seen & (_of_keys(block.holes, block, at, products, FLIPPED) == 0)
        scores = tl.where(seen, scores, -float("inf"))
    return scores, derivative


@triton.jit
def weights_of(block: BlockOperands, scores: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Return exp(score - level). The level must be finite."""
    if block.late_scale:
        found = tl.exp2(scores * (block.scale * LOG2_E) - level * LOG2_E)
    else:
        found = tl.exp2((scores - level) * LOG2_E)
    return found


@triton.jit
def after_dropout(block: BlockOperands, at: tl.tuple, values: tl.tensor, FLIPPED: tl.constexpr) -> tl.tensor:
    """Apply dropout to a tile, with the same hash as `Dropout.dropped`."""
    if block.query_bits is not None:
        bits = _of_queries(block.query_bits, block, at, values, FLIPPED)
        bits = tl.mul(bits ^ _of_keys(block.key_bits, block, at, values, FLIPPED), FIRST, sanitize_overflow=False)
        bits = tl.mul(((bits >> 15) & 0x1FFFF) ^ bits, SECOND, sanitize_overflow=False)
        values = tl.where(bits >= block.threshold, values * block.gain, 0.0)
    return values


@triton.jit
def _tanh(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    found = 1.0 - 2.0 / (1.0 + tl.exp2(x * (2.0 * LOG2_E)))
    if EXACT:
        # Near 0 that form has an absolute error of float32's epsilon, which a large cap multiplies. The series has not.
        square = x * x
        series = 1.0 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        found = tl.where(square < 0.0625, x * series, found)
    return found


@triton.jit
def _in_run(run: Strided, block: BlockOperands, at: tl.tuple, tile: tl.tensor, FLIPPED: tl.constexpr) -> tl.tensor:
    keys = _indices(tile, 0 if FLIPPED else 1)
    start, stop = _of_queries(run, block, at, tile, FLIPPED, 0), _of_queries(run, block, at, tile, FLIPPED, 1)
    return (keys >= start - at[3]) & (keys < stop - at[3])


@triton.jit
def _indices(tile: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(tl.arange(0, tile.shape[DIM]), 1 - DIM)


@triton.jit
def _of_queries(
    view: Strided, block: BlockOperands, at: tl.tuple, tile: tl.tensor, FLIPPED: tl.constexpr, column: tl.constexpr = 0
) -> tl.tensor:
    found = vector(view, at[0], at[1], at[2], block.queries, tile.shape[1 if FLIPPED else 0], column)
    return tl.expand_dims(found, 0 if FLIPPED else 1)


@triton.jit
def _of_keys(view: Strided, block: BlockOperands, at: tl.tuple, tile: tl.tensor, FLIPPED: tl.constexpr) -> tl.tensor:
    found = vector(view, at[0], at[1], at[3], block.keys, tile.shape[0 if FLIPPED else 1])
    return tl.expand_dims(found, 1 if FLIPPED else 0)


@triton.jit
def _of_pairs(view: Strided, block: BlockOperands, at: tl.tuple, tile: tl.tensor, FLIPPED: tl.constexpr) -> tl.tensor:
    queries, keys = _indices(tile, 1 if FLIPPED else 0), _indices(tile, 0 if FLIPPED else 1)
    corner = origin(view, at[0], at[1], at[2]) + tl.cast(at[3], tl.int64) * view.column
    pointers = corner + (queries.to(tl.int64) * view.row + keys.to(tl.int64) * view.column)
    return tl.load(pointers, (queries < block.queries - at[2]) & (keys < block.keys - at[3]), 0)
