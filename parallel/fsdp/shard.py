"""Turns a model's parameters into shards, and its modules into units. Both wrappers start here."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.base import torch_compat
from meshwright.base.errors import LayoutError, UnsupportedError
from meshwright.comm.agreement import digest, require_same
from meshwright.comm.process_group import rank_device
from meshwright.comm.world import check_mesh, communicator
from meshwright.integrations.transformers.save_pretrained import guard_save_pretrained
from meshwright.parallel.first_rank import from_first_rank, take_first_ranks_seed
from meshwright.parallel.forward_wrapper import ForwardWrapper
from meshwright.parallel.fsdp.param import Sharded
from meshwright.parallel.fsdp.prefetch import Prefetcher
from meshwright.parallel.fsdp.unit import attach_units, is_callable, repeated_blocks
from meshwright.parallel.meta_init import NeedsValues, initialised, is_uninitialized
from meshwright.parallel.patterns import matching
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Partition
from meshwright.tensor.dist_tensor import DistTensor, wrap
from meshwright.tensor.redistribute import reshard
from meshwright.tensor.spec import spec_for

Units = Sequence[str | type[nn.Module]] | str | type[nn.Module] | None
Device = torch.device | str | int | None


@dataclass(frozen=True)
class Sharding:
    """A wrapper's checked arguments."""

    model: nn.Module
    mesh: Mesh
    blocks: dict[nn.Module, None]
    compute_dtype: torch.dtype | None
    releases: bool
    device: torch.device
    """For what is on meta."""
    own_batches: bool
    plain: dict[Tensor, Sharded]
    """The parameters that are still to be sharded."""


def sharding_for(
    function: str, model: nn.Module, mesh: Mesh, units: Units, dtype: torch.dtype | None, releases: bool, device: Device
) -> Sharding:
    if not isinstance(model, nn.Module) or not isinstance(mesh, Mesh):
        raise TypeError(f"{function} takes a Module and a Mesh, not {type(model).__name__} and {type(mesh).__name__}.")
    check_mesh(mesh)
    if communicator().rank not in mesh:
        raise LayoutError(f"{function} was called on rank {communicator().rank}, which is not in {mesh}.")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1):
        raise LayoutError(f"compute_dtype must be a float dtype of 16 bits or more, as torch.bfloat16, not {dtype!r}.")
    if not isinstance(releases, bool):
        raise LayoutError(f"reshard_after_forward must be True or False, not {releases!r}.")
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise UnsupportedError("The model has lazy tensors, which have no shapes to shard yet. Call it once first.")
    real = [x.device for x in tensors if not x.is_meta]
    home = torch.device(device) if device is not None else real[0] if real else rank_device()
    if home.type == "meta" or (device is not None and any(found.type != home.type for found in real)):
        raise LayoutError(f"device={device!r} is where meta tensors get memory. Move the others there with model.to().")
    own_batches = function == "fully_shard"
    plain = _plain_parameters(model, mesh, dtype, nested=own_batches)
    return Sharding(model, mesh, _blocks(model, units), dtype, releases, home, own_batches, plain)


def shard_model(
    sharding: Sharding,
    axes: Callable[[Layout], Sequence[str]],
    stand_ins: Sequence[tuple[nn.Module, Callable[..., ForwardWrapper]]] = (),
) -> None:
    """Shard the first rank's parameters, and give all ranks its buffers and its random state.

    `axes` says over which a parameter of some layout in use is sharded. `stand_ins` go inside the units.
    """
    model, mesh, plain = sharding.model, sharding.mesh, sharding.plain
    layouts = {x: _at_rest(x, record.layout, axes(record.layout)) for x, record in plain.items()}
    tensors = [*plain, *model.buffers()]
    facts: list[object] = [(x.shape, x.dtype, x.requires_grad, x.device.type, layouts.get(x)) for x in tensors]
    facts += [sharding.compute_dtype, sharding.releases, [m in sharding.blocks for m in model.modules()]]
    subject = "the model's shapes, dtypes or frozen parameters, or the wrapper's options"
    require_same(digest(facts), mesh.ranks, subject, "All must build the same model.")
    _share_state(sharding)
    made = initialised(model, layouts, sharding.device) if any(x.is_meta for x in tensors) else {}
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            torch_compat.set_tensor(module, name, made.get(buffer, buffer))
    blank = {id(x) for x, value in made.items() if is_uninitialized(value)}
    names = [name for name, x in model.named_parameters() if id(x) in blank]
    names += [name for name, x in model.named_buffers() if is_uninitialized(x)]
    sharded, gathers = {}, False
    for parameter, record in plain.items():
        value, layout = made.pop(parameter, None), layouts[parameter]
        piece = value._local if isinstance(value, DistTensor) else from_first_rank(parameter, layout)
        if record.compute_dtype and parameter.requires_grad:
            piece = piece.to(torch.promote_types(piece.dtype, torch.float32))
        gathers |= layout != record.layout
        shard = wrap(piece, spec_for(tuple(parameter.shape), None, layout, sharding.own_batches))
        sharded[_replace(parameter, shard, record, blank=id(parameter) in blank)] = record
    for module, stand_in in stand_ins:
        module.forward = stand_in(module.forward)
    prefetcher = Prefetcher(type(model).__name__, mesh, sharding.own_batches, sharding.own_batches or gathers)
    options: dict[str, Any] = {"releases": sharding.releases, "input_dtype": sharding.compute_dtype}
    attach_units(model, sharded, sharding.blocks, prefetcher, **options)
    guard_save_pretrained(model)
    if names:
        model.forward = NeedsValues(model.forward, model, names)


