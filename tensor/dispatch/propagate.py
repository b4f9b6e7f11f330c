"""Sharding propagation: from an operator's signature, it chooses the layouts in which the operator runs."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch

from meshwright.placement.dim_cut import dim_cut
from meshwright.placement.layout import Layout
from meshwright.placement.partition import WHOLE, Partition
from meshwright.reshard.planner.search import plan_for
from meshwright.reshard.reduce_ops import pad
from meshwright.tensor.dispatch.call import Kernel, OpCall, Operand, OpStrategy, tensors_in
from meshwright.tensor.dispatch.signature import Derived, Labels, Signature
from meshwright.tensor.spec import spec_for

_Splits = dict[str | int, Partition]

_MOST_LEADERS = 8


def propagate(call: OpCall, signature: Signature) -> OpStrategy:
    """Choose a strategy. Each operand in turn keeps its sharding while the others follow it, and the cheapest wins."""
    signature = _without_broadcasts(call, signature)
    current = [operand.layout for operand in call.operands]
    candidates = list(_candidates(call, signature))
    best = next((c for c in candidates if c.inputs == current), None) or min(candidates, key=lambda c: _cost(call, c))
    kernel = signature.kernel(call, best) if signature.kernel else None
    return replace(best, kernel=kernel if signature.has_halo else _unless_idle(call, best, kernel, signature.reduction))


def sized(position: int) -> Callable[[OpCall, OpStrategy], Kernel]:
    """Make kernels for an operator whose argument at `position` is the result's shape. They pass the local shape."""

    def kernel_for(call: OpCall, strategy: OpStrategy) -> Kernel:
        op, spec = call.op, spec_for(call.shape, None, strategy.outputs[0], False)

        def kernel(args: list[Any], kwargs: dict[str, Any], rank: int) -> Any:
            args[position] = spec.local_shape(rank)
            return op(*args, **kwargs)

        return kernel

    return kernel_for


def _unless_idle(call: OpCall, strategy: OpStrategy, kernel: Kernel | None, reduction: str) -> Kernel | None:
    """Wrap a kernel so that it skips the ranks whose shard of some dim is empty, since many operators refuse those.

    Such a rank returns empty shards, or partial values that hold the identity of the reduction.
    """
    if call.op.is_view or any(operand.written for operand in call.operands):
        return kernel
    mesh, pairs = call.mesh, zip(call.operands, strategy.inputs, strict=True)
    cuts = {dim_cut(partition, x.shape[dim], mesh) for x, layout in pairs for dim, partition in layout.dims}
    if not (with_empty := [cut.lengths for cut in cuts if cut.has_empty]):
        return kernel
    op, meta, device = call.op, call.meta_result, call["device"]
    outputs = list(zip(call.outputs, strategy.outputs, strict=True))

    def skipping_idle_ranks(args: list[Any], kwargs: dict[str, Any], rank: int) -> Any:
        if rank not in mesh or all(lengths[mesh.place(rank)] for lengths in with_empty):
            return kernel(args, kwargs, rank) if kernel else op(*args, **kwargs)
        results, beside = [], max(tensors_in(args), key=torch.Tensor.dim)  # A 0-d operand may be on the CPU.
        for out, layout in outputs:
            if out is not None:
                out = out.new_empty(layout.local_shape(out.shape, rank), device=device or beside.device)
            results.append(pad(out, reduction) if out is not None and out.numel() else out)
        return type(meta)(results) if isinstance(meta, list | tuple) else results[0]

    return skipping_idle_ranks


def _without_broadcasts(call: OpCall, signature: Signature) -> Signature:
    """Take the label off each dim of size 1 that is broadcast: every rank needs its one element."""
    shapes = [*(operand.shape for operand in call.operands), *(getattr(out, "shape", ()) for out in call.outputs)]
    dims = zip(shapes, [*signature.inputs, *signature.outputs], strict=True)
    wide = {label for shape, labels in dims for size, label in zip(shape, labels, strict=True) if size != 1}
    inputs = [
        [None if size == 1 and label in wide else label for size, label in zip(operand.shape, labels, strict=True)]
        for operand, labels in zip(call.operands, signature.inputs, strict=True)
    ]
    return replace(signature, inputs=inputs)


