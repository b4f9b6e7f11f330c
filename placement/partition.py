"""Describes how one tensor dim is divided among ranks.

A split cuts a length over a mesh axis. Splits nest: each cuts the shards that the one before it left. A dim that came
from merging dims is a product of factors, each with its own splits, so that a merge never has to move data.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import accumulate, pairwise
from math import prod
from typing import Literal

import numpy as np

from meshwright.base import limits
from meshwright.base.errors import LayoutError
from meshwright.base.printable import excerpt
from meshwright.placement.mesh import Mesh
from meshwright.placement.region import Span, length, span_of, union
from meshwright.placement.runs import Numbers, Runs


@dataclass(frozen=True, slots=True)
class Split:
    """Cuts a length over a mesh axis. "ranges", which lists every shard outright, and "sections" may span several."""

    kind: Literal["chunk", "zigzag", "striped", "sizes", "sections", "ranges"]
    axes: tuple[str, ...]
    sizes: tuple[int, ...] = ()
    ranges: tuple[Span, ...] = ()
    block: int = 1

    def __hash__(self) -> int:
        # Joining n tensors along a split dim gives each rank n ranges, and backward then looks that up n times.
        ends = tuple((len(span), span[:1], span[-1:]) for span in self.ranges)
        return hash((self.kind, self.axes, self.sizes, self.block, ends))

    def cut(self, size: int, count: int) -> Runs:
        """Divide range(size) into `count` shards."""
        if self.kind in ("chunk", "striped"):
            block = max(-(-size // count), 1) if self.kind == "chunk" or count == 1 else self.block
            # There may be millions of stripes, so the arrays are filled in place.
            edges = np.arange(-(-size // block) + 1)
            shards = edges[:-1] % count
            edges[:-1] *= block
            edges[-1] = size
            return Runs(edges, shards, count)
        if self.kind == "zigzag":
            numbers = np.arange(min(2 * count, size))
            starts = even_starts(size, 2 * count, numbers)
            return Runs.of(starts, np.minimum(numbers, 2 * count - 1 - numbers), size, count)
        axes = "*".join(self.axes)
        if self.kind == "ranges":
            if union(self.ranges) != span_of([range(size)]):
                raise LayoutError(f'The ranges on "{axes}" must hold each index of a length of {size} exactly once.')
            listed = sorted((part.start, shard) for shard, span in enumerate(self.ranges) for part in span)
            return Runs.of([start for start, _ in listed], [shard for _, shard in listed], size, count)
        if sum(self.sizes) != size:
            raise LayoutError(
                f'The {self.kind} {excerpt(str(list(self.sizes)))} on mesh axis "{axes}" add up to {sum(self.sizes)}, '
                f"but they split a length of {size}."
            )
        sizes, numbers = np.array(self.sizes, np.int64), np.arange(count)
        if self.kind == "sizes":
            return Runs.of(sizes.cumsum() - sizes, numbers, size, count)
        starts = (sizes.cumsum() - sizes)[:, None] + np.minimum(-(-sizes // count)[:, None] * numbers, sizes[:, None])
        return Runs.of(starts.ravel(), np.tile(numbers, len(sizes)), size, count)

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
        return _runs(self, size, mesh).spans

    def span(self, size: int, mesh: Mesh, rank: int) -> Span:
        return _runs(self, size, mesh).spans[mesh.index(self.axes, rank)]

    def runs(self, size: int, mesh: Mesh) -> Runs:
        """Return what `spans` does as arrays, or raise if a dim of this size does not fit."""
        return _runs(self, size, mesh)

    def most_ranges(self, size: int, mesh: Mesh) -> int:
        """Return an upper bound on the ranges of all shards together, without making them."""
        total = outer = 1
        for factor in self.factors:
            factor_size, shards, ranges = size if factor.size is None else factor.size, 1, 0
            for split in factor.splits:
                count = mesh.count(split.axes)
                ranges += split.range_count(factor_size, count) * (1 if split.kind == "striped" else shards)
                shards *= count
            if shards > 1 and factor_size > 1:
                total = outer * min(ranges, factor_size)
            outer *= factor_size
        return total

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
    runs = Split("ranges", axes, ranges=tuple(spans)).cut(sum(map(length, spans)), len(spans))
    return partition_with_runs(runs, axes, mesh)


def partition_with_runs(runs: Runs, axes: tuple[str, ...], mesh: Mesh) -> Partition:
    """Do what `partition_with` does. Guesses are compared as arrays, so no rank's ranges are made for a wrong one."""
    candidates = [_chunks_and_zigzags(runs, axes, mesh)]
    if len(axes) == 1:
        candidates.append(Partition.of(Split("sizes", axes, sizes=tuple(runs.lengths.tolist()))))
        if len(runs.shards) > runs.count:
            stripes = Split("striped", axes, block=int(runs.edges[1]))
            # A wrong guess at the block could mean far more ranges than there are runs.
            if stripes.range_count(runs.size, runs.count) == len(runs.shards):
                candidates.append(Partition.of(stripes))
    for candidate in candidates:
        if _gives(candidate, runs, mesh):
            return candidate
    return Partition.of(Split("ranges", axes, ranges=runs.spans))


