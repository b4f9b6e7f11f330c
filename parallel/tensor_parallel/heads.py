"""Reads how many heads a sublayer has, from the attributes that modules commonly keep."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from meshwright.parallel.tensor_parallel.sublayers import Sublayer, attends

_VALUE_SIZES = ("v_head_dim", "head_v_dim")
_SIZES = ("head_dim", "attention_head_size", "head_size", "d_head", "dim_head", "key_value_proj_dim")
_COUNTS = ("num_v_heads", "num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")
_GROUPS = ("num_k_heads", "n_groups", "num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head", "kv_heads")


@dataclass(frozen=True)
class Heads:
    """The heads that a sublayer's inner channels are divided into."""

    count: int
    size: int
    groups: int
    """The heads of a group share their keys: a KV head, or a state-space layer's B and C."""


def heads_of(sublayer: Sublayer) -> Heads | None:
    """Return a sublayer's heads, or None if its channels are independent, as an MLP's are."""
    owner, width = sublayer.owner, sublayer.width
    if owner is None or not _may_have_heads(sublayer):
        return None
    modules = list(dict.fromkeys([owner, sublayer.columns[0].parent]))
    sources = [*modules, *(vars(x).get("config") for x in modules if attends(x))]
    for source in sources:
        sizes = [*_numbers([source], (*_VALUE_SIZES, *_SIZES), width)]
        if sizes := sizes + [width // count for count in _numbers([source], _COUNTS, width)]:
            count = width // sizes[0]
            return Heads(count, sizes[0], _groups(sublayer, sources, count, sizes[0]))
    return None


def own_heads(module: nn.Module) -> Heads | None:
    """Return the heads of a module that has no output layer, as the indexer of a sparse attention has none."""
    count, size = (next(_numbers([module], names), None) for names in (_COUNTS, _SIZES))
    return Heads(count, size, count) if count and size else None


def _may_have_heads(sublayer: Sublayer) -> bool:
    """A block may keep its number of heads, and also hold the two layers of its MLP."""
    wider = sum(column.out_features for column in sublayer.columns) > sublayer.width
    return wider or (sublayer.owner is not None and attends(sublayer.owner))


def _groups(sublayer: Sublayer, sources: Sequence[object], count: int, size: int) -> int:
    """Count the groups by the shapes of keys and values where those are plain to see, and else by attributes."""
    widths = [column.out_features for column in sublayer.columns]
    if len({column.in_features for column in sublayer.columns}) > 1 and sublayer.latents:
        return count  # Each head makes its own keys from the latent.
    named = [*_numbers(sources[:1], _GROUPS[:2], count)]
    named += [count // n for n in _numbers(sources, ["num_key_value_groups"], count)]
    twins = [width for width, n in Counter(widths).items() if n > 1 and width != count]
    keys = [min(twins)] if twins else [(sum(widths) - sublayer.width) / 2]
    by_shape = [
        int(width // size) for width in keys if width > 0 and width % size == 0 and count % (width // size) == 0
    ]
    return next(iter([*named, *by_shape, *_numbers(sources, _GROUPS, count)]), count)


def _numbers(sources: Sequence[object], names: Sequence[str], multiple: int = 0) -> Iterator[int]:
    """Yield the attributes of these names that divide `multiple`."""
    for source in sources:
        for name in names:
            # A config whose layers differ in a value may raise when it is asked for one.
            value = getattr(source, "__dict__", {}).get(name)
            if type(value) is int and value > 0 and multiple % value == 0:
                yield value
