"""Works out where a region lies in a rank's local tensor. `reshard/slices.py` does the copies."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, product
from math import prod
from typing import NamedTuple

import numpy as np

from meshwright.placement.region import Region, Span, extent, locate


class StridedRuns(NamedTuple):
    """Describes `repeats` runs of one length that are evenly spaced.

    In `starts` and `steps`, index 0 is for the local tensor and index 1 for the packed copy.
    """

    length: int
    starts: tuple[int, int]
    repeats: int = 1
    steps: tuple[int, int] = (0, 0)


class LocalSlice:
    """Locates the non-empty region `part` in a tensor that holds the region `frame`.

    A part with gaps is described as a few strided views, so copying it needs neither index tensors nor hidden memory.
    A `staged` slice is always copied and never viewed, so that the memory it takes does not depend on strides.
    """

    def __init__(self, frame: Region, part: Region, staged: bool = False) -> None:
        spans, whole = list(map(locate, frame, part)), extent(frame)
        self.shape, self.whole = extent(part), whole
        self.size = prod(self.shape)
        self.is_box = not staged and all(len(span) == 1 for span in spans)
        """This is true if the part may be taken as one view of the tensor."""
        first = next((dim for dim, size in enumerate(self.shape) if size > 1), len(spans))
        self.is_dense = self.is_box and self.shape[first + 1 :] == whole[first + 1 :]
        """This is true if the part is one run of memory in a contiguous tensor."""
        self.runs = list(map(_progressions, spans))
        """These are the part's runs along each dim. Every choice of one entry per dim is a strided view."""
        self.is_all = self.shape == whole
        self.corner = [span[0].start for span in spans]


class SliceStack:
    """Describes slices of one shape as a collective sends or receives them: one after another in a flat buffer.

    `sizes` are those of the mesh axes that number the slices. Where a step along an axis always moves a slice by the
    same distance, all of them are one strided view, and one kernel copies them however many there are.
    """

    def __init__(self, slices: Sequence[LocalSlice], sizes: Sequence[int]) -> None:
        self.slices, self.sizes, first = slices, sizes, slices[0]
        self.shape, self.size = (len(slices), *first.shape), len(slices) * first.size
        corners = np.array([each.corner for each in slices], np.int64).reshape(len(slices), len(first.shape))
        corners -= corners[0]
        steps = corners[[prod(sizes[i + 1 :]) for i in range(len(sizes))]]
        """A step along each mesh axis moves a slice this far in each dim. It is None if the slices are not one view."""
        places = np.array(list(product(*map(range, sizes))), np.int64).reshape(len(slices), len(sizes))
        regular = all(each.is_box for each in slices) and (steps >= 0).all() and (places @ steps == corners).all()
        self.steps: list[list[int]] | None = steps.tolist() if regular else None
        """How far a step along each mesh axis moves a slice in each dim, or None if the slices are not one view."""
        offsets = corners @ np.array([prod(first.whole[dim + 1 :]) for dim in range(len(first.whole))], np.int64)
        in_a_row = np.array_equal(offsets, np.arange(len(slices)) * first.size)
        self.is_dense = in_a_row and all(each.is_dense for each in slices)
        """This is true if a contiguous tensor holds the slices as the flat buffer does."""


def _progressions(span: Span) -> list[StridedRuns]:
    """Describe a span by few sets of evenly spaced runs. Merged dims repeat several runs, so try a few periods."""
    ends = accumulate(map(len, span))
    runs = [StridedRuns(len(part), (part.start, end - len(part))) for part, end in zip(span, ends, strict=True)]
    best = _joined(runs)
    for period in (2, 3, 4):
        if len(best) > 2 * period:
            best = min(best, [joined for first in range(period) for joined in _joined(runs[first::period])], key=len)
    return best


def _joined(runs: list[StridedRuns]) -> list[StridedRuns]:
    joined = runs[:1]
    for before, run in pairwise(runs):
        last, steps = joined[-1], (run.starts[0] - before.starts[0], run.starts[1] - before.starts[1])
        if run.length == last.length and (last.repeats == 1 or steps == last.steps):
            joined[-1] = StridedRuns(last.length, last.starts, last.repeats + 1, steps)
        else:
            joined.append(run)
    return joined
