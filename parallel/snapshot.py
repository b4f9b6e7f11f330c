"""Tells quickly whether a model's modules or parameters have changed."""

from functools import cache
from itertools import chain
from operator import attrgetter, is_, methodcaller
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.base import torch_compat
from meshwright.parallel.blocks import named_parameters

_values, _shape = methodcaller("values"), attrgetter("shape")

_assignments = [0]
"""This many modules and parameters have been assigned in the process, since the first snapshot."""


@cache
def _count_assignments() -> None:
    def count(*_: Any) -> None:
        _assignments[0] += 1

    nn.modules.module.register_module_module_registration_hook(count)
    nn.modules.module.register_module_parameter_registration_hook(count)


class Snapshot:
    """The modules and parameters that a model had at one time."""

    def __init__(self, model: nn.Module) -> None:
        modules, parameters = dict(model.named_modules()), named_parameters(model)
        self.names: dict[object, str] = {x: name for name, x in chain(modules.items(), parameters.items())}
        """This has each module's and each parameter's name."""
        self.modules = [module for module in modules.values() if not isinstance(module, torch.jit.ScriptModule)]
        self._parameters: list[Tensor] = list(parameters.values())
        self._keys, self._members, self._shapes = self._read()
        _count_assignments()

    def is_current(self) -> bool:
        """Return whether the model still has the same objects under the same names, in the same shapes."""
        keys, members, shapes = self._read()
        return keys == self._keys and all(map(is_, members, self._members)) and shapes == self._shapes

    def has_seen_assignments(self) -> bool:
        """Return whether any module has been given a module or a parameter since this model was last read."""
        return self._assignments != _assignments[0]

    def has_same_names(self) -> bool:
        """Return whether the model still has the same modules, and parameters or substitutes under the same names."""
        keys, members, _ = self._read()
        pairs = zip(members, self._members, strict=False)
        return keys == self._keys and all(now is then for now, then in pairs if isinstance(then, nn.Module))

    def _read(self) -> tuple[list[tuple[str, ...]], list[Any], list[Any]]:
        self._assignments = _assignments[0]
        # It runs at every call of the model, so no loop is in Python.
        registries = list(chain.from_iterable(map(torch_compat.registries_of, self.modules)))
        members = list(chain.from_iterable(map(_values, registries)))
        return list(map(tuple, registries)), members, list(map(_shape, self._parameters))
