"""How an operator's dims relate, in a notation like einsum's.

    "m k, k n -> m n"       one entry per tensor parameter, then one per result
    "_ h, ... -> ... h"     `_` is a dim that each rank needs whole; `...` is any number of dims

Dims with one label are split alike. A dim of size 1 broadcasts. Where a result lacks a label, it is reduced over it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from meshwright.tensor.call import Call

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
    size_argument: int | None = None
    """The position of an argument that states the result's shape, and so has to become the local one."""


def read_signature(notation: str, call: Call, linear_in: Linear = ()) -> Signature:
    inputs, outputs = ([entry.split() for entry in side.split(",")] for side in notation.split("->"))
    return Signature(
        [_labels(inputs[operand.slot], operand.ndim) for operand in call.operands],
        [() if out is None else _labels(entry, out.ndim) for entry, out in zip(outputs, call.outputs, strict=True)],
        linear_in,
    )


def aligned(ndim: int) -> list[str | int | None]:
    """Labels that count from the last dim, as broadcasting does."""
    return list(range(-ndim, 0))


def _labels(entry: list[str], ndim: int) -> Labels:
    named: list[str | int | None] = [None if word == "_" else word for word in entry if word != "..."]
    if "..." in entry:
        return aligned(ndim - len(named)) + named
    # An operand with fewer dims, such as a bias, lines up with the last ones.
    return named[len(named) - ndim :]
