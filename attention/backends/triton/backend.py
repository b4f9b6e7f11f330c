"""The Triton kernels as a back end.

An input whose last stride is not 1 is copied.
"""

import os
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from meshwright.attention.backends.backend import Backend, Request
from meshwright.attention.backends.block import Block, Gradients, Upstream
from meshwright.attention.backends.trial import passes
from meshwright.attention.backends.triton.tilings import architecture


class Triton(Backend):
    def refusal(self, request: Request) -> str | None:
        device, interpreted = request.device, _interpreted()
        if device.type != "cuda" and not (device.type == "cpu" and interpreted):
            return f"it runs on a GPU, or on the CPU with TRITON_INTERPRET=1, not on {device.type}"
        if not _installed():
            return "triton is not installed"
        if (target := architecture(device)).startswith("sm_") and int(target[3:]) < 80:
            return f"it needs sm_80 or later, not {target}"
        if request.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            return f"it takes float16, bfloat16 and float32, not {request.dtype}"
        if interpreted and request.dtype == torch.bfloat16:
            return "Triton's interpreter computes wrongly in bfloat16"
        if not 0 < request.value_dim <= 256 or request.dim > 256:
            return f"it takes head dims from 1 to 256, not {request.dim} and {request.value_dim}"
        return None

    def preferred(self, request: Request) -> bool:
        if request.device.type != "cuda" or _interpreted() or self.refusal(request):
            return False
        return passes_trial(request.device, request.dtype, request.dim, request.value_dim)

    def forward(self, block: Block, out: Tensor, lse: Tensor) -> None:
        from meshwright.attention.backends.triton import launch, tuning

        tuning.run(launch.forward_launches(block, out, lse))

    def backward(self, block: Block, upstream: Upstream, gradients: Gradients) -> None:
        from meshwright.attention.backends.triton import launch, tuning

        tuning.run(launch.backward_launches(block, upstream, gradients))


@cache
def passes_trial(device: torch.device, dtype: torch.dtype, dim: int, value_dim: int) -> bool:
    """Try the kernels once. They are built by the user's compiler, for a GPU on which they may never have run."""
    # With 272 tokens, every tiling has interior tiles, boundary tiles and a ragged last one.
    return passes("Triton", Triton(), device, dtype, dim, value_dim, tokens=272)


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@cache
def _installed() -> bool:
    return find_spec("triton") is not None