def _candidates(call: OpCall, signature: Signature) -> Iterator[OpStrategy]:
    """Yield the strategies worth comparing, with and without passing Partial operands through unreduced."""
    labelled = list(zip(call.operands, signature.inputs, strict=True))
    written = [pair for pair in labelled if pair[0].written]
    # An operand that is written to keeps its layout, so it alone decides.
    for order in [written[:1]] if written else [[leader, *labelled] for leader in _leaders(labelled)]:
        splits = _merge_splits(order)
        taken = {axis for partition in splits.values() for axis in partition.axes}
        for group in _linear_groups(call, signature):
            owners = [operand for operand in group if operand.written or not written]
            partials = {a: op for o in owners for a, op in o.layout.partials if op in ("sum", "avg") and a not in taken}
            if partials:
                yield _strategy(call, signature, splits, {operand.slot for operand in group}, partials)
        yield _strategy(call, signature, splits, set(), {})


def _leaders(labelled: list[tuple[Operand, Labels]]) -> list[tuple[Operand, Labels]]:
    """Return the operands whose sharding is worth a try. Each try goes over all operands, so a long list gets few."""
    if len(labelled) <= _MOST_LEADERS:
        return labelled
    elements: Counter[Any] = Counter()
    examples = {}
    for operand, labels in labelled:
        elements[key := (operand.layout, tuple(labels))] += prod(operand.shape)
        examples[key] = operand, labels
    return [examples[key] for key, _ in elements.most_common(_MOST_LEADERS)]


def _merge_splits(order: Sequence[tuple[Operand, Labels]]) -> _Splits:
    """Give each label the first partition that an operand has for it on mesh axes that are still free."""
    splits: _Splits = {}
    taken: set[str] = set()
    for operand, labels in order:
        for given, own in zip(labels, operand.partitions, strict=True):
            label, partition = (given.source, given.to_source(own)) if isinstance(given, Derived) else (given, own)
            if label is not None and partition and label not in splits and taken.isdisjoint(partition.axes):
                splits[label] = partition
                taken.update(partition.axes)
    return splits


def _linear_groups(call: OpCall, signature: Signature) -> Iterator[list[Operand]]:
    """Yield the sets of operands whose Partial sum can pass through the operator to its result."""
    result = call.outputs[0]
    # A 0-d result is reduced at once, which a view could not do to the memory that it shares.
    if result is None or (call.op.is_view and result.ndim == 0 and call.operands[0].ndim):
        return
    for entry in signature.linear_in:
        slots = {entry} if isinstance(entry, int) else set(entry)
        group = [operand for operand in call.operands if operand.slot in slots]
        # A Python number in a slot would be added once per rank.
        if {operand.slot for operand in group} == slots and all(_keeps_partials(o.dtype, result.dtype) for o in group):
            yield group


def _keeps_partials(source: torch.dtype, target: torch.dtype) -> bool:
    """Return whether casting the partial values one by one is as exact as casting their sum."""
    widens = source.is_floating_point and target.is_floating_point and target.itemsize > source.itemsize
    return widens or source == target != torch.bool


def _strategy(
    call: OpCall, signature: Signature, splits: _Splits, slots: set[int], partials: dict[str, str]
) -> OpStrategy:
    def partition(label: str | int | Derived | None) -> Partition:
        if isinstance(label, Derived):
            return label.from_source(partition(label.source))
        return WHOLE if label is None else splits.get(label, WHOLE)

    def layout(labels: Labels, reductions: dict[str, str]) -> Layout:
        return Layout.of(call.mesh, map(partition, labels), reductions.items())

    def reduced(labels: Labels) -> dict[str, str]:
        kept = [label.source if isinstance(label, Derived) else label for label in labels]
        return {axis: signature.reduction for label in splits if label not in kept for axis in splits[label].axes}

    inputs = zip(call.operands, signature.inputs, strict=True)
    return OpStrategy(
        [layout(labels, partials if operand.slot in slots else {}) for operand, labels in inputs],
        [layout(labels, partials | reduced(labels)) for labels in signature.outputs],
    )


def _cost(call: OpCall, strategy: OpStrategy) -> int:
    """Return the cost of the reshards that a strategy needs now, and of the reductions that it leaves for later."""
    moves = [(o.shape, o.layout, layout, o.dtype) for o, layout in zip(call.operands, strategy.inputs, strict=True)]
    for out, layout in zip(call.outputs, strategy.outputs, strict=True):
        if out is not None:
            moves.append((tuple(out.shape), layout, layout.with_partials(), out.dtype))
    return sum(plan_for(*move).weight * count for move, count in Counter(moves).items())
