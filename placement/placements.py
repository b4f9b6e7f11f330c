"""What one mesh axis does to a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

from meshwright.placement.errors import LayoutError
from meshwright.placement.mesh import integer

REDUCTIONS = ("sum", "avg", "max", "min")


@dataclass(frozen=True, slots=True)
class Replicate:
    """Every rank along the axis holds the same values."""


@dataclass(frozen=True, slots=True)
class Shard:
    """Consecutive pieces of `dim`: of the given `sizes`, or as `torch.chunk` cuts, so the last may be empty."""

    dim: int
    sizes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", integer(self.dim, "Shard's dim"))
        if self.sizes is not None:
            object.__setattr__(self, "sizes", tuple(integer(size, "Each of Shard's sizes", 0) for size in self.sizes))

    def __repr__(self) -> str:
        return f"Shard({self.dim})" if self.sizes is None else f"Shard({self.dim}, sizes={self.sizes})"


@dataclass(frozen=True, slots=True)
class Zigzag:
    """`dim` in 2n pieces, as `torch.tensor_split` cuts; rank i holds pieces i and 2n-1-i.

    Under a causal mask this gives every rank the same work.
    """

    dim: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", integer(self.dim, "Zigzag's dim"))

    def __repr__(self) -> str:
        return f"Zigzag({self.dim})"


@dataclass(frozen=True, slots=True)
class Partial:
    """The tensor is the sum, avg, max or min of what the ranks along the axis hold."""

    op: str = "sum"

    def __post_init__(self) -> None:
        if self.op not in REDUCTIONS:
            raise LayoutError(f"Partial takes one of {', '.join(REDUCTIONS)}, not {self.op!r}.")


@dataclass(frozen=True, slots=True)
class Compound:
    """The axis helps to split `dim` in a way that only the notation can say, such as "tp*dp" on a (dp, tp) mesh.

    `Layout.placements` gives this where Shard or Zigzag would hide an order or a merged dim.
    """

    dim: int
    notation: str


Placement = Replicate | Shard | Zigzag | Partial | Compound
