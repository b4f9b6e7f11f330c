"""A unit is a module that gathers the parameters below it, for as long as it is being called."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from meshwright.parallel.containers import tensor_paths
from meshwright.parallel.gather import Gathered
from meshwright.parallel.saved import SavedParameters
from meshwright.placement.errors import LayoutError
from meshwright.placement.mesh import Mesh
from meshwright.tensor import torch_private
from meshwright.tensor.dist_tensor import DistTensor, piece_of


@dataclass(eq=False)
class Sharded:
    """One parameter, by the modules and attributes that hold it. A tied parameter has several."""

    name: str
    slots: list[tuple[nn.Module, str]]
    in_use: bool = False

    def at_rest(self) -> DistTensor:
        shard, *ties = (getattr(module, attribute, None) for module, attribute in self.slots)
        if not isinstance(shard, DistTensor) or any(tie is not shard for tie in ties):
            raise LayoutError(
                f'The parameter "{self.name}" was replaced after the model was wrapped. Replace it before, '
                "or copy values into it, as load_state_dict does without assign=True."
            )
        return shard

    def install(self, tensor: Tensor, *, in_use: bool) -> None:
        self.in_use = in_use
        for module, attribute in self.slots:
            torch_private.set_parameter(module, attribute, tensor)


@dataclass(eq=False)
class Unit:
    """Stands in for a module's forward. Unlike a pair of hooks, it cleans up after Ctrl-C too."""

    forward: Callable[..., Any]
    name: str
    parameters: Sequence[Sharded]
    mesh: Mesh
    per_rank: bool
    is_root: bool

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.forward, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        needed = [parameter for parameter in self.parameters if not parameter.in_use]
        if not needed:
            return self.forward(*args, **kwargs)
        shards = [parameter.at_rest() for parameter in needed]
        gathered = Gathered(self.name, shards, self.mesh, self.per_rank)
        with gathered.in_use() as wholes:
            try:
                for parameter, whole in zip(needed, wholes, strict=True):
                    parameter.install(whole, in_use=True)
                return self._run(gathered, wholes, args, kwargs)
            finally:
                for parameter, shard in zip(needed, shards, strict=True):
                    parameter.install(shard, in_use=False)

    def _run(self, gathered: Gathered, wholes: Sequence[Tensor], args: Any, kwargs: Any) -> Any:
        if not SavedParameters.can_apply():
            return self.forward(*args, **kwargs)
        saved = SavedParameters(self.name, gathered.shards, [piece_of(x).detach() for x in wholes], gathered.pieces)
        with saved:
            output = self.forward(*args, **kwargs)
        # Backward starts at the root, and a recomputation is about to use its parameters: neither gains by a release.
        if gathered.communicates and not self.is_root and not torch_private.in_backward():
            saved.release([tensor for _, tensor in tensor_paths(output)])
        return output


torch_private.keep_from_compiler(Unit.__call__)


def attach_units(model: nn.Module, sharded: dict[Tensor, Sharded], mesh: Mesh, per_rank: bool) -> None:
    """Make every module a unit for the parameters below it, leaving those of repeated blocks to the blocks.

    Usually only the model and its blocks find anything left to gather. The others do when they are called alone,
    as by activation checkpointing.
    """
    blocks = dict.fromkeys(_blocks(model))

    def below(module: nn.Module) -> dict[Sharded, None]:
        found = dict.fromkeys(sharded[p] for p in module.parameters(recurse=False) if p in sharded)
        for child in module.children():
            found |= {} if child in blocks else below(child)
        return found

    # A parameter that is tied across blocks is the model's, so that it is gathered and reduced once.
    uses = Counter(parameter for block in blocks for parameter in below(block))
    tied = dict.fromkeys(parameter for parameter, count in uses.items() if count > 1)
    for name, module in model.named_modules():
        parameters = list(below(module) | tied if module is model else below(module))
        label = f'{type(module).__name__} "{name}"' if name else type(module).__name__
        for entry in torch_private.entry_points(module) if parameters and _is_callable(module) else ():
            setattr(module, entry, Unit(getattr(module, entry), label, parameters, mesh, per_rank, not name))


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of a ModuleList or Sequential that can be called."""
    for child in module.children():
        if isinstance(module, nn.ModuleList | nn.Sequential) and _is_callable(child):
            yield child
        else:
            yield from _blocks(child)


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward
