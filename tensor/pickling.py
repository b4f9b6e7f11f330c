"""Pickles a DistTensor as one rank's local shard and the layout. It opens only on a rank that holds that shard."""

import sys
import traceback
import warnings
from typing import Any

import torch

from meshwright.base.errors import LayoutError
from meshwright.comm.world import rank
from meshwright.placement.layout import Layout, Shape
from meshwright.placement.mesh import Mesh
from meshwright.tensor.dist_tensor import USE_PLAIN, DistTensor, attributes, local_of, wrap
from meshwright.tensor.spec import spec_for


def reduce_ex(tensor: DistTensor, protocol: object) -> tuple[Any, ...]:
    """Implement `__reduce_ex__` with plain values only, so that `torch.load` needs to trust nothing but `restore`."""
    spec, mesh = tensor._spec, tensor._spec.layout.mesh
    if spec.local_shape(rank()) != spec.shape or spec.layout.partials:
        _warn_if_stored()
    state = attributes(tensor)
    where = dict(zip(mesh.axes, mesh.shape, strict=True)), mesh.ranks, spec.layout.notation(), rank()
    return restore, (local_of(tensor), spec.shape, *where, spec.own_batches, tensor.requires_grad, state)


def _warn_if_stored() -> None:
    """Warn at the caller of `torch.save`, if that is what pickles. Other pickles mostly go to another process."""
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())]
    if "torch.serialization" not in modules:
        return
    level = len(modules) - modules[::-1].index("torch.serialization")
    # Libraries such as torch.distributed.checkpoint know what they store, and `mw.launch` stores nothing.
    if not (level < len(modules) and str(modules[level]).startswith(("meshwright.", "torch.distributed."))):
        warnings.warn(
            f"torch.save stores only rank {rank()}'s shard of each DistTensor, and not the whole tensor. For a "
            "checkpoint, call mw.save(path, model, optimizer) on all ranks. For whole tensors, call "
            "mw.full_state_dict(model, rank=0) on all ranks, and save what rank 0 gets.",
            stacklevel=level + 1,
        )


def restore(
    shard: torch.Tensor,
    shape: Shape,
    axes: dict[str, int],
    ranks: tuple[int, ...],
    notation: str,
    owner: int,
    own_batches: bool,
    requires_grad: bool,
    state: dict[str, Any],
) -> DistTensor:
    """Rebuild a DistTensor. Stored pickles name this function and pass these arguments, so neither may change."""
    spec = spec_for(tuple(shape), None, Layout(Mesh(axes, ranks), notation), own_batches)
    layout, here = spec.layout, rank()
    replicas = layout.mesh.group(layout.replicated_axes, owner) if owner in layout.mesh else None
    if here not in replicas if replicas else here in layout.mesh:
        raise LayoutError(
            f'This pickle has the shard of rank {owner} under "{layout}", not of rank {here}. {USE_PLAIN}'
        )
    tensor = wrap(shard, spec)
    vars(tensor).update(state)
    tensor.requires_grad_(requires_grad)
    return tensor


torch.serialization.add_safe_globals([restore])
