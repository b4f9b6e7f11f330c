"""Turns a model's parameters into shards, and hooks its units. Both wrappers start here."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from meshwright.parallel.agreement import digest, require_same
from meshwright.parallel.unit import Slot, Unit, find_blocks
from meshwright.placement.errors import LayoutError, UnsupportedError
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Partition
from meshwright.reshard.executor import execute
from meshwright.reshard.planner import plan_for
from meshwright.reshard.world import check_mesh, communicator
from meshwright.tensor import torch_private
from meshwright.tensor.convert import reshard
from meshwright.tensor.dist_tensor import DistTensor, wrap
from meshwright.tensor.spec import spec_for


def check_arguments(function: str, model: nn.Module, mesh: Mesh) -> None:
    if not isinstance(model, nn.Module) or not isinstance(mesh, Mesh):
        raise TypeError(f"{function} takes a Module and a Mesh, not {type(model).__name__} and {type(mesh).__name__}.")
    check_mesh(mesh)
    if communicator().rank not in mesh:
        raise LayoutError(f"{function} was called on rank {communicator().rank}, which is not in {mesh}.")


def shard_model(model: nn.Module, mesh: Mesh, axes: Sequence[str], *, per_rank: bool) -> None:
    """Shard the first rank's parameters over `axes`, and give all ranks its buffers and its random state."""
    slots = _plain_parameters(model, nested=per_rank)
    buffers = list(model.buffers())
    if any(x.is_meta or nn.parameter.is_lazy(x) for x in (*slots, *buffers)):
        raise UnsupportedError("The model has meta or lazy tensors, which hold no values to shard. Load it first.")
    structure = digest((x.shape, x.dtype, x.requires_grad) for x in (*slots, *buffers))
    require_same(structure, mesh, "the model's shapes, dtypes or frozen parameters", "All must build the same model.")

    everywhere = Layout.of(mesh)
    seed = torch.get_rng_state().to(communicator().device)
    *values, seed = _from_first_rank([*buffers, seed], [everywhere] * (len(buffers) + 1))
    with torch.no_grad():
        for buffer, value in zip(buffers, values, strict=True):
            if not torch.equal(buffer, value):
                buffer.copy_(value)
    torch.set_rng_state(seed.cpu())

    for name, module, parameters in _units(model, list(slots)):
        layouts = [_at_rest(parameter, mesh, axes) for parameter in parameters]
        pieces = _from_first_rank(parameters, layouts)
        for parameter, layout, piece in zip(parameters, layouts, pieces, strict=True):
            _replace(parameter, wrap(piece, spec_for(tuple(parameter.shape), None, layout, per_rank)), slots[parameter])
        Unit(name, [slots[parameter] for parameter in parameters], mesh, per_rank, module is model).attach(module)


def _plain_parameters(model: nn.Module, *, nested: bool) -> dict[Tensor, list[Slot]]:
    """Each parameter that is still to be sharded, with its slots. `nested` allows parts that are fully sharded."""
    slots: dict[Tensor, list[Slot]] = defaultdict(list)
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if not isinstance(parameter, DistTensor):
                slots[parameter].append((module, name))
            elif not (nested and parameter._spec.guarded):
                raise LayoutError(
                    f'The parameter "{f"{prefix}.{name}".lstrip(".")}" is sharded already; wrap a model once.'
                )
    return slots


def _units(model: nn.Module, parameters: list[Tensor]) -> list[tuple[str, nn.Module, list[Tensor]]]:
    """Each block with the parameters that only it holds, then the model with all the others."""
    blocks = {block: name for name, block in find_blocks(model)}
    owners: dict[Tensor, set[nn.Module]] = defaultdict(set)

    def visit(module: nn.Module, owner: nn.Module) -> None:
        for parameter in module.parameters(recurse=False):
            owners[parameter].add(owner)
        for child in module.children():
            visit(child, child if owner is model and child in blocks else owner)

    visit(model, model)
    members = defaultdict(list)
    for parameter in parameters:
        members[owners[parameter].pop() if len(owners[parameter]) == 1 else model].append(parameter)
    return [(blocks.get(module, type(model).__name__), module, held) for module, held in members.items()]


def _at_rest(parameter: Tensor, mesh: Mesh, axes: Sequence[str]) -> Layout:
    """Split the first dim, whose pieces are contiguous, unless it is too short to give every rank a share."""
    shape = list(parameter.shape)
    if not shape:
        return Layout.of(mesh)
    dim = 0 if shape[0] >= mesh.count(axes) else shape.index(max(shape))
    return Layout.of(mesh).with_partition(dim, Partition.chunks(axes))


def _from_first_rank(tensors: Sequence[Tensor], layouts: Sequence[Layout]) -> list[Tensor]:
    first = Layout.of(Mesh({"first": 1}, layouts[0].mesh.ranks[:1]))
    plans = [plan_for(tuple(x.shape), first, layout, x.dtype) for x, layout in zip(tensors, layouts, strict=True)]
    return execute(plans, [x.detach() for x in tensors], purpose="sending out the first rank's model")


def _replace(parameter: Tensor, shard: DistTensor, slots: Sequence[Slot]) -> None:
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
    for module, name in slots:
        torch_private.set_parameter(module, name, new)
    new.grad = None if grad is None else reshard(grad.detach(), layout)
    if new.requires_grad:
        # A use outside its unit, as in a weight penalty, may give a gradient in any layout.
        new.register_hook(partial(_pin, layout=layout))


def _pin(grad: Tensor | None, layout: Layout) -> Tensor | None:
    return None if grad is None else reshard(grad, layout)
