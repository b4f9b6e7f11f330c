"""A signature says how an operator's dims relate, in a notation like einsum's.

    "m k, k n -> m n"       one entry per tensor parameter, then one per result
    "_ h, ... -> ... h"     `_` is a dim that each rank needs whole; `...` is any number of dims

Dims with one label are split alike. A dim of size 1 broadcasts. Where a result lacks a label, it is reduced over it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from meshwright.base.errors import LayoutError
from meshwright.placement.partition import WHOLE, Partition
from meshwright.tensor.dispatch.call import Kernel, OpCall, OpStrategy


@dataclass(frozen=True, slots=True)
class Derived:
    """Labels a dim that is split as the dims labelled `source` are, but has another length.

    The channels of a grouped convolution follow its groups in this way, and its result's rows follow its input's.
    """

    source: str | int
    from_source: Callable[[Partition], Partition]
    to_source: Callable[[Partition], Partition] = lambda _: WHOLE
    """By default, how an operand splits this dim has no say in how the source is split."""


Labels = Sequence[str | int | Derived | None]
"""There is one label for each dim. It is None if the dim must be whole."""

LinearIn = Sequence[int | tuple[int, ...]]
"""It lists the tensor parameters in which an operator is linear.

For mul, which is linear in each, that is (0, 1). For add, which is linear in both together, it is ((0, 1),).
"""


@dataclass(frozen=True, slots=True)
class Signature:
    """A rule's notation, spelled out for the operands of one call."""

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    linear_in: LinearIn = ()
    reduction: str = "sum"
    kernel: Callable[[OpCall, OpStrategy], Kernel | None] | None = None
    """It makes the kernel for the chosen layouts, for an operator whose arguments hold global sizes or indices."""
    has_halo: bool = False
    """Whether the kernel may exchange a halo. It then runs on ranks with empty shards too."""


def parse_signature(notation: str) -> tuple[list[list[str]], list[list[str]]]:
    """Split a rule's notation into the labels of each parameter and those of each result."""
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


def read_signature(notation: str, call: OpCall, linear_in: LinearIn = ()) -> Signature:
    """Apply a rule's notation to a call, expanding `...` to the dims that each tensor has."""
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
    """Return labels that count from the last dim, as broadcasting does."""
    return list(range(-ndim, 0))


def whole_in(dims: Sequence[int], ndim: int) -> list[str | int | None]:
    """Label each dim with its number, except for `dims`, which must be whole. They may be negative."""
    return [None if dim in dims or dim - ndim in dims else dim for dim in range(ndim)]
