"""Keeps a view that had to move data in step with the tensor that it views."""

from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import torch

from meshwright.base import torch_compat
from meshwright.base.errors import UnsupportedError
from meshwright.placement.layout import Layout
from meshwright.reshard.executor import execute
from meshwright.reshard.planner.search import plan_for
from meshwright.tensor.debug import Implicit
from meshwright.tensor.spec import Spec


@dataclass(slots=True)
class CopiedView:
    """`copy` holds, in `layout`, what a base tensor held after `seen` writes to it."""

    copy: torch.Tensor
    layout: Layout
    base: torch.Tensor
    base_spec: Spec
    base_memory: "AliasSet"
    seen: int = field(init=False)

    def __post_init__(self) -> None:
        self.seen = self.writes()

    def writes(self) -> int:
        """Those through DistTensors, and those straight to the piece."""
        return self.base_memory.writes + torch_compat.version(self.base)


class AliasSet:
    """Shared by a DistTensor and its true views."""

    __slots__ = ("_lent", "mirror", "origin", "uninitialized", "watched", "writes")

    def __init__(self, mirror: CopiedView | None = None) -> None:
        self.mirror = mirror
        self.watched = mirror is not None
        """Whether `before_read` has anything to do."""
        self.writes = 0
        self.uninitialized = False
        """It was made without values, for a parameter on meta."""
        self.origin: torch.Tensor | None = None
        """The piece that `from_local` lent, which must last for as long as any view can be written to."""
        self._lent: WeakValueDictionary[int, torch.Tensor] | None = None

    def lend(self, piece: torch.Tensor) -> None:
        """Autograd may save a plain view of `piece`. A write below autograd would not reach its version counter."""
        self._lent = WeakValueDictionary() if self._lent is None else self._lent
        self._lent[id(piece)] = piece

    def before_read(self) -> None:
        if (mirror := self.mirror) is None:
            return
        mirror.base_memory.before_read()
        if mirror.seen == mirror.writes():
            return
        # Catching up must not need other ranks: the reader may be `if rank == 0: print(view.item())`.
        if mirror.layout != mirror.base_spec.layout:
            raise UnsupportedError(
                f'This view had to copy a tensor of shape {mirror.base_spec.shape} from "{mirror.base_spec.layout}" '
                f'to "{mirror.layout}", and that tensor has changed since. Take the view again after the change.'
            )
        mirror.copy.copy_(mirror.base)
        mirror.seen = mirror.writes()
        self.writes += 1

    def after_write(self) -> None:
        self.writes += 1
        if self._lent:
            torch.autograd.graph.increment_version(list(self._lent.values()))
        if mirror := self.mirror:
            if mirror.seen != mirror.writes():
                raise UnsupportedError("One operator wrote to two views of a DistTensor; write to one at a time.")
            spec = mirror.base_spec
            way_back = plan_for(spec.shape, mirror.layout, spec.layout, mirror.copy.dtype)
            execute([way_back], [mirror.copy], [mirror.base], Implicit("a write through a view"))
            mirror.base_memory.after_write()
            mirror.seen = mirror.writes()


class Borrowed(AliasSet):
    """The memory of a plain tensor that stands in as a DistTensor. Autograd cannot see writes to the original."""

    __slots__ = ("original", "version")

    def __init__(self, original: torch.Tensor) -> None:
        super().__init__()
        self.watched = True
        self.original, self.version = original, torch_compat.version(original)

    def before_read(self) -> None:
        if torch_compat.version(self.original) != self.version:
            shape = tuple(self.original.shape)
            raise RuntimeError(f"A tensor of shape {shape} was modified in place between forward and backward.")
