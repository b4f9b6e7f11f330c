"""Rules for batched matrix products, by which attention that is written out keeps its queries and scores sharded.

In `q @ k.mT` and `weights @ v`, one mesh axis shards both operands, along dims that do not match. Neither is gathered:
the queries stay, and the shards of the keys or values pass by in turn, as in ring attention.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from meshwright.placement.layout import Layout, Shape
from meshwright.placement.partition import partition_with_runs
from meshwright.placement.region import Span
from meshwright.placement.runs import Runs
from meshwright.reshard.executor import begin, execute
from meshwright.reshard.planner.search import plan_for
from meshwright.tensor.debug import ImplicitTag
from meshwright.tensor.dispatch.call import Kernel, OpCall, OpStrategy
from meshwright.tensor.dispatch.propagate import propagate
from meshwright.tensor.dispatch.registry import rule_for
from meshwright.tensor.dispatch.signature import read_signature
from meshwright.tensor.spans import indices, taken

aten = torch.ops.aten

_LEFT, _RIGHT = -2, -1
"""The matrices are the last two operands, after a bias."""


@rule_for(aten.bmm.default, aten.baddbmm.default)
def _batched_product(call: OpCall) -> OpStrategy:
    call.outputs  # noqa: B018  A wrong call fails here, with torch's message.
    has_bias, (left, right) = len(call.operands) == 3, call.operands[-2:]
    rows = {*left.partitions[1].axes}
    # Queries stay even if they are fewer than the keys. Otherwise the result would be Partial, at its whole length.
    k, n = ("_" if x and {*x.axes} <= rows else name for name, x in zip("kn", right.partitions[1:], strict=True))
    if has_bias:  # With k split, every rank would add the bias.
        signature = read_signature(f"b m {n}, b m _, b _ {n} -> b m {n}", call)
    else:
        signature = read_signature(f"b m {k}, b {k} {n} -> b m {n}", call, linear_in=(0, 1))
    strategy = propagate(call, signature)
    return _in_a_ring(call, strategy) or _scattered(call, strategy) or strategy


def _in_a_ring(call: OpCall, strategy: OpStrategy) -> OpStrategy | None:
    """If `strategy` gathers a matrix over axes that shard the result, return one in which its shards travel instead."""
    has_bias = len(call.operands) == 3
    for side, dim in (_RIGHT, 2), (_RIGHT, 1), (_LEFT, 1), (_LEFT, 2):
        x, whole, own = call.operands[side], strategy.inputs[side], call.operands[side].partitions[dim]
        staying = strategy.outputs[0].partitions(3)[1 if side == _RIGHT else 2]
        sums = (side == _RIGHT) == (dim == 1)
        is_gathered = call.mesh.count(own.axes) > 1 and not whole.partitions(3)[dim]
        if is_gathered and {*own.axes} <= {*staying.axes} and all(x.shape) and not (sums and has_bias):
            inputs = list(strategy.inputs)
            inputs[side] = whole.with_partition(dim, own)
            ring = OpStrategy(inputs, strategy.outputs)
            return replace(ring, kernel=_ring_kernel(call, ring, side, dim, sums))
    return None


def _ring_kernel(call: OpCall, strategy: OpStrategy, side: int, dim: int, sums: bool) -> Kernel:
    """Multiply by each shard of the matrix on `side`. If the product `sums` over `dim`, the parts are added up."""
    op, count, moving, shape = call.op, len(call.operands), call.operands[side], call.shape
    dtype = call.meta_result.dtype
    wide = torch.promote_types(dtype, torch.float32) if sums and dtype.is_floating_point else dtype

    def kernel(args: list[Any], kwargs: dict[str, Any], rank: int) -> Tensor:
        own, local_shape = args[count + side], strategy.outputs[0].local_shape(shape, rank)
        out = (own.new_zeros if sums else own.new_empty)(local_shape, dtype=wide)
        for span, shard in _in_turn(own, moving.shape, strategy.inputs[side], dim, rank, ImplicitTag(op)):
            if not (span and out.numel()):
                continue
            operands = args[:count]
            operands[side] = shard
            if sums:
                other = _LEFT if side == _RIGHT else _RIGHT
                operands[other] = taken(operands[other], 3 - dim, span)
            elif count == 3:
                operands[0] = taken(operands[0].expand(local_shape), dim, span)
            part = op(*operands, *args[count:], **kwargs)
            if sums:
                out.add_(part)
            else:
                out.index_copy_(dim, indices(span, out.device), part)
        return out.to(dtype)

    return kernel


def _in_turn(own: Tensor, shape: Shape, layout: Layout, dim: int, rank: int, tag: str) -> Iterator[tuple[Span, Tensor]]:
    """Yield each shard along `dim` with its indices, this rank's first. The next arrives while one is in use."""
    layouts, shard = _rotations(layout, dim, shape[dim]), own
    for now, following in zip(layouts, [*layouts[1:], None], strict=True):
        arrive = following and begin([plan_for(shape, layout, following, own.dtype)], [own], tag=tag)
        yield now.partitions(3)[dim].span(shape[dim], layout.mesh, rank), shard
        if arrive:
            [shard] = arrive()


@lru_cache(maxsize=256)
def _rotations(layout: Layout, dim: int, size: int) -> list[Layout]:
    """Return the layouts in which the shards of `dim` have moved on by 0, 1, 2, ... ranks."""
    mesh, partition = layout.mesh, layout.partitions(3)[dim]
    runs = partition.runs(size, mesh)
    moved = (Runs(runs.edges, (runs.shards + step) % runs.count, runs.count) for step in range(1, runs.count))
    return [layout, *(layout.with_partition(dim, partition_with_runs(x, partition.axes, mesh)) for x in moved)]


def _scattered(call: OpCall, strategy: OpStrategy) -> OpStrategy | None:
    """Reduce-scatter a sum over a sharded sequence at once, if the result has that sequence as a dim too.

    The gradients of keys and values are such sums. Left Partial, they would pass through the layers before attention at
    their whole length on every rank.
    """
    left, [partial] = call.operands[_LEFT], strategy.outputs
    summed, op, shape = strategy.inputs[_LEFT].partitions(3)[2], call.op, call.shape
    dims = [dim for dim in (1, 2) if shape[dim] == left.shape[2]]
    if call.mesh.count(summed.axes) == 1 or len(dims) != 1 or partial.partitions(3)[dims[0]]:
        return None
    others = [pair for pair in partial.partials if pair[0] not in summed.axes]
    target = partial.with_partials(others).with_partition(dims[0], summed)
    plan, product = plan_for(shape, partial, target, call.meta_result.dtype), strategy.kernel

    def kernel(args: list[Any], kwargs: dict[str, Any], rank: int) -> Tensor:
        local = product(args, kwargs, rank) if product else op(*args, **kwargs)
        return execute([plan], [local], tag=ImplicitTag(op))[0]

    return OpStrategy(strategy.inputs, [target], kernel)
