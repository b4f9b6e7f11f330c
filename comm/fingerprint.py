"""The one hash by which ranks compare values, and by which they derive equal names from equal values."""

import hashlib
from collections.abc import Iterable

import torch

from meshwright.base.injection import injectable


@injectable
def digest(items: Iterable[object]) -> str:
    """Return a short hexadecimal hash. A tensor counts by its shape, dtype and bytes, and anything else by its repr."""
    hasher = hashlib.blake2b(digest_size=6)
    for item in items:
        if isinstance(item, torch.Tensor):
            data = item.detach().cpu().resolve_conj().clone(memory_format=torch.contiguous_format)
            hasher.update(data.as_strided((data.numel(),), (1,)).view(torch.uint8).numpy().data)
            item = (item.shape, item.dtype)
        hasher.update(item if isinstance(item, bytes) else repr(item).encode())
    return hasher.hexdigest()
