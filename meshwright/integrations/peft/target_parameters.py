"""Lets LoRA adapt a parameter that a unit has gathered, as `target_parameters` does for fused experts.

peft would register a parametrization for each call. That takes the gathered tensor for a buffer, and leaves it one.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.base import torch_compat
from meshwright.integrations.peft import compat, layers
from meshwright.parallel.forward_wrapper import Args, Kwargs, Method, wrap_method, wrappers_of


def adapt_gathered_parameters(modules: Iterable[nn.Module]) -> None:
    for layer in filter(layers.is_parameter_wrapper, modules):
        if not any(isinstance(x, partial) for x in wrappers_of(layer, compat.ADD_TO_PARAMETER)):
            wrap_method(layer, compat.ADD_TO_PARAMETER, partial(_with_adapters_added, layer))


@contextmanager
def _with_adapters_added(layer: Any, _: Method, args: Args, kwargs: Kwargs) -> Iterator[None]:
    [adapters], base, own = [*args, *kwargs.values()], layer.get_base_layer(), layer.get_param()
    weight = own
    for adapter in adapters:
        if adapter in layer.lora_A:
            weight = _added(layer, adapter, weight)
    torch_compat.set_tensor(base, layer.parameter_name, weight)
    try:
        yield
    finally:
        torch_compat.set_tensor(base, layer.parameter_name, own)


def _added(layer: Any, adapter: str, weight: Tensor) -> Tensor:
    if layer.num_experts == 1:
        return weight + layer.get_delta_weight(adapter)
    first, second, scaling = layer.get_delta_factors(adapter)
    with torch.autocast(weight.device.type, enabled=False):  # The sum must keep the weight's dtype.
        return torch.baddbmm(weight, first, second, alpha=scaling)
