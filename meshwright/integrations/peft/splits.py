"""Describes peft's layers to `parallelize`, so that their adapters are split as their base layers are."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from meshwright.integrations.peft import layers
from meshwright.parallel.model_adapter import AdaptedLayer, SharedDim


def adapted_layers(model: nn.Module) -> Iterator[AdaptedLayer]:
    module: Any
    for module in model.modules():
        if layers.is_training_wrapper(module):
            yield AdaptedLayer(module, module.original_module, copies=layers.trained_copies(module))
        elif layers.is_lora_layer(module):
            yield _lora(module)
        elif layers.is_token_layer(module):
            yield AdaptedLayer(module, module.get_base_layer(), row_parallel=[module])
        elif layers.is_tuner_layer(module):
            yield AdaptedLayer(module, module.get_base_layer())


def _lora(layer: Any) -> AdaptedLayer:
    """An embedding's adapter stays whole. Split, it would need a reduction of its own, as large as the output."""
    base, on_parameter = layer.get_base_layer(), layers.is_parameter_wrapper(layer)
    name = "in_proj_weight" if layers.is_attention_layer(layer) else "weight"
    weight = getattr(base, layer.parameter_name if on_parameter else name, None)
    down, up = ([x for x in side.values() if isinstance(x, nn.Linear)] for side in (layer.lora_A, layer.lora_B))
    if not (down and isinstance(weight, Tensor)):
        return AdaptedLayer(layer, base)
    if weight.ndim == 3:
        # The rows of lora_A are (expert, rank), and the columns of lora_B are (rank, expert).
        dims = [SharedDim(x.weight, 0, weight, 0) for x in down]
        dims += [SharedDim(x.weight, 1, weight, 0, outer=x.in_features // len(weight)) for x in up]
        return AdaptedLayer(layer, base, dims)
    out_dim = int(getattr(layer, "fan_in_fan_out", False))
    per_output = [x for module in (*up, *layer.lora_magnitude_vector.values()) for x in module.parameters()]
    dims = [SharedDim(x.weight, 1, weight, 1 - out_dim) for x in down]
    dims += [SharedDim(x, 0, weight, out_dim) for x in per_output]
    return AdaptedLayer(layer, base, dims, row_parallel=() if on_parameter else down)
