"""The one algorithm that reads every signature: choose the layouts in which an operator runs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from meshwright.placement.layout import Layout
from meshwright.placement.partition import WHOLE, Partition
from meshwright.reshard.planner import plan_for
from meshwright.tensor.call import Call, Kernel, Operand, Strategy
from meshwright.tensor.signature import Labels, Signature

_Splits = dict[str | int, Partition]


def propagate(call: Call, signature: Signature) -> Strategy:
    """Let each operand in turn lead, with the others following its splits, and take what costs least to reach."""
    signature = _without_broadcasts(call, signature)
    current = [operand.layout for operand in call.operands]
    candidates = list(_candidates(call, signature))
    best = next((c for c in candidates if c.inputs == current), None) or min(candidates, key=lambda c: _cost(call, c))
    if signature.size_argument is None:
        return best
    return replace(best, kernel=sized_kernel(call, best.outputs[0], signature.size_argument))


def sized_kernel(call: Call, layout: Layout, position: int) -> Kernel:
    """The operator, with the result's local shape in place of the argument at `position`."""
    op, shape = call.op, call.shape

    def kernel(args: list[Any], kwargs: dict[str, Any], rank: int) -> Any:
        args[position] = layout.local_shape(shape, rank)
        return op(*args, **kwargs)

    return kernel


def _without_broadcasts(call: Call, signature: Signature) -> Signature:
    """Take the label off each dim of size 1 that is broadcast: every rank needs its one element."""
    shapes = [*(operand.shape for operand in call.operands), *(getattr(out, "shape", ()) for out in call.outputs)]
    dims = zip(shapes, [*signature.inputs, *signature.outputs], strict=True)
    wide = {label for shape, labels in dims for size, label in zip(shape, labels, strict=True) if size != 1}
    inputs = [
        [None if size == 1 and label in wide else label for size, label in zip(operand.shape, labels, strict=True)]
        for operand, labels in zip(call.operands, signature.inputs, strict=True)
    ]
    return replace(signature, inputs=inputs)


def _candidates(call: Call, signature: Signature) -> Iterator[Strategy]:
    labelled = list(zip(call.operands, signature.inputs, strict=True))
    written = [pair for pair in labelled if pair[0].written]
    # An operand that is written to keeps its layout, so it alone decides.
    for order in [written[:1]] if written else [[leader, *labelled] for leader in labelled]:
        splits = _merge_splits(order)
        taken = {axis for partition in splits.values() for axis in partition.axes}
        for group in _linear_groups(call, signature):
            owners = [operand for operand in group if operand.written or not written]
            pending = {a: op for o in owners for a, op in o.layout.pending if op in ("sum", "avg") and a not in taken}
            if pending:
                yield _strategy(call, signature, splits, {operand.slot for operand in group}, pending)
        yield _strategy(call, signature, splits, set(), {})


def _merge_splits(order: Sequence[tuple[Operand, Labels]]) -> _Splits:
    """Each label's partition: the first that an operand offers for it on axes that are still free."""
    splits: _Splits = {}
    taken: set[str] = set()
    for operand, labels in order:
        for label, partition in zip(labels, operand.partitions, strict=True):
            if label is not None and partition and label not in splits and taken.isdisjoint(partition.axes):
                splits[label] = partition
                taken.update(partition.axes)
    return splits


def _linear_groups(call: Call, signature: Signature) -> Iterator[list[Operand]]:
    """The sets of operands that can pass a pending sum on to the result."""
    result = call.outputs[0]
    # A 0-d result is reduced at once, which a view could not do to the memory that it shares.
    if result is None or (call.op.is_view and result.ndim == 0 and call.operands[0].ndim):
        return
    for entry in signature.linear_in:
        slots = {entry} if isinstance(entry, int) else set(entry)
        group = [operand for operand in call.operands if operand.slot in slots]
        # A Python number in a slot would be added once per rank.
        if {operand.slot for operand in group} == slots and all(_keeps_terms(o.dtype, result.dtype) for o in group):
            yield group


def _keeps_terms(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether converting terms one by one is as exact as converting their sum."""
    widens = source.is_floating_point and target.is_floating_point and target.itemsize > source.itemsize
    return widens or source == target != torch.bool


def _strategy(call: Call, signature: Signature, splits: _Splits, slots: set[int], pending: dict[str, str]) -> Strategy:
    def layout(labels: Labels, reductions: dict[str, str]) -> Layout:
        partitions = (WHOLE if label is None else splits.get(label, WHOLE) for label in labels)
        return Layout.of(call.mesh, partitions, reductions.items())

    def reduced(labels: Labels) -> dict[str, str]:
        return {axis: signature.reduction for label in splits if label not in labels for axis in splits[label].axes}

    inputs = zip(call.operands, signature.inputs, strict=True)
    return Strategy(
        [layout(labels, pending if operand.slot in slots else {}) for operand, labels in inputs],
        [layout(labels, pending | reduced(labels)) for labels in signature.outputs],
    )


def _cost(call: Call, strategy: Strategy) -> int:
    """The reshards that a strategy needs now, and the reductions that it leaves for later."""
    moves = [(o.shape, o.layout, layout, o.dtype) for o, layout in zip(call.operands, strategy.inputs, strict=True)]
    for out, layout in zip(call.outputs, strategy.outputs, strict=True):
        if out is not None:
            moves.append((tuple(out.shape), layout, layout.with_pending(), out.dtype))
    return sum(plan_for(*move).weight for move in moves)
