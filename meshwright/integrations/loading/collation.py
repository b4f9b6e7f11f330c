"""Finds out how a `collate_fn` arranges its examples, by trying it on two lists of them.

Shares that were collated apart can be joined only if that gives what the function would make of them together.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from meshwright.comm.fingerprint import digest
from meshwright.parallel.containers import Path, tensors_and_rest


@dataclass(frozen=True)
class Concatenated:
    """A tensor has the examples one after another along `dim`, in each of several equal sections.

    A batch of preference pairs has two sections: all chosen answers, and then all rejected ones.
    """

    dim: int
    sections: int = 1

    def rows(self, x: Tensor) -> Tensor:
        """Return a view of `x` with the examples along dim 0, and the sections along dim 1."""
        return x.movedim(self.dim, 0).unflatten(0, (self.sections, x.shape[self.dim] // self.sections)).transpose(0, 1)

    def from_rows(self, rows: Tensor) -> Tensor:
        return rows.transpose(0, 1).flatten(0, 1).movedim(0, self.dim).contiguous()


@dataclass(frozen=True)
class Listed:
    """A list or tuple without tensors, with the examples' entries one after another."""


@dataclass(frozen=True)
class Constant:
    """A value that does not depend on the examples."""


Arrangement = Concatenated | Listed | Constant


def arrangements(
    collate: Callable[[list[Any], int], Any], first: list[Any], second: list[Any]
) -> dict[Path, Arrangement | None]:
    """Return the arrangement of each part of a batch, or None where no single one fits.

    `collate` takes examples and a seed.
    """
    trials = first, second, first + second, second + first, first + second + second
    batches = [tensors_and_rest(collate(examples, 0)) for examples in trials]
    repeated, reseeded = (tensors_and_rest(collate(first + second, seed)) for seed in (0, 1))
    if any(batch.keys() != reseeded.keys() for batch in (*batches, repeated)):
        return {(): None}
    found: dict[Path, Arrangement | None] = {}
    alike: dict[tuple[int, ...], dict[Path, set[Concatenated]]] = defaultdict(dict)
    steady = {x.shape for path, x in reseeded.items() if isinstance(x, Tensor) and _equal(x, repeated[path])}
    for path, other in reseeded.items():
        trial = _Trial(*(batch[path] for batch in batches))
        if (dim := trial.growing_dim()) is None:
            found[path] = Listed() if trial.is_listed() else Constant() if trial.is_constant() else None
            continue
        sizes = trial.a.shape[dim], trial.b.shape[dim]
        per_example = sizes[0] // len(first)
        is_even = per_example and sizes == (per_example * len(first), per_example * len(second))
        options = {Concatenated(dim), Concatenated(dim, per_example if is_even else 1)}
        if _equal(trial.ab, other):
            options = set(filter(trial.fits, options))
        elif not _equal(trial.ab, repeated[path]):
            options = set()  # A generator of the function's own would give every share the same numbers.
        elif not (other.is_floating_point() or (other.ndim > 1 and other.shape in steady)):
            options = set()  # Random integers may be the numbers of other rows, unless there is one for each token.
        alike[dim, *sizes][path] = options
    # A mask of ones fits any arrangement, and so does a random tensor. Those follow the others of their size.
    for group in alike.values():
        common = set.intersection(*(options for options in group.values() if options), set().union(*group.values()))
        found |= {
            path: min(common, key=str) if options and len(common) == 1 else None for path, options in group.items()
        }
    return {path: found[path] for path in reseeded}


@dataclass(frozen=True)
class _Trial:
    """One part of the batches that two lists of examples give, alone and in several orders."""

    a: Any
    b: Any
    ab: Any
    ba: Any
    abb: Any

    def growing_dim(self) -> int | None:
        values: Sequence[Any] = self.a, self.b, self.ab, self.ba, self.abb
        if all(isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested for x in values):
            for dim, (a, b, ab, ba, abb) in enumerate(zip(*(x.shape[:2] for x in values), strict=False)):
                if a + b == ab == ba == abb - b:
                    return dim
        return None

    def fits(self, arrangement: Concatenated) -> bool:
        """Return whether an example's rows are the same wherever it stands, and whichever others there are."""
        a, b, ab, ba, abb = map(arrangement.rows, (self.a, self.b, self.ab, self.ba, self.abb))
        pairs = [(ab[: len(a)], ba[len(b) :]), (ab[len(a) :], ba[: len(b)]), (ab, abb[: len(ab)])]
        pairs += [(alone, part) for alone, part in ((a, ab[: len(a)]), (b, ab[len(a) :])) if alone.shape == part.shape]
        return all(_equal(*pair) for pair in pairs)

    def is_listed(self) -> bool:
        are_lists = all(type(x) in (list, tuple) for x in (self.a, self.b, self.ab, self.ba))
        return are_lists and _equal([*self.a, *self.b], [*self.ab]) and _equal([*self.b, *self.a], [*self.ba])

    def is_constant(self) -> bool:
        is_simple = self.a is None or isinstance(self.a, Tensor | Number | str)
        return is_simple and all(_equal(self.a, other) for other in (self.b, self.ab, self.ba, self.abb))


def _equal(a: Any, b: Any) -> bool:
    if any(isinstance(x, Tensor) and (x.layout != torch.strided or x.is_nested) for x in (a, b)):
        return False
    return digest([a]) == digest([b])
