"""Groups a block's linear layers into sublayers: its attention, its MLPs, its recurrent layer.

It goes by the model's own plan, and by the layers' names, shapes and order. A wrong guess costs messages and nothing
else, since operators give the one-device result in any layout.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from torch import nn

from meshwright.parallel.tensor_parallel.projections import Projection

_OUTPUT_WORDS = {"o", "out", "output", "wo"}
_PLAIN_WORDS = {"", "c", "dense", "fc", "linear", "proj", "projection"}
"""An attention's last layer is its output if its name has only these."""


@dataclass(eq=False)
class Sublayer:
    """The layers between one read of the hidden states and the sum that is added back to them."""

    columns: list[Projection]
    """These give the inner channels, from the hidden states or from a latent."""
    rows: list[Projection]
    """These read the inner channels. The first gives the sublayer's output."""
    owner: nn.Module | None = None
    """The module that holds the layers and what lies between them, unless that is unclear."""
    latents: list[Projection] = field(default_factory=list)
    """These project the hidden states down to a latent, which all heads read."""

    @property
    def width(self) -> int:
        """The number of inner channels that the output is made from."""
        return self.rows[0].in_features


def sublayers_in(block: nn.Module, layers: Sequence[Projection]) -> list[Sublayer]:
    """Return the sublayers among a block's layers. Some layers, such as routers, belong to none."""
    found: list[Sublayer] = []
    free = list(layers)
    for module in dict.fromkeys(_innermost_first(block)):
        inside = set(module.modules())
        if len(own := [layer for layer in free if layer.module in inside]) > 1:
            for sublayer in _around_outputs(module, own):
                found.append(sublayer)
                free = [x for x in free if x not in (*sublayer.columns, *sublayer.rows, *sublayer.latents)]
    owners = {sublayer.owner for sublayer in found}
    for sublayer in _in_order(free):
        first = sublayer.columns[0]
        owner = first.module if isinstance(first.module, nn.MultiheadAttention) else first.parent
        # Of the sublayers in one module, only the first may be an attention.
        sublayer.owner = None if owner in owners else owner
        owners.add(owner)
        found.append(sublayer)
    return found


def attends(module: nn.Module) -> bool:
    """Return whether a module's class is named as an attention's is."""
    return any(word in type(module).__name__.lower() for word in ("attention", "attn"))


def _innermost_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _innermost_first(child)
    yield module


def _around_outputs(module: nn.Module, layers: Sequence[Projection]) -> Iterator[Sublayer]:
    """Yield a module's sublayers if the model's plan, or a name such as "o_proj", marks a layer as its output."""
    paths = {inner: name for name, inner in module.named_modules()}
    words = {x: _words(f"{paths.get(x.parent, '')}.{x.name.rpartition('.')[2]}") for x in layers}
    # A linear layer in a norm computes its scale from a condition.
    layers = [x for x in layers if not any("norm" in word for word in words[x])]
    marked = [x for x in layers if x.hint == "rowwise" or (_OUTPUT_WORDS & words[x] and "gate" not in words[x])]
    if not marked and attends(module) and layers and layers[-1].parent is module and words[layers[-1]] <= _PLAIN_WORDS:
        marked = layers[-1:]
    if not (readers := [x for x in layers if x not in marked]):
        return
    hidden = readers[0].in_features
    marked += [x for x in readers[1:] if "down" in words[x]]
    rows = [x for x in marked if x.hint != "colwise" and x.out_features == hidden]
    if not (rows := rows or [x for x in marked if "o" in words[x]][-1:]):
        return
    width = rows[0].in_features
    rows = [x for x in rows if x.in_features == width]
    rest = [x for x in layers if x not in rows]
    latents = _named_as_latents(rest, words)
    for row in [x for x in rest if x.out_features == hidden and x.in_features not in (hidden, width)]:
        fitting = [x for x in rest if x.in_features == hidden and x.out_features / row.in_features in (1, 2)]
        if fitting and row.hint != "colwise" and row not in latents.values():
            yield Sublayer(fitting, [row])  # The module holds an MLP as well.
            rest = [x for x in rest if x not in (*fitting, row)]
    for down, up in pairwise(rest):
        is_narrow = up.in_features not in (hidden, width, down.in_features) and down.out_features != width
        if is_narrow and down.parent == up.parent and down.hint != "colwise" and up.hint != "rowwise":
            latents[down] = up
    # A latent of the inner channels, such as a state-space layer's time step, is a sum over them.
    inner = [x for x in rest if x.in_features == width != hidden and x.out_features != width and x.hint != "colwise"]
    rows += [x for x in rest if x.hint == "rowwise" or (x in inner and x not in latents.values())]
    if columns := [x for x in rest if x not in rows and x not in latents]:
        yield Sublayer(columns, rows, module, [x for x in latents if x not in rows])


def _words(name: str) -> set[str]:
    return set(re.split(r"[._]", name.lower()))


def _named_as_latents(
    layers: Sequence[Projection], words: Mapping[Projection, set[str]]
) -> dict[Projection, Projection]:
    """Pair the factors of low-rank products, such as "q_a_proj" and "q_b_proj". Their rank may be any size."""
    return {
        a: b
        for a, b in pairwise(layers)
        if "a" in words[a] and "b" in words[b] and a.parent == b.parent and b.in_features <= a.out_features
    }


def _in_order(layers: Sequence[Projection]) -> list[Sublayer]:
    """Pair layers by their shapes, taking them to be defined in the order in which they run."""
    found: list[Sublayer] = []
    columns: list[Projection] = []
    for i, layer in enumerate(layers):
        ends_parent = not any(later.parent == layer.parent for later in layers[i + 1 :])
        # A square layer is a gate if the next reads the channels from before it.
        is_gate = len(columns) == 1 and not ends_parent and layer.in_features == columns[0].in_features
        is_gate = is_gate and layers[i + 1].weight.shape == columns[0].weight.shape[::-1] != layer.weight.shape
        if columns and not is_gate and _joins(columns, layer, ends_parent):
            found.append(Sublayer(columns, [layer]))
            columns = []
        elif not columns and ends_parent and found and _is_twin(found[-1].columns, layer):
            found[-1].columns.append(layer)
        else:
            columns = [*columns, layer] if columns and layer.in_features == columns[0].in_features else [layer]
    if len(columns) > 2 and columns[-1].out_features == columns[0].in_features:
        found.append(Sublayer(columns[:-1], columns[-1:]))
    return found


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
