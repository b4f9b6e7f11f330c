"""What one mesh axis does to a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

from meshwright.base import limits
from meshwright.base.errors import LayoutError
from meshwright.base.integers import integer, integers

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
        object.__setattr__(self, "dim", _dim(self.dim, "Shard's"))
        if self.sizes is not None:
            object.__setattr__(self, "sizes", _sizes(self.sizes, "Shard's"))

    def __repr__(self) -> str:
        return f"Shard({self.dim})" if self.sizes is None else f"Shard({self.dim}, sizes={self.sizes})"


@dataclass(frozen=True, slots=True)
class Zigzag:
    """`dim` in 2n pieces, as `torch.tensor_split` cuts; rank i holds pieces i and 2n-1-i.

    Under a causal mask this gives every rank the same work.
    """

    dim: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", _dim(self.dim, "Zigzag's"))

    def __repr__(self) -> str:
        return f"Zigzag({self.dim})"


@dataclass(frozen=True, slots=True)
class Striped:
    """`dim` dealt out in turns, `block` indices at a time: of n ranks, rank i holds blocks i, i+n, i+2n and so on."""

    dim: int
    block: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", _dim(self.dim, "Striped's"))
        object.__setattr__(self, "block", integer(self.block, "Striped's block", 1))
        limits.DIM_SIZE.check(self.block, "Striped's block")

    def __repr__(self) -> str:
        return f"Striped({self.dim})" if self.block == 1 else f"Striped({self.dim}, block={self.block})"


@dataclass(frozen=True, slots=True)
class Sections:
    """`dim` as consecutive sections of these `sizes`, each cut as `Shard` would cut it alone.

    A rank's piece of a fused QKV weight is then its queries, its keys and its values, in that order.
    """

    dim: int
    sizes: Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", _dim(self.dim, "Sections'"))
        object.__setattr__(self, "sizes", _sizes(self.sizes, "Sections'"))

    def __repr__(self) -> str:
        return f"Sections({self.dim}, sizes={self.sizes})"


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

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", _dim(self.dim, "Compound's"))
        if not isinstance(self.notation, str):
            raise LayoutError(f'Compound\'s notation must be text, such as "tp*dp", not {self.notation!r}.')


Placement = Replicate | Shard | Zigzag | Striped | Sections | Partial | Compound


def _dim(dim: int, whose: str) -> int:
    number = integer(dim, f"{whose} dim")
    limits.TENSOR_DIMS.check(max(number + 1, -number), f"The number of tensor dims that {whose} dim takes")
    return number


def _sizes(sizes: Sequence[int], whose: str) -> tuple[int, ...]:
    numbers = integers(sizes, f"{whose} sizes", 0, limits.RANKS)
    if not numbers:
        raise LayoutError(f"{whose} sizes are empty.")
    limits.DIM_SIZE.check(sum(numbers), f"The sum of {whose} sizes")
    return numbers
