"""A region's place in a local tensor."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, product
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from meshwright.comm.buffers import fresh, is_plain
from meshwright.placement.region import Region, Span, extent, locate


class _Runs(NamedTuple):
    """`repeats` runs of one length, evenly spaced both in the local tensor (side 0) and in the packed part (side 1)."""

    length: int
    starts: tuple[int, int]
    repeats: int = 1
    steps: tuple[int, int] = (0, 0)


class LocalSlice:
    """Reads and writes the non-empty region `part` in a tensor that holds the region `frame`.

    A part with gaps is copied as a few strided views, so it needs neither index tensors nor hidden memory.
    A `staged` window offers no views, so that the memory that its users take does not depend on strides.
    """

    def __init__(self, frame: Region, part: Region, staged: bool = False) -> None:
        spans, whole = list(map(locate, frame, part)), extent(frame)
        self.shape, self.whole = extent(part), whole
        self.size = prod(self.shape)
        self.is_box = not staged and all(len(span) == 1 for span in spans)
        first = next((dim for dim, size in enumerate(self.shape) if size > 1), len(spans))
        self.is_dense = self.is_box and self.shape[first + 1 :] == whole[first + 1 :]
        """Whether the part is one run of memory in a contiguous tensor."""
        self._runs = list(map(_progressions, spans))
        self._is_all = self.shape == whole
        self.corner = [span[0].start for span in spans]

    def view(self, local: torch.Tensor) -> torch.Tensor | None:
        """The part as a view, if it is one box of `local`."""
        if not self.is_box:
            return None
        if self._is_all:
            return local
        strides = local.stride()
        offset = sum(map(int.__mul__, self.corner, strides), local.storage_offset())
        return local.as_strided(self.shape, strides, offset)

    def dense(self, local: torch.Tensor) -> torch.Tensor | None:
        """The part as a view whose bytes can be sent or received as they are, if there is one."""
        return self.view(local) if self.is_dense and is_plain(local) else None

    def get(self, local: torch.Tensor) -> torch.Tensor:
        """The part, as a view if it can be one."""
        view = self.view(local)
        return self.read(local) if view is None else view

    def read(self, local: torch.Tensor, into: torch.Tensor | None = None) -> torch.Tensor:
        """A copy of the part."""
        part = fresh(local, self.shape) if into is None else into
        for box, packed in self._boxes(local, part):
            packed.copy_(box)
        return part

    def write(self, local: torch.Tensor, part: torch.Tensor) -> None:
        for box, packed in self._boxes(local, part):
            box.copy_(packed)

    def _boxes(self, local: torch.Tensor, part: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        if (view := self.view(local)) is not None:
            yield view, part
        else:
            yield from ((_strided(local, box, 0), _strided(part, box, 1)) for box in product(*self._runs))


class LocalSlices:
    """Windows of one shape, as a collective sends or receives them: one after another in a flat buffer.

    `sizes` are those of the mesh axes that number the windows. Where a step along an axis always moves a window by the
    same distance, all of them are one strided view, and one kernel copies them however many there are.
    """

    def __init__(self, windows: Sequence[LocalSlice], sizes: Sequence[int]) -> None:
        self._windows, self._sizes, first = windows, sizes, windows[0]
        self.shape, self.size = (len(windows), *first.shape), len(windows) * first.size
        corners = np.array([window.corner for window in windows], np.int64).reshape(len(windows), len(first.shape))
        corners -= corners[0]
        steps = corners[[prod(sizes[i + 1 :]) for i in range(len(sizes))]]
        places = np.array(list(product(*map(range, sizes))), np.int64).reshape(len(windows), len(sizes))
        regular = all(window.is_box for window in windows) and (steps >= 0).all() and (places @ steps == corners).all()
        self._steps: list[list[int]] | None = steps.tolist() if regular else None
        offsets = corners @ np.array([prod(first.whole[dim + 1 :]) for dim in range(len(first.whole))], np.int64)
        in_a_row = np.array_equal(offsets, np.arange(len(windows)) * first.size)
        self.is_dense = in_a_row and all(window.is_dense for window in windows)
        """Whether a contiguous tensor holds the windows as the flat buffer does."""

    def dense(self, local: torch.Tensor) -> torch.Tensor | None:
        """The flat buffer as a view of `local`, if there is one."""
        first = self._windows[0].dense(local) if self.is_dense else None
        return None if first is None else first.as_strided((self.size,), (1,))

    def read(self, local: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
        """Fill the flat buffer, and return it."""
        if (view := self._view(local)) is not None:
            flat.view(view.shape).copy_(view)
        else:
            for window, part in zip(self._windows, flat.view(self.shape), strict=True):
                window.read(local, part)
        return flat

    def write(self, local: torch.Tensor, flat: torch.Tensor) -> None:
        if (view := self._view(local)) is not None:
            view.copy_(flat.view(view.shape))
        else:
            for window, part in zip(self._windows, flat.view(self.shape), strict=True):
                window.write(local, part)

    def _view(self, local: torch.Tensor) -> torch.Tensor | None:
        if self._steps is None or (first := self._windows[0].view(local)) is None:
            return None
        strides = [sum(map(int.__mul__, step, local.stride())) for step in self._steps]
        return first.as_strided((*self._sizes, *first.shape), (*strides, *local.stride()))


def _strided(tensor: torch.Tensor, box: tuple[_Runs, ...], side: int) -> torch.Tensor:
    sizes, strides, offset = [], [], int(tensor.storage_offset())
    for runs, stride in zip(box, tensor.stride(), strict=True):
        offset += runs.starts[side] * stride
        if runs.repeats > 1:
            sizes.append(runs.repeats)
            strides.append(runs.steps[side] * stride)
        sizes.append(runs.length)
        strides.append(stride)
    return tensor.as_strided(sizes, strides, offset)


def _progressions(span: Span) -> list[_Runs]:
    """A span as few sets of evenly spaced runs. Merged dims repeat a pattern of several runs, so try a few periods."""
    ends = accumulate(map(len, span))
    runs = [_Runs(len(part), (part.start, end - len(part))) for part, end in zip(span, ends, strict=True)]
    best = _joined(runs)
    for period in (2, 3, 4):
        if len(best) > 2 * period:
            best = min(best, [joined for first in range(period) for joined in _joined(runs[first::period])], key=len)
    return best


def _joined(runs: list[_Runs]) -> list[_Runs]:
    joined = runs[:1]
    for before, run in pairwise(runs):
        last, steps = joined[-1], (run.starts[0] - before.starts[0], run.starts[1] - before.starts[1])
        if run.length == last.length and (last.repeats == 1 or steps == last.steps):
            joined[-1] = _Runs(last.length, last.starts, last.repeats + 1, steps)
        else:
            joined.append(run)
    return joined
