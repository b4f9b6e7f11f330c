"""torch's flash and cuDNN attention, one call per full or causal tile. The portable kernel takes the other tiles.

Flash aligns its causal mask bottom-right and cuDNN top-left. Causal tiles are square, so the two agree.
"""

from typing import Literal

import torch
from torch import Tensor
from torch.backends import cuda

from meshwright.attention.backends.backend import Backend, Request, lacking
from meshwright.attention.backends.fused import add_parts, at_width, backward_operands
from meshwright.attention.backends.portable import backward_tiles, forward_tiles
from meshwright.attention.backends.terms import keys_of, rows_of
from meshwright.attention.block import Block, Gradients, Upstream
from meshwright.attention.tiles import Tile
from meshwright.base import torch_compat

_MULTIPLE = 8
"""Both kernels read 16 bytes at a time."""


class FusedOnCuda(Backend):
    def refusal(self, request: Request) -> str | None:
        if request.device.type != "cuda" or torch.version.hip:
            where = "ROCm" if request.device.type == "cuda" else request.device.type
            return f"it runs on the CPU and on NVIDIA's GPUs, not on {where}"
        if request.dtype not in (torch.float16, torch.bfloat16):
            return f"on a GPU it takes float16 and bfloat16, not {request.dtype}"
        if max(request.dim, request.value_dim) > 256:
            return f"on a GPU it takes head dims up to 256, not {request.dim} and {request.value_dim}"
        return lacking(request, {"softcap", "dropout_p", "alibi_slopes", "attn_mask"})

    def preferred(self, request: Request) -> bool:
        """Both kernels' backward sums with atomics, in an order that differs from run to run."""
        return False

    def forward(self, block: Block, out: Tensor, lse: Tensor) -> None:
        width = -(-max(block.q.shape[3], block.v.shape[3]) // _MULTIPLE) * _MULTIPLE
        q, k, v = (at_width(x, width) for x in block[:3])
        for tile in block.mask.tiles:
            inputs, causal = [rows_of(q, tile), keys_of(k, tile), keys_of(v, tile)], tile.kind == "causal"
            kernel, scale = _kernel_for(block, tile, inputs, backward=False), block.scores.scale
            if kernel is None:
                forward_tiles([tile], block, out, lse)
                continue
            if kernel == "flash":
                part, part_lse, *_ = torch_compat.flash_attention(*map(_aligned, inputs), 0.0, causal, scale=scale)
            else:
                part, part_lse, *_ = torch_compat.cudnn_attention(
                    *map(_dense, inputs), None, True, 0.0, causal, scale=scale
                )
            # cuDNN's lse has a fourth dim of size 1. Flash's is +inf in a row whose scores are all -inf.
            part_lse = part_lse.reshape(part.shape[:3])
            part_lse = part_lse.masked_fill(part_lse.isposinf(), -torch.inf)
            self.merge(rows_of(out, tile), rows_of(lse, tile), part[..., : out.shape[3]], part_lse)

    def backward(self, block: Block, upstream: Upstream, gradients: Gradients) -> None:
        grad, q, k, v, out = backward_operands(block, upstream, _MULTIPLE)
        for tile in block.mask.tiles:
            inputs = [rows_of(grad, tile), rows_of(q, tile), keys_of(k, tile), keys_of(v, tile), rows_of(out, tile)]
            kernel, scale = _kernel_for(block, tile, inputs[1:4], backward=True), block.scores.scale
            if kernel is None:
                backward_tiles([tile], block, upstream, gradients)
                continue
            # Both assume a contiguous lse without checking. With no dropout, neither reads its random state.
            lse = rows_of(upstream.lse, tile).clone(memory_format=torch.contiguous_format)
            rest = None, None, inputs[1].shape[2], inputs[2].shape[2], 0.0, tile.kind == "causal"
            if kernel == "flash":
                state = lse.new_empty(2, dtype=torch.uint64), lse.new_empty((), dtype=torch.uint64)
                parts = torch_compat.flash_attention_backward(*map(_aligned, inputs), lse, *rest, *state, scale=scale)
            else:
                seed = lse.new_empty((), dtype=torch.int64)
                parts = torch_compat.cudnn_attention_backward(
                    *map(_dense, inputs), lse.unsqueeze(3), seed, seed, None, *rest, scale=scale
                )
            add_parts(gradients, tile, parts)


def _kernel_for(block: Block, tile: Tile, inputs: list[Tensor], *, backward: bool) -> Literal["flash", "cudnn"] | None:
    """torch knows what each can do on this GPU, and which of them `sdpa_kernel` has turned off."""
    # Flash scales a row's maximum after it has masked with -inf.
    if tile.kind == "partial" or block.mask.holes is not None or block.scores.scale <= 0:
        return None
    # On some GPUs backward has tighter limits, which torch applies only to inputs that need a gradient.
    with torch.set_grad_enabled(backward):
        q, k, v = (x.detach().requires_grad_(backward) for x in inputs)
        call = cuda.SDPAParams(q, k, v, None, 0.0, tile.kind == "causal", q.shape[1] != k.shape[1])
        if cuda.can_use_flash_attention(call):
            return "flash"
        return "cudnn" if cuda.can_use_cudnn_attention(call) else None


def _aligned(x: Tensor) -> Tensor:
    return _dense(x) if any(step % _MULTIPLE for step in (x.storage_offset(), *x.stride()[:3])) else x


def _dense(x: Tensor) -> Tensor:
    """A copy in (batch, seq, heads, dim) order. cuDNN needs q, the result and its gradient to have the same strides."""
    return x.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)
