"""The options of `compile`, which are those of `torch.compile`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from meshwright.base.errors import LayoutError

_NAMES = "backend", "fullgraph", "dynamic", "mode", "options"
_CUDA_GRAPHS = "reduce-overhead", "max-autotune", "cudagraphs", "triton.cudagraphs"


@dataclass(frozen=True)
class CompileOptions:
    backend: Any = "inductor"
    fullgraph: bool = False
    dynamic: bool | None = None
    mode: str | None = None
    options: tuple[tuple[str, Any], ...] = ()

    @staticmethod
    def of(given: bool | Mapping[str, Any]) -> "CompileOptions | None":
        """Check a wrapper's `compile` argument. Return None if it turns compiling off."""
        if isinstance(given, bool):
            return CompileOptions() if given else None
        if not isinstance(given, Mapping):
            raise LayoutError(f"compile must be True, False or a dict of torch.compile's options, not {given!r}.")
        if unknown := given.keys() - {*_NAMES, "disable"}:
            raise LayoutError(f"compile takes the options {', '.join(_NAMES)}, not {', '.join(map(str, unknown))}.")
        named = {name: given[name] for name in _NAMES[:-1] if given.get(name) is not None}
        found = CompileOptions(**named, options=tuple(sorted((given.get("options") or {}).items())))
        asked = found.mode, found.backend, *(name for name, on in found.options if on)
        if refused := [name for name in _CUDA_GRAPHS if name in asked]:
            raise LayoutError(
                f'compile: "{refused[0]}" uses CUDA graphs, which would keep gathered parameters alive. '
                'Use the mode "max-autotune-no-cudagraphs" or the default.'
            )
        torch.compile(**found.as_dict())(len)  # It refuses unknown back ends and modes.
        return None if given.get("disable") else found

    @property
    def only_replays(self) -> bool:
        """Whether the back end would run a graph of operators one by one, as a replay does faster."""
        return self.backend in ("eager", "aot_eager")

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {"options": dict(self.options) or None}
