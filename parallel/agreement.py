"""Checks or sees to it that all ranks have the same thing, where a difference would otherwise go unnoticed."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from meshwright.comm.p2p import RECORD_BYTES, share_records
from meshwright.comm.world import communicator
from meshwright.placement.errors import CommunicationError
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.reshard.executor import execute
from meshwright.reshard.planner.search import plan_for


def require_same(value: str, mesh: Mesh, subject: str, remedy: str, along: Sequence[str] | None = None) -> None:
    """Raise on every rank of the mesh unless all pass the same `value`, or all that differ only `along` some axes."""
    if len(json.dumps(value)) > RECORD_BYTES:
        value = digest([value])
    values = share_records(value, mesh.ranks, f"comparing {subject}")
    for ranks in [mesh.ranks] if along is None else dict.fromkeys(mesh.group(along, rank) for rank in mesh.ranks):
        ranks_by_value = defaultdict(list)
        for rank in ranks:
            ranks_by_value[values[rank]].append(rank)
        if len(ranks_by_value) > 1:
            groups = "; ".join(f"ranks {ranks} have {other!r}" for other, ranks in ranks_by_value.items())
            raise CommunicationError(f"The ranks disagree on {subject}: {groups}. {remedy}")


def from_first_rank(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """This rank's piece of the first rank's tensor."""
    first = Layout.of(Mesh({"first": 1}, layout.mesh.ranks[:1]))
    plan = plan_for(tuple(tensor.shape), first, layout, tensor.dtype)
    return execute([plan], [tensor.detach().contiguous()], purpose="sending out the first rank's state")[0]


def take_first_ranks_seed(mesh: Mesh, devices: Iterable[torch.device]) -> list[tuple[Any, torch.Tensor]]:
    """Give torch's generators the first rank's state. Returns those that it changed, each with its old state."""
    changed = []
    for kind in sorted({"cpu", *(device.type for device in devices)}):
        generator: Any = torch if kind == "cpu" else torch.get_device_module(kind)
        own = generator.get_rng_state()
        if not torch.equal(own, first := from_first_rank(own.to(communicator().device), Layout.of(mesh)).cpu()):
            generator.set_rng_state(first)
            changed.append((generator, own))
    return changed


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
