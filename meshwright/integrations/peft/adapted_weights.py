"""Runs the LoRA layers that add an adapter to a weight, and not to an output, on the weights that a unit has gathered.

Those are the layers of `target_parameters`, as for fused experts, and of `nn.MultiheadAttention`. For each call, peft
would unregister the parameter and register it again, which works only for an `nn.Parameter`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.base import torch_compat
from meshwright.integrations.peft import compat, layers
from meshwright.parallel.forward_wrapper import Args, Kwargs, Method, wrap_method, wrappers_of


def adapt_gathered_parameters(modules: Iterable[nn.Module]) -> None:
    for layer in modules:
        if layers.is_parameter_wrapper(layer):
            _wrap_once(layer, compat.ADD_TO_PARAMETER, _with_adapters_added)
        elif layers.is_attention_layer(layer):
            _wrap_once(layer, "forward", _attend)


def _wrap_once(layer: nn.Module, method: str, function: Callable[..., Any]) -> None:
    """A copy of a wrapped module has its wrappers already."""
    if not any(isinstance(x, partial) and x.func is function for x in wrappers_of(layer, method)):
        wrap_method(layer, method, partial(function, layer))


def _with_adapters_added(layer: Any, _: Method, args: Args, kwargs: Kwargs) -> AbstractContextManager[None]:
    [adapters] = [*args, *kwargs.values()]
    return _adapted(layer, layer.parameter_name, adapters)


def _attend(layer: Any, forward: Method, args: Args, kwargs: Kwargs) -> Any:
    if layer.disable_adapters or layer.merged or "adapter_names" in kwargs:
        return forward(*args, **kwargs)
    adapters, dtype = layer.active_adapters, (args[0] if args else kwargs["query"]).dtype
    with _adapted(layer, "in_proj_weight", adapters), _adapted(layer.base_layer.out_proj, "weight", adapters):
        return tuple(None if x is None else x.to(dtype) for x in layer.base_layer(*args, **kwargs))


@contextmanager
def _adapted(layer: Any, name: str, adapters: Iterable[str]) -> Iterator[None]:
    """Make a layer's base hold the sum of one of its weights and the adapters."""
    weight = own = getattr(base := layer.get_base_layer(), name)
    for adapter in adapters:
        if adapter in layer.lora_A:
            weight = _added(layer, adapter, weight)
    torch_compat.set_tensor(base, name, weight)
    try:
        yield
    finally:
        torch_compat.set_tensor(base, name, own)


def _added(layer: Any, adapter: str, weight: Tensor) -> Tensor:
    if weight.ndim == 2:
        product = layer.lora_B[adapter].weight @ layer.lora_A[adapter].weight
        return weight + (product * layer.scaling[adapter]).to(weight.dtype)
    first, second, scaling = layer.get_delta_factors(adapter)
    with torch.autocast(weight.device.type, enabled=False):  # The sum must keep the weight's dtype.
        return torch.baddbmm(weight, first, second, alpha=scaling)
