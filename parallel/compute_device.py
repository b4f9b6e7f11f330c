"""Tells where a model computes with a parameter, which may be stored on the host."""

import torch
from torch import Tensor

from meshwright.tensor.dist_tensor import local_of

COMPUTE_DEVICE = "_meshwright_compute_device"
"""Under `offload="parameters"`, a shard has in this attribute the device that it is gathered on."""


def compute_device(x: Tensor) -> torch.device:
    """Return the device on which a model computes with a tensor. It is the tensor's own, unless that is offloaded."""
    device = local_of(x).device
    return vars(x).get(COMPUTE_DEVICE, device) if device.type == "cpu" else device


def is_offloaded(x: Tensor) -> bool:
    """Return whether a shard lies on the host, and is used on an accelerator."""
    return COMPUTE_DEVICE in vars(x) and local_of(x).is_cpu and vars(x)[COMPUTE_DEVICE].type not in ("cpu", "meta")
