"""Refuses to let other code parallelize a sharded model again. It would take each rank's shards for whole copies."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from meshwright.base import torch_compat
from meshwright.base.errors import UnsupportedError
from meshwright.parallel.forward_wrapper import Args, Kwargs, Method, wrap_method, wrappers_of
from meshwright.placement.mesh import Mesh
from meshwright.tensor.dist_tensor import DistTensor

caller_checks: list[Callable[[nn.Module], None]] = []
"""Integrations add functions here. Each raises if code that knows nothing of meshes is moving or calling the model."""

_REMEDY = (
    'Leave it out: the "dp" and "fsdp" axes of the mesh do its work. If a trainer has added it, use '
    "on_mesh(Trainer, mesh) or Lightning's MeshStrategy(mesh). With accelerate, do not pass the model to `prepare`; "
    "docs/lightning.md has the recipe."
)


def guard(model: nn.Module, mesh: Mesh) -> None:
    """From now on, raise when the model is handed to torch's data parallelism or to a trainer that knows no meshes."""
    _watch_submodules()
    if not any(isinstance(x, _BeforeMove) for x in wrappers_of(model, torch_compat.APPLY_TO_TENSORS)):
        wrap_method(model, torch_compat.APPLY_TO_TENSORS, _BeforeMove(model, mesh))
        wrap_method(model, torch_compat.REPLICATE, _refuse_replica)


def check_caller(model: nn.Module, mesh: Mesh) -> None:
    """Raise if the code that is using the model would handle its shards wrongly."""
    if (running := torch_compat.running_ddp()) is not None and model in running.modules():
        _check_data_parallel(running, running.module)
    for check in caller_checks if mesh.size > 1 else ():
        check(model)


def check_parts(model: nn.Module) -> None:
    """Raise if a model that is about to be wrapped is or has a DistributedDataParallel, or steps in backward."""
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise UnsupportedError(f"A model inside DistributedDataParallel cannot be put on a mesh. {_REMEDY}")
    for name, x in model.named_parameters():
        # Its hook is on the parameter's autograd node, which the shard does not get, so it would never step.
        if torch_compat.steps_in_backward(x) and not isinstance(x, DistTensor):
            raise UnsupportedError(
                f'"{name}" has an optimizer from _apply_optimizer_in_backward. Call that after wrapping the model.'
            )


@dataclass(eq=False)
class _BeforeMove:
    """A wrapper of the method behind `to`. A trainer moves the model first, so it is stopped before it does harm."""

    model: nn.Module
    mesh: Mesh

    def __call__(self, method: Method, args: Args, kwargs: Kwargs) -> Any:
        check_caller(self.model, self.mesh)
        return method(*args, **kwargs)


def _refuse_replica(method: Method, args: Args, kwargs: Kwargs) -> Any:
    raise UnsupportedError(f"DataParallel cannot copy a model that is on a mesh to other devices. {_REMEDY}")


@cache
def _watch_submodules() -> None:
    def check(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        # Both store their module before they send or copy anything.
        if isinstance(parent, DistributedDataParallel | nn.DataParallel) and child is not None:
            _check_data_parallel(parent, child)

    nn.modules.module.register_module_module_registration_hook(check)


def _check_data_parallel(wrapper: nn.Module, module: nn.Module) -> None:
    """Raise if the wrapper would treat a sharded parameter as a replica. In a lone process it changes nothing."""
    is_ddp = isinstance(wrapper, DistributedDataParallel)
    replicas = wrapper.process_group.size() if isinstance(wrapper, DistributedDataParallel) else 1
    ignored: Collection[str] = getattr(wrapper, "parameters_to_ignore", ())
    for name, x in module.named_parameters():
        if isinstance(x, DistTensor) and name not in ignored and max(replicas, x.layout.mesh.size) > 1:
            raise UnsupportedError(
                f"{'DistributedDataParallel' if is_ddp else 'DataParallel'} was given a model whose parameter "
                f'"{name}" is on {x.layout.mesh} already. {_REMEDY}'
            )
