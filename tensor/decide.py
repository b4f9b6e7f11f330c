"""From a call to a decision: the reshards to run before it, the kernel, and the specs of its results."""

import warnings
from dataclasses import dataclass

import torch

from meshwright.placement.errors import UnsupportedError
from meshwright.placement.layout import Layout
from meshwright.reshard.plan import Plan
from meshwright.reshard.planner import plan_for
from meshwright.tensor.call import Call, Kernel, Strategy
from meshwright.tensor.propagate import propagate
from meshwright.tensor.registry import find_rule
from meshwright.tensor.signature import Signature
from meshwright.tensor.spec import Spec, spec_for
from meshwright.tensor.torch_private import Operator, is_composite, returns_only_tensors


class FallbackWarning(UserWarning):
    """An operator has no rule, so every rank gathers its inputs and computes all of it. The result is right."""


@dataclass(frozen=True, slots=True)
class Decision:
    moves: dict[int, Plan]
    """By operand."""
    written: dict[int, Plan | None]
    """The operands that the operator writes to, each with the way back to its own layout if it was moved."""
    kernel: Kernel | None
    outputs: list[Spec | None] | None
    """None in the fallback: results are replicated, and their shapes may depend on the values."""
    reduce_now: dict[int, Layout]
    """The results whose pending reductions are applied at once, each with the layout in which it is computed."""
    replicated: Layout
    guarded: bool
    is_view: bool


warned: set[Operator] = set()


def decide(call: Call) -> Decision | None:
    """How to run a call; None if it should be decomposed into other operators."""
    rule = find_rule(call.op)
    answer = rule(call) if rule else None
    if answer is None and is_composite(call.op):
        return None
    strategy = propagate(call, answer) if isinstance(answer, Signature) else answer or _fallback(call)
    moves, written = {}, {}
    for i, (operand, layout) in enumerate(zip(call.operands, strategy.inputs, strict=True)):
        if layout != operand.layout:
            moves[i] = plan_for(operand.shape, operand.layout, layout, operand.dtype)
        if operand.written:
            written[i] = plan_for(operand.shape, layout, operand.layout, operand.dtype) if i in moves else None
    if answer is None:
        if any(plan.rounds for plan in moves.values()):
            _warn(call.op)
        return Decision(moves, written, None, None, {}, call.replicated, call.guarded, call.op.is_view)
    outputs: list[Spec | None] = []
    reduce_now = {}
    for i, (out, layout) in enumerate(zip(call.outputs, strategy.outputs, strict=True)):
        # A scalar must be ready to read: `if rank == 0: print(loss.item())` cannot wait for other ranks.
        if out is not None and layout.pending and out.ndim == 0 and not written and not call.op.is_view:
            reduce_now[i], layout = layout, call.replicated
        outputs.append(None if out is None else spec_for(tuple(out.shape), out.stride(), layout, call.guarded))
    return Decision(
        moves, written, strategy.kernel, outputs, reduce_now, call.replicated, call.guarded, call.op.is_view
    )


def _fallback(call: Call) -> Strategy:
    if torch.Tag.nondeterministic_seeded in call.op.tags:
        raise UnsupportedError(
            f"{call.op} draws random numbers, which is not supported on a DistTensor: ranks would not agree on one "
            "tensor. Set dropout to 0 or call model.eval(); draw other values on a plain tensor and distribute it."
        )
    return Strategy([call.replicated] * len(call.operands))


def _warn(op: Operator) -> None:
    # `item` and `equal` need the whole tensor by nature.
    if op not in warned and returns_only_tensors(op):
        message = f"{op} has no rule for these layouts, so every rank gathers its inputs and computes all of it."
        warnings.warn(message, FallbackWarning, stacklevel=2)
        warned.add(op)
