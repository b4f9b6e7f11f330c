"""The forward kernel. A program owns a tile of queries of one head, and walks along the keys that they see."""

import triton
import triton.language as tl

from meshwright.attention.backends.triton.load_store import add_to, matrix, origin, slots, tiles_in, vector
from meshwright.attention.backends.triton.operands import BlockOperands, DeviceVisits, Strided
from meshwright.attention.backends.triton.scores import after_dropout, product, scores_of, weights_of

FLOOR = tl.constexpr(-1e38)
"""This is taken as the peak of a row that has seen no key, so that no step subtracts -inf from -inf."""


@triton.jit
def query_tile(block: BlockOperands, visits: DeviceVisits) -> tl.tuple:
    """Return a program's batch, head and tile. Under a causal mask the last tiles take longest, so they start first."""
    program = tl.program_id(0)
    line = program // visits.tiles
    return line // block.heads, line % block.heads, visits.tiles - 1 - program % visits.tiles


@triton.jit
def attend(
    block: BlockOperands,
    visits: DeviceVisits,
    out: Strided,
    lse: Strided,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Run an online softmax over the interior tiles and then the boundary ones, and merge it into `out` and `lse`."""
    batch, head, tile = query_tile(block, visits)
    edges = slots(visits, batch, tile)
    if edges[0] == edges[2]:
        return
    top, kv_head = tile * HEIGHT, head // block.group
    q = matrix(block.q, batch, head, top, block.queries, HEIGHT, block.dim, block.width)
    result = tl.zeros((HEIGHT, block.value_width), tl.float32)
    peak, total = tl.full((HEIGHT,), FLOOR, tl.float32), tl.zeros((HEIGHT,), tl.float32)
    for masked in tl.static_range(2):
        for slot in range(edges[masked], edges[masked + 1]):
            first, stop = tiles_in(visits, slot)
            for other in range(first, stop):
                left = other * WIDTH
                at = batch, head, top, left
                k = matrix(block.k, batch, kv_head, left, block.keys if masked else None, WIDTH, block.dim, block.width)
                scores, _ = scores_of(block, at, product(q, tl.trans(k), None, PRECISION), masked, False)
                highest = tl.max(scores, 1)
                raised = tl.maximum(peak, highest * block.scale if block.late_scale else highest)
                weights, decay = weights_of(block, scores, raised[:, None]), tl.exp(peak - raised)
                peak, total = raised, total * decay + tl.sum(weights, 1)
                v = matrix(
                    block.v,
                    batch,
                    kv_head,
                    left,
                    block.keys if masked else None,
                    WIDTH,
                    block.value_dim,
                    block.value_width,
                )
                result = product(after_dropout(block, at, weights, False), v, result * decay[:, None], PRECISION)
    before = vector(lse, batch, head, top, block.queries, HEIGHT)
    level = tl.maximum(peak, before)
    earlier, own = tl.exp(before - level), tl.exp(peak - level)
    both = earlier + own * total
    divisor = tl.where(both == 0, 1.0, both)
    add_to(out, batch, head, top, block.queries, result * (own / divisor)[:, None], block.value_dim, earlier / divisor)
    # Several threads may have read one row's lse, each for its own part of the result.
    tl.debug_barrier()
    rows = tl.arange(0, HEIGHT)
    pointers = origin(lse, batch, head, top) + rows.to(tl.int64) * lse.row
    tl.store(pointers, level + tl.log(divisor), (rows < block.queries - top) & (total != 0))
