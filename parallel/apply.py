"""Gives a model's parameters and input their layouts, and its modules their stand-ins."""

import inspect
import warnings
from collections.abc import Mapping
from functools import partial

import torch

from meshwright.base.errors import LayoutError
from meshwright.integrations.transformers import compat
from meshwright.integrations.transformers.attention import attention_switches
from meshwright.parallel.activation_checkpoint import own_switch, recomputed
from meshwright.parallel.data import PlainGenerate, SplitInput
from meshwright.parallel.expert_parallel.experts import OwnExperts, expert_axes, is_fused_experts
from meshwright.parallel.forward_wrapper import Model, replace_generate
from meshwright.parallel.fsdp.unit import repeated_blocks
from meshwright.parallel.shard import Device, Units, shard_model, sharding_for
from meshwright.parallel.tensor_parallel.boundaries import boundaries
from meshwright.parallel.tensor_parallel.plan import biases, default_plan, users_plan
from meshwright.parallel.tensor_parallel.projections import projections
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Partition

_AXES = ("dp", "fsdp", "tp", "cp", "ep")


def spread(
    model: Model,
    mesh: Mesh,
    *,
    plan: Mapping[str, str] | None = None,
    sequence_parallel: bool = False,
    expert_mesh: Mesh | None = None,
    recompute: bool = False,
    units: Units = None,
    compute_dtype: torch.dtype | None = None,
    reshard_after_forward: bool = True,
    device: Device = None,
) -> Model:
    """`parallelize`, once the mesh is known."""
    sharding = sharding_for("parallelize", model, mesh, units, compute_dtype, reshard_after_forward, device)
    home = _checked(mesh, mesh if expert_mesh is None else expert_mesh)
    experts = [module for module in model.modules() if is_fused_experts(module)]
    layers, switches = projections(model), attention_switches(model)
    tensor_parallel = "tp" in mesh.axes and mesh.count(["tp"]) > 1
    layouts = default_plan(model, layers, list(repeated_blocks(model)), mesh) if tensor_parallel else {}
    layouts |= {x: Layout.of(home, [Partition.chunks(expert_axes(home))]) for m in experts for x in m.parameters()}
    meshes = {x: layouts[x].mesh if x in layouts else mesh for x in sharding.plain}
    chosen = {} if plan is None else users_plan(model, plan, meshes)
    layouts |= dict(biases(layers, layouts | chosen)) | chosen
    if "ep" in expert_axes(home) and not any("ep" in layout.split_axes for layout in layouts.values()):
        warnings.warn('The model has no fused experts, and no plan names "ep". That axis works as fsdp.', stacklevel=2)
    for parameter, layout in layouts.items():
        sharding.plain[parameter].layout = layout

    stand_ins = list(boundaries(model, layers, layouts, bool(sequence_parallel)))
    stand_ins += [(module, partial(OwnExperts, module=module, mesh=home, token_mesh=mesh)) for module in experts]
    switch = own_switch(model) if recompute else None
    stand_ins += recomputed(sharding.blocks) if recompute and not switch else []
    # transformers lists attention_mask before inputs_embeds, so its main inputs are looked for by name.
    names = [getattr(model, "main_input_name", ""), "inputs_embeds", *inspect.signature(model.forward).parameters]
    shard_model(sharding, lambda in_use: [a for a in in_use.replicated_axes if a not in ("dp", "tp")], stand_ins)
    if switch:
        switch()
    for config, name in switches:
        compat.set_attention(config, name)
    model.forward = forward = SplitInput(model.forward, mesh, names)
    replace_generate(model, lambda generate: PlainGenerate(generate, forward, model))
    return model


def _checked(mesh: Mesh, expert_mesh: Mesh) -> Mesh:
    if not isinstance(expert_mesh, Mesh) or {*expert_mesh.ranks} != {*mesh.ranks}:
        raise LayoutError(f"expert_mesh must be a Mesh of the same ranks as {mesh}, not {expert_mesh!r}.")
    for axis in (*mesh.axes, *expert_mesh.axes):
        if axis not in _AXES:
            raise LayoutError(
                f'parallelize reads mesh axes by name, and does not know "{axis}"; use {", ".join(_AXES)}.'
            )
    return expert_mesh
