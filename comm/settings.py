"""The environment variables that say how ranks communicate."""

import math
import os
from datetime import timedelta

import torch

from meshwright.base.errors import CommunicationError

DEFAULT_TIMEOUT = 600.0

_LONGEST = 10**6
"""Seconds. Some of torch's waits count milliseconds in 32 bits."""


def collectives() -> str:
    """MESHWRIGHT_COLLECTIVES: "auto", "native" or "direct"."""
    if (given := os.environ.get("MESHWRIGHT_COLLECTIVES") or "auto") not in ("auto", "native", "direct"):
        raise CommunicationError(f"MESHWRIGHT_COLLECTIVES must be auto, native or direct, not {given!r}.")
    return given


def is_native(setting: str, device: torch.device) -> bool:
    """Whether regular steps are a back end's own collectives. gloo's are slower than its sends and receives."""
    return setting == "native" or (setting == "auto" and device.type not in ("cpu", "meta"))


def checks_all() -> bool:
    """MESHWRIGHT_CHECK: whether real processes compare every call."""
    if (given := os.environ.get("MESHWRIGHT_CHECK", "")) not in ("", "0", "1"):
        raise CommunicationError(f"MESHWRIGHT_CHECK must be 1 or 0, not {given!r}.")
    return given == "1"


def timeout_of(seconds: float | None) -> timedelta:
    """How long a rank waits for another: as given, or else as MESHWRIGHT_TIMEOUT says."""
    given = os.environ.get("MESHWRIGHT_TIMEOUT", DEFAULT_TIMEOUT) if seconds is None else seconds
    try:
        if 0 < float(given) < math.inf:
            return timedelta(seconds=min(float(given), _LONGEST))
    except (TypeError, ValueError, OverflowError):
        pass
    name = "MESHWRIGHT_TIMEOUT" if seconds is None else "timeout"
    raise CommunicationError(f"{name} must be a positive number of seconds, not {given!r}.")
