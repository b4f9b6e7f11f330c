"""The back ends by name, and the choice for a call."""

from collections.abc import Iterable

import torch

from meshwright.attention.backends import ascend
from meshwright.attention.backends.backend import Backend, Request
from meshwright.attention.backends.by_device import ByDevice
from meshwright.attention.backends.cpu import FusedOnCpu
from meshwright.attention.backends.cuda import FusedOnCuda
from meshwright.attention.backends.fastest import Fastest
from meshwright.attention.backends.portable import Portable
from meshwright.attention.backends.triton.backend import Triton
from meshwright.base.errors import LayoutError, UnsupportedError
from meshwright.base.injection import injectable

_backends: dict[str, Backend] = {
    "portable": Portable(),
    "fused": ByDevice(FusedOnCpu(), FusedOnCuda()),
    "triton": Triton(),
    "ascend": ascend.Ascend(),
}
"""The built-in back ends are listed slowest first, and registered ones follow."""

_BUILT_IN = frozenset(_backends)


def register_backend(name: str, backend: Backend) -> None:
    """Make a kernel of your own available as `backend=name`. "auto" asks it before all that were registered earlier.

    Args:
        name: A name that no back end has yet.
        backend: An instance of a subclass of `Backend`, whose docstring shows a complete kernel.

    Example:
        >>> class Draft(mw.attention.Backend):
        ...     forward = backward = None
        ...     def refusal(self, request):
        ...         return "it is not written yet"
        >>> mw.attention.register_backend("draft", Draft())
        >>> mw.ring_attention(*torch.ones(3, 1, 4, 2, 8), backend="draft")
        Traceback (most recent call last):
        meshwright.UnsupportedError: The back end "draft" cannot serve this call: it is not written yet. ...
    """
    if not isinstance(name, str) or name == "auto" or name in _backends:
        raise LayoutError(f"A back end needs a new name, not {name!r}. These are taken: auto, {', '.join(_backends)}.")
    if not isinstance(backend, Backend):
        raise LayoutError(f"register_backend takes an instance of a subclass of Backend, not {backend!r}.")
    _backends[name] = backend


@injectable
def backend_for(name: str, request: Request) -> Backend:
    if name == "auto":
        return _automatic(request)
    if not isinstance(name, str) or name not in _backends:
        raise LayoutError(f"backend must be one of auto, {', '.join(_backends)}, not {name!r}.")
    if reason := _backends[name].refusal(request):
        raise UnsupportedError(f'The back end "{name}" cannot serve this call: {reason}. Use backend="auto".')
    return _backends[name]


def takes_device_masks(name: str, device: torch.device) -> bool:
    """Return whether every kernel that this name may stand for can apply masks that the host has not read."""
    if name == "auto":
        # An NPU would lose its fused operator, which costs more than a wait.
        return _backends.keys() <= _BUILT_IN and device.type != ascend.DEVICE
    return name in ("triton", "portable")


def _automatic(request: Request) -> Backend:
    def first(backends: Iterable[Backend]) -> Backend | None:
        return next((b for b in backends if b.preferred(request) and not b.refusal(request)), None)

    if (own := first(backend for name, backend in reversed(_backends.items()) if name not in _BUILT_IN)) is not None:
        return own
    if not FusedOnCuda().refusal(request):
        return Fastest(request)
    return first(backend for name, backend in reversed(_backends.items()) if name in _BUILT_IN) or Portable()
