"""Gets and sets one rank's random state: torch's on the CPU and on the model's accelerator, Python's and numpy's."""

import random
from typing import Any

import numpy as np
import torch
from torch import nn

from meshwright.parallel.compute_device import compute_device


def random_state(model: nn.Module) -> dict[str, Any]:
    version, words, gauss = random.getstate()
    state = {"cpu": torch.get_rng_state(), "python": (version, np.array(words, np.uint32), gauss)}
    state["numpy"] = np.random.get_state(legacy=False)
    return state | {kind: torch.get_device_module(kind).get_rng_state(at) for kind, at in _accelerators(model).items()}


def set_random_state(model: nn.Module, state: dict[str, Any]) -> None:
    """Set the generators that `state` has. The state of a device that the model does not use is skipped."""
    if "cpu" in state:
        torch.set_rng_state(state["cpu"])
    if "python" in state:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
    if "numpy" in state:
        np.random.set_state(state["numpy"])
    for kind, device in _accelerators(model).items():
        if kind in state:
            torch.get_device_module(kind).set_rng_state(state[kind], device)


def _accelerators(model: nn.Module) -> dict[str, torch.device]:
    return {
        device.type: device for device in map(compute_device, model.parameters()) if device.type not in ("cpu", "meta")
    }
