"""Block kernels: attention of some queries to some keys, with the log-sum-exp that lets blocks be merged.

Tensors are (batch, heads, seq, dim), none of them empty, with KV heads not repeated. A causal block is aligned
top-left. Backward takes the `out` and `lse` of the whole row, not of the block.
"""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from meshwright.tensor import torch_private


class BlockKernel(Protocol):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]: ...


def kernel_for(q: Tensor, v: Tensor) -> BlockKernel:
    return FusedKernel() if q.device.type == "cpu" and q.shape[-1] == v.shape[-1] else PortableKernel()


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class FusedKernel:
    """torch's vectorised flash attention for the CPU."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        out, lse = torch_private.cpu_attention(*map(_unit_stride, (q, k, v)), 0.0, causal, scale=scale)
        # It reports lse 0 for a row whose scores are all -inf, or in a short block NaN, which would then be lost.
        return (out, lse) if lse.all() else PortableKernel().forward(q, k, v, causal=causal, scale=scale)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        tensors = map(_unit_stride, (grad, q, k, v, out))
        return torch_private.cpu_attention_backward(*tensors, lse, 0.0, causal, scale=scale)


def _unit_stride(x: Tensor) -> Tensor:
    # The fused kernel is silently wrong on any other last stride.
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


class PortableKernel:
    """Plain torch for any device. It takes a few queries at a time, so its memory is linear in the length."""

    ROWS = 256

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        q, k, v = (_grouped(x, k.shape[1]) for x in (q, k, v))
        out, lse = q.new_empty((*q.shape[:-1], v.shape[-1])), q.new_empty(q.shape[:-1])
        for rows, keys, scores in self._tiles(q, k, causal, scale):
            lse[..., rows] = scores.logsumexp(-1)
            weights = scores.softmax(-1).masked_fill_(lse[..., rows, None].isneginf(), 0)
            out[..., rows, :] = weights @ v[..., keys, :]
        return out.flatten(1, 2), lse.flatten(1, 2)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad, q, k, v, out, lse = (_grouped(x, k.shape[1]) for x in (grad, q, k, v, out, lse.unsqueeze(-1)))
        dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        expected = (grad * out).sum(-1, keepdim=True)
        for rows, keys, scores in self._tiles(q, k, causal, scale):
            weights = (scores - lse[..., rows, :]).exp_()
            dscores = weights * (grad[..., rows, :] @ v[..., keys, :].mT - expected[..., rows, :]) * scale
            dq[..., rows, :] = dscores @ k[..., keys, :]
            dk[..., keys, :] += (dscores.mT @ q[..., rows, :]).sum(2, keepdim=True)
            dv[..., keys, :] += (weights.mT @ grad[..., rows, :]).sum(2, keepdim=True)
        return dq.flatten(1, 2), dk.flatten(1, 2), dv.flatten(1, 2)

    def _tiles(self, q: Tensor, k: Tensor, causal: bool, scale: float) -> Iterator[tuple[slice, slice, Tensor]]:
        for start in range(0, q.shape[-2], self.ROWS):
            rows, keys = slice(start, start + self.ROWS), slice(start + self.ROWS if causal else None)
            scores = q[..., rows, :] @ k[..., keys, :].mT * scale
            if causal:
                future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu_(start + 1)
                scores.masked_fill_(future, -torch.inf)
            yield rows, keys, scores


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """(batch, KV heads, heads per KV head, seq, dim), in the accumulation dtype."""
    return x.to(accumulation_dtype(x.dtype)).unflatten(1, (kv_heads, -1))
