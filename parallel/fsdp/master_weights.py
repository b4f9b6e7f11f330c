"""Keeps the shards of trainable parameters in float32 under a compute dtype, where small updates would be lost."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.comm.agreement import distinct_values
from meshwright.tensor.dispatch.torch_function import torch_function_override
from meshwright.tensor.dist_tensor import DistTensor, local_of, write_count

_MARK = "_meshwright_master_weight"
"""A shard has this attribute once it has been looked at. It is true while the shard waits to be unfrozen."""

_OWN_DTYPE = "_meshwright_own_dtype"
"""A shard that has been converted to float32 has its earlier dtype in this attribute."""


def keep_in_float32_once_trained(shard: DistTensor) -> None:
    """Convert a 16-bit shard to float32: now if it trains, and otherwise when it is unfrozen."""
    if _MARK not in vars(shard):
        vars(shard)[_MARK] = shard.dtype.itemsize < 4
        _convert(shard, shard.requires_grad)


def narrow_frozen(shards: Iterable[DistTensor], ranks: Sequence[int]) -> None:
    """Give shards that have been frozen since, as for LoRA, their 16 bits back, unless that would lose an update."""
    frozen = [x for x in shards if _OWN_DTYPE in vars(x) and not x.requires_grad and x.grad is None]
    if not frozen:
        return
    lossy = [i for i, x in enumerate(frozen) if not _fits(local_of(x), vars(x)[_OWN_DTYPE])]
    kept = {i for numbers, _ in distinct_values(lossy, ranks, "narrowing frozen parameters") for i in numbers}
    for shard in (x for i, x in enumerate(frozen) if i not in kept):
        convert_shard(shard, vars(shard).pop(_OWN_DTYPE))
        vars(shard)[_MARK] = True


def _fits(x: Tensor, dtype: torch.dtype) -> bool:
    return torch.allclose(x.to(dtype).to(x.dtype), x, rtol=0, atol=0, equal_nan=True)


@torch_function_override(Tensor.requires_grad_)
@torch_function_override(Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _convert(shard: DistTensor, requires_grad: bool = True) -> Any:
    if requires_grad and vars(shard).get(_MARK) and isinstance(shard, torch.nn.Parameter):
        vars(shard).update({_MARK: False, _OWN_DTYPE: shard.dtype})
        convert_shard(shard, torch.promote_types(shard.dtype, torch.float32))
    return NotImplemented


def convert_shard(shard: DistTensor, to: torch.dtype | torch.device) -> None:
    """Give a shard and its gradient another dtype or device, in place."""
    grad, shard.grad, uninitialized = shard.grad, None, shard._aliases.uninitialized and not write_count(shard)
    shard.data = shard.detach().to(to)
    shard._aliases.uninitialized = uninitialized
    shard.grad = None if grad is None else grad.to(to)
