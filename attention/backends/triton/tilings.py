"""Tile sizes by architecture, kernel and head dim. They were chosen from the compiler's reports, not from timings."""

from functools import cache
from typing import Literal, NamedTuple

import torch

KernelName = Literal["attend", "query_gradient", "key_gradients", "bias_gradient"]


class TileConfig(NamedTuple):
    height: int
    """It is the number of queries in a tile."""
    width: int
    """It is the number of keys in a tile."""
    warps: int
    stages: int
    """It is the depth of the pipeline of loads."""


_ByHeadDim = tuple[tuple[int, int, int, int], ...]

_HALF: dict[str, dict[KernelName, _ByHeadDim]] = {
    "sm_80": {
        "attend": ((128, 64, 4, 3), (128, 64, 8, 3), (64, 32, 4, 2)),
        "query_gradient": ((128, 32, 4, 3), (128, 32, 8, 3), (64, 32, 8, 2)),
        "key_gradients": ((32, 128, 8, 3), (32, 128, 8, 3), (32, 32, 8, 2)),
    },
    "sm_90": {
        "attend": ((128, 128, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3)),
        "query_gradient": ((128, 64, 8, 3), (128, 64, 8, 3), (64, 32, 4, 2)),
        "key_gradients": ((64, 128, 8, 2), (32, 128, 8, 3), (32, 64, 8, 2)),
    },
    "sm_100": {
        "attend": ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 2)),
        "query_gradient": ((128, 64, 8, 3), (128, 64, 8, 2), (64, 32, 8, 2)),
        "key_gradients": ((64, 128, 8, 3), (32, 128, 8, 3), (32, 32, 8, 2)),
    },
    "gfx942": {
        "attend": ((128, 64, 4, 2), (128, 32, 4, 2), (64, 32, 4, 1)),
        "query_gradient": ((128, 32, 4, 2), (64, 32, 4, 2), (64, 16, 4, 1)),
        "key_gradients": ((32, 128, 4, 2), (32, 64, 4, 1), (16, 64, 4, 1)),
    },
}
"""These are the tilings for 16-bit inputs, with head dims up to 64, 128 and 256."""

_SMALL: _ByHeadDim = ((32, 32, 4, 2), (32, 32, 4, 1), (16, 16, 4, 1))
"""These are for float32, whose products take three passes on NVIDIA's tensor cores, and for a bias's gradient."""

_SMALLEST = TileConfig(16, 16, 4, 1)


@cache
def architecture(device: torch.device) -> str:
    """Return a GPU's architecture, such as sm_90 or gfx942. The interpreter gets sm_90's tilings."""
    if device.type != "cuda":
        return "sm_90"
    found = torch.cuda.get_device_properties(device)
    return found.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{found.major}{found.minor}"


@cache
def tilings(target: str, kernel: KernelName, dim: int, itemsize: int, extras: bool) -> tuple[TileConfig, ...]:
    """Return the default tiling, then ever smaller ones for a GPU with less shared memory.

    `extras` says that ALiBi, a bias or dropout need registers and shared memory too.
    """
    column = (dim > 64) + (dim > 128)
    if itemsize > 2 or kernel == "bias_gradient":
        first = TileConfig(*_SMALL[column])
    else:
        family = "gfx942" if target.startswith("gfx") else "sm_100" if target.startswith("sm_10") else "sm_80"
        first = TileConfig(*_HALF.get(target, _HALF[family])[kernel][column])
    if extras:
        walked = {"height": min(first.height, 32)} if kernel == "key_gradients" else {"width": min(first.width, 32)}
        first = first._replace(**walked, stages=min(first.stages, 2))
    shallow = first._replace(stages=min(first.stages, 2))
    halved = TileConfig(max(first.height // 2, 16), max(first.width // 2, 16), 4, shallow.stages)
    return tuple(dict.fromkeys([first, shallow, halved, _SMALLEST]))


def tuning_candidates(default: TileConfig) -> list[TileConfig]:
    """Return the tilings that autotuning tries: the default, and the default with one choice changed."""
    height, width, warps, stages = default
    found = [default, default._replace(warps=12 - warps), default._replace(height=height // 2, width=width // 2)]
    found += [default._replace(height=size) for size in (height // 2, height * 2)]
    found += [default._replace(width=size) for size in (width // 2, width * 2)]
    found += [default._replace(stages=count) for count in (stages - 1, stages + 1)]
    return [x for x in found if x.stages and min(x[:2]) >= 16 and max(x[:2]) <= 128]
