"""Fresh memory for pieces and messages."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch

_HUGE_FROM = 4 * 2**20

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def fresh(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """`like.new_empty(shape)`. A large CPU tensor asks Linux for huge pages, as numpy's arrays do.

    Otherwise the first touch of each small page takes longer than filling it does.
    """
    tensor = like.new_empty(shape)
    if tensor.nbytes >= _HUGE_FROM and _libc and tensor.is_cpu:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        _libc.madvise(start, size, mmap.MADV_HUGEPAGE)  # Only advice, so a refusal does not matter.
    return tensor
