"""Makes `model.device` say where a model with offloaded parameters computes, since inputs are put there."""

from functools import cache
from typing import Any

import torch
from torch import nn

from meshwright.parallel.compute_device import compute_device, is_offloaded


def report_compute_device(model: nn.Module) -> None:
    """Extend the property `device` that transformers and diffusers give their models. It reads the first parameter."""
    for base in {base for module in model.modules() for base in type(module).__mro__}:
        if isinstance(vars(base).get("device"), property) and base.__module__.startswith(
            ("transformers.", "diffusers.")
        ):
            _extend(base)


@cache
def _extend(base: Any) -> None:
    original = vars(base)["device"]

    def device(self: nn.Module) -> torch.device:
        first = next(self.parameters(), None)
        return compute_device(first) if first is not None and is_offloaded(first) else original.fget(self)

    base.device = original.getter(device)
