"""Compares a kernel with the portable one on a small block, to learn whether it works on the user's machine.

backend="auto" makes the trial once for each device, dtype and head dims. It costs Triton up to three compilations. It
is causal, and does not cover other options or a back end that the user has named.
"""

import warnings

import torch
from torch import Tensor

from meshwright.attention.backends.backend import Backend
from meshwright.attention.backends.block import Block, Gradients, Scores, Upstream, block_mask
from meshwright.attention.backends.portable import Portable
from meshwright.attention.masks.mask import Mask
from meshwright.base.torch_compat import without_dispatch_modes
from meshwright.placement.region import span_of


def passes(
    name: str, backend: Backend, device: torch.device, dtype: torch.dtype, dim: int, value_dim: int, *, tokens: int
) -> bool:
    """Return whether the kernel is right in causal attention with grouped heads. If it is not, a warning says why."""
    try:
        with without_dispatch_modes():
            fault = _disagreement(backend, device, dtype, dim, value_dim, tokens)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        fault = f"it raised {error!r}"
    if fault:
        warnings.warn(
            f"The {name} kernel failed its trial on {device} in {dtype} with head dims {dim} and {value_dim}: {fault}. "
            'backend="auto" takes a slower kernel for such calls.',
            stacklevel=2,
        )
    return not fault


def _disagreement(
    backend: Backend, device: torch.device, dtype: torch.dtype, dim: int, value_dim: int, tokens: int
) -> str | None:
    """Return what the kernel gets wrong, or None. This leaves torch's random state alone."""
    generator, span = torch.Generator().manual_seed(0), span_of([range(tokens)])
    q, k, v, grad = (
        torch.randn(1, tokens, heads, size, generator=generator, device="cpu").to(device, dtype).transpose(1, 2)
        for heads, size in [(2, dim), (1, dim), (1, value_dim), (2, value_dim)]
    )
    mask = block_mask(Mask(tokens, tokens, right=0), span_of([range(1)]), span, span)
    block = Block(q, k, v, mask, Scores(dim**-0.5))
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        found, expected = _results(backend, block, grad), _results(Portable(), block, grad)
    # Rounding to bfloat16 explains about a tenth of this, and a wrong tile far more.
    wrong = [name for name, x in expected.items() if not (found[name] - x).norm() <= 0.03 * x.norm()]
    return f"its {' and '.join(wrong)} differ from the portable kernel's" if wrong else None


def _results(backend: Backend, block: Block, grad: Tensor) -> dict[str, Tensor]:
    out, dq, dk, dv = (torch.zeros_like(x, dtype=torch.float32) for x in (grad, *block[:3]))
    lse = out.new_full(out.shape[:3], -torch.inf)
    backend.forward(block, out, lse)
    upstream = Upstream(grad, out.to(grad.dtype), lse, None, (grad * out).sum(3).contiguous())
    backend.backward(block, upstream, Gradients(dq, dk, dv, None))
    return {"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}
