"""Computes with the shapes and strides that tensors would have on one device."""

from math import prod

from meshwright.placement.layout import Shape


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


def storage_size(shape: Shape, stride: Shape) -> int:
    """Return the number of elements from a tensor's first address to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def may_overlap(shape: Shape, stride: Shape) -> bool:
    """Return False if no two elements have one address. After `expand` or `unfold`, some may have."""
    reach = 0
    for step, size in sorted(zip(stride, shape, strict=True)):
        if size > 1 and step <= reach:
            return 0 not in shape
        reach += (size - 1) * step
    return False


def is_dense(shape: Shape, stride: Shape) -> bool:
    """Return whether the elements fill their memory without gaps or overlaps, in any order."""
    return storage_size(shape, stride) == prod(shape) and not may_overlap(shape, stride)


def memory_order(stride: Shape) -> list[int]:
    """Return the dims from the outermost in memory to the innermost."""
    return sorted(range(len(stride)), key=lambda dim: -stride[dim])
