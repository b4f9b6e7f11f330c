"""Copies a small tensor from the host to a device, without making the host wait."""

import torch


def to_device(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """Return `tensor.to(device)` without waiting for a busy device. The caller may change `tensor` at once.

    An ordinary copy to a GPU, as in `torch.tensor(values, device=...)` or `x[cpu_indices]`, waits for all that the
    stream has queued. A copy from pinned memory is only queued itself. It records its stream with torch's caching host
    allocator, which then does not reuse the pinned block until the copy has run, so nobody needs to keep that block.
    """
    device = torch.device(device)
    if not tensor.is_cpu or device.type in ("cpu", "meta"):
        return tensor.to(device)
    # `pin_memory` would hand back a tensor that is pinned already, and refuses one that is expanded.
    return tensor.clone(memory_format=torch.contiguous_format).pin_memory().to(device, non_blocking=True)
