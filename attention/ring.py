"""The loop that runs a schedule on local tensors of (batch, seq, heads, dim), forward and backward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright.attention.kernels import accumulation_dtype, kernel_for
from meshwright.attention.mask import Block
from meshwright.attention.schedule import RingStep, Schedule
from meshwright.placement.errors import UnsupportedError
from meshwright.reshard.messages import post


@dataclass(frozen=True, slots=True)
class Ring:
    ranks: Sequence[int]
    schedule: Schedule
    scale: float


def attend(ring: Ring, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _RingAttention.apply(q, k, v, ring)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: Ring) -> Tensor:
        kernel, wide = kernel_for(q, v), accumulation_dtype(q.dtype)
        out = q.new_zeros((*q.shape[:-1], v.shape[-1]), dtype=wide)
        lse = q.new_full(q.shape[:-1], -torch.inf, dtype=wide)

        def visit(step: RingStep | None, blocks: Sequence[Block], k: Tensor, v: Tensor) -> None:
            for block in blocks:
                inputs = _cut(block.queries, q) + _cut(block.keys, k, v)
                _merge(_cut(block.queries, out, lse), *kernel.forward(*inputs, causal=block.causal, scale=ring.scale))

        _circulate(q, k, v, ring, visit)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.ring = ring
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("ring_attention has no second derivative; call backward without create_graph.")
        q, k, v, out, lse = ctx.saved_tensors
        ring, kernel = ctx.ring, kernel_for(q, v)
        dq, dk, dv = (x.new_zeros(x.shape, dtype=lse.dtype) for x in (q, k, v))
        returning: list[Callable[[], None]] = []

        def visit(step: RingStep | None, blocks: Sequence[Block], k: Tensor, v: Tensor) -> None:
            grads = [dk, dv] if step is None else [x.new_zeros(x.shape, dtype=lse.dtype) for x in (k, v)]
            for block in blocks:
                inputs = _cut(block.queries, grad, q) + _cut(block.keys, k, v) + _cut(block.queries, out, lse)
                parts = kernel.backward(*inputs, causal=block.causal, scale=ring.scale)
                for total, part in zip(_cut(block.queries, dq) + _cut(block.keys, *grads), parts, strict=True):
                    total += part
            # The previous step's gradients have had this step's compute to travel in.
            while returning:
                returning.pop()()
            if step:
                returning.append(_return_gradients(grads, [dk, dv], step, ring))

        _circulate(q, k, v, ring, visit)
        for finish in returning:
            finish()
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None


_Visit = Callable[[RingStep | None, Sequence[Block], Tensor, Tensor], None]


def _circulate(q: Tensor, k: Tensor, v: Tensor, ring: Ring, visit: _Visit) -> None:
    """Visit the rank's own keys and values, then each step's, always with the next ones on their way."""
    # The fused kernel kills the process on an empty batch. Ranks of one ring have the same batch and heads.
    if 0 in (q.shape[0], q.shape[2], v.shape[3]):
        return
    step, blocks, held = None, ring.schedule.own, [k, v]
    with torch.autocast(q.device.type, enabled=False):
        for following in ring.schedule.steps:
            arriving = [x.new_empty((x.shape[0], following.received, *x.shape[2:])) for x in (k, v)]
            wait = post(
                [(ring.ranks[following.target], x[:, following.sent]) for x in (k, v)],
                [(ring.ranks[following.source], x) for x in arriving],
                ("ring attention: keys and values",),
            )
            visit(step, blocks, *held)
            wait()
            step, blocks, held = following, following.blocks, arriving
        visit(step, blocks, *held)


def _return_gradients(grads: list[Tensor], totals: list[Tensor], step: RingStep, ring: Ring) -> Callable[[], None]:
    """Start sending gradients to their keys' owner. The returned function adds those that come back to `totals`."""
    homes = [total[:, step.sent] for total in totals]
    arriving = [home.new_empty(home.shape) for home in homes]
    wait = post(
        [(ring.ranks[step.source], x) for x in grads],
        [(ring.ranks[step.target], x) for x in arriving],
        ("ring attention: gradients of keys and values",),
    )

    def finish() -> None:
        wait()
        for home, part in zip(homes, arriving, strict=True):
            home += part

    return finish


def _cut(rows: slice, *tensors: Tensor) -> list[Tensor]:
    """These positions of each tensor, with heads first, as the kernels take them."""
    return [x[:, rows].transpose(1, 2) for x in tensors]


def _merge(running: Sequence[Tensor], block_out: Tensor, block_lse: Tensor) -> None:
    """Fold a block into the running result. A row that has seen nothing is (0, -inf), and takes weight 0."""
    out, lse = running
    lead = (block_lse - lse.clamp(min=torch.finfo(lse.dtype).min)).unsqueeze(-1)
    out.mul_(torch.sigmoid(-lead)).addcmul_(block_out, torch.sigmoid(lead))
    lse.copy_(torch.logaddexp(lse, block_lse))
