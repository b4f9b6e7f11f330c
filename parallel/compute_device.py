"""Tells where a model computes with a parameter, which may be stored on the host."""

import torch
from torch import Tensor

from meshwright.base.injection import injectable
from meshwright.tensor.dist_tensor import local_of

COMPUTE_DEVICE = "_meshwright_compute_device"
"""Under `offload="parameters"`, a shard has in this attribute the device that it is gathered on."""


@injectable
def is_accelerator(device: torch.device) -> bool:
    """Return whether a device has memory apart from the host's. In a dry run, the CPU may stand for such a one."""
    return device.type not in ("cpu", "meta")


def compute_device(x: Tensor) -> torch.device:
    """Return the device on which a model computes with a tensor. It is the tensor's own, unless that is offloaded."""
    device = local_of(x).device
    return vars(x).get(COMPUTE_DEVICE, device) if device.type == "cpu" else device


def is_offloaded(x: Tensor) -> bool:
    """Return whether a shard lies on the host, and is used on an accelerator."""
    return COMPUTE_DEVICE in vars(x) and local_of(x).is_cpu and is_accelerator(vars(x)[COMPUTE_DEVICE])
