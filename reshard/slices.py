"""Reads and writes the parts of a local tensor that a `LocalSlice` or a `SliceStack` describes."""

from collections.abc import Iterator
from itertools import product

from torch import Tensor

from meshwright.comm.buffers import is_plain, new_buffer
from meshwright.reshard.planner.local_slice import LocalSlice, SliceStack, StridedRuns


def view_slice(where: LocalSlice, local: Tensor) -> Tensor | None:
    """Return the slice as a view, or None if it is not one box of `local`."""
    if not where.is_box:
        return None
    if where.is_all:
        return local
    strides = local.stride()
    offset = sum(map(int.__mul__, where.corner, strides), local.storage_offset())
    return local.as_strided(where.shape, strides, offset)


def dense_slice(where: LocalSlice, local: Tensor) -> Tensor | None:
    """Return the slice as a view whose bytes can be sent or received as they are, or None if there is none."""
    return view_slice(where, local) if where.is_dense and is_plain(local) else None


def get_slice(where: LocalSlice, local: Tensor) -> Tensor:
    """Return the slice as a view if it can be one, and otherwise as a copy."""
    view = view_slice(where, local)
    return read_slice(where, local) if view is None else view


def read_slice(where: LocalSlice, local: Tensor, into: Tensor | None = None) -> Tensor:
    """Copy the slice to `into`, or to new memory, and return the copy."""
    part = new_buffer(local, where.shape) if into is None else into
    for box, packed in _boxes(where, local, part):
        packed.copy_(box)
    return part


def write_slice(where: LocalSlice, local: Tensor, part: Tensor) -> None:
    for box, packed in _boxes(where, local, part):
        box.copy_(packed)


def dense_stack(stack: SliceStack, local: Tensor) -> Tensor | None:
    """Return the stack's flat buffer as a view of `local`, or None if `local` does not hold it in that order."""
    first = dense_slice(stack.slices[0], local) if stack.is_dense else None
    return None if first is None else first.as_strided((stack.size,), (1,))


def read_stack(stack: SliceStack, local: Tensor, flat: Tensor) -> Tensor:
    """Copy the slices from `local` to the buffer `flat`, and return that buffer."""
    if (view := _view_stack(stack, local)) is not None:
        flat.view(view.shape).copy_(view)
    else:
        for where, part in zip(stack.slices, flat.view(stack.shape), strict=True):
            read_slice(where, local, part)
    return flat


def write_stack(stack: SliceStack, local: Tensor, flat: Tensor) -> None:
    if (view := _view_stack(stack, local)) is not None:
        view.copy_(flat.view(view.shape))
    else:
        for where, part in zip(stack.slices, flat.view(stack.shape), strict=True):
            write_slice(where, local, part)


def _view_stack(stack: SliceStack, local: Tensor) -> Tensor | None:
    if stack.steps is None or (first := view_slice(stack.slices[0], local)) is None:
        return None
    strides = [sum(map(int.__mul__, step, local.stride())) for step in stack.steps]
    return first.as_strided((*stack.sizes, *first.shape), (*strides, *local.stride()))


def _boxes(where: LocalSlice, local: Tensor, part: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield pairs of matching views, of `local` and of the packed `part`, that together cover the slice."""
    if (view := view_slice(where, local)) is not None:
        yield view, part
    else:
        yield from ((_strided(local, box, 0), _strided(part, box, 1)) for box in product(*where.runs))


def _strided(tensor: Tensor, box: tuple[StridedRuns, ...], side: int) -> Tensor:
    sizes, strides, offset = [], [], int(tensor.storage_offset())
    for runs, stride in zip(box, tensor.stride(), strict=True):
        offset += runs.starts[side] * stride
        if runs.repeats > 1:
            sizes.append(runs.repeats)
            strides.append(runs.steps[side] * stride)
        sizes.append(runs.length)
        strides.append(stride)
    return tensor.as_strided(sizes, strides, offset)
