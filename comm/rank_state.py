"""Saves and restores the process-wide state that each rank must have to itself."""

import random
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch

_flags = torch.backends.cuda

# Grad mode, autocast and the default device are not here: torch keeps those per thread.
_STATE: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (torch.get_rng_state, torch.set_rng_state),
    (torch.get_default_dtype, torch.set_default_dtype),
    (random.getstate, random.setstate),
    (np.random.get_state, np.random.set_state),
    (_flags.flash_sdp_enabled, _flags.enable_flash_sdp),
    (_flags.math_sdp_enabled, _flags.enable_math_sdp),
    (_flags.mem_efficient_sdp_enabled, _flags.enable_mem_efficient_sdp),
    (_flags.cudnn_sdp_enabled, _flags.enable_cudnn_sdp),
)


class RankState:
    """Takes a snapshot of the random generators, the default dtype and the attention backend flags.

    `devices` says whose generators it holds beside the CPU's: those of all accelerators, of none, or of the current
    one. That last is restored to whichever is current then, as each rank of `launch` has another.
    """

    def __init__(self, devices: Literal["all", "current", "none"] = "all") -> None:
        self._values = [read() for read, _ in _STATE]
        self._generators: dict[int | None, torch.Tensor] = {}
        # Reading a generator starts CUDA. Until then a seed is only queued, and the first rank to start would take it.
        if devices != "none" and (module := _accelerator()):
            numbers = range(module.device_count()) if devices == "all" else [None]
            self._generators = {n: module.get_rng_state(module.current_device() if n is None else n) for n in numbers}

    def restore(self) -> None:
        for (_, write), value in zip(_STATE, self._values, strict=True):
            write(value)
        if self._generators and (module := _accelerator()):
            for number, state in self._generators.items():
                module.set_rng_state(state, module.current_device() if number is None else number)
        # Autocast's cache of cast weights is shared too. It can be rebuilt, so it is dropped, not carried.
        torch.clear_autocast_cache()


def _accelerator() -> Any:
    """Return the module of the accelerator that this process can use, such as `torch.cuda`, or None."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    module = torch.get_device_module(kind) if kind else None
    return module if hasattr(module, "current_device") else None
