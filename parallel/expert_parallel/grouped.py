"""Multiplies each expert's rows by its own matrix, in one grouped product where torch has one."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional as F

from meshwright.comm.host_copy import to_device


def grouped_product(rows: Sequence[Tensor], matrices: Tensor) -> Sequence[Tensor]:
    """Return `rows[i] @ matrices[i]` for each i."""
    counts = [len(part) for part in rows]
    if not (sum(counts) and _has_kernel(matrices) and all(part.dtype == matrices.dtype for part in rows)):
        return [part @ matrix for part, matrix in zip(rows, matrices.unbind(), strict=True)]
    ends = to_device(torch.tensor(list(accumulate(counts)), dtype=torch.int32, device="cpu"), matrices.device)
    # The backward of `split` joins the gradients in new memory. The kernel would refuse an expanded one.
    return F.grouped_mm(torch.cat(list(rows)), matrices, offs=ends).split(counts)


def _has_kernel(matrices: Tensor) -> bool:
    """Return whether `grouped_mm` takes these matrices, and gains by it.

    Its GPU kernel is for bfloat16 on Hopper and Blackwell. Elsewhere it loops, after waiting to read the offsets.
    """
    if matrices.is_cuda:
        native = matrices.dtype == torch.bfloat16 and torch.cuda.get_device_capability(matrices.device)[0] in (9, 10)
        native = native and not torch.version.hip and len(matrices) < 1024
    else:
        native = matrices.is_cpu and matrices.dtype in (torch.float32, torch.bfloat16, torch.float16)
    aligned = all(n * matrices.itemsize % 16 == 0 for n in (*matrices.shape[1:], matrices.storage_offset()))
    return native and aligned and matrices.numel() > 0 and (matrices.is_contiguous() or matrices.mT.is_contiguous())
