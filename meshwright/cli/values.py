"""Parses command-line arguments in the forms that people type."""

import re
from argparse import ArgumentTypeError
from decimal import Decimal

import torch

from meshwright.base import limits

_SHORT_DTYPES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp8": "float8_e4m3fn"}


def positive(text: str) -> int:
    if not re.fullmatch(r"\s*\d{1,18}\s*", text) or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a positive whole number of up to 18 digits")
    return int(text)


def count(text: str) -> int:
    """Parse 8192, 8,192 or 8k. As in the lengths of contexts, k is 1024 and M is 1024k."""
    match = re.fullmatch(r"\s*(\d{1,3}(?:[,_]\d{3}){1,4}|\d{1,15})\s*([kKmM]?)\s*", text)
    if not match or not (number := int(re.sub("[,_]", "", match[1]))):
        raise ArgumentTypeError(f"{text!r} is not a positive whole number such as 8192 or 64k")
    return number * {"": 1, "k": 2**10, "m": 2**20}[match[2].lower()]


def axes(text: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for part in text.split(","):
        axis, equals, size = (word.strip() for word in part.partition("="))
        if not equals and re.fullmatch(r"\d{3}", axis) and sizes:
            raise ArgumentTypeError(f"{text!r} mixes commas as separators of axes and of thousands; write 1024")
        if not equals or axis in sizes:
            raise ArgumentTypeError(f"{text!r} must give each axis and its size once, as in fsdp=2,cp=2")
        sizes[axis] = positive(size)
    return sizes


def shape(text: str) -> tuple[int, ...]:
    """Parse 8x16, 8,16 or (8, 16). The text () is the shape of a 0-d tensor."""
    inner = text.strip().strip("()[]").strip().removesuffix(",")
    parts = re.split(r"(\s*[,xX]\s*|\s+)", inner) if inner else []
    sizes = parts[::2]
    if not all(size.isdecimal() and len(size) < 19 for size in sizes):
        raise ArgumentTypeError(f"{text!r} is not a shape such as 8x16")
    _check_separators(text, parts, "dims", "4096x4096")
    return tuple(map(int, sizes))


def _check_separators(text: str, parts: list[str], listed: str, example: str) -> None:
    """Refuse a list in which a separator may group the digits of one number. `parts` has the separators in between."""
    kinds = {separator.strip().lower() or " " for separator in parts[1::2]}
    grouping = [re.fullmatch(r"\d{3}(-.*)?", after) for after in parts[2::2]]
    # In "4,096, 512" the two commas differ, but in "4,8, 16" neither can separate thousands.
    if kinds == {","} and any(found and before == "," for before, found in zip(parts[1::2], grouping, strict=True)):
        kinds = set(parts[1::2])
    if len(kinds) > 1:
        named = " and ".join(map(repr, sorted(kinds)))
        raise ArgumentTypeError(
            f"{text!r} mixes the separators {named}; use one, and none for thousands, as in {example}"
        )
    if not kinds <= {"x"} and any(found and found[0].startswith("0") for found in grouping):
        raise ArgumentTypeError(
            f"{text!r} seems to mix separators of {listed} and of thousands; write it as in {example}"
        )


def ranks(text: str) -> list[int]:
    """Parse 4,5 or 4-7. A range includes both its ends."""
    found: list[int] = []
    _check_separators(text, re.split(r"(,)\s*", text.strip()), "ranks", "0-1023")
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", part)
        if not match or (first := int(match[1])) > (last := int(match[2] or match[1])):
            raise ArgumentTypeError(f"{text!r} is not a list of ranks such as 0,2,4-7")
        if len(found) + last - first >= limits.RANKS.most:
            raise ArgumentTypeError(f"{text!r} lists more ranks than the limit of {limits.RANKS.most:,}")
        found += range(first, last + 1)
    return found


def dtype(text: str) -> torch.dtype:
    name = text.strip().lower().removeprefix("torch.")
    found = vars(torch).get(_SHORT_DTYPES.get(name, name))
    if not isinstance(found, torch.dtype):
        raise ArgumentTypeError(f"{text!r} is not a dtype such as float32 or bf16")
    return found


def size(text: str) -> int:
    """Parse bytes, as 4096, 50e9, 64MB or 64 MiB. A bandwidth may end in /s. Bits, as in 400Gb, are refused."""
    match = re.fullmatch(r"\s*(\d{1,20}(?:\.\d{0,20})?(?:[eE]\d\d?)?)\s*(?:([kKmMgGtT])([iI])?)?B?(?:/s)?\s*", text)
    if not match:
        raise ArgumentTypeError(f"{text!r} is not a number of bytes such as 4096, 64MB or 64MiB")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)
