"""The process-wide state that each rank must have to itself."""

import random
from collections.abc import Callable
from typing import Any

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
    """A snapshot of the random generators, the default dtype and the attention backend flags."""

    def __init__(self, *, with_gpus: bool = True) -> None:
        self._values = [read() for read, _ in _STATE]
        self._gpus = torch.cuda.get_rng_state_all() if with_gpus and torch.cuda.is_initialized() else []

    def restore(self) -> None:
        for (_, write), value in zip(_STATE, self._values, strict=True):
            write(value)
        torch.cuda.set_rng_state_all(self._gpus)
        # Autocast's cache of cast weights is shared too. It can be rebuilt, so it is dropped, not carried.
        torch.clear_autocast_cache()
