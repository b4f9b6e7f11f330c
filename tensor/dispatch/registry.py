"""Where rules are kept. An operator with neither a rule nor a handler runs on replicated inputs."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

from meshwright.base import torch_compat
from meshwright.base.errors import LayoutError
from meshwright.base.torch_compat import Operator
from meshwright.tensor.dispatch.call import OpCall, OpStrategy
from meshwright.tensor.dispatch.signature import Linear, Signature, parse_signature, read_signature

Rule = Callable[[OpCall], Signature | OpStrategy | None]
"""Sees only shapes and layouts, so its answer is cached. None means that it does not cover this call."""

Handler = Callable[[Operator, Sequence[Any], dict[str, Any]], Any]
"""Runs a call itself, before any rule, or returns NotImplemented. That is cached, so it must not depend on values."""

Operators = Operator | Callable[[Operator], bool]
"""One operator, or a test for a family of them."""

F = TypeVar("F", bound=Callable[..., Any])

derived: list[dict[Any, Any]] = []
"""Caches of what follows from the rules. A new rule empties them."""


class _Table:
    def __init__(self) -> None:
        self._named: dict[Operator, Any] = {}
        self._families: list[tuple[Callable[[Operator], bool], Any]] = []
        self.find = cache(self._find)

    def register(self, *operators: Operators) -> Callable[[F], F]:
        def add(entry: F) -> F:
            for op in operators:
                if hasattr(op, "overloadpacket"):
                    self._named[op] = entry  # type: ignore[index]
                else:
                    self._families.append((op, entry))
            self.find.cache_clear()
            for known in derived:
                known.clear()
            return entry

        return add

    def _find(self, op: Operator) -> Any:
        return self._named.get(op) or next((entry for is_member, entry in self._families if is_member(op)), None)


_rules, _handlers = _Table(), _Table()
rule_for, decomposition_for = _rules.register, _handlers.register
find_rule: Callable[[Operator], Rule | None] = _rules.find
find_decomposition: Callable[[Operator], Handler | None] = _handlers.find


def overloads_of(*names: str) -> Callable[[Operator], bool]:
    """The family of these aten operators' overloads, but for those that take `out`."""
    return lambda op: op.namespace == "aten" and op.overloadpacket.__name__ in names and not op.name().endswith("out")


def rule(op: Operator, notation: str, linear_in: Linear = ()) -> None:
    """Register a rule in the notation of `signature`."""
    rule_for(op)(lambda call: read_signature(notation, call, linear_in))


def register_rule(op: Any, notation: str, linear_in: Linear = ()) -> None:
    """Say how the dims of an operator's tensors relate, so that it runs on pieces and not on gathered inputs.

    `op` is one of `torch.ops`, or comes from `torch.library.custom_op`, and has a fake or meta kernel. `notation` has
    one entry per tensor parameter and per result, as in "m k, k n -> m n". Dims with one name are split alike, `_` is
    a dim that a rank needs whole, and `...` is any number of dims. A result is summed over the names that it lacks.
    `linear_in` numbers the tensor parameters through which a pending sum may pass; a tuple means all of them at once.
    """
    overload = torch_compat.overload_of(op)
    if overload is None:
        raise LayoutError(f"register_rule takes an operator of torch.ops, not {op!r}. For a function, use local_map.")
    inputs, _ = parse_signature(notation)
    count = sum(parameter.takes_tensors for parameter in torch_compat.arguments(overload))
    if len(inputs) != count:
        raise LayoutError(f'{overload} has {count} tensor parameters, but the rule "{notation}" has {len(inputs)}.')
    if any(slot not in range(count) for entry in linear_in for slot in (entry if type(entry) is tuple else [entry])):
        raise LayoutError(f"linear_in is {linear_in}, but the tensor parameters of {overload} are 0 to {count - 1}.")

    def checked(call: OpCall) -> Signature:
        signature = read_signature(notation, call, linear_in)
        shapes = [*(x.shape for x in call.operands), *(() if out is None else out.shape for out in call.outputs)]
        sizes: dict[object, int] = {}
        for shape, labels in zip(shapes, [*signature.inputs, *signature.outputs], strict=True):
            for size, label in zip(shape, labels, strict=True):
                if label is not None and size != 1 and sizes.setdefault(label, size) != size:
                    raise LayoutError(f'The rule "{notation}" does not fit {call.op} on {list(map(tuple, shapes))}.')
        return signature

    rule_for(overload)(checked)
