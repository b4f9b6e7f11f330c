"""The backward kernels. Each number of a gradient has one program that sums it, in a fixed order.

That takes a kernel for the queries, one for the keys and values and one for a bias, which all recompute the weights.
"""

import triton
import triton.language as tl

from meshwright.attention.backends.triton.forward import query_tile
from meshwright.attention.backends.triton.load_store import add_to, matrix, origin, slots, tiles_in, vector
from meshwright.attention.backends.triton.operands import BlockOperands, DeviceVisits, Strided
from meshwright.attention.backends.triton.scores import after_dropout, product, scores_of, weights_of


@triton.jit
def query_gradient(
    block: BlockOperands,
    visits: DeviceVisits,
    grad: Strided,
    lse: Strided,
    delta: Strided,
    dq: Strided,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program owns a tile of queries of one head."""
    batch, head, tile = query_tile(block, visits)
    edges = slots(visits, batch, tile)
    if edges[0] == edges[2]:
        return
    top = tile * HEIGHT
    q, dout, level, mean = _query_side(block, grad, lse, delta, batch, head, top, block.queries, HEIGHT)
    total = tl.zeros((HEIGHT, block.width), tl.float32)
    for masked in tl.static_range(2):
        for slot in range(edges[masked], edges[masked + 1]):
            first, stop = tiles_in(visits, slot)
            for other in range(first, stop):
                left = other * WIDTH
                at = batch, head, top, left
                k, v = _key_side(block, batch, head // block.group, left, block.keys if masked else None, WIDTH)
                scores, derivative = scores_of(block, at, product(q, tl.trans(k), None, PRECISION), masked, False)
                weights = weights_of(block, scores, level[:, None])
                dweights = after_dropout(block, at, product(dout, tl.trans(v), None, PRECISION), False)
                total = product(weights * (dweights - mean[:, None]) * derivative, k, total, PRECISION)
    add_to(dq, batch, head, top, block.queries, total * block.scale, block.dim)


@triton.jit
def key_gradients(
    block: BlockOperands,
    visits: DeviceVisits,
    grad: Strided,
    lse: Strided,
    delta: Strided,
    dk: Strided,
    dv: Strided,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program owns a tile of keys of one KV head, and walks along the queries of each head of its group.

    Its tiles are flipped, so that the weights enter the next product as they leave the last, in registers.
    """
    program, kv_heads = tl.program_id(0), block.heads // block.group
    line, tile = program // visits.tiles, program % visits.tiles
    batch, kv_head, left = line // kv_heads, line % kv_heads, tile * WIDTH
    edges = slots(visits, batch, tile)
    if edges[0] == edges[2]:
        return
    k, v = _key_side(block, batch, kv_head, left, block.keys, WIDTH)
    k_total = tl.zeros((WIDTH, block.width), tl.float32)
    v_total = tl.zeros((WIDTH, block.value_width), tl.float32)
    for masked in tl.static_range(2):
        for turn in range(edges[masked] * block.group, edges[masked + 1] * block.group):
            head = kv_head * block.group + turn % block.group
            first, stop = tiles_in(visits, turn // block.group)
            for other in range(first, stop):
                top = other * HEIGHT
                at = batch, head, top, left
                q, dout, level, mean = _query_side(
                    block, grad, lse, delta, batch, head, top, block.queries if masked else None, HEIGHT
                )
                scores, derivative = scores_of(block, at, product(k, tl.trans(q), None, PRECISION), masked, True)
                weights = weights_of(block, scores, level[None, :])
                v_total = product(after_dropout(block, at, weights, True), dout, v_total, PRECISION)
                dweights = after_dropout(block, at, product(v, tl.trans(dout), None, PRECISION), True)
                k_total = product(weights * (dweights - mean[None, :]) * derivative, q, k_total, PRECISION)
    add_to(dv, batch, kv_head, left, block.keys, v_total, block.value_dim)
    add_to(dk, batch, kv_head, left, block.keys, k_total * block.scale, block.dim)


@triton.jit
def bias_gradient(
    block: BlockOperands,
    visits: DeviceVisits,
    grad: Strided,
    lse: Strided,
    delta: Strided,
    dbias: Strided,
    shape: tl.tuple,
    sharing: tl.tuple,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program owns a tile of the bias, and walks over every tile of scores that it was added to.

    `shape` is the bias's (batch, heads, queries), and `sharing` how many of the scores' each entry stands for.
    """
    program, down = tl.program_id(0), (shape[2] + HEIGHT - 1) // HEIGHT
    tile, own_tile, line = program % visits.tiles, program // visits.tiles % down, program // visits.tiles // down
    own_batch, own_head, left = line // shape[1], line % shape[1], tile * WIDTH
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for turn in range(sharing[0] * sharing[1]):
        batch, head = own_batch + turn // sharing[1], own_head + turn % sharing[1]
        edges = slots(visits, batch, tile)
        for slot in range(edges[0], edges[2]):
            first, stop = tiles_in(visits, slot)
            for other in range(tl.maximum(first, own_tile), tl.minimum(stop, own_tile + sharing[2])):
                top = other * HEIGHT
                at = batch, head, top, left
                q, dout, level, mean = _query_side(block, grad, lse, delta, batch, head, top, block.queries, HEIGHT)
                k, v = _key_side(block, batch, head // block.group, left, block.keys, WIDTH)
                scores, _ = scores_of(block, at, product(q, tl.trans(k), None, PRECISION), True, False)
                dweights = after_dropout(block, at, product(dout, tl.trans(v), None, PRECISION), False)
                total += weights_of(block, scores, level[:, None]) * (dweights - mean[:, None])
    if shape[2] == 1:
        total = tl.sum(total, 0)[None, :] + tl.zeros_like(total)
    rows, keys = tl.arange(0, HEIGHT)[:, None], left + tl.arange(0, WIDTH)[None, :]
    offsets = rows.to(tl.int64) * dbias.row + keys.to(tl.int64) * dbias.column
    pointers = origin(dbias, own_batch, own_head, own_tile * HEIGHT) + offsets
    inside = (rows < shape[2] - own_tile * HEIGHT) & (keys < block.keys)
    tl.store(pointers, tl.load(pointers, inside) + total, inside)


@triton.jit
def _query_side(
    block: BlockOperands,
    grad: Strided,
    lse: Strided,
    delta: Strided,
    batch: tl.tensor,
    head: tl.tensor,
    top: tl.tensor,
    count: tl.tensor,
    HEIGHT: tl.constexpr,
) -> tl.tuple:
    q = matrix(block.q, batch, head, top, count, HEIGHT, block.dim, block.width)
    dout = matrix(grad, batch, head, top, count, HEIGHT, block.value_dim, block.value_width)
    return q, dout, vector(lse, batch, head, top, count, HEIGHT), vector(delta, batch, head, top, count, HEIGHT)


@triton.jit
def _key_side(
    block: BlockOperands, batch: tl.tensor, kv_head: tl.tensor, left: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    k = matrix(block.k, batch, kv_head, left, count, WIDTH, block.dim, block.width)
    return k, matrix(block.v, batch, kv_head, left, count, WIDTH, block.value_dim, block.value_width)
