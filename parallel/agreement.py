"""Checks that all ranks were given the same thing, where a difference would otherwise go unnoticed."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable

import torch

from meshwright.placement.errors import CommunicationError
from meshwright.placement.mesh import Mesh
from meshwright.reshard.messages import RECORD_BYTES, share_records


def require_same(value: str, mesh: Mesh, subject: str, remedy: str) -> None:
    """Raise on every rank of the mesh unless all of them pass the same `value`."""
    if len(json.dumps(value)) > RECORD_BYTES:
        value = digest([value])
    ranks_by_value = defaultdict(list)
    for rank, other in share_records(value, mesh.ranks, f"comparing {subject}").items():
        ranks_by_value[other].append(rank)
    if len(ranks_by_value) > 1:
        groups = "; ".join(f"ranks {ranks} have {other!r}" for other, ranks in ranks_by_value.items())
        raise CommunicationError(f"The ranks disagree on {subject}: {groups}. {remedy}")


def digest(items: Iterable[object]) -> str:
    """A short fingerprint of tensors, by their shapes and bytes, and of other things, by their text."""
    hasher = hashlib.blake2b(digest_size=6)
    for item in items:
        if isinstance(item, torch.Tensor):
            data = item.detach().cpu().resolve_conj().clone(memory_format=torch.contiguous_format)
            hasher.update(data.as_strided((data.numel(),), (1,)).view(torch.uint8).numpy().data)
            item = (item.shape, item.dtype)
        hasher.update(repr(item).encode())
    return hasher.hexdigest()
