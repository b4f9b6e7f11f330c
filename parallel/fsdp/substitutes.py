"""Runs a unit on tensors that the caller has put in its parameters' places, as `torch.func.functional_call` does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from meshwright.base import torch_compat
from meshwright.parallel.compute_device import compute_device, is_offloaded
from meshwright.parallel.fsdp.param import ShardedParam
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.redistribute import reshard


@contextmanager
def unsharded_substitutes(parameters: Sequence[ShardedParam], own_batches: bool) -> Iterator[None]:
    """Give the modules the unsharded form of whatever they hold in these parameters' places.

    Each is gathered by an ordinary reshard, so autograd finds its way back to the substitute. Nothing is prefetched or
    freed before backward, when the substitutes are gone from the modules.
    """
    slots = [
        (parameter, module, attribute, x)
        for parameter in parameters
        for module, attribute in parameter.slots
        if (x := torch_compat.get_parameter(module, attribute)) is not None
    ]
    unsharded: dict[Tensor, Tensor] = {}
    try:
        for parameter, module, attribute, x in slots:
            if x not in unsharded:
                unsharded[x] = _unsharded(x, parameter, own_batches)
            torch_compat.set_tensor(module, attribute, unsharded[x])
            parameter.is_unsharded = parameter.is_substituted = True
        yield
    finally:
        for parameter, module, attribute, x in slots:
            torch_compat.set_tensor(module, attribute, x)
            parameter.is_unsharded = parameter.is_substituted = False


def _unsharded(x: Tensor, parameter: ShardedParam, own_batches: bool) -> Tensor:
    if is_offloaded(parameter.shard):
        x = x.to(compute_device(parameter.shard))
    if isinstance(x, DistTensor) and own_batches:
        x = x.full()
    elif isinstance(x, DistTensor) and x.shape == parameter.shard.shape:
        x = reshard(x, parameter.unsharded_layout)
    return x.to(parameter.compute_dtype) if parameter.compute_dtype else x
