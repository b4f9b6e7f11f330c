"""Fully sharded data parallelism, where each rank runs its own batch."""

from typing import TypeVar

from torch import nn

from meshwright.parallel.shard import check_arguments, shard_model
from meshwright.placement.errors import LayoutError
from meshwright.placement.mesh import Mesh

Model = TypeVar("Model", bound=nn.Module)


def fully_shard(model: Model, mesh: Mesh) -> Model:
    """Shard a model's parameters in place. Each rank then passes its own batch, and gradients are averaged.

    The mesh has one axis, or shards over "fsdp" and replicates over "dp". All ranks start from the first rank's
    weights, buffers and random state. Inputs and outputs stay plain tensors; parameters become DistTensors.
    """
    check_arguments("fully_shard", model, mesh)
    if len(mesh.axes) > 1 and set(mesh.axes) != {"dp", "fsdp"}:
        raise LayoutError(f'fully_shard takes a mesh of one axis, or of "dp" and "fsdp", not {mesh}. See parallelize.')
    shard_model(model, mesh, mesh.axes if len(mesh.axes) == 1 else ["fsdp"], per_rank=True)
    return model
