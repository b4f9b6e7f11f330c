"""Checks that ranks agree on a value. `order_check` does the same for what they do next.

Values travel by `Communicator.share_text`, which runs between the hosts and never waits for a device. Only tensors
that the host must not read are compared on their device.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import count
from operator import add
from typing import Any

import torch

from meshwright.base import torch_compat
from meshwright.base.errors import CommunicationError
from meshwright.comm.collectives import all_gather
from meshwright.comm.communicator import CPU, RECORD_BYTES, Group, sharing_rounds
from meshwright.comm.error_texts import different_values
from meshwright.comm.order_check import agree_on_call
from meshwright.comm.p2p import post
from meshwright.comm.world import communicator

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_WORDS_AT_ONCE = 2**24
"""A checksum needs 8 bytes of scratch memory for each word, so it takes a large tensor in parts."""


def distinct_values(value: Any, ranks: Iterable[int], tag: str, *, agreed: bool = False) -> list[tuple[Any, list[int]]]:
    """Tell all of `ranks` a JSON value. Each gets the distinct values, with the ranks that gave them.

    It takes log4(ranks) rounds of three messages each, and equal values travel once. `agreed` says that it follows
    from an event on which the ranks have just agreed, and so is no event itself.
    """
    here, ranks = communicator(), sorted(ranks)
    if messages := sum(map(len, sharing_rounds(len(ranks)))):
        if not agreed:
            agree_on_call(Group(tuple(ranks), CPU), tag, "values")
        for watcher in here.watchers:
            watcher.messages(tag, messages * RECORD_BYTES)
        here.count(messages * RECORD_BYTES, messages * RECORD_BYTES, messages, messages)
    text = json.dumps(value, separators=(",", ":"))
    found = here.share_text(text, ranks, (tag,)) if messages else {text: ranks}
    return [(json.loads(text), holders) for text, holders in sorted(found.items(), key=lambda pair: pair[1])]


def all_values(value: Any, ranks: Sequence[int], tag: str) -> dict[int, Any]:
    """Return each rank's JSON value on all of `ranks`, in their order."""
    found = {rank: other for other, holders in distinct_values(value, ranks, tag) for rank in holders}
    return {rank: found[rank] for rank in ranks}


def broadcast_value(value: Any, ranks: Sequence[int], tag: str) -> Any:
    """Return the JSON value of the first of `ranks` on all of them. What the others pass is ignored."""
    return all_values(value if communicator().rank == ranks[0] else None, ranks, tag)[ranks[0]]


def gather_values(value: Any, ranks: Sequence[int], tag: str) -> list[Any]:
    """Return each rank's JSON value, which may be long, on the first of `ranks`. The others get an empty list."""
    text = json.dumps(value).encode()
    sizes, group = all_values(len(text), ranks, tag), Group.of(ranks, CPU)
    if communicator().rank != ranks[0]:
        post([(ranks[0], torch.frombuffer(bytearray(text), dtype=torch.uint8))], [], (tag,), group)()
        return []
    buffers = {peer: bytearray(sizes[peer]) for peer in ranks[1:]}
    post([], [(peer, torch.frombuffer(x, dtype=torch.uint8)) for peer, x in buffers.items()], (tag,), group)()
    return [value, *map(json.loads, buffers.values())]


def require_same(value: str, ranks: Sequence[int], subject: str, remedy: str) -> None:
    """Raise on all of `ranks` unless they pass the same `value`."""
    raise_if_different(all_values(value, ranks, f"comparing {subject}"), subject, remedy)


def raise_if_different(values: Mapping[int, str], subject: str, remedy: str) -> None:
    """Raise as `require_same` does, for values that have already been exchanged."""
    holders: dict[str, list[int]] = {}
    for rank, value in values.items():
        holders.setdefault(value, []).append(rank)
    if len(holders) > 1:
        raise CommunicationError(different_values(subject, holders.items(), remedy))


def require_same_on_device(tensors: Mapping[str, Sequence[torch.Tensor]], ranks: Sequence[int], remedy: str) -> None:
    """Do `require_same` for tensors on an accelerator, without reading them. The device stops if they differ.

    `tensors` has them by what an error should call them.
    """
    device = next(iter(tensors.values()))[0].device
    sums = [_checksum(torch.stack([_checksum(x).to(device) for x in group])) for group in tensors.values()]
    table = all_gather(torch.stack(sums), ranks, ("comparing the batch",))()
    for subject, same in zip(tensors, (table == table[0]).all(0), strict=True):
        torch_compat.assert_on_device(same, f"The ranks disagree on {subject}. {remedy}")


def _checksum(x: torch.Tensor) -> torch.Tensor:
    """Add up a tensor's words, each times an odd number that depends on its place."""
    flat = x.detach().resolve_conj().resolve_neg().contiguous()
    words = flat.as_strided((flat.numel(),), (1,)).view(_WORDS[min(x.itemsize, 4)])
    parts = zip(count(1, 2 * _WORDS_AT_ONCE), words.split(_WORDS_AT_ONCE))
    return reduce(add, (torch.arange(i, i + 2 * len(part), 2, device=x.device).mul_(part).sum() for i, part in parts))
