"""Where rules are kept. An operator with neither a rule nor a handler runs on replicated inputs."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

from meshwright.tensor.call import Call, Strategy
from meshwright.tensor.signature import Linear, Signature, read_signature
from meshwright.tensor.torch_private import Operator

Rule = Callable[[Call], Signature | Strategy | None]
"""Sees only shapes and layouts, so its answer is cached. None means that it does not cover this call."""

Handler = Callable[[Operator, Sequence[Any], dict[str, Any]], Any]
"""Runs a call itself, before any rule, or returns NotImplemented."""

Operators = Operator | Callable[[Operator], bool]
"""One operator, or a test for a family of them."""

F = TypeVar("F", bound=Callable[..., Any])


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
            return entry

        return add

    def _find(self, op: Operator) -> Any:
        return self._named.get(op) or next((entry for is_member, entry in self._families if is_member(op)), None)


_rules, _handlers = _Table(), _Table()
rule_for, handler_for = _rules.register, _handlers.register
find_rule: Callable[[Operator], Rule | None] = _rules.find
find_handler: Callable[[Operator], Handler | None] = _handlers.find


def rule(op: Operator, notation: str, linear_in: Linear = ()) -> None:
    """Register a rule in the notation of `signature`."""
    rule_for(op)(lambda call: read_signature(notation, call, linear_in))
