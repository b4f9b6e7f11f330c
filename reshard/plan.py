"""A plan: the steps from one layout to another."""

from dataclasses import dataclass

import torch

from meshwright.placement.layout import Layout, Shape
from meshwright.reshard.step import Step


@dataclass(frozen=True)
class Plan:
    """How a tensor of this shape and dtype gets from `src` to `dst`. Printing it lists the steps."""

    shape: Shape
    dtype: torch.dtype
    src: Layout
    dst: Layout
    steps: tuple[Step, ...]

    @property
    def bytes_received(self) -> dict[int, int]:
        """The bytes that each rank of either mesh receives from others."""
        received = dict.fromkeys(sorted({*self.src.mesh.ranks, *self.dst.mesh.ranks}), 0)
        for step in self.steps:
            for rank, elements in zip(step.dst.mesh.ranks, step.elements_received, strict=True):
                received[rank] += elements * self.dtype.itemsize
        return received

    @property
    def weight(self) -> int:
        """The cost as one number, in which the bytes to the busiest rank count most."""
        return sum(step.cost.weight for step in self.steps) * self.dtype.itemsize

    @property
    def communicates(self) -> bool:
        return any(step.cost.messages for step in self.steps)

    def __str__(self) -> str:
        def name(layout: Layout, before: Layout | None) -> str:
            mesh = "" if before and before.mesh == layout.mesh else f" on {layout.mesh}"
            return f'"{layout.notation(len(self.shape))}"{mesh}'

        lines = [f"{self.shape} {str(self.dtype).removeprefix('torch.')} from {name(self.src, None)}"]
        for number, step in enumerate(self.steps, 1):
            lines.append(
                f"  {number}. {step.kind} to {name(step.dst, step.src)}: "
                f"{step.cost.busiest * self.dtype.itemsize:,} bytes to the busiest rank, {step.cost.messages} messages"
            )
        return "\n".join(lines if self.steps else [*lines, "  already there"])
