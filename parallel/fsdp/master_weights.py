"""Keeps the shards of trainable parameters in float32 under a compute dtype, where small updates would be lost."""

from typing import Any

import torch
from torch import Tensor

from meshwright.tensor.dispatch.torch_function import torch_function_override
from meshwright.tensor.dist_tensor import DistTensor, write_count

_MARK = "_meshwright_master_weight"
"""A shard has this attribute once it has been looked at. It is true while the shard waits to be unfrozen."""


def keep_in_float32_once_trained(shard: DistTensor) -> None:
    """Convert a 16-bit shard to float32: now if it trains, and otherwise when it is unfrozen."""
    if _MARK not in vars(shard):
        vars(shard)[_MARK] = shard.dtype.itemsize < 4
        _convert(shard, shard.requires_grad)


@torch_function_override(Tensor.requires_grad_)
@torch_function_override(Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _convert(shard: DistTensor, requires_grad: bool = True) -> Any:
    if requires_grad and vars(shard).get(_MARK) and isinstance(shard, torch.nn.Parameter):
        vars(shard)[_MARK] = False
        grad, shard.grad, uninitialized = shard.grad, None, shard._aliases.uninitialized and not write_count(shard)
        shard.data = shard.detach().to(torch.promote_types(shard.dtype, torch.float32))
        shard._aliases.uninitialized = uninitialized
        shard.grad = None if grad is None else grad.to(shard.dtype)
    return NotImplemented
