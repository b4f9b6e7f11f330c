"""Lets `resize_token_embeddings` work on a sharded model, by giving it whole embeddings for the call."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from meshwright.base import torch_compat
from meshwright.integrations.transformers import compat
from meshwright.parallel.first_rank import from_first_rank
from meshwright.parallel.forward_wrapper import Args, Kwargs, Method, wrap_method
from meshwright.parallel.wrapped_model import adopt_changes
from meshwright.placement.layout import Layout
from meshwright.tensor.dist_tensor import DistTensor


def resize_whole_embeddings(model: nn.Module) -> None:
    for part in compat.pretrained_models(model):
        wrap_method(part, "resize_token_embeddings", partial(_resize, model, part))


def _resize(model: nn.Module, part: Any, resize: Method, args: Args, kwargs: Kwargs) -> Any:
    """Run the library's method on plain tensors, so new rows get one device's values. All keep the first rank's."""
    layers = [layer for layer in (part.get_input_embeddings(), part.get_output_embeddings()) if layer is not None]
    shards = {x: None for layer in layers for x in layer.parameters() if isinstance(x, DistTensor)}
    whole: dict[Tensor, Tensor] = {x: nn.Parameter(x.full().detach(), x.requires_grad) for x in shards}
    _exchange(model, whole)
    try:
        result = resize(*args, **kwargs)
    finally:
        _exchange(model, {plain: shard for shard, plain in whole.items()})
    for shard in shards:
        if (plain := whole[shard]).shape != shard.shape:
            shard.grad, shard.data = None, from_first_rank(plain, Layout.of(shard.layout.mesh))
    adopt_changes(model)
    return result


def _exchange(model: nn.Module, replacements: dict[Tensor, Tensor]) -> None:
    for module in model.modules():
        for name, x in list(nn.Module.named_parameters(module, recurse=False, remove_duplicate=False)):
            if x in replacements:
                torch_compat.set_tensor(module, name, replacements[x])
