"""From a call to a decision: the reshards to run before it, the kernel, and the specs of its results."""

from dataclasses import dataclass
from typing import Any

import torch

from meshwright.base.torch_compat import Operator, is_composite, returns_only_tensors
from meshwright.comm.communicator import Tag
from meshwright.placement.layout import Layout
from meshwright.reshard.planner.plan import Plan
from meshwright.reshard.planner.search import plan_for
from meshwright.tensor.dispatch.call import Kernel, OpCall, OpStrategy, argument, tensors_in
from meshwright.tensor.dispatch.propagate import propagate
from meshwright.tensor.dispatch.registry import find_rule
from meshwright.tensor.dispatch.signature import Signature
from meshwright.tensor.random import draw_key
from meshwright.tensor.spec import Facts, Spec, spec_for


@dataclass(frozen=True, slots=True)
class Decision:
    moves: dict[int, Plan]
    """By operand."""
    written: dict[int, Plan | None]
    """The operands that the operator writes to, each with the way back to its own layout if it was moved."""
    kernel: Kernel | None
    outputs: list[Spec | None] | None
    """None in the fallback: results are replicated, and their shapes may depend on the values."""
    reduce_now: dict[int, Plan]
    """For the results whose pending reductions are applied at once."""
    replicated: Layout
    own_batches: bool
    is_view: bool
    gathers: bool = False
    """It is a fallback that needs messages, which users want to hear of."""
    simple: Spec | None = None
    """The one result's spec, if the operator just runs on the pieces as they are."""
    compared: Tag = ()
    """Set if it reduces over a split dim. Its result no longer shows whether the ranks agreed on that dim's size."""


def decide(call: OpCall) -> Decision | None:
    """How to run a call; None if it should be decomposed into other operators."""
    op, rule = call.op, find_rule(call.op)
    answer = rule(call) if rule else None
    if answer is None and is_composite(op):
        return None
    strategy = propagate(call, answer) if isinstance(answer, Signature) else answer or _fallback(call)
    moves, written = {}, {}
    for i, (operand, layout) in enumerate(zip(call.operands, strategy.inputs, strict=True)):
        if layout != operand.layout:
            moves[i] = plan_for(operand.shape, operand.layout, layout, operand.dtype)
        if operand.written:
            written[i] = plan_for(operand.shape, layout, operand.layout, operand.dtype) if i in moves else None
    common = call.replicated, call.own_batches, op.is_view
    if answer is None:
        # `item` and `equal` need the whole tensor by nature.
        gathers = any(plan.rounds for plan in moves.values()) and returns_only_tensors(op)
        return Decision(moves, written, strategy.kernel, None, {}, *common, gathers)
    outputs: list[Spec | None] = []
    reduce_now = {}
    for i, (out, layout) in enumerate(zip(call.outputs, strategy.outputs, strict=True)):
        # A scalar must be ready to read: `if rank == 0: print(loss.item())` cannot wait for other ranks.
        # And no operator passes a pending max or min on, so each use would apply it again.
        urgent = out is not None and any(out.ndim == 0 or kind in ("max", "min") for _, kind in layout.partials)
        if out is not None and urgent and not written and not op.is_view:
            reduce_now[i] = plan_for(tuple(out.shape), layout, layout.with_partials(), out.dtype)
            layout = layout.with_partials()
        outputs.append(None if out is None else spec_for(tuple(out.shape), out.stride(), layout, call.own_batches))
    plain = isinstance(call.meta_result, torch.Tensor) and not (moves or written or reduce_now)
    simple = outputs[0] if plain and not strategy.kernel else None
    return Decision(
        moves, written, strategy.kernel, outputs, reduce_now, *common, simple=simple, compared=_compared(call, strategy)
    )


def _compared(call: OpCall, strategy: OpStrategy) -> Tag:
    before, after = ({axis for x in side for axis, _ in x.partials} for side in (strategy.inputs, strategy.outputs))
    return (str(call.op), *(Facts(x.shape, x.dtype, x.layout) for x in call.operands)) if after - before else ()


def _fallback(call: OpCall) -> OpStrategy:
    kernel = _seeded_kernel(call.op, call.replicated) if torch.Tag.nondeterministic_seeded in call.op.tags else None
    return OpStrategy([call.replicated] * len(call.operands), (), kernel)


def _seeded_kernel(op: Operator, replicated: Layout) -> Kernel:
    """A random operator with no rule: each rank draws all of the result from torch's generator, seeded alike."""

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
