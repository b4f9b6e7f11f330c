"""Tracks which DistTensors share memory, counts the writes to it, and keeps views in step with what they view.

On one device a view shares its base's memory. A view of a DistTensor may need another layout than its base has, and
then holds a copy. To keep one device's behaviour, a write to such a copied view is sent back to the base, and a read
of it first checks whether the base has changed.
"""

from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import torch

from meshwright.base import torch_compat
from meshwright.base.errors import UnsupportedError
from meshwright.placement.layout import Layout
from meshwright.reshard.executor import execute
from meshwright.reshard.planner.search import plan_for
from meshwright.tensor.debug import ImplicitTag
from meshwright.tensor.spec import Spec


@dataclass(slots=True)
class CopiedView:
    """A view that holds a copy of its base. `copy` and `base` are local shards, and `copy` is in `layout`."""

    copy: torch.Tensor
    layout: Layout
    base: torch.Tensor
    base_spec: Spec
    base_aliases: "AliasSet"
    synced_at: int = field(init=False)
    """The base's write count when the copy last had the same values."""

    def __post_init__(self) -> None:
        self.mark_synced()

    def mark_synced(self) -> None:
        self.synced_at = self.base_aliases.write_count(self.base)

    def is_stale(self) -> bool:
        return self.synced_at != self.base_aliases.write_count(self.base)


class AliasSet:
    """The state that a DistTensor shares with all DistTensors that view the same local memory."""

    __slots__ = ("_plain_aliases", "checks_reads", "copied_view", "from_local_shard", "uninitialized", "writes")

    def __init__(self, copied_view: CopiedView | None = None) -> None:
        self.copied_view = copied_view
        self.checks_reads = copied_view is not None
        """Whether `before_read` has anything to do, so that dispatch can skip the call."""
        self.writes = 0
        """The number of writes through DistTensors. Other modules read it through `write_count`."""
        self.uninitialized = False
        """Whether the memory was allocated without values, for a parameter on the meta device."""
        self.from_local_shard: torch.Tensor | None = None
        """The tensor that `from_local` shares memory with. It is kept for as long as any view can be written to."""
        self._plain_aliases: WeakValueDictionary[int, torch.Tensor] | None = None

    def write_count(self, local: torch.Tensor) -> int:
        """Return `dist_tensor.write_count` of the DistTensor that has this alias set and the local shard `local`.

        It serves code that may not keep the DistTensor itself. Writes through a DistTensor run below autograd, where
        torch does not count them, and torch alone sees those made straight to the shard, so the two counts are added.
        """
        return self.writes + torch_compat.version(local)

    def add_plain_alias(self, local: torch.Tensor) -> None:
        """Record that plain tensors outside any DistTensor share the memory and the version counter of `local`.

        Autograd may save one of them for backward. A write through a DistTensor would not reach that counter, so
        `after_write` increments it.
        """
        if self._plain_aliases is None:
            self._plain_aliases = WeakValueDictionary()
        self._plain_aliases[id(local)] = local

    def before_read(self) -> None:
        """Bring a copied view up to date with its base, or raise if that would need communication."""
        if (view := self.copied_view) is None:
            return
        view.base_aliases.before_read()
        if not view.is_stale():
            return
        # Catching up must not need other ranks: the reader may be `if rank == 0: print(view.item())`.
        if view.layout != view.base_spec.layout:
            raise UnsupportedError(
                f'This view had to copy a tensor of shape {view.base_spec.shape} from "{view.base_spec.layout}" '
                f'to "{view.layout}", and that tensor has changed since. Take the view again after the change.'
            )
        view.copy.copy_(view.base)
        view.mark_synced()
        self.writes += 1

    def after_write(self) -> None:
        """Count a write through a DistTensor. If it went to a copied view, send the new values back to the base."""
        self.writes += 1
        if self._plain_aliases:
            torch.autograd.graph.increment_version(list(self._plain_aliases.values()))
        if view := self.copied_view:
            if view.is_stale():
                raise UnsupportedError("One operator wrote to two views of a DistTensor; write to one at a time.")
            spec = view.base_spec
            write_back = plan_for(spec.shape, view.layout, spec.layout, view.copy.dtype)
            execute([write_back], [view.copy], [view.base], ImplicitTag("a write through a view"))
            view.base_aliases.after_write()
            view.mark_synced()

    def after_write_elsewhere(self) -> None:
        """Count a write on a rank outside the mesh, which holds no values but must keep the same count as the rest."""
        self.writes += 1


class PlainOperandAliases(AliasSet):
    """The alias set of a replicated DistTensor that shares the memory of a plain operand.

    Autograd saves the DistTensor, and so cannot see writes to the plain tensor. This class raises its error instead.
    """

    __slots__ = ("plain", "version")

    def __init__(self, plain: torch.Tensor) -> None:
        super().__init__()
        self.checks_reads = True
        self.plain, self.version = plain, torch_compat.version(plain)

    def before_read(self) -> None:
        if torch_compat.version(self.plain) != self.version:
            shape = tuple(self.plain.shape)
            raise RuntimeError(f"A tensor of shape {shape} was modified in place between forward and backward.")
