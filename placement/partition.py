"""Describes how one tensor dim is divided among ranks.

A split cuts a length over a mesh axis. Splits nest: each cuts the shards that the one before it left. A dim that came
from merging dims is a product of factors, each with its own splits, so that a merge never has to move data.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from math import prod
from typing import Literal

from meshwright.base import limits
from meshwright.base.errors import LayoutError
from meshwright.base.printable import excerpt
from meshwright.placement.mesh import Mesh
from meshwright.placement.region import Span, length, select_each, span_of, union


@dataclass(frozen=True, slots=True)
class Split:
    """Cuts a length over a mesh axis. "ranges", which lists every shard outright, and "sections" may span several."""

    kind: Literal["chunk", "zigzag", "striped", "sizes", "sections", "ranges"]
    axes: tuple[str, ...]
    sizes: tuple[int, ...] = ()
    ranges: tuple[Span, ...] = ()
    block: int = 1

    def cut(self, size: int, count: int) -> Sequence[Span]:
        """Return the `count` shards of range(size)."""
        whole = range(size)
        if self.kind == "chunk" or (self.kind == "striped" and count == 1):
            return [span_of([part]) for part in _chunks(whole, count)]
        if self.kind == "zigzag":
            parts = even_parts(size, 2 * count)
            return [span_of([parts[i], parts[-1 - i]]) for i in range(count)]
        if self.kind == "striped":
            starts = whole[:: self.block]
            return [span_of(whole[start : start + self.block] for start in starts[i::count]) for i in range(count)]
        axes = "*".join(self.axes)
        if self.kind != "ranges" and sum(self.sizes) != size:
            raise LayoutError(
                f'The {self.kind} {excerpt(str(list(self.sizes)))} on mesh axis "{axes}" add up to {sum(self.sizes)}, '
                f"but they split a length of {size}."
            )
        if self.kind == "sizes":
            return [span_of([part]) for part in _consecutive(self.sizes)]
        if self.kind == "sections":
            sections = [_chunks(section, count) for section in _consecutive(self.sizes)]
            return [span_of(parts) for parts in zip(*sections, strict=True)]
        if union(self.ranges) != span_of([range(size)]):
            raise LayoutError(f'The ranges on "{axes}" must hold each index of a length of {size} exactly once.')
        return self.ranges

    def range_count(self, size: int, count: int) -> int:
        """Count the ranges that `cut` goes through, without making them."""
        if self.kind == "striped" and count > 1:
            return max(-(-size // self.block), count)
        if self.kind == "ranges":
            return max(sum(map(len, self.ranges)), count)
        return count * (len(self.sizes) if self.kind == "sections" else 2 if self.kind == "zigzag" else 1)


@dataclass(frozen=True, slots=True)
class Factor:
    """Stands for one of the dims that were merged into a dim. A lone factor has no size, and fits any length."""

    size: int | None
    splits: tuple[Split, ...] = ()


@dataclass(frozen=True, slots=True)
class Partition:
    """Holds a dim's factors, outermost first. It is false if every rank holds the whole dim."""

    factors: tuple[Factor, ...] = ()

    @staticmethod
    def of(*splits: Split) -> "Partition":
        return Partition((Factor(None, splits),)) if splits else WHOLE

    @staticmethod
    def chunks(axes: Sequence[str]) -> "Partition":
        return Partition.of(*(Split("chunk", (axis,)) for axis in axes))

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(axis for factor in self.factors for split in factor.splits for axis in split.axes)

    def spans(self, size: int, mesh: Mesh) -> tuple[Span, ...]:
        """Return every shard of a dim of this size. A rank holds the one at `mesh.index(self.axes, rank)`."""
        return _spans(self, size, mesh)

    def span(self, size: int, mesh: Mesh, rank: int) -> Span:
        return _spans(self, size, mesh)[mesh.index(self.axes, rank)]

    def refined(self, inner: "Partition") -> "Partition":
        """Return this partition with each shard cut again by the splits of `inner`."""
        if not (self and inner):
            return self or inner
        splits = tuple(split for factor in inner.factors for split in factor.splits)
        factors = list(self.factors)
        longest = max(range(len(factors)), key=lambda i: factors[i].size or 0)
        factors[longest] = replace(factors[longest], splits=factors[longest].splits + splits)
        return Partition(tuple(factors))

    def __bool__(self) -> bool:
        return bool(self.factors)


WHOLE = Partition()


