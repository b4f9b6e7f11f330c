"""A block as the kernels take it. Triton compiles a variant for each pattern of None, so unused options are free."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from meshwright.attention.backends.block import Block
from meshwright.attention.backends.triton.visits import visits, visits_on_device
from meshwright.comm.host_copy import to_device


class Strided(NamedTuple):
    """A tensor of (batch, heads, rows, columns), and its strides. Those of dims that broadcast are 0."""

    pointer: Any
    batch: Any
    head: Any
    row: Any
    column: Any


class BlockOperands(NamedTuple):
    """Tensors are `Strided`s, and the last five fields are known to the compiler."""

    q: Any
    k: Any
    v: Any
    queries: Any
    keys: Any
    heads: Any
    group: Any
    """It is the number of query heads for each KV head."""
    first_run: Any
    second_run: Any
    holes: Any
    kept_keys: Any
    """Unlike `holes`, which the visits know of, it applies to interior tiles too."""
    scale: Any
    softcap: Any
    slopes: Any
    diagonals: Any
    key_indices: Any
    bias: Any
    allowed: Any
    """It is the bias if that is bool."""
    shift: Any
    query_bits: Any
    key_bits: Any
    threshold: Any
    gain: Any
    dim: Any
    value_dim: Any
    width: Any
    """It is the power of two that `dim` is padded to in registers."""
    value_width: Any
    late_scale: Any
    """Whether scores are left as bare products, whose scale joins the multiplication that the exponential needs."""


class DeviceVisits(NamedTuple):
    """The tables of `Visits`, on the device."""

    firsts: Any
    ranges: Any
    tiles: Any
    """It is the number of tiles, of queries or of keys, among which the programs are divided."""
    stride: Any
    """It is the step in tiles from one row of the batch to the next, or 0 if all rows share a mask."""


def view(x: Tensor | None) -> Strided | None:
    """Return a tensor as a `Strided`. If it has fewer than four dims, the missing ones are the last."""
    if x is None:
        return None
    strides = [0 if size == 1 else stride for size, stride in zip(x.shape, x.stride(), strict=True)]
    return Strided(x.view(torch.uint8) if x.dtype == torch.bool else x, *strides, *[0] * (4 - x.ndim))


def rows_contiguous(x: Tensor) -> Tensor:
    """The kernels take any strides, but read each row many times, and only a contiguous one in wide loads."""
    return x if x.stride(3) == 1 else x.contiguous()


def padded(dim: int) -> int:
    """Triton's tensors have powers of two as sizes, and its products need 16 or more."""
    return max(16, 1 << (dim - 1).bit_length())


def operands_of(block: Block) -> BlockOperands:
    q, k, v, mask, scores = block
    bounds = (mask.tensor("bounds", q.device) if scores.runs is None else scores.runs[None])[:, :, None]
    bias, dropout = scores.bias, scores.dropout
    additive, alibi = bias is not None and bias.is_floating_point(), scores.slopes is not None
    if bias is not None and additive and bias.itemsize == 1:
        bias = bias.float()
    # A fused multiply-add leaves a row's largest score a rounding error away from 0, which a huge bias would blow up.
    late_scale = scores.scale > 0 and q.itemsize == 2 and not (scores.softcap or alibi or additive)
    return BlockOperands(
        q=view(rows_contiguous(q)),
        k=view(rows_contiguous(k)),
        v=view(rows_contiguous(v)),
        queries=q.shape[2],
        keys=k.shape[2],
        heads=q.shape[1],
        group=q.shape[1] // k.shape[1],
        first_run=view(bounds[0]),
        second_run=view(bounds[1]) if len(bounds) > 1 else None,
        holes=None if mask.holes is None else view(mask.tensor("holes", q.device)[:, None]),
        kept_keys=None if scores.kept_keys is None else view(scores.kept_keys[:, None]),
        scale=scores.scale,
        softcap=scores.softcap or None,
        slopes=view(scores.slopes),
        diagonals=view(mask.tensor("diagonals", q.device)[:, None]) if alibi else None,
        key_indices=view(mask.tensor("key_indices", q.device)[None, None]) if alibi else None,
        bias=view(bias) if additive else None,
        allowed=None if additive else view(bias),
        shift=view(scores.shift),
        query_bits=dropout and view(dropout.query_bits),
        key_bits=dropout and view(dropout.key_bits[None, None]),
        threshold=dropout and dropout.threshold,
        gain=dropout and dropout.gain,
        dim=tl.constexpr(q.shape[3]),
        value_dim=tl.constexpr(v.shape[3]),
        width=tl.constexpr(padded(q.shape[3])),
        value_width=tl.constexpr(padded(v.shape[3])),
        late_scale=tl.constexpr(late_scale),
    )


def visits_of(block: Block, height: int, width: int, *, by_keys: bool) -> DeviceVisits:
    mask, runs, device, keys = block.mask, block.scores.runs, block.q.device, block.k.shape[2]
    tiles = -(-keys // width) if by_keys else -(-block.q.shape[2] // height)
    if runs is not None:
        tables = visits_on_device(runs, keys, height, width, by_keys=by_keys)
    else:
        if (key := (DeviceVisits, device, height, width, by_keys)) not in mask.memo:
            found = visits(mask.bounds, mask.holes, keys, height, width, by_keys=by_keys)
            mask.memo[key] = [to_device(torch.from_numpy(x), device) for x in found]
        tables = mask.memo[key]
    return DeviceVisits(*tables, tiles, tiles if len(tables[0]) > 2 * tiles + 1 else 0)
