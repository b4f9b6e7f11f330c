"""Copies between pinned host memory and an accelerator on a stream of their own, beside the computation.

Device memory is always allocated on the caller's stream, and is held until that stream has waited for the copy. So the
caching allocator may reuse it at once afterwards. With `record_stream`, it would be reused only when the device has
caught up with the host, and the peak would depend on how far ahead the host runs. Host memory needs no such care, since
torch's host allocator does not reuse a pinned block before the copies that use it have run.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from meshwright.base import torch_compat
from meshwright.base.injection import injectable


class AsyncCopy:
    """A copy of tensors from pinned memory to one accelerator, or back into new pinned memory. It starts at once."""

    def __init__(self, sources: Sequence[Tensor], device: torch.device) -> None:
        self._held: tuple[Sequence[Tensor], list[Tensor]] | None = None
        to_host = device.type == "cpu"
        accelerator = sources[0].device if to_host else device
        self._module, self._device = torch.get_device_module(accelerator), accelerator
        self._owner, stream = self._module.current_stream(accelerator), _copy_stream(accelerator, to_host)
        with torch_compat.without_dispatch_modes(), torch.no_grad():
            targets = [torch.empty_like(x, device=device, pin_memory=to_host) for x in sources]
            # Queued kernels may still write the sources, or use the memory that the targets have just been given.
            stream.wait_stream(self._owner)
            with self._module.stream(stream):
                for target, source in zip(targets, sources, strict=True):
                    target.copy_(source, non_blocking=True)
        self._done, self._held = stream.record_event(), (sources, targets)

    @property
    def targets(self) -> list[Tensor]:
        """The copies, until `wait`. A kernel may read them after `wait`, and the host after `synchronize`."""
        assert self._held
        return self._held[1]

    def wait(self) -> None:
        """Make the current stream wait for the copy, and let go of the tensors. The host goes on."""
        if self._held:
            self._owner.wait_event(self._done)
            if (current := self._module.current_stream(self._device)) != self._owner:
                current.wait_event(self._done)
            self._held = None

    def synchronize(self) -> None:
        """Make the host wait for the copy. It may then read the targets, and write to the sources."""
        self._done.synchronize()
        self._held = None

    def __del__(self) -> None:
        # A copy that nobody wants any more still uses its device memory.
        if self._held:
            self._owner.wait_event(self._done)


@injectable
def start_copy(sources: Sequence[Tensor], device: torch.device) -> AsyncCopy:
    return AsyncCopy(sources, device)


@cache
def _copy_stream(device: torch.device, to_host: bool) -> Any:
    """Each direction has a stream, since the link carries both at once."""
    return torch.get_device_module(device).Stream(device=device)
