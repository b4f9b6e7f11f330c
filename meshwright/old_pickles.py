"""Opens pickles that name a class by the module that it had in the first release.

A pickle stores each class as a module path and a name. Users keep pickles of what public functions return, such as a
`Topology`, a `Plan` or a `Report`, so the old paths must still import. An import hook makes those modules on demand.
Python asks it last, so it hides no real file and costs other imports nothing.
"""

import sys
from collections.abc import Sequence
from dataclasses import fields
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from meshwright.reshard.planner.plan import Plan
from meshwright.reshard.planner.shard_table import ShardTable
from meshwright.reshard.planner.step import Step

_MOVED = {
    "parallel.advice": {},
    "parallel.advice.candidate": {"Candidate": "advise.candidate:Candidate", "Memory": "advise.candidate:Memory"},
    "parallel.check": {"Difference": "check:Difference", "Report": "check:Report"},
    "reshard.communicator": {"Counters": "comm.communicator:Counters"},
    "reshard.holding": {
        "Cut": "old_pickles:_DroppedCache",
        "Holding": "old_pickles:_OldShardTable",
        "Pool": "reshard.planner.shard_table:IntraNodeShard",
    },
    "reshard.plan": {"Plan": "old_pickles:_OldPlan"},
    "reshard.route": {"Fill": "old_pickles:_DroppedCache", "Route": "old_pickles:_DroppedCache"},
    "reshard.step": {"Cost": "reshard.planner.step:StepCost", "Step": "old_pickles:_OldStep"},
    "reshard.tiling": {"Tiling": "reshard.planner.tiling:Tiling"},
    "reshard.topology": {"Topology": "placement.topology:Topology"},
    "reshard.window": {"Window": "old_pickles:_DroppedCache", "_Runs": "old_pickles:_DroppedCache"},
    "tensor.watching": {"Event": "tensor.debug:TraceEvent", "Trace": "tensor.debug:Trace"},
}
"""For each old module under `meshwright`, this gives the class that now takes the place of each old name."""


class _DroppedCache:
    """Takes the place of a private object that a plan had cached. The plan makes a new one when it needs it."""

    def __new__(cls, *arguments: object) -> "_DroppedCache":
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass


class _OldShardTable(ShardTable):
    def __setstate__(self, state: dict[str, Any]) -> None:
        _become(self, ShardTable, [state["shape"], state["layout"], state["pool"]])


class _OldStep(Step):
    __slots__ = ()

    def __setstate__(self, state: list[Any]) -> None:
        _become(self, Step, [*state, None])  # The release had no native collectives.


class _OldPlan(Plan):
    def __setstate__(self, state: dict[str, Any]) -> None:
        request = [state[name] for name in ("shape", "dtype", "src", "dst", "steps", "topology", "memory_limit")]
        _become(self, Plan, [*request, False, state["tiling"], {}])


def _become(value: object, cls: Any, values: Sequence[Any]) -> None:
    """Turn an object that pickle has made into an instance of the frozen dataclass `cls`, with these field values."""
    object.__setattr__(value, "__class__", cls)
    for field, item in zip(fields(cls), values, strict=True):
        object.__setattr__(value, field.name, item)


class _OldModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        return ModuleSpec(name, self, is_package=True) if package == "meshwright" and rest in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        for name, place in _MOVED[module.__name__.removeprefix("meshwright.")].items():
            setattr(module, name, resolve_name(f"meshwright.{place}"))


def install_import_hook() -> None:
    sys.meta_path.append(_OldModules())
