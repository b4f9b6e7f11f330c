"""torch's flash and cuDNN attention, as operators for full and causal tiles.

Flash aligns its causal mask bottom-right and cuDNN top-left. Causal tiles are square, so the two agree. Both assume a
contiguous lse without checking, and without dropout neither reads its random state.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from meshwright.attention.backends.backend import Request, refuse_options
from meshwright.attention.backends.block import Block
from meshwright.attention.backends.tile_tensors import keys_of, rows_of
from meshwright.attention.backends.tiled import MULTIPLE, UNSUPPORTED, FusedOperator, Tiled, dense
from meshwright.attention.masks.tiles import Tile
from meshwright.base import torch_compat

DEVICE = "cuda"


class Flash(FusedOperator):
    name = "flash"

    def takes(self, block: Block, tile: Tile, width: int, *, backward: bool) -> bool:
        with torch.set_grad_enabled(backward):
            return cuda.can_use_flash_attention(_parameters(block, tile, width))

    def forward(self, inputs: Sequence[Tensor], causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch_compat.flash_attention(*map(_aligned, inputs), 0.0, causal, scale=scale)
        # The lse is +inf in a row whose scores are all -inf.
        return out, lse.masked_fill(lse.isposinf(), -torch.inf)

    def backward(self, inputs: Sequence[Tensor], lse: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
        state = lse.new_empty(2, dtype=torch.uint64), lse.new_empty((), dtype=torch.uint64)
        return torch_compat.flash_attention_backward(
            *map(_aligned, inputs), _copied(lse), *_sizes(inputs), causal, *state, scale=scale
        )


class Cudnn(FusedOperator):
    """torch caches its plans by the strides of q, k and v alone, so all five tensors always get the same order."""

    name = "cuDNN"

    def takes(self, block: Block, tile: Tile, width: int, *, backward: bool) -> bool:
        with torch.set_grad_enabled(backward):
            return cuda.can_use_cudnn_attention(_parameters(block, tile, width))

    def forward(self, inputs: Sequence[Tensor], causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch_compat.cudnn_attention(*map(dense, inputs), None, True, 0.0, causal, scale=scale)
        # The lse has a fourth dim of size 1.
        return out, lse.reshape(out.shape[:3])

    def backward(self, inputs: Sequence[Tensor], lse: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
        seed = lse.new_empty((), dtype=torch.int64)
        return torch_compat.cudnn_attention_backward(
            *map(dense, inputs), _copied(lse).unsqueeze(3), seed, seed, None, *_sizes(inputs), causal, scale=scale
        )


FLASH, CUDNN = Flash(), Cudnn()


class FusedOnCuda(Tiled):
    """The back end "fused" on a GPU."""

    def __init__(self) -> None:
        super().__init__(FLASH, CUDNN)

    def refusal(self, request: Request) -> str | None:
        if request.device.type != DEVICE or torch.version.hip:
            where = "ROCm" if request.device.type == DEVICE else request.device.type
            return f"it runs on the CPU and on NVIDIA's GPUs, not on {where}"
        if request.dtype not in (torch.float16, torch.bfloat16):
            return f"on a GPU it takes float16 and bfloat16, not {request.dtype}"
        if max(request.dim, request.value_dim) > 256:
            return f"on a GPU it takes head dims up to 256, not {request.dim} and {request.value_dim}"
        return refuse_options(request, UNSUPPORTED)

    def preferred(self, request: Request) -> bool:
        """`Fastest` decides for "auto" which blocks these operators get."""
        return False


def in_torchs_order(device: torch.device, dtype: torch.dtype) -> list[FusedOperator]:
    """Return the operators that `sdpa_kernel` leaves on, starting with the one that torch would take on this GPU."""
    switches = [(FLASH, cuda.flash_sdp_enabled()), (CUDNN, cuda.cudnn_sdp_enabled())]
    found: list[FusedOperator] = [operator for operator, enabled in switches if enabled]
    if len(found) == 2:
        with torch_compat.without_dispatch_modes():
            x = torch.empty(1, 1, 128, 64, dtype=dtype, device=device)
            # torch raises if it has no kernel to choose.
            usable = cuda.can_use_flash_attention(cuda.SDPAParams(x, x, x, None, 0.0, False, False))
            if usable and torch_compat.attention_choice(x, x, x) == SDPBackend.CUDNN_ATTENTION.value:
                found.reverse()
    return found


def _parameters(block: Block, tile: Tile, width: int) -> Any:
    """Describe a tile for torch's checks, which know the GPU's limits and what `sdpa_kernel` has turned off.

    On some GPUs backward has tighter limits, which torch applies only to inputs that need a gradient.
    """
    row = block.q.new_empty(width)
    q, k = (
        row.expand(*x.shape[:3], width).detach().requires_grad_(torch.is_grad_enabled())
        for x in (rows_of(block.q, tile), keys_of(block.k, tile))
    )
    return cuda.SDPAParams(q, k, k, None, 0.0, tile.kind == "causal", q.shape[1] != k.shape[1])


def _sizes(inputs: Sequence[Tensor]) -> tuple[None, None, int, int, float]:
    """Return the arguments that tell either backward operator that the batch is not packed and has no dropout."""
    return None, None, inputs[1].shape[2], inputs[2].shape[2], 0.0


def _copied(lse: Tensor) -> Tensor:
    return lse.clone(memory_format=torch.contiguous_format)


def _aligned(x: Tensor) -> Tensor:
    return dense(x) if any(step % MULTIPLE for step in (x.storage_offset(), *x.stride()[:3])) else x
