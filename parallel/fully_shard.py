"""Fully sharded data parallelism, where each rank runs its own batch."""

import torch

from meshwright.base.errors import LayoutError
from meshwright.parallel.contexts import UnevenGenerate
from meshwright.parallel.forward_wrapper import Model, replace_generate
from meshwright.parallel.shard import Device, Units, shard_model, sharding_for
from meshwright.placement.mesh import Mesh


def fully_shard(
    model: Model,
    mesh: Mesh,
    *,
    units: Units = None,
    compute_dtype: torch.dtype | None = None,
    reshard_after_forward: bool = True,
    device: Device = None,
) -> Model:
    """Shard a model's parameters in place. Each rank then passes its own batch, and gradients are averaged.

    The mesh has one axis, or shards over "fsdp" and replicates over "dp". All ranks start from the first rank's
    weights, buffers and random state. Inputs and outputs stay plain tensors; parameters become DistTensors.

    units                   the modules that gather their parameters together, by class or name pattern; by default
                            the model's repeated blocks
    compute_dtype           what parameters and float inputs are cast to; shards, reduction and sums are float32
    reshard_after_forward   False keeps gathered parameters until backward, which saves a gather and costs memory
    device                  where a model that was built on meta gets its memory
    """
    sharding = sharding_for("fully_shard", model, mesh, units, compute_dtype, reshard_after_forward, device)
    if len(mesh.axes) > 1 and set(mesh.axes) != {"dp", "fsdp"}:
        raise LayoutError(f'fully_shard takes a mesh of one axis, or of "dp" and "fsdp", not {mesh}. See parallelize.')
    shard_model(sharding, lambda _: mesh.axes if len(mesh.axes) == 1 else ["fsdp"])
    replace_generate(model, lambda generate: UnevenGenerate(generate, model))
    return model
