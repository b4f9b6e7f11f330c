"""Sends and receives tensors of any dtype and strides, as the flat bytes that a communicator carries."""

from collections.abc import Sequence

import torch

from meshwright.comm.buffers import bytes_of, new_buffer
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
            packed[key] = _packed(tensors)
        outgoing.append((peer, packed[key]))
    incoming, unpack = [], []
    for peer, tensors in _messages(receives, fuse_below):
        if (data := bytes_of(tensors)) is None:
            data, slots = _buffer(tensors)
            unpack += slots
        incoming.append((peer, data))
    arrive = communicator().start(outgoing, incoming, tag, group)

    def wait() -> None:
        arrive()
        for slot, tensor in unpack:
            tensor.copy_(slot)

    return wait


def _messages(items: Sequence[Message], fuse_below: int) -> list[tuple[int, list[torch.Tensor]]]:
    """Group tensors by size and dtype alone, which both ends know."""
    large = []
    small: dict[int, list[torch.Tensor]] = {}
    for peer, tensor in items:
        if 0 < (nbytes := tensor.nbytes) < fuse_below:
            small.setdefault(peer, []).append(tensor)
        elif nbytes:
            large.append((peer, [tensor]))
    for tensors in small.values():
        # Widest first, so that each starts at a multiple of its item size.
        tensors.sort(key=torch.Tensor.element_size, reverse=True)
    return [*large, *small.items()]


def _packed(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Return the bytes of a message that is to be sent. Tensors that are alike take one kernel to copy."""
    if (data := bytes_of(tensors)) is not None:
        return data
    first, *others = tensors
    alike = others and first.ndim and all(x.shape == first.shape and x.dtype == first.dtype for x in others)
    if alike and not torch.is_grad_enabled():
        data = new_buffer(first, (len(tensors) * first.shape[0], *first.shape[1:]))
        return torch.cat(tensors, out=data).view(-1).view(torch.uint8)
    data, slots = _buffer(tensors)
    for slot, tensor in slots:
        slot.copy_(tensor)
    return data


def _buffer(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, list[tuple[torch.Tensor, torch.Tensor]]]:
    """Return new bytes for a message, and the (slot, tensor) pairs to copy between."""
    sizes = [tensor.nbytes for tensor in tensors]
    data = new_buffer(tensors[0], (sum(sizes),), torch.uint8)
    parts = zip(data.split_with_sizes(sizes), tensors, strict=True)
    return data, [(part.view(tensor.dtype).view(tensor.shape), tensor) for part, tensor in parts]
