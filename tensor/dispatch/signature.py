"""How an operator's dims relate, in a notation like einsum's.

    "m k, k n -> m n"       one entry per tensor parameter, then one per result
    "_ h, ... -> ... h"     `_` is a dim that each rank needs whole; `...` is any number of dims

Dims with one label are split alike. A dim of size 1 broadcasts. Where a result lacks a label, it is reduced over it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from meshwright.base.errors import LayoutError
from meshwright.tensor.dispatch.call import Kernel, OpCall, OpStrategy

Labels = Sequence[str | int | None]
"""One label per dim; None where the dim must be whole."""

Linear = Sequence[int | tuple[int, ...]]
"""The tensor parameters in which an operator is linear: (0, 1) in each, as mul; ((0, 1),) in both at once, as add."""


@dataclass(frozen=True, slots=True)
class Signature:
    """A rule's notation, spelled out for the operands of one call."""

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    linear_in: Linear = ()
    reduction: str = "sum"
    kernel: Callable[[OpCall, OpStrategy], Kernel | None] | None = None
    """For an operator whose other arguments speak of global sizes or indices: what to run in the chosen layouts."""


def parse_signature(notation: str) -> tuple[list[list[str]], list[list[str]]]:
    """The words of each parameter, and of each result."""
    sides = [[entry.split() for entry in side.split(",")] for side in notation.split("->")]
    if len(sides) != 2:
        raise LayoutError(f'The rule "{notation}" needs one "->", as in "m k, k n -> m n".')
    for entry in (*sides[0], *sides[1]):
        named = [word for word in entry if word != "_"]
        if len(set(named)) < len(named) or not all(word == "..." or word.isidentifier() for word in named):
            raise LayoutError(f'In the rule "{notation}", "{" ".join(entry)}" must be distinct names, "_" or "...".')
    if unknown := {word for entry in sides[1] for word in entry}.difference(["_"], *sides[0]):
        raise LayoutError(f'The rule "{notation}" has {sorted(unknown)} in a result but in no input; write "_".')
    return sides[0], sides[1]


def read_signature(notation: str, call: OpCall, linear_in: Linear = ()) -> Signature:
    inputs, outputs = parse_signature(notation)
    if len(outputs) != len(call.outputs):
        raise LayoutError(f'{call.op} has {len(call.outputs)} results, but its rule is "{notation}".')

    def labels(entry: list[str], ndim: int) -> Labels:
        named: list[str | int | None] = [None if word == "_" else word for word in entry if word != "..."]
        if ndim <= len(named):
            # An operand with fewer dims, such as a bias, lines up with the last ones.
            return named[len(named) - ndim :]
        if "..." not in entry:
            raise LayoutError(f'{call.op} has a tensor of {ndim} dims for "{" ".join(entry)}" in "{notation}".')
        gap = entry.index("...")
        return named[:gap] + aligned(ndim - len(named)) + named[gap:]

    return Signature(
        [labels(inputs[operand.slot], operand.ndim) for operand in call.operands],
        [() if out is None else labels(entry, out.ndim) for entry, out in zip(outputs, call.outputs, strict=True)],
        linear_in,
    )


def aligned(ndim: int) -> list[str | int | None]:
    """Labels that count from the last dim, as broadcasting does."""
    return list(range(-ndim, 0))


def whole_in(dims: Sequence[int], ndim: int) -> list[str | int | None]:
    """Each dim's number as its label, but for `dims`, which may be negative."""
    return [None if dim in dims or dim - ndim in dims else dim for dim in range(ndim)]
