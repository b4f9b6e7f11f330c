"""Finds a model's linear layers."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor, nn

from meshwright.parallel.model_adapter import ModelAdapter


@dataclass(frozen=True, eq=False)
class Projection:
    """One linear layer."""

    name: str
    """Its name before any adapters were added for fine-tuning."""
    module: nn.Module
    parent: nn.Module
    weight: Tensor
    bias: Tensor | None
    out_dim: int
    """The weight's dim of output features."""
    hint: str = ""
    """What the model's own plan says, such as "colwise"."""

    @property
    def out_features(self) -> int:
        return self.weight.shape[self.out_dim]

    @property
    def in_features(self) -> int:
        return self.weight.shape[1 - self.out_dim]


def projections(model: nn.Module, adapter: ModelAdapter) -> list[Projection]:
    """Return the model's linear layers, in the order in which they were defined."""
    hints, modules = adapter.tensor_parallel_hints(model), adapter.base_modules(model)
    found = []
    for name, module in modules.items():
        own = dict(module.named_parameters(recurse=False))
        prefix = "in_proj_" if isinstance(module, nn.MultiheadAttention) else ""
        transposed = adapter.is_transposed_linear(module)
        weight = own.get(f"{prefix}weight")
        if weight is not None and (prefix or transposed or isinstance(module, nn.Linear)):
            hint = next((str(style) for pattern, style in hints.items() if fnmatchcase(name, pattern)), "")
            parent = modules[name.rpartition(".")[0]]
            found.append(Projection(name, module, parent, weight, own.get(f"{prefix}bias"), int(transposed), hint))
    return found
