"""Keeps a view that had to move data in step with the tensor that it views."""

from dataclasses import dataclass

import torch

from meshwright.placement.errors import UnsupportedError
from meshwright.placement.layout import Layout
from meshwright.reshard.executor import execute
from meshwright.reshard.planner import plan_for
from meshwright.tensor.spec import Spec


@dataclass(slots=True)
class Mirror:
    """`copy` holds, in `layout`, what a base tensor held after `seen` writes to it."""

    copy: torch.Tensor
    layout: Layout
    base: torch.Tensor
    base_spec: Spec
    base_memory: "Memory"
    seen: int


class Memory:
    """Shared by a DistTensor and its true views."""

    __slots__ = ("mirror", "writes")

    def __init__(self, mirror: Mirror | None = None) -> None:
        self.mirror = mirror
        self.writes = 0

    def before_read(self) -> None:
        if (mirror := self.mirror) is None:
            return
        mirror.base_memory.before_read()
        if mirror.seen == mirror.base_memory.writes:
            return
        # Catching up must not need other ranks: the reader may be `if rank == 0: print(view.item())`.
        if mirror.layout != mirror.base_spec.layout:
            raise UnsupportedError(
                f'This view had to copy a tensor of shape {mirror.base_spec.shape} from "{mirror.base_spec.layout}" '
                f'to "{mirror.layout}", and that tensor has changed since. Take the view again after the change.'
            )
        mirror.copy.copy_(mirror.base)
        mirror.seen = mirror.base_memory.writes
        self.writes += 1

    def after_write(self) -> None:
        self.writes += 1
        if mirror := self.mirror:
            spec = mirror.base_spec
            execute([plan_for(spec.shape, mirror.layout, spec.layout, mirror.copy.dtype)], [mirror.copy], [mirror.base])
            mirror.base_memory.after_write()
            mirror.seen = mirror.base_memory.writes
