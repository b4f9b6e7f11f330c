"""Activation checkpointing of a model's blocks."""

from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from meshwright.base import torch_compat
from meshwright.parallel.forward_wrapper import Args, Kwargs, Method


def checkpointed(forward: Method, args: Args, kwargs: Kwargs) -> Any:
    """Run a forward without keeping its activations, which backward then computes again."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(_run, forward, kwargs), *args, use_reentrant=False)


def _run(forward: Method, kwargs: Kwargs, *args: Any) -> Any:
    # Backward runs with torch-function overrides off, and the recomputation must take the same path as the forward.
    with torch_compat.with_torch_function():
        return forward(*args, **kwargs)
