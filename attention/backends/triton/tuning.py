"""The choice of a launch's tiling: the first that fits the GPU, or on request the fastest.

Triton's own autotuner cannot make it, because a kernel's table of visits depends on the tiling.

There are default tilings for sm_80, sm_90, sm_100 and gfx942. Other GPUs step down from those until the kernel fits
their shared memory. A choice by timing lasts until the process ends. Deterministic mode and CUDA graph capture turn
timing off.
"""

import os
from collections.abc import Hashable
from contextlib import suppress
from functools import partial

import torch
import triton
from triton.errors import TritonError
from triton.runtime.errors import OutOfResources

from meshwright.attention.backends.triton.launch import KernelLaunch
from meshwright.attention.backends.triton.tilings import TileConfig, architecture, tuning_candidates
from meshwright.base.errors import UnsupportedError

_WORTH_TUNING = 2**24
"""A launch is tuned from this many pairs of a query and a key, in all heads. With fewer, overhead dominates."""

_fastest: dict[Hashable, TileConfig] = {}


def run(launches: list[KernelLaunch]) -> None:
    for launch in launches:
        device = launch.block.q.device
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            _start(launch, architecture(device))


def _start(launch: KernelLaunch, target: str) -> None:
    candidates = launch.tilings(target)
    if _may_tune(launch):
        if (key := _tuning_key(launch)) not in _fastest:
            tried = dict.fromkeys([*tuning_candidates(candidates[0]), *candidates])
            _fastest[key] = min(tried, key=partial(_milliseconds, _on_scratch(launch), target))
        candidates = _fastest[key], *candidates
    for tiling in candidates:
        # Triton raises this before it starts anything, and keeps the compiled kernel.
        with suppress(OutOfResources):
            launch.start(target, tiling)
            return
    raise UnsupportedError(f'No tiling of the kernel {launch.kernel} fits this {target} GPU. Use backend="portable".')


def _may_tune(launch: KernelLaunch) -> bool:
    """A tiling changes the rounding, so a choice by timing may change a result's last bits from run to run."""
    if os.environ.get("MESHWRIGHT_AUTOTUNE") != "1" or torch.are_deterministic_algorithms_enabled():
        return False
    q, k = launch.block[:2]
    large = q.shape[:3].numel() * k.shape[2] >= _WORTH_TUNING
    return large and not (q.is_cuda and torch.cuda.is_current_stream_capturing())


def _tuning_key(launch: KernelLaunch) -> Hashable:
    """Launches share a choice if they have the same options, and sizes within a power of two."""
    q, k, v, mask, _ = launch.block
    if _tuning_key not in mask.memo:
        mask.memo[_tuning_key] = int((mask.bounds[..., 1] - mask.bounds[..., 0]).mean()).bit_length()
    sizes = tuple(size.bit_length() for size in (q.shape[:2].numel(), k.shape[1], q.shape[2], k.shape[2]))
    options = tuple(x is None for x in launch.operands)
    return launch.kernel, q.device, q.dtype, q.shape[3], v.shape[3], options, sizes, mask.memo[_tuning_key]


def _on_scratch(launch: KernelLaunch) -> KernelLaunch:
    """The kernels add to their results, so trials must not touch the real ones."""
    return launch._replace(results=tuple(x.clone() for x in launch.results))


def _milliseconds(launch: KernelLaunch, target: str, tiling: TileConfig) -> float:
    try:
        return triton.testing.do_bench(partial(launch.start, target, tiling), warmup=5, rep=25, return_mode="median")
    except (TritonError, RuntimeError):
        # A candidate may not fit, or not compile. If no tiling runs, the real launch says why.
        return float("inf")
