"""Reads the environment variables that say how ranks communicate."""

import math
import os
from datetime import timedelta

import torch

from meshwright.base.errors import CommunicationError

DEFAULT_TIMEOUT = 600.0

_LONGEST = 10**6
"""Timeouts are capped at this many seconds, since some of torch's waits count milliseconds in 32 bits."""


def collectives() -> str:
    """Return MESHWRIGHT_COLLECTIVES, which is "auto", "native" or "direct"."""
    if (given := os.environ.get("MESHWRIGHT_COLLECTIVES") or "auto") not in ("auto", "native", "direct"):
        raise CommunicationError(f"MESHWRIGHT_COLLECTIVES must be auto, native or direct, not {given!r}.")
    return given


def is_native(setting: str, device: torch.device) -> bool:
    """Return whether regular steps are a back end's own collectives. gloo's are slower than its sends and receives."""
    return setting == "native" or (setting == "auto" and device.type not in ("cpu", "meta"))


def checks_all() -> bool:
    """Return whether MESHWRIGHT_CHECK makes real processes compare every call."""
    if (given := os.environ.get("MESHWRIGHT_CHECK", "")) not in ("", "0", "1"):
        raise CommunicationError(f"MESHWRIGHT_CHECK must be 1 or 0, not {given!r}.")
    return given == "1"


def timeout_of(seconds: float | None) -> timedelta:
    """Return how long a rank waits for another: the given seconds, or else those of MESHWRIGHT_TIMEOUT."""
    given = os.environ.get("MESHWRIGHT_TIMEOUT", DEFAULT_TIMEOUT) if seconds is None else seconds
    try:
        if 0 < float(given) < math.inf:
            return timedelta(seconds=min(float(given), _LONGEST))
    except (TypeError, ValueError, OverflowError):
        pass
    name = "MESHWRIGHT_TIMEOUT" if seconds is None else "timeout"
    raise CommunicationError(f"{name} must be a positive number of seconds, not {given!r}.")
