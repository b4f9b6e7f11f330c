"""Gives adapters that were built on `meta` the values that peft starts them with.

Some of those come from the base weights. They are made again when a load replaces these, unless they have been trained
or loaded since.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.checkpoint.errors import CheckpointError
from meshwright.integrations.peft import layers
from meshwright.parallel.first_rank import from_first_rank
from meshwright.parallel.meta_init import is_uninitialized
from meshwright.placement.layout import Layout
from meshwright.tensor.dist_tensor import DistTensor

_WITHOUT_BASE = (True, False, "gaussian", "orthogonal", "eva")
"""These values of `init_lora_weights` neither read nor change the base weights."""


@dataclass(frozen=True, eq=False)
class _DerivedTensor:
    """An adapter's tensor whose first value is computed from a tensor of the base model."""

    tensor: Tensor
    base: Tensor
    compute: Callable[[], Tensor]
    untrained_if_zero: Tensor | None = None
    """If the value is a sum, whose rounding may depend on the mesh, this tells whether the adapter has been trained."""

    def value(self) -> Tensor:
        found = self.compute()
        return found.full() if isinstance(found, DistTensor) and not isinstance(self.tensor, DistTensor) else found

    def is_untouched(self) -> bool:
        if is_uninitialized(self.tensor):
            return True
        if self.untrained_if_zero is not None and not self.untrained_if_zero.any():
            return True
        value = self.value().to(self.tensor.dtype)
        return bool(((self.tensor == value) | (self.tensor.isnan() & value.isnan())).all())


@torch.no_grad()
def initialize_adapters(model: nn.Module, names: Collection[str]) -> None:
    """Initialize the adapters' tensors among those `names`. What cannot be initialized stays without values."""
    tensors = dict(nn.Module.named_parameters(model)) | dict(model.named_buffers())
    fresh = {tensors[name] for name in names}
    for layer, adapter, init in _lora_adapters(model):
        if init in _WITHOUT_BASE and fresh.issuperset(_matrices(layer, adapter)):
            _initialize_lora(layer, adapter, init)
    for derived in _derived_tensors(model):
        if derived.tensor in fresh and not is_uninitialized(derived.base):
            derived.tensor.copy_(derived.value())


def check_base_can_be_loaded(model: nn.Module) -> None:
    """Raise if the base weights have been changed for an adapter, so that the stored ones would not fit it."""
    for _, adapter, init in _lora_adapters(model):
        if init not in _WITHOUT_BASE:
            raise CheckpointError(
                f'The adapter "{adapter}" has init_lora_weights={init!r}, which needs the base weights when it is '
                "made. Load them into the model first, wrapped or not, and call get_peft_model after that."
            )
    if any(getattr(layer, "merged", False) for layer in filter(layers.is_tuner_layer, model.modules())):
        raise CheckpointError("An adapter is merged into the base weights. Call unmerge_adapter() before loading.")


@torch.no_grad()
def follow_base_weights(model: nn.Module) -> Callable[[], None]:
    """Return a function to call once the base weights have been replaced."""
    untouched = [derived for derived in _derived_tensors(model) if derived.is_untouched()]

    @torch.no_grad()
    def update() -> None:
        for derived in untouched:
            if not is_uninitialized(derived.base):
                derived.tensor.copy_(derived.value())

    return update


def _lora_adapters(model: nn.Module) -> Iterator[tuple[Any, str, bool | str]]:
    """Yield each LoRA layer with each of its adapters, and that one's `init_lora_weights`."""
    for layer, configs in layers.with_configs(model):
        for adapter in layer.r if layers.is_lora_layer(layer) else ():
            if (init := getattr(configs.get(adapter), "init_lora_weights", None)) is not None:
                yield layer, adapter, init.lower() if isinstance(init, str) else init


def _matrices(layer: Any, adapter: str) -> list[Tensor]:
    if adapter in layer.lora_embedding_A:
        return [layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]]
    return [x for side in (layer.lora_A, layer.lora_B) for x in _parameters(side[adapter])]


def _parameters(module: nn.Module | Tensor) -> list[Tensor]:
    return [module] if isinstance(module, Tensor) else list(module.parameters())


def _initialize_lora(layer: Any, adapter: str, init: bool | str) -> None:
    """Do what the constructors of the two matrices do, and then what peft does after them."""
    if adapter in layer.lora_embedding_A:
        for x in _matrices(layer, adapter):
            x.normal_()
        layer.reset_lora_parameters(adapter, bool(init))
        return
    modules = layer.lora_A[adapter], layer.lora_B[adapter]
    if not all(hasattr(module, "reset_parameters") for module in modules):
        return
    for module in modules:
        module.reset_parameters()
    if init == "orthogonal":
        _initialize_orthogonal(layer, adapter, modules)
    elif init == "eva":
        modules[1].weight.zero_()
    else:
        layer.reset_lora_parameters(adapter, init)


def _initialize_orthogonal(layer: Any, adapter: str, modules: Collection[Any]) -> None:
    """peft makes new, whole matrices for this. The shards take the first rank's values, and then their places again."""
    shards = [module.weight for module in modules]
    with torch.device("cpu"):
        layer.orthogonal_init(adapter)
    for module, shard in zip(modules, shards, strict=True):
        shard.copy_(from_first_rank(module.weight.to(shard.device), Layout.of(shard.layout.mesh)))
        module.weight = shard


def _derived_tensors(model: nn.Module) -> Iterator[_DerivedTensor]:
    for module, configs in layers.with_configs(model):
        if layers.is_training_wrapper(module):
            originals = _tensors(module.original_module)
            for name, x in (pair for copy in layers.trained_copies(module) for pair in _tensors(copy).items()):
                if name in originals and x.shape == originals[name].shape:
                    yield _DerivedTensor(x, originals[name], originals[name].detach)
        elif layers.is_lora_layer(module):
            for adapter, dora in module.lora_magnitude_vector.items():
                base, matrices = module.get_base_layer().weight, _matrices(module, adapter)
                zero = matrices[0 if adapter in module.lora_embedding_A else 1]
                yield _DerivedTensor(dora.weight, base, partial(_magnitude, module, adapter), zero)
        elif layers.is_token_layer(module) and not module.tied_adapter:
            base = module.get_base_layer().weight
            for adapter, indices in module.token_indices.items():
                rows = partial(base.__getitem__, indices)
                yield _DerivedTensor(module.trainable_tokens_original[adapter], base, rows)
                if getattr(configs.get(adapter), "init_weights", True):
                    yield _DerivedTensor(module.trainable_tokens_delta[adapter], base, rows)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _magnitude(layer: Any, adapter: str) -> Tensor:
    """Return what DoRA starts with: for each output, the norm of the adapted weight."""
    weight, like = layer.get_base_layer().weight, layer.lora_magnitude_vector[adapter].weight
    adapted = weight + layer.get_delta_weight(adapter)
    out_dim = int(adapter in layer.lora_embedding_A or getattr(layer, "fan_in_fan_out", False))
    others = [dim for dim in range(weight.ndim) if dim != out_dim]
    return torch.linalg.vector_norm(adapted, dim=others).reshape(like.shape)