def _blocks(model: nn.Module, units: Units) -> dict[nn.Module, None]:
    if units is None:
        return dict.fromkeys(repeated_blocks(model))
    modules = {name: m for name, m in model.named_modules(remove_duplicate=False) if name and is_callable(m)}
    found: dict[nn.Module, None] = {}
    for unit in units if isinstance(units, list | tuple | set) else [units]:
        if isinstance(unit, type):
            if not (chosen := [module for module in modules.values() if issubclass(type(module), unit)]):
                raise LayoutError(f"units: the model has no {unit.__name__} that can be called.")
        else:
            named = dict.fromkeys(matching("units", unit, modules, "module that can be called"))
            # "layers.*" means the layers, and not also each module in them.
            chosen = [modules[n] for n in named if not any(n[:i] in named for i, c in enumerate(n) if c == ".")]
        found |= dict.fromkeys(chosen)
    return found


def _plain_parameters(
    model: nn.Module, mesh: Mesh, dtype: torch.dtype | None, *, nested: bool
) -> dict[Tensor, Sharded]:
    """`nested` allows parts of the model to be fully sharded already."""
    found: dict[Tensor, Sharded] = {}
    for prefix, module in model.named_modules():
        # Batch norm's weights must have the dtype of its statistics.
        casts = not isinstance(getattr(module, "running_mean", None), Tensor)
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            name = f"{prefix}.{attribute}".lstrip(".")
            if not isinstance(parameter, DistTensor):
                record = Sharded(name, [], Layout.of(mesh), dtype if casts and parameter.is_floating_point() else None)
                found.setdefault(parameter, record).slots.append((module, attribute))
            elif not (nested and parameter._spec.own_batches):
                raise LayoutError(f'The parameter "{name}" is sharded already; wrap a model once.')
    return found


def _at_rest(parameter: Tensor, in_use: Layout, axes: Sequence[str]) -> Layout:
    """Split the first dim further, whose pieces are contiguous, unless it is too short to give every rank a share."""
    mesh, partitions = in_use.mesh, in_use.partitions(parameter.ndim)
    axes = [axis for axis in axes if mesh.count([axis]) > 1]
    if not partitions:
        return in_use
    sizes = [size // mesh.count(partition.axes) for size, partition in zip(parameter.shape, partitions, strict=True)]
    dim = 0 if sizes[0] >= mesh.count(axes) else sizes.index(max(sizes))
    return in_use.with_partition(dim, partitions[dim].refined(Partition.chunks(axes)))


def _share_state(sharding: Sharding) -> None:
    everywhere = Layout.of(sharding.mesh)
    with torch.no_grad():
        for buffer in sharding.model.buffers():
            if not buffer.is_meta and not torch.equal(buffer, value := from_first_rank(buffer, everywhere)):
                buffer.copy_(value)
    take_first_ranks_seed(sharding.mesh, [sharding.device if x.is_meta else x.device for x in sharding.plain])


def _replace(parameter: Tensor, shard: DistTensor, record: Sharded, *, blank: bool) -> Tensor:
    """Make `parameter` itself the shard, so that an optimizer that already holds it goes on working."""
    layout, grad = shard.layout, None if parameter.is_meta else parameter.grad
    new: Any = nn.Parameter(shard, parameter.requires_grad)
    new._aliases.uninitialized = blank
    new.__dict__.update({name: value for name, value in parameter.__dict__.items() if name not in new.__dict__})
    try:
        torch.utils.swap_tensors(parameter, new)
        new = parameter
    except RuntimeError:
        warnings.warn(
            "A parameter is still in use, as by the graph of an earlier forward, so a new one takes its place. "
            "Create the optimizer after wrapping the model.",
            stacklevel=4,
        )
    record.install(new)
    new.grad = None if grad is None else reshard(grad.detach().to(new.dtype), layout)
    if new.requires_grad:
        # A use outside its unit, as in a weight penalty, may give a gradient in any layout.
        new.register_hook(partial(_pin, layout=layout))
    return new


def _pin(grad: Tensor | None, layout: Layout) -> Tensor | None:
    if grad is None or (type(grad) is DistTensor and grad._spec.layout == layout):
        return None
    return reshard(grad, layout)
