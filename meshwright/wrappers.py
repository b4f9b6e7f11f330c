"""One model and one batch, spread over a mesh by the names of its axes."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import nn

from meshwright.advise.candidate import Candidate
from meshwright.advise.search import advise
from meshwright.base.errors import LayoutError
from meshwright.comm.agreement import all_values
from meshwright.comm.world import communicator
from meshwright.parallel.apply import spread
from meshwright.parallel.forward_wrapper import Model
from meshwright.parallel.shard import Device, Units
from meshwright.placement.mesh import Mesh


def parallelize(
    model: Model,
    mesh: Mesh | Candidate | Literal["auto"],
    *,
    plan: Mapping[str, str] | None = None,
    sequence_parallel: bool = False,
    expert_mesh: Mesh | None = None,
    recompute: bool = False,
    batch: Any = None,
    memory: float | None = None,
    units: Units = None,
    compute_dtype: torch.dtype | None = None,
    reshard_after_forward: bool = True,
    device: Device = None,
) -> Model:
    """Spread a model over a mesh, in place. Every rank passes the whole batch, and gets the one-device result.

    dp    splits the batch
    fsdp  splits the batch and the parameters
    tp    splits heads, MLPs and the vocabulary
    cp    splits the sequence (dim 1 of the main input) and the parameters; attention runs as a ring
    ep    splits the experts; for the other layers it is like fsdp

    In place of a mesh it takes a candidate of `advise`, or "auto" for the best one over all ranks. All ranks start from
    the first rank's weights, buffers and random state. Parameters, gradients and outputs are DistTensors.

    plan                parameters' layouts in use, by name pattern, over the default: {"*.up.weight": "tp, _"}
    sequence_parallel   between tensor-parallel layers, split the sequence over tp
    expert_mesh         another mesh of the same ranks, for the experts
    recompute           activation checkpointing of each unit
    batch, memory       for "auto": an example of the whole batch, and a rank's bytes

    The other options are those of `fully_shard`.
    """
    automatic = isinstance(mesh, str) and mesh == "auto"
    if (batch is None) == automatic or (memory is not None and not automatic):
        raise LayoutError('parallelize(model, "auto") needs an example batch=, and only it takes batch= and memory=.')
    if automatic:
        mesh, frugal, by_sequence = _best(model, batch=batch, memory=memory, compute_dtype=compute_dtype)
        recompute, sequence_parallel = recompute or frugal, sequence_parallel or by_sequence
    if isinstance(mesh, Candidate):
        recompute, sequence_parallel = recompute or mesh.recompute, sequence_parallel or mesh.sequence_parallel
        compute_dtype, mesh = compute_dtype or mesh.compute_dtype, mesh.mesh
    if not isinstance(mesh, Mesh):
        raise TypeError(f'parallelize takes a Mesh, a candidate of advise, or "auto", not {mesh!r}.')
    return spread(
        model,
        mesh,
        plan=plan,
        sequence_parallel=sequence_parallel,
        expert_mesh=expert_mesh,
        recompute=recompute,
        units=units,
        compute_dtype=compute_dtype,
        reshard_after_forward=reshard_after_forward,
        device=device,
    )


def _best(model: nn.Module, **job: Any) -> tuple[Mesh, bool, bool]:
    """Rank 0 chooses for all, whose profiles might differ."""
    here, choice = communicator(), None
    try:
        if not here.rank:
            best = advise(model, world_size=here.world_size, topology=here.topology, **job)[0]
            choice = best.mesh.axes, best.mesh.shape, best.recompute, best.sequence_parallel
    finally:
        chosen = all_values(choice, range(here.world_size), "choosing a mesh")[0]
    if chosen is None:
        raise LayoutError("Rank 0 found no mesh that fits, or could not rehearse the model. Its error says why.")
    return Mesh(dict(zip(chosen[0], chosen[1], strict=True))), chosen[2], chosen[3]
