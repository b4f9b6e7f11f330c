"""Defines `Plan`, which holds the steps from one layout to another and reports what they cost."""

from dataclasses import dataclass, field
from functools import cached_property

import torch

from meshwright.placement.layout import Layout, Shape
from meshwright.placement.mesh import Mesh
from meshwright.placement.picture import Picture, draw_svg
from meshwright.placement.topology import Topology
from meshwright.reshard.planner.cost import least_elements
from meshwright.reshard.planner.memory import peak_bytes
from meshwright.reshard.planner.rank_schedule import ScheduledStep
from meshwright.reshard.planner.shard_table import shard_table
from meshwright.reshard.planner.step import Step, weight
from meshwright.reshard.planner.tiling import Tiling

Reach = tuple[frozenset[Mesh], frozenset[str]]
"""This pairs a plan's meshes with the axes along which its point-to-point messages travel, if it has one mesh."""


@dataclass(frozen=True)
class Plan:
    """Says how a tensor of this shape and dtype gets from `src` to `dst`. Printing it lists the steps."""

    shape: Shape
    dtype: torch.dtype
    src: Layout
    dst: Layout
    steps: tuple[Step, ...]
    topology: Topology | None
    memory_limit: int | None
    native: bool = field(repr=False)
    """This is true if it was planned for a back end with native collectives."""
    tiling: Tiling | None = field(repr=False)
    schedules: dict[int, list[ScheduledStep]] = field(default_factory=dict, compare=False, repr=False)
    """The executor caches here the schedule of each rank that has run the plan."""

    @property
    def bytes_received(self) -> dict[int, int]:
        """The bytes that each rank of either mesh receives from others."""
        received = dict.fromkeys(sorted({*self.src.mesh.ranks, *self.dst.mesh.ranks}), 0)
        for step in self.steps:
            if step.received is not None:
                for rank, count in zip(step.dst.mesh.ranks, step.received.tolist(), strict=True):
                    received[rank] += count
        return received

    @property
    def lower_bound(self) -> int:
        """The busiest rank receives at least these bytes under any plan. With a reduction, the best may need more."""
        return (
            least_elements(shard_table(self.shape, self.src), shard_table(self.shape, self.dst))[0]
            * self.dtype.itemsize
        )

    @property
    def bytes_between_hosts(self) -> int:
        return sum(step.inter_node_bytes for step in self.steps)

    @cached_property
    def peak_bytes(self) -> int:
        """The most memory that a rank takes beyond its old and new shards. Finding it lists every rank's messages."""
        return peak_bytes(self.steps, self.dtype, self.tiling)

    @property
    def parts(self) -> int:
        """The number of parts in which the tensor takes the steps, one part after another."""
        return self.tiling.count if self.tiling else 1

    @property
    def seconds(self) -> float:
        """The time that the links take: those of the topology, or nominal ones on a single host."""
        return sum(map(self._seconds, self.steps))

    @cached_property
    def rounds(self) -> int:
        return self.parts * sum(step.cost.rounds for step in self.steps)

    @cached_property
    def reach(self) -> Reach:
        axes = frozenset(axis for step in self.steps for axis in step.direct_axes)
        return frozenset([self.src.mesh, self.dst.mesh]), axes

    @cached_property
    def weight(self) -> int:
        """Return the cost as one number, in which the bytes to the busiest rank count most."""
        return sum(weight(*step.cost) for step in self.steps)

    def pictures(self) -> list[Picture]:
        """Return pictures of which rank holds what, at the start and after each step."""
        tables = [("", shard_table(self.shape, self.src)), *((f"{n}. ", s.after) for n, s in enumerate(self.steps, 1))]
        found = []
        for number, table in tables:
            title = f'{number}"{table.layout.notation(len(self.shape))}"' + ", sharded inside hosts" * bool(
                table.intra_node
            )
            found.append(table.layout.draw(title, table.cuts))
        return found

    def svg(self) -> str:
        """Return an SVG image of the layout before and after each step, with the plan's text below."""
        return draw_svg(self.pictures(), str(self).splitlines())

    _repr_svg_ = svg

    def _seconds(self, step: Step) -> float:
        return step.seconds + (self.parts - 1) * step.latency

    def __str__(self) -> str:
        ndim, dtype = len(self.shape), str(self.dtype).removeprefix("torch.")
        lines = [f'{self.shape} {dtype} from "{self.src.notation(ndim)}" on {self.src.mesh}']
        for number, step in enumerate(self.steps, 1):
            where = "" if step.src.mesh == step.dst.mesh else f" on {step.dst.mesh}"
            if intra_node := step.after.intra_node:
                where += f", with dim {intra_node.dim} sharded inside each host"
            cost = "no messages"
            if step.cost.rounds:
                sent = f"as a native {step.collective.kind}" if step.collective else f"{step.cost.messages:,} messages"
                cost = f"{step.cost.busiest:,} bytes to the busiest rank, {sent}"
                cost += self._links(step.inter_node_bytes, self._seconds(step))
            lines.append(f'  {number}. {step.kind} to "{step.dst.notation(ndim)}"{where}: {cost}')
        if not self.steps:
            lines.append("  already there")
        total = f"  in all: {max(self.bytes_received.values()):,} bytes to the busiest rank"
        lines.append(f"{total} (lower bound {self.lower_bound:,}){self._links(self.bytes_between_hosts, self.seconds)}")
        if self.parts > 1:
            lines.append(f"  in {self.parts:,} parts, to stay within {self.memory_limit:,} bytes of scratch memory")
        return "\n".join(lines)

    def _links(self, inter_node_bytes: int, seconds: float) -> str:
        scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
        between = f", {inter_node_bytes:,} bytes between hosts" if self.topology else ""
        return f"{between}, about {seconds * scale:.1f} {unit}"
