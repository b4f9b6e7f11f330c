"""The tables of sharding rules and decompositions. An operator with neither runs on replicated inputs."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

from meshwright.base import torch_compat
from meshwright.base.errors import LayoutError
from meshwright.base.torch_compat import Operator
from meshwright.tensor.dispatch.call import OpCall, OpStrategy
from meshwright.tensor.dispatch.signature import LinearIn, Signature, parse_signature, read_signature

Rule = Callable[[OpCall], Signature | OpStrategy | None]
"""A rule sees only shapes and layouts, so its answer is cached. It returns None for a call that it does not cover."""

Decomposition = Callable[[Operator, Sequence[Any], dict[str, Any]], Any]
"""A decomposition is asked before any rule, and runs the call itself, mostly by other operators.

It may return NotImplemented. That answer is cached, so it must not depend on values.
"""

Operators = Operator | Callable[[Operator], bool]
"""This is one operator, or a predicate that selects a family of them."""

F = TypeVar("F", bound=Callable[..., Any])

derived: list[dict[Any, Any]] = []
"""These caches hold results of the rules. Registering a rule clears them."""


class _OperatorTable:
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


_rules, _decompositions = _OperatorTable(), _OperatorTable()
rule_for, decomposition_for = _rules.register, _decompositions.register
find_rule: Callable[[Operator], Rule | None] = _rules.find
find_decomposition: Callable[[Operator], Decomposition | None] = _decompositions.find


def overloads_of(*names: str) -> Callable[[Operator], bool]:
    """Return a predicate for all overloads of these aten operators, except those that take `out`."""
    return lambda op: op.namespace == "aten" and op.overloadpacket.__name__ in names and not op.name().endswith("out")


def rule(op: Operator, notation: str, linear_in: LinearIn = ()) -> None:
    """Register a built-in rule, written in the notation that `signature.py` describes."""
    rule_for(op)(lambda call: read_signature(notation, call, linear_in))


def register_rule(op: Any, notation: str, linear_in: LinearIn = ()) -> None:
    """Say how the dims of an operator's tensors relate, so that it runs on local shards and not on gathered inputs.

    Args:
        op: An operator of `torch.ops`, or the result of `torch.library.custom_op`. It needs a fake or meta kernel.
        notation: One entry for each tensor parameter and each result, as in "m k, k n -> m n". Dims with the same name
            are sharded alike, `_` is a dim that a rank needs whole, and `...` is any number of dims. A result is summed
            over the names that it lacks.
        linear_in: The numbers of the tensor parameters in which the operator is linear, so that a Partial sum can pass
            through unreduced. A tuple among them means linear in all of those together, as addition is.

    Example:
        >>> @torch.library.custom_op("example::row_sums", mutates_args=())
        ... def row_sums(x: torch.Tensor) -> torch.Tensor:
        ...     return x.sum(1)
        >>> _ = row_sums.register_fake(lambda x: x.sum(1))
        >>> mw.register_rule(row_sums, "rows columns -> rows")
        >>> layout = mw.Layout(mw.Mesh({"tp": 2}), "_, tp")
        >>> mw.simulate(lambda: str(row_sums(mw.ones((4, 6), layout)).layout), 2)[0]
        '_ | sum(tp)'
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
