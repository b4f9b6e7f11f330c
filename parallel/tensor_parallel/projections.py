"""Finds a model's linear layers, and pairs the column-parallel ones with the row-parallel one that follows them.

A wrong guess here costs messages and nothing else, since operators give the one-device result in any layout.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import Tensor, nn

from meshwright.parallel.model_adapter import ModelAdapter

_HEAD_DIMS = ("head_dim", "attention_head_size", "head_size", "d_head", "dim_head")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")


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


@dataclass(eq=False)
class ColumnRowPair:
    """The layers of one MLP or attention: those that read its input, and the one that gives its output."""

    columns: list[Projection] = field(default_factory=list)
    row: Projection | None = None
    head_dim: int | None = None
    """The size of a head if the pair is an attention, and otherwise None."""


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


def pairs_in(scope: Sequence[Projection]) -> list[ColumnRowPair]:
    """Return the pairs among one block's layers, by its hints if it has any, or else by their order and shapes."""
    hinted = [layer for layer in scope if "colwise" in layer.hint or "rowwise" in layer.hint]
    pairs = list(_hinted(hinted)) if hinted else _guessed(scope)
    claimed: set[nn.Module] = set()
    for pair in pairs:
        if pair.row and pair.columns and sum(column.out_features for column in pair.columns) > pair.row.in_features:
            pair.head_dim = _head_dim(pair.columns[0], pair.row, claimed)
    return pairs


def _hinted(layers: Sequence[Projection]) -> Iterator[ColumnRowPair]:
    for parent in dict.fromkeys(layer.parent for layer in layers):
        siblings = [layer for layer in layers if layer.parent == parent]
        rows = (layer for layer in siblings if "rowwise" in layer.hint)
        yield ColumnRowPair([layer for layer in siblings if "colwise" in layer.hint], next(rows, None))
        yield from (ColumnRowPair([], row) for row in rows)


def _guessed(layers: Sequence[Projection]) -> list[ColumnRowPair]:
    pairs: list[ColumnRowPair] = []
    columns: list[Projection] = []
    for i, layer in enumerate(layers):
        ends_parent = not any(later.parent == layer.parent for later in layers[i + 1 :])
        if columns and _joins(columns, layer, ends_parent):
            pairs.append(ColumnRowPair(columns, layer))
            columns = []
        elif not columns and ends_parent and pairs and _is_twin(pairs[-1].columns, layer):
            pairs[-1].columns.append(layer)
        else:
            columns = [*columns, layer] if columns and layer.in_features == columns[0].in_features else [layer]
    if len(columns) > 2 and columns[-1].out_features == columns[0].in_features:
        pairs.append(ColumnRowPair(columns[:-1], columns[-1]))
    return pairs


def _joins(columns: Sequence[Projection], layer: Projection, ends_parent: bool) -> bool:
    """Return whether a layer reads the outputs of the column-parallel layers, and not their input."""
    width, total = columns[0].in_features, sum(column.out_features for column in columns)
    if layer.in_features != width:
        return layer.in_features == columns[-1].out_features or (
            layer.out_features == width and layer.in_features <= total
        )
    if layer.out_features != width:
        return False
    # A square layer ends an attention once there are queries, keys and values, fused or not.
    if len(columns) == 1:
        return total > width or ends_parent
    return len(columns) > 2 or (
        columns[1].out_features != width and (ends_parent or "v" in columns[1].name.rpartition(".")[2])
    )


def _is_twin(columns: Sequence[Projection], layer: Projection) -> bool:
    """Return whether a layer is the second column-parallel one of a gated MLP, which some define after the last."""
    return len(columns) == 1 and (columns[0].parent, columns[0].weight.shape) == (layer.parent, layer.weight.shape)


def _head_dim(column: Projection, row: Projection, claimed: set[nn.Module]) -> int | None:
    """Read the size of a head from the module that holds the layers. Only its first pair is its attention."""
    owner = column.module if isinstance(column.module, nn.MultiheadAttention) else column.parent
    if owner in claimed:
        return None
    claimed.add(owner)
    attends = any(word in type(owner).__name__.lower() for word in ("attention", "attn"))
    for source in (owner, getattr(owner, "config", None) if attends else None):
        for name in (*_HEAD_DIMS, *_HEAD_COUNTS):
            if isinstance(value := getattr(source, name, None), int) and value > 0 and row.in_features % value == 0:
                return value if name in _HEAD_DIMS else row.in_features // value
    return None
