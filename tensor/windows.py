"""Says which inputs along one dim an operator reads for which results: convolutions, pooling and padding.

A rank gives such an operator the dim with everything cut out that its own results do not read. The operator's arguments
stay as they are, because the cuts are whole strides, and an end of the dim stays if a result depends on it. Results
that reach across a cut, or into padding where the dim does not really end, are dropped.
"""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from operator import attrgetter
from typing import Protocol

from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Partition
from meshwright.placement.region import Span, length
from meshwright.placement.runs import Numbers
from meshwright.placement.views import resized

_Move = Callable[[Numbers], Numbers]


class Window(Hashable, Protocol):
    """Describes an operator along one dim."""

    def results(self, size: int) -> int:
        """Return the length of the result for an input of this length."""

    def reads(self, results: range, size: int) -> range:
        """Return the inputs that the operator must be given to compute these results. There is at least one."""

    def shortest(self, size: int) -> range:
        """Return the shortest start of the dim that the operator accepts."""

    def skips(self, removed: int) -> int:
        """Return by how many places a result moves if this many inputs before it are cut out."""

    def moves(self) -> list[_Move]:
        """Return ways to put the edges between ranks in the result, given those in the input. The usual comes first."""


@dataclass(frozen=True, slots=True)
class Sliding:
    """A convolution or pooling. `extent` is the distance that its dilated kernel covers."""

    extent: int
    stride: int
    padding: int
    ceil_mode: bool = False

    def results(self, size: int) -> int:
        last = (size + 2 * self.padding - self.extent + self.ceil_mode * (self.stride - 1)) // self.stride
        return last + 1 - (self.ceil_mode and last * self.stride >= size + self.padding)

    def reads(self, results: range, size: int) -> range:
        first, last = (index * self.stride - self.padding for index in (results[0], results[-1]))
        return self._in_strides(_inside(first, last + self.extent, size), size)

    def shortest(self, size: int) -> range:
        return self._in_strides(range(self.extent), size)  # avg_pool3d refuses less, whatever its padding.

    def skips(self, removed: int) -> int:
        return removed // self.stride

    def moves(self) -> list[_Move]:
        """A result goes to the holder of one input in its window.

        With padding, result i goes with input i * stride. Without, the input has often been padded before: at its start
        for a causal convolution, at both ends, or at its end. Each of the three offsets undoes one of those.
        """
        offsets = [0] if self.padding else [self.extent - 1, (self.extent - 1) // 2, 0]
        return [partial(self._first_results, offset) for offset in offsets]

    def _first_results(self, offset: int, edges: Numbers) -> Numbers:
        return -((offset - edges) // self.stride)

    def _in_strides(self, inputs: range, size: int) -> range:
        return range(inputs.start - inputs.start % self.stride, min(inputs.stop + -inputs.stop % self.stride, size))


@dataclass(frozen=True, slots=True)
class Transposed:
    """A transposed convolution."""

    extent: int
    stride: int
    padding: int
    output_padding: int

    def results(self, size: int) -> int:
        return (size - 1) * self.stride + self.extent - 2 * self.padding + self.output_padding

    def reads(self, results: range, size: int) -> range:
        first, last = results[0], results[-1]
        start = (first + self.padding - self.extent) // self.stride + 1
        stop = (last + self.padding) // self.stride + 1
        # Its padding crops the result, which must not take away the first or the last of these.
        uncropped = (last - self.results(0)) // self.stride + 1
        return _inside(min(start, first // self.stride), max(stop, uncropped), size)

    def shortest(self, size: int) -> range:
        return range(1)

    def skips(self, removed: int) -> int:
        return removed * self.stride

    def moves(self) -> list[_Move]:
        return [lambda edges: edges * self.stride]


@dataclass(frozen=True, slots=True)
class EdgePadding:
    """Padding that repeats the dim's first and last element, or reflects the dim at those."""

    before: int
    after: int
    reflects: bool

    def results(self, size: int) -> int:
        return self.before + size + self.after

    def reads(self, results: range, size: int) -> range:
        first, last = results[0] - self.before, results[-1] - self.before
        if self.reflects:
            first, last = min(first, 2 * (size - 1) - last), max(last, -first)
        return _inside(first, last + 1, size)

    def shortest(self, size: int) -> range:
        return range(self.reflects * max(self.before, self.after) + 1)

    def skips(self, removed: int) -> int:
        return removed

    def moves(self) -> list[_Move]:
        return [lambda edges: edges + self.before]


@lru_cache(maxsize=1024)
def result_partition(window: Window, size: int, mesh: Mesh, partition: Partition) -> Partition:
    """Return how the result is split. Chunks, zigzags and stripes are preferred, as other tensors will have those."""
    options = [resized(partition, size, window.results(size), move, mesh) for move in window.moves()]
    return min(options, key=lambda option: any(s.sizes or s.ranges for f in option.factors for s in f.splits))


@lru_cache(maxsize=256)
def inputs_of_shards(window: Window, size: int, mesh: Mesh, partition: Partition) -> tuple[Span, ...]:
    """Return, for each shard of an input split by `partition`, the inputs that its holder gives the operator."""
    found, shortest = [], window.shortest(size)
    for results in result_partition(window, size, mesh, partition).spans(window.results(size), mesh):
        inputs = _covering(window.reads(run, size) for run in results)
        found.append(_covering([shortest, *inputs]) if 0 < length(inputs) < len(shortest) else inputs)
    return tuple(found)


def own_results(window: Window, size: int, inputs: Span, results: Span) -> list[range]:
    """Return where `results` lie in what the operator computes from `inputs`."""
    positions, found = list(accumulate(map(len, inputs), initial=0)), []
    for run in results:
        number = bisect_right(inputs, window.reads(run, size).start, key=attrgetter("start")) - 1
        skipped = window.skips(inputs[number].start - positions[number])
        found.append(range(run.start - skipped, run.stop - skipped))
    return found


def _inside(start: int, stop: int, size: int) -> range:
    """Clip a range to a dim. If nothing would be left, the nearest index is."""
    start = min(max(start, 0), size - 1)
    return range(start, min(max(stop, start + 1), size))


def _covering(ranges: Iterable[range]) -> Span:
    """Return the span of all indices in these ranges, which may overlap."""
    joined: list[range] = []
    for part in sorted(ranges, key=attrgetter("start")):
        if joined and part.start <= joined[-1].stop:
            part = range(joined[-1].start, max(joined.pop().stop, part.stop))
        joined.append(part)
    return tuple(joined)
