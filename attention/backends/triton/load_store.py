"""How the kernels read and write a `Strided`. All offsets have 64 bits: a long sequence has over 2**31 elements."""

import triton
import triton.language as tl

from meshwright.attention.backends.triton.operands import DeviceVisits, Strided


@triton.jit
def origin(view: Strided, batch: tl.tensor, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    offset = tl.cast(batch, tl.int64) * view.batch + tl.cast(head, tl.int64) * view.head
    return view.pointer + offset + tl.cast(row, tl.int64) * view.row


@triton.jit
def vector(
    view: Strided,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    column: tl.constexpr = 0,
) -> tl.tensor:
    """Load one number from each of SIZE rows, and 0 from row `count` on. If `count` is None, all rows must exist."""
    rows = tl.arange(0, SIZE)
    pointers = origin(view, batch, head, first) + column * view.column + rows.to(tl.int64) * view.row
    return tl.load(pointers) if count is None else tl.load(pointers, rows < count - first, 0)


@triton.jit
def _pointers(
    view: Strided, batch: tl.tensor, head: tl.tensor, first: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    rows, columns = tl.arange(0, SIZE).to(tl.int64), tl.arange(0, WIDTH).to(tl.int64)
    return origin(view, batch, head, first) + (rows[:, None] * view.row + columns[None, :] * view.column)


@triton.jit
def _within(
    first: tl.tensor, count: tl.tensor, SIZE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    found = tl.arange(0, SIZE)[:, None] < count - first
    if DIM < WIDTH:
        found = found & (tl.arange(0, WIDTH)[None, :] < DIM)
    return found


@triton.jit
def matrix(
    view: Strided,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load SIZE rows of DIM numbers, padded with zeros to WIDTH. `count` is as in `vector`."""
    pointers = _pointers(view, batch, head, first, SIZE, WIDTH)
    if count is not None:
        found = tl.load(pointers, _within(first, count, SIZE, DIM, WIDTH), 0.0)
    elif DIM < WIDTH:
        found = tl.load(pointers, tl.arange(0, WIDTH)[None, :] < DIM, 0.0)
    else:
        found = tl.load(pointers)
    return found


@triton.jit
def add_to(
    view: Strided,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    DIM: tl.constexpr,
    factors: tl.tensor = None,
) -> None:
    """Set the rows to `rows` plus what they hold, times its `factors`. No other program may touch them.

    It goes by halves of the columns, because a whole float32 tile does not fit in the registers beside the totals.
    """
    SIZE: tl.constexpr = rows.shape[0]
    HALF: tl.constexpr = rows.shape[1] // 2
    halves = tl.split(tl.permute(tl.reshape(rows, (SIZE, 2, HALF)), (0, 2, 1)))
    for half in tl.static_range(2):
        pointers = _pointers(view, batch, head, first, SIZE, HALF) + half * HALF * view.column
        inside = _within(first, count, SIZE, DIM - half * HALF, HALF)
        before = tl.load(pointers, inside, 0.0)
        if factors is not None:
            before *= factors[:, None]
        tl.store(pointers, before + halves[half], inside)


@triton.jit
def slots(visits: DeviceVisits, batch: tl.tensor, tile: tl.tensor) -> tl.tuple:
    """Return where a tile's interior ranges start, where its boundary ranges start, and where those stop."""
    entry = visits.firsts + 2 * (batch * visits.stride + tile)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def tiles_in(visits: DeviceVisits, slot: tl.tensor) -> tl.tuple:
    return tl.load(visits.ranges + 2 * slot), tl.load(visits.ranges + 2 * slot + 1)
