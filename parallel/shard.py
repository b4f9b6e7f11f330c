"""Turns a model's parameters into shards, and its modules into units. Both wrappers start here."""

import warnings
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from meshwright.parallel.agreement import digest, require_same
from meshwright.parallel.unit import Sharded, attach_units
from meshwright.placement.errors import LayoutError, UnsupportedError
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Partition
from meshwright.reshard.executor import execute
from meshwright.reshard.planner import plan_for
from meshwright.reshard.world import check_mesh, communicator
from meshwright.tensor.dist_tensor import DistTensor, wrap
from meshwright.tensor.resharding import reshard
from meshwright.tensor.spec import spec_for


def check_arguments(function: str, model: nn.Module, mesh: Mesh) -> None:
    if not isinstance(model, nn.Module) or not isinstance(mesh, Mesh):
        raise TypeError(f"{function} takes a Module and a Mesh, not {type(model).__name__} and {type(mesh).__name__}.")
    check_mesh(mesh)
    if communicator().rank not in mesh:
        raise LayoutError(f"{function} was called on rank {communicator().rank}, which is not in {mesh}.")


def shard_model(model: nn.Module, mesh: Mesh, axes: Sequence[str], *, per_rank: bool) -> None:
    """Shard the first rank's parameters over `axes`, and give all ranks its buffers and its random state."""
    plain, buffers = _plain_parameters(model, nested=per_rank), list(model.buffers())
    if any(x.is_meta or nn.parameter.is_lazy(x) for x in (*plain, *buffers)):
        raise UnsupportedError("The model has meta or lazy tensors, which hold no values to shard. Load it first.")
    structure = digest((x.shape, x.dtype, x.requires_grad, x.device.type) for x in (*plain, *buffers))
    require_same(structure, mesh, "the model's shapes, dtypes or frozen parameters", "All must build the same model.")

    everywhere = Layout.of(mesh)
    with torch.no_grad():
        for buffer in buffers:
            if not torch.equal(buffer, value := _from_first_rank(buffer, everywhere)):
                buffer.copy_(value)
    for kind in sorted({"cpu", *(x.device.type for x in plain)}):
        generator = torch if kind == "cpu" else torch.get_device_module(kind)
        state = _from_first_rank(generator.get_rng_state().to(communicator().device), everywhere)
        generator.set_rng_state(state.cpu())

    sharded = {}
    for parameter, record in plain.items():
        spec = spec_for(tuple(parameter.shape), None, _at_rest(parameter, mesh, axes), per_rank)
        sharded[_replace(parameter, wrap(_from_first_rank(parameter, spec.layout), spec), record)] = record
    attach_units(model, sharded, mesh, per_rank)


def _plain_parameters(model: nn.Module, *, nested: bool) -> dict[Tensor, Sharded]:
    """The parameters that are still to be sharded. `nested` allows parts of the model to be fully sharded already."""
    found: dict[Tensor, Sharded] = {}
    for prefix, module in model.named_modules():
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            name = f"{prefix}.{attribute}".lstrip(".")
            if not isinstance(parameter, DistTensor):
                found.setdefault(parameter, Sharded(name, [])).slots.append((module, attribute))
            elif not (nested and parameter._spec.guarded):
                raise LayoutError(f'The parameter "{name}" is sharded already; wrap a model once.')
    return found


def _at_rest(parameter: Tensor, mesh: Mesh, axes: Sequence[str]) -> Layout:
    """Split the first dim, whose pieces are contiguous, unless it is too short to give every rank a share."""
    shape = list(parameter.shape)
    if not shape:
        return Layout.of(mesh)
    dim = 0 if shape[0] >= mesh.count(axes) else shape.index(max(shape))
    return Layout.of(mesh).with_partition(dim, Partition.chunks(axes))


def _from_first_rank(tensor: Tensor, layout: Layout) -> Tensor:
    first = Layout.of(Mesh({"first": 1}, layout.mesh.ranks[:1]))
    plan = plan_for(tuple(tensor.shape), first, layout, tensor.dtype)
    return execute([plan], [tensor.detach().contiguous()], purpose="sending out the first rank's model")[0]


def _replace(parameter: Tensor, shard: DistTensor, record: Sharded) -> Tensor:
    """Make `parameter` itself the shard, so that an optimizer that already holds it goes on working."""
    layout, grad = shard.layout, parameter.grad
    new: Tensor = nn.Parameter(shard, parameter.requires_grad)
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
    record.install(new, in_use=False)
    new.grad = None if grad is None else reshard(grad.detach(), layout)
    if new.requires_grad:
        # A use outside its unit, as in a weight penalty, may give a gradient in any layout.
        new.register_hook(partial(_pin, layout=layout))
    return new


def _pin(grad: Tensor | None, layout: Layout) -> Tensor | None:
    return None if grad is None else reshard(grad, layout)
