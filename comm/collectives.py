"""Runs native collectives on tensors of any dtype, and fuses small ones into one call."""

from collections.abc import Callable, Sequence

import torch

from meshwright.base.injection import injectable
from meshwright.comm.communicator import CollectiveCall, Group, Tag, Wait
from meshwright.comm.order_check import agree_on_call
from meshwright.comm.p2p import post
from meshwright.comm.world import communicator


def post_collective(calls: Sequence[CollectiveCall], tag: Tag, group: Group) -> Wait:
    """Start calls of one kind, dtype and reduction as a single collective."""
    first, size = calls[0], len(group.ranks)
    nbytes = sum(call.ring_bytes(group.ranks, communicator().rank) for call in calls)
    if len(calls) == 1:
        return _start(first, tag, group, nbytes)
    # Each member's parts of all the calls must lie together.
    rows_in = size if first.kind in ("reduce-scatter", "all-to-all") else 1
    rows_out = size if first.kind in ("all-gather", "all-to-all") else 1
    inputs, outputs = [x.input.view(rows_in, -1) for x in calls], [x.output.view(rows_out, -1) for x in calls]
    fused, widths = torch.cat(inputs, 1).view(-1), [x.shape[1] for x in outputs]
    result = fused if first.kind == "all-reduce" else fused.new_empty(rows_out * sum(widths))
    arrive = _start(first._replace(output=result, input=fused), tag, group, nbytes)

    def wait() -> None:
        arrive()
        torch.split_with_sizes_copy(result.view(rows_out, -1), widths, 1, out=outputs)

    return wait


@injectable
def all_gather(own: torch.Tensor, ranks: Sequence[int], tag: Tag) -> Callable[[], torch.Tensor]:
    """Start an all-gather of a small tensor. The returned function gives the tensors of `ranks`, stacked in order."""
    here, own = communicator(), own.contiguous()
    if len(ranks) == 1:
        return lambda: own.unsqueeze(0)
    if here.is_native(own.device):
        table = own.new_empty(len(ranks), *own.shape)
        for watcher in here.watchers:
            watcher.messages(str(tag[0]), table.nbytes - own.nbytes)
        call = CollectiveCall("all-gather", table.view(-1), own.view(-1))
        wait = post_collective([call], tag, Group(tuple(ranks), own.device))
    else:
        table = own.repeat(len(ranks), *[1] * own.ndim)
        others = [(peer, row) for peer, row in zip(ranks, table, strict=True) if peer != here.rank]
        wait = post([(peer, own) for peer, _ in others], others, tag, Group.of(ranks, own.device))

    def stacked() -> torch.Tensor:
        wait()
        return table

    return stacked


def _start(call: CollectiveCall, tag: Tag, group: Group, nbytes: int) -> Wait:
    """Start one collective. Data that is not reduced travels as bytes, since back ends refuse float8 and int16."""
    agree_on_call(group, tag[0], call.kind)
    if call.kind in ("all-gather", "all-to-all"):
        call = CollectiveCall(call.kind, call.output.view(torch.uint8), call.input.view(torch.uint8))
    return communicator().start_collective(call, tag, group, nbytes)
