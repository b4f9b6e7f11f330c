"""Decides a model's `Strategy` from its structure, a mesh and the user's options.

These functions are pure: they change nothing, send nothing, and do not ask which rank they run on.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from meshwright.base.errors import LayoutError, UnsupportedError
from meshwright.parallel.blocks import Units, chosen_blocks, parameters_below
from meshwright.parallel.data import input_layout
from meshwright.parallel.expert_parallel.experts import expert_layout
from meshwright.parallel.model_adapter import ModelAdapter
from meshwright.parallel.strategy import ParallelStyle, ParamStrategy, Strategy, UnitStrategy
from meshwright.parallel.tensor_parallel.plan import biases, default_plan, parallel_styles, users_plan
from meshwright.parallel.tensor_parallel.projections import projections
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Partition
from meshwright.tensor.dist_tensor import DistTensor

_AXES = ("dp", "fsdp", "tp", "cp", "ep")


@dataclass(frozen=True)
class WrapperOptions:
    """The options of `parallelize` that shape a strategy. `fully_shard` has the first three."""

    units: Units = None
    compute_dtype: torch.dtype | None = None
    reshard_after_forward: bool = True
    plan: Mapping[str, str] | None = None
    sequence_parallel: bool = False
    expert_mesh: Mesh | None = None
    recompute: bool = False

    def __post_init__(self) -> None:
        dtype = self.compute_dtype
        if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1)):
            raise LayoutError(
                f"compute_dtype must be a float dtype of 16 bits or more, as torch.bfloat16, not {dtype!r}."
            )
        if not isinstance(self.reshard_after_forward, bool):
            raise LayoutError(f"reshard_after_forward must be True or False, not {self.reshard_after_forward!r}.")


def infer(model: nn.Module, mesh: Mesh, options: WrapperOptions, adapter: ModelAdapter) -> Strategy:
    """Return the strategy of `parallelize`, under which all ranks together compute one batch."""
    _check_parameters(model, may_be_nested=False)
    expert_mesh = mesh if options.expert_mesh is None else options.expert_mesh
    _check_meshes(mesh, expert_mesh)

    # First come the unsharded layouts. A parameter that gets none here is whole while its unit runs.
    layers = projections(model, adapter)
    experts = [module for module in model.modules() if adapter.is_fused_experts(module)]
    unsharded = default_plan(model, layers, mesh) if "tp" in mesh.axes and mesh.count(["tp"]) > 1 else {}
    unsharded |= {x: expert_layout(expert_mesh) for module in experts for x in module.parameters()}
    meshes: dict[Tensor, Mesh] = {x: unsharded[x].mesh if x in unsharded else mesh for x in model.parameters()}
    chosen = {} if options.plan is None else users_plan(model, options.plan, meshes)
    unsharded |= dict(biases(layers, unsharded | chosen)) | chosen

    def sharding_axes(layout: Layout) -> list[str]:
        # Gradients must be reduced over "cp" and "ep" anyway, so sharding over them as well sends no more.
        return [axis for axis in layout.replicated_axes if axis not in ("dp", "tp")]

    styles: list[tuple[nn.Module, ParallelStyle]] = list(parallel_styles(model, layers, unsharded))
    styles += [(module, "experts") for module in experts]
    names = {module: name for name, module in model.named_modules()}
    model_recomputes = bool(options.recompute) and adapter.can_recompute(model)
    parameters = _parameters(model, mesh, unsharded, sharding_axes, options.compute_dtype)
    return Strategy(
        mesh=mesh,
        units=_units(model, parameters, options, recompute=bool(options.recompute) and not model_recomputes),
        input_layout=input_layout(mesh),
        compute_dtype=options.compute_dtype,
        styles=tuple((names[module], style) for module, style in styles),
        sequence_parallel=bool(options.sequence_parallel),
        expert_mesh=None if expert_mesh == mesh else expert_mesh,
        model_recomputes=model_recomputes,
    )


def infer_fully_sharded(model: nn.Module, mesh: Mesh, options: WrapperOptions) -> Strategy:
    """Return the strategy of `fully_shard`, under which each rank computes its own batch with whole parameters."""
    _check_parameters(model, may_be_nested=True)
    if len(mesh.axes) > 1 and set(mesh.axes) != {"dp", "fsdp"}:
        raise LayoutError(f'fully_shard takes a mesh of one axis, or of "dp" and "fsdp", not {mesh}. See parallelize.')
    axes = mesh.axes if len(mesh.axes) == 1 else ["fsdp"]
    parameters = _parameters(model, mesh, {}, lambda _: axes, options.compute_dtype)
    units = _units(model, parameters, options, recompute=False)
    return Strategy(mesh, units, input_layout=None, compute_dtype=options.compute_dtype)


def _parameters(
    model: nn.Module,
    mesh: Mesh,
    unsharded: Mapping[Tensor, Layout],
    sharding_axes: Callable[[Layout], Sequence[str]],
    compute_dtype: torch.dtype | None,
) -> dict[Tensor, ParamStrategy]:
    """Decide the layouts and the dtype of each parameter that is not sharded yet."""
    found: dict[Tensor, ParamStrategy] = {}
    for prefix, module in model.named_modules():
        # Batch norm's weights must have the dtype of its statistics.
        casts = not isinstance(getattr(module, "running_mean", None), Tensor)
        for name, x in module.named_parameters(prefix, recurse=False):
            if x not in found and not isinstance(x, DistTensor):
                layout = unsharded.get(x) or Layout.of(mesh)
                dtype = compute_dtype if casts and x.is_floating_point() else None
                found[x] = ParamStrategy(name, _sharded(x.shape, layout, sharding_axes(layout)), layout, dtype)
    return found


def _sharded(shape: Sequence[int], unsharded: Layout, axes: Sequence[str]) -> Layout:
    """Split the first dim further over `axes`, since its shards are contiguous, or the longest if that is too short."""
    mesh, partitions = unsharded.mesh, unsharded.partitions(len(shape))
    axes = [axis for axis in axes if mesh.count([axis]) > 1]
    if not partitions:
        return unsharded
    sizes = [size // mesh.count(partition.axes) for size, partition in zip(shape, partitions, strict=True)]
    dim = 0 if sizes[0] >= mesh.count(axes) else sizes.index(max(sizes))
    return unsharded.with_partition(dim, partitions[dim].refined(Partition.chunks(axes)))


def _units(
    model: nn.Module, parameters: Mapping[Tensor, ParamStrategy], options: WrapperOptions, *, recompute: bool
) -> tuple[UnitStrategy, ...]:
    """Make the model and each of its blocks a unit, and give every parameter to one of them."""
    blocks = chosen_blocks(model, options.units)
    below = {block: parameters_below(block, blocks) for block in blocks}
    # A parameter that is tied across blocks is the root's, so that it is gathered and reduced once.
    uses = Counter(x for own in below.values() for x in own)
    roots = dict.fromkeys([*parameters_below(model, blocks), *(x for x, count in uses.items() if count > 1)])

    def unit(name: str, own: Collection[Tensor], recomputes: bool) -> UnitStrategy:
        strategies = tuple(parameters[x] for x in own if x in parameters)
        return UnitStrategy(name, strategies, recomputes, options.reshard_after_forward)

    units = [unit("", roots, False)]
    for name, module in model.named_modules():
        if module in blocks:
            # A block without parameters, such as an activation in a Sequential, has nothing to gain by recomputing.
            gains = next(module.parameters(), None) is not None
            units.append(unit(name, [x for x in below[module] if x not in roots], recompute and gains))
    return tuple(units)


def _check_parameters(model: nn.Module, *, may_be_nested: bool) -> None:
    """Refuse lazy and sharded parameters. If `may_be_nested`, those that `fully_shard` has sharded may stay."""
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise UnsupportedError("The model has lazy tensors, which have no shapes to shard yet. Call it once first.")
    for name, x in model.named_parameters():
        if isinstance(x, DistTensor) and not (may_be_nested and x._spec.own_batches):
            raise LayoutError(f'The parameter "{name}" is sharded already; wrap a model once.')


def _check_meshes(mesh: Mesh, expert_mesh: Mesh) -> None:
    if not isinstance(expert_mesh, Mesh) or {*expert_mesh.ranks} != {*mesh.ranks}:
        raise LayoutError(f"expert_mesh must be a Mesh of the same ranks as {mesh}, not {expert_mesh!r}.")
    for axis in (*mesh.axes, *expert_mesh.axes):
        if axis not in _AXES:
            raise LayoutError(
                f'parallelize reads mesh axes by name, and does not know "{axis}"; use {", ".join(_AXES)}.'
            )
