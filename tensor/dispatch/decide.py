"""Decides how a call runs: which reshards come before it, which kernel runs, and which specs its results have."""

from dataclasses import dataclass
from typing import Any

import torch

from meshwright.base.torch_compat import Operator, is_composite, returns_only_tensors
from meshwright.comm.communicator import Tag
from meshwright.placement.layout import Layout
from meshwright.reshard.planner.plan import Plan
from meshwright.reshard.planner.search import plan_for
from meshwright.tensor.dispatch.call import Kernel, OpCall, OpStrategy, argument, tensors_in
from meshwright.tensor.dispatch.flops import Product, product_of
from meshwright.tensor.dispatch.propagate import propagate
from meshwright.tensor.dispatch.registry import find_rule
from meshwright.tensor.dispatch.signature import Signature
from meshwright.tensor.random import draw_key
from meshwright.tensor.spec import OperandInfo, Spec, spec_for


@dataclass(frozen=True, slots=True)
class ShardingDecision:
    """Everything that dispatch needs to run a call. It depends on no values, so it is cached."""

    reshards: dict[int, Plan]
    """It maps the number of each operand that must be resharded to the plan for that."""
    written: dict[int, Plan | None]
    """It has each operand that the operator writes to, with the plan back to its own layout if it was resharded."""
    kernel: Kernel | None
    outputs: list[Spec | None] | None
    """It is None in the fallback, where results are replicated and their shapes may depend on the values."""
    reduce_now: dict[int, Plan]
    """It maps the number of each Partial result that is reduced at once to the plan for that."""
    replicated: Layout
    own_batches: bool
    is_view: bool
    gathers: bool = False
    """Whether this is a fallback that communicates, of which the user is warned."""
    simple: Spec | None = None
    """If the operator or its kernel runs on the shards as they are and has one result, this is that result's spec."""
    compared: Tag = ()
    """The ranks compare this tag if the call reduces over a sharded dim, whose size the result no longer shows."""
    offsets: tuple[int, ...] = ()
    """For a view, this says how many bytes after its base each result would start on one device."""
    product: Product | None = None
    """If the operator is a matrix product, watchers are told this."""


def decide(call: OpCall) -> ShardingDecision | None:
    """Decide how to run a call. Return None if torch's own decomposition of the operator should run instead."""
    op, rule = call.op, find_rule(call.op)
    answer = rule(call) if rule else None
    if answer is None and is_composite(op):
        return None
    strategy = propagate(call, answer) if isinstance(answer, Signature) else answer or _fallback(call)
    reshards, written = {}, {}
    for i, (operand, layout) in enumerate(zip(call.operands, strategy.inputs, strict=True)):
        if layout != operand.layout:
            reshards[i] = plan_for(operand.shape, operand.layout, layout, operand.dtype)
        if operand.written:
            written[i] = plan_for(operand.shape, layout, operand.layout, operand.dtype) if i in reshards else None
    common = call.replicated, call.own_batches, op.is_view
    if answer is None:
        # `item` and `equal` need the whole tensor by nature.
        gathers = any(plan.rounds for plan in reshards.values()) and returns_only_tensors(op)
        return ShardingDecision(reshards, written, strategy.kernel, None, {}, *common, gathers)
    outputs: list[Spec | None] = []
    reduce_now = {}
    for i, (out, layout) in enumerate(zip(call.outputs, strategy.outputs, strict=True)):
        # A scalar must be ready to read: `if rank == 0: print(loss.item())` cannot wait for other ranks.
        # And no operator passes a Partial max or min on, so each use would reduce it again.
        urgent = out is not None and any(out.ndim == 0 or kind in ("max", "min") for _, kind in layout.partials)
        if out is not None and urgent and not written and not op.is_view:
            reduce_now[i] = plan_for(tuple(out.shape), layout, layout.with_partials(), out.dtype)
            layout = layout.with_partials()
        outputs.append(None if out is None else spec_for(tuple(out.shape), out.stride(), layout, call.own_batches))
    plain = isinstance(call.meta_result, torch.Tensor) and not (reshards or written or reduce_now)
    return ShardingDecision(
        reshards,
        written,
        strategy.kernel,
        outputs,
        reduce_now,
        *common,
        simple=outputs[0] if plain else None,
        compared=_compared(call, strategy),
        offsets=tuple(
            int(out.storage_offset()) * out.itemsize for out in call.outputs if op.is_view and out is not None
        ),
        product=product_of(call, strategy),
    )


def _compared(call: OpCall, strategy: OpStrategy) -> Tag:
    before, after = ({axis for x in side for axis, _ in x.partials} for side in (strategy.inputs, strategy.outputs))
    return (str(call.op), *(OperandInfo(x.shape, x.dtype, x.layout) for x in call.operands)) if after - before else ()


def _fallback(call: OpCall) -> OpStrategy:
    """Return the strategy for an operator without a rule: every rank gathers the inputs and computes everything."""
    kernel = _seeded_kernel(call.op, call.replicated) if torch.Tag.nondeterministic_seeded in call.op.tags else None
    return OpStrategy([call.replicated] * len(call.operands), (), kernel)


def _seeded_kernel(op: Operator, replicated: Layout) -> Kernel:
    """Return the fallback's kernel for a random operator. All ranks seed torch's generator alike, and draw it all."""

    def kernel(args: list[Any], kwargs: dict[str, Any], _: int) -> Any:
        generator, device = argument(op, args, kwargs, "generator"), next(tensors_in([*args, *kwargs.values()])).device
        key, module = draw_key(replicated, generator), torch.get_device_module(device)
        generator = generator or (torch.default_generator if device.type == "cpu" else None)
        generator = generator or module.default_generators[device.index]
        state = generator.get_state()
        try:
            generator.manual_seed(key)
            return op(*args, **kwargs)
        finally:
            generator.set_state(state)

    return kernel
