"""Layouts as text: one entry per tensor dim, then the pending reductions.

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
"""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from typing import NoReturn, TypeVar

from meshwright.placement.errors import LayoutError
from meshwright.placement.partition import WHOLE, Factor, Partition, Split
from meshwright.placement.placements import REDUCTIONS
from meshwright.placement.region import Span, span_of

T = TypeVar("T")


def parse_layout(text: str) -> tuple[dict[int, Partition], list[tuple[str, str]]]:
    """The partition of each dim, and each pending (axis, reduction)."""
    reader = _Reader(text)
    entries = [] if reader.peek() in ("", "|") else reader.separated(",", reader.entry)
    pending = reader.separated(",", reader.reduction) if reader.accept("|") else []
    reader.expect("")
    if entries.count(None) > 1:
        raise LayoutError(f'"{text}" has "..." twice.')
    gap = entries.index(None) if None in entries else len(entries)
    dims = {i if i < gap else i - len(entries): entry for i, entry in enumerate(entries) if entry}
    return dims, [(axis, op) for axes, op in pending for axis in axes]


def format_layout(dims: Mapping[int, Partition], pending: Iterable[tuple[str, str]], ndim: int = 1) -> str:
    """The text that `parse_layout` reads, with at least `ndim` entries."""
    first, last = min(dims, default=0), max(dims, default=-1)
    entries = [format_partition(dims.get(i, WHOLE)) for i in range(last + 1 if first < 0 else max(last + 1, ndim))]
    if first < 0:
        entries += ["...", *(format_partition(dims.get(i, WHOLE)) for i in range(first, 0))]
    reductions = ", ".join(f"{op}({axis})" for axis, op in pending)
    return (", ".join(entries) + (f" | {reductions}" if reductions else "")).strip()


def format_partition(partition: Partition) -> str:
    texts = ["*".join(map(_format_split, factor.splits)) or "_" for factor in partition.factors]
    if len(texts) < 2:
        return texts[0] if texts else "_"
    return f"({', '.join(f'{factor.size}: {text}' for factor, text in zip(partition.factors, texts, strict=True))})"


def _format_split(split: Split) -> str:
    axes = "*".join(split.axes)
    if split.kind == "ranges":
        pieces = (" ".join(f"{part.start}:{part.stop}" for part in span) or "0:0" for span in split.ranges)
        return f"ranges({axes})[{', '.join(pieces)}]"
    block = f", {split.block}" if split.block > 1 else ""
    name = axes if split.kind in ("chunk", "sizes") else f"{split.kind}({axes}{block})"
    return f"{name}{list(split.sizes)}" if split.sizes else name


class _Reader:
    """Recursive descent, one method per line of the grammar. The empty token is the end."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = [(match.group(), match.start()) for match in re.finditer(r"\w+|\.\.\.|\S", text)]
        self.tokens.append(("", len(text)))
        self.at = 0

    def entry(self) -> Partition | None:
        if self.accept("..."):
            return None
        if not self.accept("("):
            return Partition.of(*self.splits())
        factors = self.separated(",", self.factor)
        if len(factors) < 2:
            self.fail('"," and a second factor')
        self.expect(")")
        return Partition(tuple(factors)) if any(factor.splits for factor in factors) else WHOLE

    def factor(self) -> Factor:
        size = self.number()
        self.expect(":")
        return Factor(size, tuple(self.splits()))

    def splits(self) -> list[Split]:
        return [] if self.accept("_") else self.separated("*", self.split)

    def split(self) -> Split:
        name = self.name()
        if self.peek() == "[":
            return Split("sizes", (name,), sizes=tuple(self.enclosed("[", ",", self.number, "]")))
        if self.peek() != "(":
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
        raise LayoutError(f'"{self.text}": {name}({"*".join(axes)}) is not a split. {hint}')

    def span(self) -> Span:
        bounds: list[int] = []
        while not bounds or self.peek().isdecimal():
            bounds.append(self.number())
            self.expect(":")
            bounds.append(self.number())
        if any(a > b for a, b in pairwise(bounds)):
            raise LayoutError(f'"{self.text}": the ranges of one rank must ascend.')
        return span_of(map(range, bounds[::2], bounds[1::2]))

    def reduction(self) -> tuple[list[str], str]:
        if self.peek() not in REDUCTIONS:
            self.fail(f"one of {', '.join(REDUCTIONS)}")
        op = self.take()
        return self.enclosed("(", "*", self.name, ")"), op

    def name(self) -> str:
        if not self.peek().isidentifier() or self.peek() == "_":
            self.fail("a mesh axis")
        return self.take()

    def number(self) -> int:
        if not self.peek().isdecimal() or len(self.peek()) > 18:
            self.fail("a size")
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

    def peek(self) -> str:
        return self.tokens[self.at][0]

    def take(self) -> str:
        self.at += 1
        return self.tokens[self.at - 1][0]

    def accept(self, token: str) -> bool:
        found = self.peek() == token
        self.at += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.fail(f'"{token}"' if token else '"," or the end')

    def fail(self, wanted: str) -> NoReturn:
        token, column = self.tokens[self.at]
        found = f'"{token}"' if token else "the end"
        raise LayoutError(f'"{self.text}" needs {wanted} at character {column + 1}, where it has {found}.')
