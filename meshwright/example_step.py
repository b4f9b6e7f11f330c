"""A model's call on an example batch, and a loss for it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.base.errors import LayoutError
from meshwright.parallel.containers import tensor_paths


def called(model: nn.Module, batch: Any) -> Any:
    """`batch` is a dict of keyword arguments, a tuple of positional ones, or one argument."""
    return model(**batch) if isinstance(batch, Mapping) else model(*batch) if type(batch) is tuple else model(batch)


def loss_of(output: Any) -> Tensor:
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    x = own if isinstance(own, Tensor) else next((x for _, x in tensor_paths(output) if x.is_floating_point()), None)
    if x is None:
        raise LayoutError(
            f"There is no float tensor to make a loss of in the model's result, a {type(output).__name__}."
        )
    # Weights that differ along each dim tell positions apart, and squares keep the terms from cancelling.
    terms = x * x if x.ndim else x
    for dim, size in enumerate(x.shape):
        terms = terms * torch.linspace(0.5, 1.5, size, device=x.device).view(size, *[1] * (x.ndim - dim - 1))
    return terms.mean() if x.ndim else x
