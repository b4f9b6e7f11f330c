"""Parses and formats layouts as text: one entry for each tensor dim, and then the Partial axes.

layout   entry, entry, ...  [ | sum(axis), ... ]
entry    splits                        a dim
         (size: splits, size: splits)  a dim merged from several
         ...                           later entries count from the last dim
splits   _                             not split
         split*split                   outer first
split    axis                          as torch.chunk
         axis[3, 1]                    these sizes
         zigzag(axis)
         striped(axis), striped(axis, 4)        dealt out in blocks of 1, or of 4
         sections(axis)[8, 2, 2]                each section as torch.chunk
         ranges(axis*axis)[0:2 6:7, 2:6, ...]   each rank's indices

Brackets do not nest.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from typing import NoReturn, TypeVar

from meshwright.base import limits
from meshwright.base.errors import LayoutError
from meshwright.base.printable import excerpt
from meshwright.placement.partition import WHOLE, Factor, Partition, Split
from meshwright.placement.placements import REDUCTIONS
from meshwright.placement.region import Span, span_of

T = TypeVar("T")

_TOKEN = re.compile(r"[^\s,|*:.()\[\]]+|\.\.\.|\S")
"""A word is anything between signs, because \\w lacks the vowel marks that identifiers have in many scripts."""


def parse_layout(text: str) -> tuple[dict[int, Partition], list[tuple[str, str]]]:
    """Return the partition of each split dim, and the (axis, reduction) pair of each Partial axis."""
    limits.NOTATION_LENGTH.check(len(text), "The number of characters in a layout")
    reader = _NotationParser(text)
    entries = [] if reader.token in ("", "|") else reader.separated(",", reader.entry)
    partials = reader.separated(",", reader.reduction) if reader.accept("|") else []
    reader.expect("")
    if entries.count(None) > 1:
        reader.refuse('it has "..." twice.')
    gap = entries.index(None) if None in entries else len(entries)
    before, after = entries[:gap], entries[gap + 1 :]
    limits.TENSOR_DIMS.check(max(len(before), len(after)), f'The number of dims in "{excerpt(text)}"')
    dims = {dim: entry for dim, entry in (*enumerate(before), *enumerate(after, -len(after))) if entry}
    return dims, [(axis, op) for axes, op in partials for axis in axes]


def format_layout(dims: Mapping[int, Partition], partials: Iterable[tuple[str, str]], ndim: int = 1) -> str:
    """Return the text that `parse_layout` reads, with at least `ndim` entries."""
    first, last = min(dims, default=0), max(dims, default=-1)
    entries = [format_partition(dims.get(i, WHOLE)) for i in range(last + 1 if first < 0 else max(last + 1, ndim))]
    if first < 0:
        entries += ["...", *(format_partition(dims.get(i, WHOLE)) for i in range(first, 0))]
    reductions = ", ".join(f"{op}({axis})" for axis, op in partials)
    return (", ".join(entries) + (f" | {reductions}" if reductions else "")).strip()


def format_partition(partition: Partition) -> str:
    texts = ["*".join(map(_format_split, factor.splits)) or "_" for factor in partition.factors]
    if len(texts) < 2:
        return texts[0] if texts else "_"
    return f"({', '.join(f'{factor.size}: {text}' for factor, text in zip(partition.factors, texts, strict=True))})"


def _format_split(split: Split) -> str:
    axes = "*".join(split.axes)
    if split.kind == "ranges":
        spans = (" ".join(f"{part.start}:{part.stop}" for part in span) or "0:0" for span in split.ranges)
        return f"ranges({axes})[{', '.join(spans)}]"
    block = f", {split.block}" if split.block > 1 else ""
    name = axes if split.kind in ("chunk", "sizes") else f"{split.kind}({axes}{block})"
    return f"{name}{list(split.sizes)}" if split.sizes else name


class _NotationParser:
    """Parses by recursive descent, with one method for each line of the grammar. The empty token marks the end."""

    def __init__(self, text: str) -> None:
        self.text, self.rest = text, _TOKEN.finditer(text)
        self.token, self.column = "", 0
        self.take()

    def entry(self) -> Partition | None:
        if self.accept("..."):
            return None
        if not self.accept("("):
            return Partition.of(*self.splits())
        factors = self.separated(",", self.factor)
        if len(factors) < 2:
            self.fail('"," and a second factor')
        self.expect(")")
        limits.TENSOR_DIMS.check(len(factors), f'The number of dims that are merged in "{excerpt(self.text)}"')
        return Partition(tuple(factors)) if any(factor.splits for factor in factors) else WHOLE

    def factor(self) -> Factor:
        size = self.number()
        self.expect(":")
        return Factor(size, tuple(self.splits()))

    def splits(self) -> list[Split]:
        return [] if self.accept("_") else self.separated("*", self.split)

    def split(self) -> Split:
        name = self.name()
        if self.token == "[":
            return Split("sizes", (name,), sizes=tuple(self.enclosed("[", ",", self.number, "]")))
        if self.token != "(":
            return Split("chunk", (name,))
        self.expect("(")
        axes = tuple(self.separated("*", self.name))
        block = self.number() if name == "striped" and self.accept(",") else 1
        self.expect(")")
        if name == "ranges":
            return Split("ranges", axes, ranges=tuple(self.enclosed("[", ",", self.span, "]")))
        if name == "sections":
            return Split("sections", axes, sizes=tuple(self.enclosed("[", ",", self.number, "]")))
        if name in ("zigzag", "striped") and len(axes) == 1 and block:
            return Split("zigzag", axes) if name == "zigzag" else Split("striped", axes, block=block)
        if name in REDUCTIONS:
            hint = 'Reductions go after a bar: "_ | sum(tp)".'
        elif name in ("zigzag", "striped"):
            hint = f"It takes one axis; nest two as {name}(a)*{name}(b)." if block else "A block is 1 or more."
        else:
            hint = "These are: zigzag(axis), striped(axis), sections(axis)[sizes] and ranges(axis)[ranges]."
        self.refuse(f"{excerpt(name)}({excerpt('*'.join(axes))}) is not a split. {hint}")

    def span(self) -> Span:
        bounds: list[int] = []
        while not bounds or self.token.isdecimal():
            bounds.append(self.number())
            self.expect(":")
            bounds.append(self.number())
        if any(a > b for a, b in pairwise(bounds)):
            self.refuse("the ranges of one rank must ascend.")
        return span_of(map(range, bounds[::2], bounds[1::2]))

    def reduction(self) -> tuple[list[str], str]:
        if self.token not in REDUCTIONS:
            self.fail(f"one of {', '.join(REDUCTIONS)}")
        op = self.take()
        return self.enclosed("(", "*", self.name, ")"), op

    def name(self) -> str:
        if not self.token.isidentifier() or self.token == "_":
            self.fail("a mesh axis")
        return self.take()

    def number(self) -> int:
        if not self.token.isdecimal():
            self.fail("a size")
        if len(self.token) > len(str(limits.DIM_SIZE.most)) or int(self.token) > limits.DIM_SIZE.most:
            self.fail(f"a size of at most {limits.DIM_SIZE.most:,}")
        return int(self.take())

    def enclosed(self, opening: str, separator: str, item: Callable[[], T], closing: str) -> list[T]:
        self.expect(opening)
        items = self.separated(separator, item)
        self.expect(closing)
        return items

    def separated(self, separator: str, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self.accept(separator):
            items.append(item())
        return items

    def take(self) -> str:
        taken, match = self.token, next(self.rest, None)
        self.token, self.column = (match.group(), match.start()) if match else ("", len(self.text))
        return taken

    def accept(self, token: str) -> bool:
        if found := self.token == token:
            self.take()
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.fail(f'"{token}"' if token else '"," or the end')

    def fail(self, wanted: str) -> NoReturn:
        found = f'"{excerpt(self.token)}"' if self.token else "the end"
        self.refuse(f"it needs {wanted} at character {self.column + 1}, where it has {found}.")

    def refuse(self, reason: str) -> NoReturn:
        raise LayoutError(f'"{excerpt(self.text, self.column)}" is not a layout: {reason}')
