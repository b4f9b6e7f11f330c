"""Keeps a gradient None, as in eager mode, if only unused results of a graph lead to it.

torch's back ends give zeros there, and an optimizer would then apply weight decay and momentum.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx
from torch.autograd.graph import get_gradient_edge

from meshwright.base import dynamo_compat, torch_compat
from meshwright.tensor.compile.opaque import Function

Grads = tuple[Tensor | None, ...]


def without_zero_gradients(graph: fx.GraphModule, compile_graph: Callable[[], Function]) -> Function:
    """Return the function that `compile_graph` makes of a graph of plain tensors, with eager mode's None gradients."""
    inputs, outputs = dynamo_compat.fakes_of(graph)
    # After a write, a fake no longer has the node through which earlier results reach it.
    nodes = {i: get_gradient_edge(x).node for i, x in enumerate(inputs) if _trains(x) and not torch_compat.version(x)}
    ancestors = {i: _ancestors(x) for i, x in enumerate(outputs) if _trains(x)}
    reached = {i: frozenset(place for place, node in nodes.items() if node in found) for i, found in ancestors.items()}
    # The fakes that a higher-order operator returns are not linked to its operands.
    is_needless = len(set(reached.values())) < 2 or bool(dynamo_compat.higher_order_operators(graph))
    compiled = compile_graph()
    return compiled if is_needless else partial(_run, compiled, reached)


def _run(compiled: Function, reached: dict[int, frozenset[int]], *args: Any) -> Any:
    """`reached` has, for the place of each result with a gradient, the places of the arguments that it comes from."""
    results = compiled(*args)
    own = [i for i in reached if dynamo_compat.is_compiled_backward(results[i].grad_fn)]
    if own:
        node = results[own[0]].grad_fn
        edges = {i: get_gradient_edge(args[i])[:2] for i in frozenset().union(*reached.values())}
        slots = {edge: slot for slot, edge in enumerate(node.next_functions)}
        needs = {results[i].output_nr: {slots.get(edges[place]) for place in reached[i]} for i in own}
        node.register_hook(partial(_drop_unneeded, needs))
    return results


def _drop_unneeded(needs: dict[int, set[int | None]], grads: Grads, tangents: Grads) -> Grads:
    used = {i for i, x in enumerate(tangents) if x is not None}
    if not used <= needs.keys():
        return grads
    unneeded = set().union(*needs.values()).difference(*(needs[i] for i in used))
    return tuple(None if i in unneeded else x for i, x in enumerate(grads))


def _trains(x: object) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _ancestors(x: Tensor) -> set[Any]:
    found: set[Any] = set()
    pending: Sequence[Any] = [get_gradient_edge(x).node]
    while pending:
        found.update(pending)
        pending = list({other for node in pending for other, _ in node.next_functions if other} - found)
    return found
