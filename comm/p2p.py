"""Sends and receives tensors of any dtype and strides, as the flat bytes that a communicator carries."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from meshwright.comm.buffers import is_plain, new_buffer
from meshwright.comm.communicator import Group, Message, Tag, Wait
from meshwright.comm.order_check import agree_on_call
from meshwright.comm.world import communicator

FUSE_BELOW = 128 * 1024
"""Smaller tensors for one peer share a message. For larger ones the copy would cost more than a message does."""


def post(sends: Sequence[Message], receives: Sequence[Message], tag: Tag, group: Group) -> Wait:
    """Start one batch. Two ranks must list the tensors between them in the same order."""
    for watcher in communicator().watchers if sends or receives else ():
        watcher.messages(str(tag[0]), sum(tensor.nbytes for _, tensor in receives))
    return post_round(sends, receives, tag, group, FUSE_BELOW)


def post_round(sends: Sequence[Message], receives: Sequence[Message], tag: Tag, group: Group, fuse_below: int) -> Wait:
    """Do `post` for one round of reshard plans, which watchers have already been told of."""
    agree_on_call(group, tag[0], "messages")
    outgoing = []
    packed: dict[tuple[int, ...], torch.Tensor] = {}
    for peer, tensors in _messages(sends, fuse_below):
        # In an all-gather, every peer gets the same.
        if (key := tuple(map(id, tensors))) not in packed:
            packed[key], slots = _buffer(tensors)
            for slot, tensor in slots:
                slot.copy_(tensor)
        outgoing.append((peer, packed[key]))
    incoming, unpack = [], []
    for peer, tensors in _messages(receives, fuse_below):
        data, slots = _buffer(tensors)
        incoming.append((peer, data))
        unpack += slots
    arrive = communicator().start(outgoing, incoming, tag, group)

    def wait() -> None:
        arrive()
        for slot, tensor in unpack:
            tensor.copy_(slot)

    return wait


def _messages(items: Sequence[Message], fuse_below: int) -> Iterator[tuple[int, list[torch.Tensor]]]:
    """Group tensors by size and dtype alone, which both ends know."""
    small = defaultdict(list)
    for peer, tensor in items:
        if tensor.nbytes >= max(fuse_below, 1):
            yield peer, [tensor]
        elif tensor.nbytes:
            small[peer].append(tensor)
    for peer, tensors in small.items():
        # Widest first, so that each starts at a multiple of its item size.
        yield peer, sorted(tensors, key=lambda tensor: -tensor.itemsize)


def _buffer(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, list[tuple[torch.Tensor, torch.Tensor]]]:
    """Return a message's bytes, and the (slot, tensor) pairs to copy between. A lone dense tensor needs no copy."""
    first = tensors[0]
    if len(tensors) == 1 and is_plain(first):
        return first.as_strided((first.numel(),), (1,)).view(torch.uint8), []
    sizes = [tensor.nbytes for tensor in tensors]
    data = new_buffer(first.new_empty(0, dtype=torch.uint8), (sum(sizes),))
    parts = zip(data.split(sizes), tensors, strict=True)
    return data, [(part.view(tensor.dtype).view(tensor.shape), tensor) for part, tensor in parts]
