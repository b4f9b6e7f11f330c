"""Finds the tensors that a `score_mod` or `mask_mod` reads from outside, and gives it others in their place."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from meshwright.base.errors import MeshwrightError, UnsupportedError
from meshwright.tensor.dist_tensor import DistTensor

Mod = Callable[..., Any]


def with_local_tensors(mod: Mod, score: torch.dtype | None, device: torch.device, local: Mod) -> Mod:
    """Return `mod` with `local(x)` in place of each captured tensor `x` that is a DistTensor or needs a gradient.

    `score` is the dtype of a `score_mod`'s first argument, and None for a `mask_mod`.
    """
    tracer = _Tracer(device)
    inputs: list[Any] = [tracer.create_proxy("placeholder", f"index{i}", (), {}) for i in range(5 if score else 4)]
    for x, dtype in zip(reversed(inputs), [torch.int32] * 4 + [score], strict=False):
        x.dtype = dtype
    captured = tracer.create_proxy("placeholder", "captured", (), {})
    tracer.captured = captured
    try:
        with _ProxiesFirst():
            tracer.graph.output(tracer.create_arg(mod(*inputs)))
    except MeshwrightError:
        raise
    except Exception as error:
        raise UnsupportedError(f"flex_attention on a mesh must trace {mod!r} with torch.fx, but: {error}") from error
    differs = [isinstance(x, DistTensor) or (x.requires_grad and torch.is_grad_enabled()) for x in tracer.tensors]
    if not any(differs):
        return mod
    if tracer.has_own_backward:
        raise UnsupportedError(
            f"{mod!r} calls an autograd Function or turns gradients off, so on a mesh it can capture only plain "
            "tensors that need no gradient."
        )
    code = tracer.graph.python_code("self")
    function = _function(code.src, tuple(code.globals.items()))
    tensors = tuple(local(x) if on else x for x, on in zip(tracer.tensors, differs, strict=True))
    # torch tells the two kinds by their numbers of arguments.
    if score:
        return lambda score, b, h, q, k: function(None, score, b, h, q, k, tensors)
    return lambda b, h, q, k: function(None, b, h, q, k, tensors)


@lru_cache(maxsize=256)
def _function(source: str, names: tuple[tuple[str, Any], ...]) -> Mod:
    """Equal traces share one function, or torch would compile again at every call."""
    scope = dict(names)
    exec(source, scope)
    return scope["forward"]


class _Proxy(fx.Proxy):
    @property
    def device(self) -> torch.device:
        return cast(_Tracer, self.tracer).device


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, device: torch.device) -> None:
        super().__init__(fx.Graph())
        self.device, self._trains = device, torch.is_grad_enabled()
        self.captured: Any = None
        """This argument of the graph stands for the tuple of `tensors`."""
        self.tensors: list[Tensor] = []
        self.has_own_backward = False
        """Whether some operator has run with gradients turned off, as in the forward of an autograd Function."""

    def proxy(self, node: fx.Node) -> fx.Proxy:
        self.has_own_backward |= self._trains and not torch.is_grad_enabled()
        return _Proxy(node, self)

    def create_arg(self, a: Any) -> Any:
        if not isinstance(a, Tensor):
            return super().create_arg(a)
        # Each use gets its own place, since torch's kernels have no gradient for a tensor that is indexed twice.
        self.tensors.append(a)
        return self.captured[len(self.tensors) - 1].node


class _ProxiesFirst(TorchFunctionMode):
    """A DistTensor would otherwise take a call such as `bias[h]` for itself, and know nothing of the proxy."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        proxies: list[fx.Proxy] = []
        fx.node.map_aggregate((args, kwargs), lambda x: proxies.append(x) if isinstance(x, fx.Proxy) else None)
        if proxies:
            return fx.Proxy.__torch_function__(func, types, tuple(args), kwargs)
        return func(*args, **kwargs or {})
