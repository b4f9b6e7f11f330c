"""A unit is a module whose parameters are gathered together, for as long as it is being called."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from meshwright.parallel.agreement import require_same
from meshwright.parallel.gather import Gathered
from meshwright.placement.errors import UnsupportedError
from meshwright.placement.mesh import Mesh
from meshwright.tensor import torch_private

Slot = tuple[nn.Module, str]
"""A module and the name under which it holds a parameter. A tied parameter has several."""


@dataclass(eq=False)
class Unit:
    name: str
    slots: Sequence[Sequence[Slot]]
    mesh: Mesh
    per_rank: bool
    is_root: bool
    _calls: list[tuple[Gathered, Sequence[Tensor], list[int]] | None] = field(default_factory=list)

    def attach(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self._enter, prepend=True)
        module.register_forward_hook(self._leave, always_call=True)

    def _enter(self, module: nn.Module, args: Any) -> None:
        self._calls.append(None)
        if len(self._calls) > 1:
            return  # The module calls itself, and has its parameters already.
        if self.per_rank:
            # Each rank's own data steers its control flow, and blocks of one size could swap weights unnoticed.
            require_same(self.name[-100:], self.mesh, "which block to run", "All must call the same blocks in order.")
        shards = [getattr(*slots[0]) for slots in self.slots]
        gathered = Gathered(self.name, shards, self.mesh, self.per_rank)
        wholes = gathered.gather()
        self._calls[-1] = gathered, wholes, list(map(torch_private.version, wholes))
        self._install(wholes)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self._calls or not (call := self._calls.pop()):
            return
        gathered, wholes, versions = call
        self._install(gathered.shards)
        if versions != list(map(torch_private.version, wholes)):
            raise UnsupportedError(
                f"{self.name} writes to a parameter in its forward, which its shards would not keep."
            )
        # Backward starts at the root, and a recomputation is about to use its parameters: neither gains by a release.
        if not self.is_root and not torch_private.in_backward():
            gathered.release(wholes, list(_tensors_in(output, set())))

    def _install(self, tensors: Sequence[Tensor]) -> None:
        for slots, tensor in zip(self.slots, tensors, strict=True):
            for module, name in slots:
                torch_private.set_parameter(module, name, tensor)


def find_blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """A model's repeated blocks: the outermost members of a ModuleList or Sequential that can be called."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList | nn.Sequential) and type(child).forward is not nn.Module.forward:
            yield prefix + name, child
        else:
            yield from find_blocks(child, f"{prefix}{name}.")


def _tensors_in(value: Any, seen: set[int]) -> Iterator[Tensor]:
    """The tensors that a module returned, in containers or in the fields of a dataclass."""
    if isinstance(value, Tensor):
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, Mapping):
            items = list(value.values())
        elif isinstance(value, list | tuple):
            items = list(value)
        else:
            items = [getattr(value, name, None) for name in getattr(value, "__dataclass_fields__", ())]
        for item in items:
            yield from _tensors_in(item, seen)
