"""The loop that runs a schedule on local tensors of (batch, seq, heads, dim), forward and backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.attention.backends.backend import Backend
from meshwright.attention.backends.block import Block, BlockMask, Gradients, Scores, Upstream, accumulation_dtype
from meshwright.attention.backends.tiled import Tiled
from meshwright.attention.context_parallel.schedule import KVChunk, RingSchedule
from meshwright.base.errors import UnsupportedError
from meshwright.base.torch_compat import hidden_from_checkpoints
from meshwright.comm.communicator import Group
from meshwright.comm.p2p import post
from meshwright.placement.region import length
from meshwright.tensor.dispatch.torch_function import autocasts
from meshwright.tensor.spans import add_at, taken


@dataclass(frozen=True, slots=True)
class Ring:
    """What the ring loop needs besides the tensors that autograd tracks."""

    ranks: Sequence[int]
    schedule: RingSchedule
    scores: Scores
    """These lack the bias, which autograd must see as an input."""
    backend: Backend


class LocalShards(NamedTuple):
    """A rank's inputs. If q is wider than k, the rest of it is a second query, for the values."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    """Its shape is (batch, heads, this rank's queries, all keys)."""
    sink: Tensor | None
    """Its shape is (heads,)."""


def attend(ring: Ring, shards: LocalShards) -> tuple[Tensor, Tensor]:
    """Return this rank's result, and its lse as (batch, heads, seq). Both are differentiable."""
    return _RingAttention.apply(ring, *shards)


def block_of(ring: Ring, shards: LocalShards, mask: BlockMask, k: Tensor, v: Tensor) -> Block:
    k = k if k.shape[3] == shards.q.shape[3] else torch.cat([k, v], 3)
    scores = replace(ring.scores, bias=shards.bias).of_keys(mask.keys)
    return Block(shards.q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, scores)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: Ring, *inputs: Any) -> tuple[Tensor, Tensor]:
        shards, shift = LocalShards(*inputs), ring.scores.shift
        with _hidden_from_model(shards.q.device):
            out, lse = _forward_alone(ring, shards) or _forward(ring, shards)
        ctx.save_for_backward(out, lse, *shards)
        ctx.set_materialize_grads(False)
        ctx.ring = ring
        return out, lse.clone() if shift is None else lse + shift

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, lse_grad: Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("Attention has no second derivative; call backward without create_graph.")
        out, lse, *inputs = ctx.saved_tensors
        ring, shards = ctx.ring, LocalShards(*inputs)
        grad = torch.zeros_like(out) if grad is None else grad
        if lse_grad is None and (alone := _backward_alone(ring, shards, grad, out, lse)):
            return None, *alone, None, None
        upstream = _upstream(out, lse, grad, lse_grad)
        q, k, v, bias, sink = shards
        dq, dk, dv = (x.new_zeros(x.shape, dtype=lse.dtype) for x in (q, k, v))
        dbias = bias.new_zeros(bias.shape, dtype=lse.dtype) if bias is not None and ctx.needs_input_grad[4] else None
        returning: Callable[[], None] = lambda: None  # noqa: E731
        with _hidden_from_model(q.device):
            for step, blocks in _rotate_kv(ring, shards):
                found = []
                while blocks:
                    totals = None if step else (dk, dv)
                    found.append(_backward(ring.backend, blocks.pop(0), upstream, dq, totals, k.shape[3], dbias))
                # The previous step's gradients have had this step's compute to travel in.
                returning()
                returning = _return_gradients(found if step else [], (dk, dv), step, ring)
            returning()
        dsink = None
        if sink is not None:
            weights = (_sink_scores(sink, ring, lse.dtype) - upstream.lse).exp_()
            dsink = -(weights * upstream.delta).sum((0, 2))
        return None, *(
            x if x is None else x.to(y.dtype) for x, y in zip((dq, dk, dv, dbias, dsink), inputs, strict=True)
        )


def _forward(ring: Ring, shards: LocalShards) -> tuple[Tensor, Tensor]:
    q, _, v, _, sink = shards
    wide = accumulation_dtype(q.dtype)
    out = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=wide)
    lse = q.new_full((q.shape[0], q.shape[2], q.shape[1]), -torch.inf, dtype=wide)
    if sink is not None:
        lse.copy_(_sink_scores(sink, ring, wide))
    for _, blocks in _rotate_kv(ring, shards):
        while blocks:
            ring.backend.forward(blocks.pop(), out.transpose(1, 2), lse)
    return out.to(q.dtype), lse


def _only_block(ring: Ring, shards: LocalShards) -> Block | None:
    """Return the call's block if it has only one and nothing else is merged into its result."""
    q, k, v, _, sink = shards
    if ring.schedule.steps or sink is not None or q.shape[3] != k.shape[3] or not all(x.numel() for x in (q, k, v)):
        return None
    return block_of(ring, shards, ring.schedule.own, k, v)


def _forward_alone(ring: Ring, shards: LocalShards) -> tuple[Tensor, Tensor] | None:
    """Return the result straight from a vendor's operator if one call of it does all the work, and otherwise None."""
    if not isinstance(ring.backend, Tiled) or not (block := _only_block(ring, shards)):
        return None
    found = ring.backend.forward_alone(block)
    # Autograd forbids writing to a view that a custom function returns.
    return found and (found[0].transpose(1, 2).contiguous().detach(), found[1])


def _backward_alone(ring: Ring, shards: LocalShards, grad: Tensor, out: Tensor, lse: Tensor) -> list[Tensor] | None:
    if not isinstance(ring.backend, Tiled) or not (block := _only_block(ring, shards)):
        return None
    with _hidden_from_model(out.device):
        found = ring.backend.backward_alone(block, grad.transpose(1, 2), out.transpose(1, 2), lse)
    return found and [x.transpose(1, 2) for x in found]


@contextmanager
def _hidden_from_model(device: torch.device) -> Iterator[None]:
    """Turn off autocast and selective checkpointing, which are meant for the model's operators and not a kernel's."""
    with torch.autocast(device.type, enabled=False) if autocasts(device) else nullcontext(), hidden_from_checkpoints():
        yield


def _sink_scores(sink: Tensor, ring: Ring, dtype: torch.dtype) -> Tensor:
    scores = sink.to(dtype)[:, None]
    return scores if ring.scores.shift is None else scores - ring.scores.shift


def _upstream(out: Tensor, lse: Tensor, grad: Tensor, lse_grad: Tensor | None) -> Upstream:
    delta = (grad.to(lse.dtype) * out).sum(3).transpose(1, 2).contiguous()
    delta = delta if lse_grad is None else delta - lse_grad
    return Upstream(grad.transpose(1, 2), out.transpose(1, 2), lse.masked_fill(lse.isneginf(), 0), lse_grad, delta)


def _backward(
    backend: Backend,
    block: Block,
    upstream: Upstream,
    dq: Tensor,
    totals: tuple[Tensor, Tensor] | None,
    dim: int,
    dbias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Add a block's gradients to dq, dbias and `totals`, which are dk and dv. Without `totals`, make new ones."""
    batch, heads, keys, width = block.k.shape
    dk, dv = totals or (dq.new_zeros(batch, keys, heads, size) for size in (dim, block.v.shape[3]))
    joined = dk if width == dim else dq.new_zeros(batch, keys, heads, width)
    part = None if dbias is None else dbias.new_zeros(*dbias.shape[:3], keys)
    backend.backward(block, upstream, Gradients(dq.transpose(1, 2), joined.transpose(1, 2), dv.transpose(1, 2), part))
    if width != dim:
        dk += joined[..., :dim]
        dv += joined[..., dim:]
    if dbias is not None and part is not None:
        add_at(dbias, 3, block.mask.keys, part)
    return dk, dv


def _rotate_kv(ring: Ring, shards: LocalShards) -> Iterator[tuple[Sequence[KVChunk], list[Block]]]:
    """Yield the rank's own block and then the blocks of each step, while the next step's keys are on their way.

    The caller empties each list, so that no keys stay in memory for longer than their step.
    """
    q, k, v = shards[:3]
    # Ranks of one ring have the same batch and heads.
    if 0 in (q.shape[0], q.shape[2]):
        return
    own = ring.schedule.own
    step: Sequence[KVChunk] = ()
    blocks = [block_of(ring, shards, own, k, v)] if own.bounds.any() else []
    for following in ring.schedule.steps:
        arriving = [(kv_chunk.source, kv_chunk.received) for kv_chunk in following if kv_chunk.received]
        buffers = [[x.new_empty(len(x), length(mask.keys), *x.shape[2:]) for x in (k, v)] for _, mask in arriving]
        wait = post(
            [(ring.ranks[kv_chunk.target], taken(x, 1, kv_chunk.sent)) for kv_chunk in following for x in (k, v)],
            [(ring.ranks[source], x) for (source, _), pair in zip(arriving, buffers, strict=True) for x in pair],
            ("ring attention: keys and values",),
            Group.of(ring.ranks, k.device),
        )
        yield step, blocks
        wait()
        step = following
        blocks = [block_of(ring, shards, mask, *pair) for (_, mask), pair in zip(arriving, buffers, strict=True)]
    yield step, blocks


def _return_gradients(
    found: Sequence[Sequence[Tensor]], totals: Sequence[Tensor], step: Sequence[KVChunk], ring: Ring
) -> Callable[[], None]:
    """Start sending dk and dv to the keys' owners. The returned function adds those that arrive to `totals`."""
    owners = [ring.ranks[kv_chunk.source] for kv_chunk in step if kv_chunk.received]
    expected = [(kv_chunk, total) for kv_chunk in step if kv_chunk.sent for total in totals]
    buffers = [total.new_empty(len(total), length(kv_chunk.sent), *total.shape[2:]) for kv_chunk, total in expected]
    wait = post(
        [(owner, x) for owner, pair in zip(owners, found, strict=True) for x in pair],
        [(ring.ranks[kv_chunk.target], x) for (kv_chunk, _), x in zip(expected, buffers, strict=True)],
        ("ring attention: gradients of keys and values",),
        Group.of(ring.ranks, totals[0].device),
    )

    def finish() -> None:
        wait()
        for (kv_chunk, total), part in zip(expected, buffers, strict=True):
            add_at(total, 1, kv_chunk.sent, part)

    return finish
