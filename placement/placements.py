"""Defines the placements, each of which says what one mesh axis does to a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

from meshwright.base import limits
from meshwright.base.errors import LayoutError
from meshwright.base.integers import integer, integers

REDUCTIONS = ("sum", "avg", "max", "min")


@dataclass(frozen=True, slots=True)
class Replicate:
    """Gives every rank along the mesh axis the same values.

    >>> mw.Layout(mw.Mesh({"dp": 2}), [mw.Replicate()]).regions((4,))
    {0: ((range(0, 4),),), 1: ((range(0, 4),),)}
    """


@dataclass(frozen=True, slots=True)
class Shard:
    """Gives each rank along the mesh axis a consecutive part of a tensor dim.

    Args:
        dim: The tensor dim to split. A negative one counts from the end.
        sizes: The length of each rank's shard. By default the dim is cut as `torch.chunk` cuts it, so the last shards
            may be shorter or empty.

    >>> mesh = mw.Mesh({"tp": 2})
    >>> mw.Layout(mesh, [mw.Shard(1)]).local_shape((3, 8), rank=0)
    (3, 4)
    >>> mw.Layout(mesh, [mw.Shard(1, sizes=[7, 1])]).local_shape((3, 8), rank=0)
    (3, 7)
    """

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
    """Gives each rank an early and a late part of a dim, so that all have the same work under a causal mask.

    For n ranks, the dim is cut into 2n chunks as `torch.tensor_split` cuts it. Rank i holds chunks i and 2n-1-i.

    Args:
        dim: The tensor dim to split, usually the sequence.

    >>> mw.Layout(mw.Mesh({"cp": 2}), [mw.Zigzag(0)]).region((8,), rank=0)
    ((range(0, 2), range(6, 8)),)
    """

    dim: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", _dim(self.dim, "Zigzag's"))

    def __repr__(self) -> str:
        return f"Zigzag({self.dim})"


@dataclass(frozen=True, slots=True)
class Striped:
    """Deals a dim out in turns. Of n ranks, rank i holds blocks i, i+n, i+2n and so on.

    Args:
        dim: The tensor dim to split.
        block: The number of consecutive indices in a block.

    >>> mw.Layout(mw.Mesh({"cp": 2}), [mw.Striped(0, block=2)]).region((8,), rank=1)
    ((range(2, 4), range(6, 8)),)
    """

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
    """Treats a dim as consecutive sections, and cuts each as `Shard` would cut it alone.

    A rank's shard of a fused QKV weight is then its queries, its keys and its values, in that order.

    Args:
        dim: The tensor dim to split.
        sizes: The length of each section. They add up to the dim's length.

    >>> mw.Layout(mw.Mesh({"tp": 2}), [mw.Sections(0, [8, 2, 2])]).region((12,), rank=0)
    ((range(0, 4), range(8, 9), range(10, 11)),)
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
    """Says that each rank along the mesh axis holds a partial value, and that the tensor is their reduction.

    Args:
        op: The reduction: "sum", "avg", "max" or "min".

    >>> layout = mw.Layout(mw.Mesh({"tp": 2}), [mw.Partial("sum")])
    >>> mw.simulate(lambda: mw.from_local(torch.tensor([1 + mw.rank()]), layout).full(), 2)
    [tensor([3]), tensor([3])]
    """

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
