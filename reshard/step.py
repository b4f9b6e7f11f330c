"""The edges of the planner's graph: one round of messages from one layout to another, and its cost."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

from meshwright.placement.layout import Layout, Shape
from meshwright.placement.region import Region, overlap, volume
from meshwright.reshard.transfer import demand, reduced, regions

Kind = Literal[
    "relabel", "slice", "defer", "all-gather", "all-to-all", "permute", "reduce-scatter", "all-reduce", "exchange"
]


class Cost(NamedTuple):
    """What the planner minimises, most important first. Each part adds up over a plan's steps."""

    busiest: int = 0
    """Elements that the busiest rank receives."""
    total: int = 0
    messages: int = 0
    steps: int = 0
    exchanges: int = 0
    """Steps that match no collective."""

    @property
    def weight(self) -> int:
        """One integer that adds and compares as the parts do."""
        return sum(part << 96 * place for place, part in enumerate(reversed(self)))


@dataclass(frozen=True, slots=True)
class Step:
    """One move of a tensor of `shape`. `kind` names the pattern that its transfers form.

    "defer" turns replicas or pieces into terms of a pending reduction, with no message.
    """

    kind: Kind
    shape: Shape
    src: Layout
    dst: Layout
    elements_received: tuple[int, ...] = field(compare=False, repr=False)
    """For each rank of the destination mesh, in its order."""
    cost: Cost = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f'{self.kind} of {self.shape} from "{self.src}" to "{self.dst}"'


@lru_cache(maxsize=8192)
def step_between(shape: Shape, src: Layout, dst: Layout) -> Step | None:
    """The single step from one bound layout to another, if there is one."""
    if dst.pending and (src.mesh != dst.mesh or not set(dst.pending) <= set(src.pending)):
        if not _can_defer(shape, src, dst):
            return None
        return Step("defer", shape, src, dst, (0,) * dst.mesh.size, Cost(steps=1))
    elements, messages = zip(*demand(shape, src, dst).values(), strict=True)
    kind = _kind(shape, src, dst, moves=any(elements))
    cost = Cost(max(elements), sum(elements), sum(messages), 1, kind == "exchange")
    return Step(kind, shape, src, dst, elements, cost)


def _can_defer(shape: Shape, src: Layout, dst: Layout) -> bool:
    if src.mesh != dst.mesh or not set(src.pending) <= set(dst.pending):
        return False
    # A piece becomes a term of a sum when it is padded with zeros. The other reductions start from replicas.
    padded = {axis for axis, op in dst.pending if op == "sum"}
    same_axes = set(src.split_axes) - padded == set(dst.split_axes)
    return same_axes and _inside(regions(src, shape), regions(dst, shape))


def _kind(shape: Shape, src: Layout, dst: Layout, moves: bool) -> Kind:
    held, wanted = regions(src, shape), regions(dst, shape)
    if not moves:
        return "relabel" if held == wanted else "slice"
    if reduced(src, dst):
        return "all-reduce" if held == wanted else "reduce-scatter" if _inside(wanted, held) else "exchange"
    if held.keys() == wanted.keys() and _inside(held, wanted):
        return "all-gather"
    if held.keys() == wanted.keys() and set(held.values()) == set(wanted.values()):
        return "permute"
    return "all-to-all" if src.mesh == dst.mesh and set(src.split_axes) == set(dst.split_axes) else "exchange"


def _inside(inner: dict[int, Region], outer: dict[int, Region]) -> bool:
    return all(rank in outer and volume(overlap(part, outer[rank])) == volume(part) for rank, part in inner.items())
