"""Puts trained rows into an embedding that is split over the vocabulary. peft's `index_copy` would gather it first."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meshwright.comm.host_copy import to_device
from meshwright.integrations.peft import layers
from meshwright.placement.layout import Layout
from meshwright.tensor.convert import distribute


def keep_vocabulary_split(modules: Iterable[nn.Module]) -> None:
    layer: Any
    for layer in filter(layers.is_token_layer, modules):
        if "tp" in layer.get_base_layer().weight.layout.split_axes:
            # A wrapper would not do, since `MethodCall` skips those of a method that is given no tensor.
            vars(layer)["get_merged_weights"] = partial(_with_trained_rows, layer)


def _with_trained_rows(layer: Any, active_adapters: Iterable[str]) -> Tensor:
    weight = layer.get_base_layer().weight
    by_rows = Layout.of(weight.layout.mesh, weight.layout.partitions(2)[:1])
    for adapter in active_adapters:
        if adapter in layer.trainable_tokens_delta:
            tokens, rows = layer.token_indices[adapter], layer.trainable_tokens_delta[adapter].to(weight.dtype)
            numbers = torch.full((len(weight),), -1, device="cpu")
            numbers[tokens] = torch.arange(len(tokens), device="cpu")
            own = distribute(to_device(numbers, weight.device), by_rows)
            weight = torch.where(own[:, None] >= 0, F.embedding(own.clamp(min=0), rows), weight)
    return weight