def _gives(partition: Partition, runs: Runs, mesh: Mesh) -> bool:
    own = partition.runs(runs.size, mesh)
    return np.array_equal(own.edges, runs.edges) and np.array_equal(own.shards, runs.shards)


def partition_of_sizes(sizes: Sequence[int], axes: tuple[str, ...], mesh: Mesh) -> Partition:
    """Return the partition into consecutive shards of these sizes."""
    return partition_with([span_of([part]) for part in _consecutive(sizes)], axes, mesh)


def even_parts(size: int, count: int) -> list[range]:
    """Cut range(size) as `torch.tensor_split` does: lengths differ by one at most, and the longer come first."""
    small, extra = divmod(size, count)
    return _consecutive([small + (i < extra) for i in range(count)])


def even_starts(size: int | Numbers, count: int, numbers: Numbers) -> Numbers:
    """Return where the `even_parts` with these numbers start."""
    return numbers * (size // count) + np.minimum(numbers, size % count)


def _chunks_and_zigzags(runs: Runs, axes: tuple[str, ...], mesh: Mesh) -> Partition:
    """Return the only nesting of chunks and zigzags that could give `runs`. It takes chunks wherever those fit."""
    splits: list[Split] = []
    for depth, axis in enumerate(axes, 1):
        inner = mesh.count(axes[depth:])
        outer = Runs.of(runs.edges[:-1], runs.shards // inner, runs.size, runs.count // inner)
        is_chunked = _gives(Partition.of(*splits, Split("chunk", (axis,))), outer, mesh)
        splits.append(Split("chunk" if is_chunked else "zigzag", (axis,)))
    return Partition.of(*splits)


def _consecutive(sizes: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


@lru_cache(maxsize=4096)
def _runs(partition: Partition, size: int, mesh: Mesh) -> Runs:
    sizes = [size if factor.size is None else factor.size for factor in partition.factors]
    if not sizes:
        return Runs.whole(size)
    if prod(sizes) != size:
        raise LayoutError(f"A dim merged from sizes {sizes} has length {prod(sizes)}, not {size}.")
    factors = []
    for factor, factor_size in zip(partition.factors, sizes, strict=True):
        runs = Runs.whole(factor_size)
        for split in factor.splits:
            runs = _cut_again(runs, split, mesh.count(split.axes))
        factors.append(runs)
    if not size:
        return Runs.of([], [], 0, mesh.count(partition.axes))
    return reduce(_merged, factors)


def _cut_again(runs: Runs, split: Split, count: int) -> Runs:
    shards = Counter([runs.size] if runs.count == 1 else runs.lengths.tolist())
    ranges = sum(split.range_count(size, count) * times for size, times in shards.items())
    limits.RANGES.check(ranges, f'The number of ranges that mesh axis "{"*".join(split.axes)}" cuts')
    return runs.cut_again(lambda size: split.cut(size, count))


def _merged(outer: Runs, inner: Runs) -> Runs:
    if len(inner.shards) > 1:
        limits.RANGES.check(outer.size * len(inner.shards), "The number of ranges in the merged dim")
    return outer.merged(inner)
