"""A model's linear layers, in the pairs that tensor parallelism splits: some columns, then the row that joins them.

A wrong guess here costs messages and nothing else, since operators give the one-device result in any layout.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import Tensor, nn

_HEAD_DIMS = ("head_dim", "attention_head_size", "head_size", "d_head", "dim_head")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")


@dataclass(frozen=True, eq=False)
class Projection:
    name: str
    module: nn.Module
    weight: Tensor
    bias: Tensor | None
    out_dim: int
    """The weight's dim of output features."""
    hint: str = ""
    """What the model's own plan says, such as "colwise"."""

    @property
    def outs(self) -> int:
        return self.weight.shape[self.out_dim]

    @property
    def ins(self) -> int:
        return self.weight.shape[1 - self.out_dim]

    @property
    def parent(self) -> str:
        return self.name.rpartition(".")[0]


@dataclass(eq=False)
class Pair:
    columns: list[Projection] = field(default_factory=list)
    row: Projection | None = None
    head_dim: int | None = None
    """Set if it is an attention."""


def projections(model: nn.Module) -> list[Projection]:
    hints = {
        f"{prefix}.{pattern}".lstrip("."): style
        for prefix, module in model.named_modules()
        if isinstance(plan := getattr(module, "tp_plan", None), dict)
        for pattern, style in plan.items()
    }
    found = []
    for name, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False))
        prefix = "in_proj_" if isinstance(module, nn.MultiheadAttention) else ""
        # transformers' Conv1D is a linear layer with a transposed weight.
        transposed = type(module).__name__ == "Conv1D"
        weight = own.get(f"{prefix}weight")
        if weight is not None and (prefix or transposed or isinstance(module, nn.Linear)):
            hint = next((str(style) for pattern, style in hints.items() if fnmatchcase(name, pattern)), "")
            found.append(Projection(name, module, weight, own.get(f"{prefix}bias"), int(transposed), hint))
    return found


def pairs_in(model: nn.Module, scope: Sequence[Projection]) -> list[Pair]:
    """The pairs among one block's layers: by its hints if it has any, and otherwise by their order and shapes."""
    hinted = [layer for layer in scope if "colwise" in layer.hint or "rowwise" in layer.hint]
    pairs = list(_hinted(hinted)) if hinted else _guessed(scope)
    claimed: set[nn.Module] = set()
    for pair in pairs:
        if pair.row and pair.columns and sum(column.outs for column in pair.columns) > pair.row.ins:
            pair.head_dim = _head_dim(model, pair.columns[0], pair.row, claimed)
    return pairs


def _hinted(layers: Sequence[Projection]) -> Iterator[Pair]:
    for parent in dict.fromkeys(layer.parent for layer in layers):
        siblings = [layer for layer in layers if layer.parent == parent]
        rows = (layer for layer in siblings if "rowwise" in layer.hint)
        yield Pair([layer for layer in siblings if "colwise" in layer.hint], next(rows, None))
        yield from (Pair([], row) for row in rows)


def _guessed(layers: Sequence[Projection]) -> list[Pair]:
    pairs: list[Pair] = []
    columns: list[Projection] = []
    for i, layer in enumerate(layers):
        ends_parent = not any(later.parent == layer.parent for later in layers[i + 1 :])
        if columns and _joins(columns, layer, ends_parent):
            pairs.append(Pair(columns, layer))
            columns = []
        elif not columns and ends_parent and pairs and _is_twin(pairs[-1].columns, layer):
            pairs[-1].columns.append(layer)
        else:
            columns = [*columns, layer] if columns and layer.ins == columns[0].ins else [layer]
    if len(columns) > 2 and columns[-1].outs == columns[0].ins:
        pairs.append(Pair(columns[:-1], columns[-1]))
    return pairs


def _joins(columns: Sequence[Projection], layer: Projection, ends_parent: bool) -> bool:
    """Whether a layer reads what the columns give, and not their input."""
    width, total = columns[0].ins, sum(column.outs for column in columns)
    if layer.ins != width:
        return layer.ins == columns[-1].outs or (layer.outs == width and layer.ins <= total)
    if layer.outs != width:
        return False
    # A square layer ends an attention once there are queries, keys and values, fused or not.
    if len(columns) == 1:
        return total > width or ends_parent
    return len(columns) > 2 or (columns[1].outs != width and (ends_parent or "v" in columns[1].name.rpartition(".")[2]))


def _is_twin(columns: Sequence[Projection], layer: Projection) -> bool:
    """Some gated MLPs define their second column after their row."""
    return len(columns) == 1 and (columns[0].parent, columns[0].weight.shape) == (layer.parent, layer.weight.shape)


def _head_dim(model: nn.Module, column: Projection, row: Projection, claimed: set[nn.Module]) -> int | None:
    """From the attributes of the module that holds the columns. Only its first pair is its attention."""
    owner = column.module if isinstance(column.module, nn.MultiheadAttention) else model.get_submodule(column.parent)
    if owner in claimed:
        return None
    claimed.add(owner)
    attends = any(word in type(owner).__name__.lower() for word in ("attention", "attn"))
    for source in (owner, getattr(owner, "config", None) if attends else None):
        for name in (*_HEAD_DIMS, *_HEAD_COUNTS):
            if isinstance(value := getattr(source, name, None), int) and value > 0 and row.ins % value == 0:
                return value if name in _HEAD_DIMS else row.ins // value
    return None
