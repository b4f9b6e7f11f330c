"""Reads an argument's values on the host. Reading from a device makes the host wait, so it is done once per tensor."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from meshwright.base import torch_compat


class _CachedRead(NamedTuple):
    version: int
    values: np.ndarray
    copy: Tensor


_readings = WeakTensorKeyDictionary()


def host_values(name: str, argument: Tensor, whole: Tensor) -> np.ndarray:
    """Return the values of `whole`, which is the argument or its gathered copy. A model's layers share one read."""
    # An inference tensor does not count its writes.
    if whole.is_cpu or argument.is_inference():
        return whole.numpy(force=True)
    version, known = torch_compat.version(argument), _readings.get(argument)
    # A checkpoint's second pass must see the operators of its first, whichever of the two reads.
    with torch_compat.hidden_from_checkpoints():
        if known is None or known.version != version:
            known = _readings[argument] = _CachedRead(version, whole.numpy(force=True), whole.detach().clone())
        else:
            torch_compat.assert_on_device(
                torch.eq(whole, known.copy).all(),
                f"{name} has changed by a write that torch does not count, as through .data or by a collective. "
                "Pass a new tensor, or one on the CPU.",
            )
    return known.values
