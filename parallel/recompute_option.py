"""Reads the wrappers' `recompute` argument."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from meshwright.base.errors import LayoutError
from meshwright.parallel.model_adapter import ModelAdapter
from meshwright.parallel.patterns import matching
from meshwright.parallel.strategy import Recompute

RecomputeOption = Recompute | Mapping[Any, Recompute]
"""The keys of a dict are patterns of units' names, classes or names of classes."""


def recompute_by_unit(
    model: nn.Module, blocks: Collection[nn.Module], option: RecomputeOption, adapter: ModelAdapter
) -> dict[nn.Module, Recompute]:
    """Return what the option asks of the model and of each block. In a dict, the last key that matches counts."""
    if not isinstance(option, Mapping):
        return dict.fromkeys([model, *blocks], _checked(option, ", or a dict of patterns of units to those"))
    # A pattern that was written for the model still fits once adapters have changed its names.
    modules = dict(model.named_modules(remove_duplicate=False)) | dict(adapter.base_modules(model))
    named = {name: module for name, module in modules.items() if module in blocks}
    found: dict[nn.Module, Recompute] = dict.fromkeys([model, *blocks], False)
    for key, value in option.items():
        chosen = [x for x in blocks if any(key is base or key == base.__name__ for base in type(x).__mro__)]
        if isinstance(key, type) and not chosen:
            raise LayoutError(f"recompute: no unit of the model is a {key.__name__}. The option units= chooses them.")
        if not chosen or key in named:
            chosen = [named[name] for name in matching("recompute", key, named, "unit")]
        found |= dict.fromkeys(chosen, _checked(value, f" for {key!r}"))
    return found


def _checked(value: object, more: str) -> Recompute:
    if not isinstance(value, str | Mapping | list | tuple | set):
        return bool(value)
    if value != "selective":
        raise LayoutError(f'recompute must be True, False or "selective"{more}, not {value!r}.')
    return "selective"