def partition_with(spans: Sequence[Span], axes: tuple[str, ...], mesh: Mesh) -> Partition:
    """Return the simplest partition over `axes` whose shards are `spans`."""
    spans = tuple(spans)
    sizes = tuple(map(length, spans))
    size = sum(sizes)
    candidates = [_chunks_and_zigzags(spans, size, axes, mesh)]
    if len(axes) == 1:
        candidates.append(Partition.of(Split("sizes", axes, sizes=sizes)))
        if len(spans[0]) > 1:
            stripes = Split("striped", axes, block=len(spans[0][0]))
            # A wrong guess at the block could mean far more ranges than `spans` has.
            if stripes.range_count(size, len(spans)) == sum(map(len, spans)):
                candidates.append(Partition.of(stripes))
    for candidate in candidates:
        if candidate.spans(size, mesh) == spans:
            return candidate
    return Partition.of(Split("ranges", axes, ranges=spans))


def partition_of_sizes(sizes: Sequence[int], axes: tuple[str, ...], mesh: Mesh) -> Partition:
    """Return the partition into consecutive shards of these sizes."""
    return partition_with([span_of([part]) for part in _consecutive(sizes)], axes, mesh)


def even_parts(size: int, count: int) -> list[range]:
    """Cut range(size) as `torch.tensor_split` does: lengths differ by one at most, and the longer come first."""
    small, extra = divmod(size, count)
    return _consecutive([small + (i < extra) for i in range(count)])


def _chunks_and_zigzags(spans: Sequence[Span], size: int, axes: tuple[str, ...], mesh: Mesh) -> Partition:
    """Return the only nesting of chunks and zigzags that could give `spans`. It takes chunks wherever those fit."""
    splits: list[Split] = []
    for depth, axis in enumerate(axes, 1):
        inner = mesh.count(axes[depth:])
        shards = tuple(union(spans[start : start + inner]) for start in range(0, len(spans), inner))
        chunks = Partition.of(*splits, Split("chunk", (axis,))).spans(size, mesh)
        splits.append(Split("chunk" if chunks == shards else "zigzag", (axis,)))
    return Partition.of(*splits)


def _chunks(whole: range, count: int) -> list[range]:
    step = -(-len(whole) // count)
    return [whole[i * step : (i + 1) * step] for i in range(count)]


def _consecutive(sizes: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


@lru_cache(maxsize=4096)
def _spans(partition: Partition, size: int, mesh: Mesh) -> tuple[Span, ...]:
    sizes = [size if factor.size is None else factor.size for factor in partition.factors]
    if not sizes:
        return (span_of([range(size)]),)
    if prod(sizes) != size:
        raise LayoutError(f"A dim merged from sizes {sizes} has length {prod(sizes)}, not {size}.")
    spans: list[Span] = [span_of([range(min(size, 1))])]
    for factor, factor_size in zip(partition.factors, sizes, strict=True):
        shards = [span_of([range(factor_size)])]
        for split in factor.splits:
            shards = _cut_again(shards, split, mesh.count(split.axes))
        spans = _merged(spans, shards, factor_size)
    return tuple(spans)


def _cut_again(shards: Sequence[Span], split: Split, count: int) -> list[Span]:
    lengths, what = list(map(length, shards)), f'The number of ranges that mesh axis "{"*".join(split.axes)}" cuts'
    limits.RANGES.check(sum(split.range_count(size, count) for size in lengths), what)
    cuts = {size: split.cut(size, count) for size in dict.fromkeys(lengths)}
    return [part for shard, size in zip(shards, lengths, strict=True) for part in select_each(shard, cuts[size])]


def _merged(outers: Sequence[Span], inners: Sequence[Span], inner_size: int) -> list[Span]:
    """Return, for each pair of spans, the flat indices i * inner_size + j, with i in the outer and j in the inner."""
    whole = (range(inner_size),)
    repeated = sum(len(inner) for inner in inners if inner != whole)
    limits.RANGES.check(sum(map(length, outers)) * repeated, "The number of ranges in the merged dim")

    def flat(outer: Span, inner: Span) -> Span:
        if inner == whole:
            return span_of(range(part.start * inner_size, part.stop * inner_size) for part in outer)
        starts = (i * inner_size for part in outer for i in part) if inner else ()
        return span_of(range(start + part.start, start + part.stop) for start in starts for part in inner)

    return [flat(outer, inner) for outer in outers for inner in inners]
