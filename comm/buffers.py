"""Allocates memory for local shards and for messages."""

import ctypes
import mmap
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod

import torch

from meshwright.base.injection import injectable
from meshwright.base.torch_compat import is_unused, memory_id

_HUGE_FROM = 4 * 2**20

_POOLED_FROM = 64 * 2**10
"""malloc reuses smaller blocks by itself, and faster."""

_POOLED_BELOW = 32 * 2**20
"""Keeping a larger buffer idle would raise the peak by more than its reuse saves."""

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


class _ActivePool(threading.local):
    buffers: "BufferPool | None" = None


_active = _ActivePool()


class BufferPool:
    """Lets `new_buffer` hand out CPU memory again once no tensor uses it. An accelerator's allocator does so anyway."""

    MAX_IDLE_AGES = 4
    """A buffer is dropped once it has gone unused through this many calls of `age`."""

    def __init__(self) -> None:
        self._by_size: dict[int, dict[torch.UntypedStorage, int]] = {}
        self._age = 0

    @contextmanager
    def activated(self) -> Iterator[None]:
        before, _active.buffers = _active.buffers, self
        try:
            yield
        finally:
            _active.buffers = before

    def age(self) -> None:
        """Drop the buffers that have not been handed out for a while. Tensors that still use one keep it alive."""
        self._age += 1
        for size, found in self._by_size.items():
            self._by_size[size] = {x: age for x, age in found.items() if age >= self._age - self.MAX_IDLE_AGES}

    def clear(self) -> None:
        self._by_size = {}

    @injectable
    def take(self, like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        known = self._by_size.setdefault(prod(shape) * dtype.itemsize, {})
        if (free := next(filter(is_unused, known), None)) is None:
            tensor = _new(like, shape, dtype)
        else:
            tensor = like.new_empty(0, dtype=dtype).set_(free).view(tuple(shape)).detach()
        known[tensor.untyped_storage()] = self._age
        return tensor


def new_buffer(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return `like.new_empty(shape, dtype=dtype)`, from this thread's active `BufferPool` if it has one."""
    dtype = dtype or like.dtype
    if (nbytes := prod(shape) * dtype.itemsize) < _POOLED_FROM or not like.is_cpu:
        return like.new_empty(shape, dtype=dtype)
    buffers = _active.buffers
    return buffers.take(like, shape, dtype) if buffers and nbytes < _POOLED_BELOW else _new(like, shape, dtype)


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's memory holds its values in order, so that it can be sent or received as it is."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def bytes_of(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """Return a flat view of these tensors' bytes if they are plain, of one dtype and lie end to end, or else None."""
    first, *others = tensors
    if not is_plain(first):
        return None
    size = first.numel()
    for x in others:
        follows = x.storage_offset() == first.storage_offset() + size and memory_id(x) == memory_id(first)
        if not (follows and x.dtype == first.dtype and is_plain(x)):
            return None
        size += x.numel()
    return first.as_strided((size,), (1,)).view(torch.uint8)


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a flat view of all the bytes of a tensor's storage."""
    memory = tensor.untyped_storage()
    return tensor.new_empty(0, dtype=torch.uint8).set_(memory, 0, (memory.nbytes(),), (1,))


def _new(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Allocate a CPU tensor. A large one asks Linux for huge pages, as numpy's arrays do.

    Otherwise the first touch of each small page takes longer than filling it does.
    """
    tensor = like.new_empty(shape, dtype=dtype)
    if tensor.nbytes >= _HUGE_FROM and _libc:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        _libc.madvise(start, size, mmap.MADV_HUGEPAGE)  # Only advice, so a refusal does not matter.
    return tensor
