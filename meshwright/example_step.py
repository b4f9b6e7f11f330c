"""Calls a model on an example batch and makes a loss of its result, for `check` and `advise`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.base.errors import LayoutError
from meshwright.parallel.containers import tensor_paths


def call_model(model: nn.Module, batch: Any) -> Any:
    """Call the model on `batch`, which is a dict of keyword arguments, a tuple of positional ones, or one argument."""
    return model(**batch) if isinstance(batch, Mapping) else model(*batch) if type(batch) is tuple else model(batch)


def loss_of(output: Any) -> Tensor:
    """Return the output's own loss, or else a weighted mean of the squares of its first float tensor."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    x = own if isinstance(own, Tensor) else next((x for _, x in tensor_paths(output) if x.is_floating_point()), None)
    if x is None:
        raise LayoutError(
            f"There is no float tensor to make a loss of in the model's result, a {type(output).__name__}."
        )
    # Weights that differ along each dim tell positions apart, and squares keep the values from cancelling.
    weighted = x * x if x.ndim else x
    for dim, size in enumerate(x.shape):
        weighted = weighted * torch.linspace(0.5, 1.5, size, device=x.device).view(size, *[1] * (x.ndim - dim - 1))
    return weighted.mean() if x.ndim else x
