"""Deals a sublayer's inner channels out to the ranks, so that every parameter has the same heads on a rank."""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, product
from typing import NamedTuple

from torch import Tensor, nn

from meshwright.parallel.tensor_parallel.heads import Heads, heads_of, own_heads
from meshwright.parallel.tensor_parallel.projections import Projection
from meshwright.parallel.tensor_parallel.sublayers import Sublayer, attends
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import WHOLE, Factor, Partition, even_parts, partition_of_sizes
from meshwright.placement.views import concatenated

EVENLY = Partition.chunks(["tp"])

SplitDim = tuple[Tensor, int, Partition]
"""A parameter, with the dim that is split and how."""

_Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d


class _Section(NamedTuple):
    """A run of a dim with one meaning, such as the keys in a fused QKV weight."""

    size: int
    by_group: bool = False
    """Whether the heads of a group share it."""


class Channels:
    """The split of one sublayer. Ranks get whole groups of heads or, if there are too few of those, whole heads.

    `elsewhere` has the modules of the block's other sublayers.
    """

    def __init__(self, sublayer: Sublayer, elsewhere: Collection[nn.Module], mesh: Mesh) -> None:
        self._sublayer, self._mesh, self._width = sublayer, mesh, sublayer.width
        self._hidden = sublayer.rows[0].out_features
        self._heads = heads = None if self._attention_and_mlp() else heads_of(sublayer)
        self._modules = list(_modules_below(sublayer.owner, elsewhere)) if sublayer.owner else []
        self._convolutions = [x for x in self._modules if isinstance(x, _Convolution) and self._is_inner(x)]
        # A recurrent layer passes its keys and values through one convolution together.
        self._convolved = max((x.in_channels for x in self._convolutions), default=0)
        self._convolved *= self._convolved >= self._width and len(self._convolutions) == 1
        self._divides_groups = heads is not None and heads.groups < min(mesh.count(["tp"]), heads.count)
        self._divides_groups &= not any(map(self._is_interleaved, sublayer.columns))

    def splits(self) -> Iterator[SplitDim]:
        """Yield the split of each parameter. Keys and values that are whole on purpose have an empty partition."""
        for column in self._sublayer.columns:
            if (partition := self._of_column(column)) is not None:
                yield column.weight, column.out_dim, partition
        for row in self._sublayer.rows:
            yield row.weight, 1 - row.out_dim, self._of_row(row)
        for convolution in self._convolutions:
            size = convolution.in_channels
            sections = self._convolved_sections() if size == self._convolved else [self._section(size)]
            if self._convolved or not self._stays_whole(sections):
                yield from ((x, 0, self._cut(sections)) for x in convolution.parameters(recurse=False))
        layers = {x.module for x in (*self._sublayer.columns, *self._sublayer.rows, *self._sublayer.latents)}
        for module in self._modules:
            if module not in layers and not isinstance(module, _Convolution | nn.Linear):
                yield from self._of_channel_parameters(module)

    def _is_inner(self, convolution: _Convolution) -> bool:
        """Return whether a convolution is depthwise, and runs on the inner channels and not on the hidden states."""
        size = convolution.in_channels
        if not size == convolution.groups == convolution.out_channels:
            return False
        is_an_output = any(size == column.out_features for column in self._sublayer.columns)
        return size == self._width or (is_an_output if size < self._width else self._heads is not None)

    def _of_row(self, row: Projection) -> Partition:
        if not (parallel := self._attention_and_mlp()):
            return self._cut([self._section(row.in_features)])
        return concatenated([(self._of_column(x) or EVENLY, x.out_features) for x in parallel], self._mesh)

    def _attention_and_mlp(self) -> tuple[Projection, ...]:
        """Return the queries' layer and an MLP's first if the output layer reads both results, laid end to end."""
        owner, columns = self._sublayer.owner, self._sublayer.columns
        pairs = product((x for x in columns if x.parent is not owner), (x for x in columns if x.parent is owner))
        fitting = ((q, up) for q, up in pairs if attends(q.parent) and q.out_features + up.out_features == self._width)
        return next(fitting, ())

    def _of_column(self, column: Projection) -> Partition | None:
        size, heads = column.out_features, self._heads
        is_nested = column.parent is not self._sublayer.owner
        own = own_heads(column.parent) if is_nested else None
        if is_nested and not own and "gather" in column.hint:
            return None  # Its module may have other heads, and the model's plan does not split them.
        if own and size == own.size != own.count:
            return None  # All heads share it.
        if own and (heads is None or own.count != heads.count):
            fits = size in (own.count, own.count * own.size)
            return _by_shares(size, self._shares(own.count), self._mesh) if fits else None
        if self._attention_and_mlp():
            return EVENLY
        if heads is None:
            count = size // self._width if self._width else 0
            return self._cut([_Section(self._width)] * count) if count and count * self._width == size else None
        sections = self._sections(column, heads)
        if self._stays_whole(sections) and not self._convolved:
            return WHOLE
        return self._cut(sections) or None

    def _sections(self, column: Projection, heads: Heads) -> list[_Section]:
        """Return the sections of a layer's output. One that has each head's parts side by side is a single section."""
        size, width, columns = column.out_features, self._width, self._sublayer.columns
        inner, keys = _Section(width), _Section(heads.groups * heads.size, by_group=True)
        if self._convolved == width and size % width == 0:
            return [inner] * (size // width)
        if self._convolved:
            if self._is_state_space(column):
                return [inner, *self._convolved_sections(), _Section(heads.count)]
            return self._convolved_sections() if size == self._convolved else [self._section(size)]
        if self._has_fused_qkv(column) and not self._is_interleaved(column):
            return [inner, keys, keys]
        if len(columns) == 2 and column is columns[1] and size == 2 * keys.size and not self._sublayer.latents:
            return [keys, keys]
        return [self._section(size)]

    def _section(self, size: int) -> _Section:
        count = self._heads.count if self._heads else 1
        is_keys = self._heads is not None and size == self._heads.groups * self._heads.size
        return _Section(size, size < self._width and (is_keys or size not in (count, 2 * count)))

    def _is_state_space(self, column: Projection) -> bool:
        """Return whether a layer gives a gate, the convolution's input and each head's time step, as in Mamba 2."""
        return self._heads is not None and column.out_features == self._width + self._convolved + self._heads.count

    def _convolved_sections(self) -> list[_Section]:
        """A state-space layer has its values before B and C. Linear attention has them after queries and keys."""
        sizes = [column.out_features for column in self._sublayer.columns]
        if self._convolved in (ends := list(accumulate(sizes)))[1:]:  # Its input is joined from several layers.
            return list(map(self._section, sizes[: ends.index(self._convolved) + 1]))
        values, keys = _Section(self._width), _Section((self._convolved - self._width) // 2, by_group=True)
        if not keys.size or values.size + 2 * keys.size != self._convolved:
            return [_Section(self._convolved)]
        return [values, keys, keys] if any(map(self._is_state_space, self._sublayer.columns)) else [keys, keys, values]

    def _has_fused_qkv(self, column: Projection) -> bool:
        keys = self._heads.groups * self._heads.size if self._heads else 0
        apart = sum(x.out_features for x in self._sublayer.columns if x is not column and x.out_features <= 2 * keys)
        return column.out_features == self._width + 2 * keys and apart < 2 * keys and not self._sublayer.latents

    def _is_interleaved(self, column: Projection) -> bool:
        """Return whether a fused layer has the queries, keys and values of each group side by side."""
        if self._heads is None or self._heads.groups == 1:
            return False
        if self._convolved:
            return column.out_features > self._convolved > self._width and not self._is_state_space(column)
        # A plan that cuts the weight anywhere says so. And so does the name that Megatron-LM gives such a layer.
        return self._has_fused_qkv(column) and (column.hint == "colwise" or column.name.endswith("query_key_value"))

    def _stays_whole(self, sections: Sequence[_Section]) -> bool:
        """Where ranks share a KV head, each computes it. That is cheaper than sending it."""
        return self._divides_groups and all(section.by_group for section in sections)

    def _of_channel_parameters(self, module: nn.Module) -> Iterator[SplitDim]:
        """Split the parameters that have an entry for each head or inner channel, such as decay rates.

        A size that may mean something else is left alone. A whole parameter is only sliced, but a wrongly split one
        makes activations move.
        """
        heads, is_norm = self._heads, "norm" in type(module).__name__.lower()
        sizes = {self._width} - {column.in_features for column in self._sublayer.columns} - {self._hidden}
        if not is_norm:
            sizes |= {self._width} if self._convolved else set()
            sizes |= {heads.count} - {self._hidden, 0 if self._convolved else heads.size} if heads else set()
        for name, x in module.named_parameters(recurse=False):
            dim = next((dim for dim, size in enumerate(x.shape) if size > 1), None)
            if isinstance(module, nn.Embedding) or "bias_table" in name:
                # It gives each head a bias for its scores, whose gradient would else be gathered.
                if heads and x.shape[1:] == (heads.count,) and heads.count != heads.size:
                    yield x, 1, self._cut([_Section(heads.count)])
            elif dim is not None and x.shape[dim] in sizes and (self._convolved or x.numel() == x.shape[dim]):
                yield x, dim, self._cut([_Section(x.shape[dim])])

    def _cut(self, sections: Sequence[_Section]) -> Partition:
        """Cut each section among the ranks. The result is empty if one does not divide into the heads."""
        cuts = [self._cut_section(section) for section in sections]
        if len(cuts) == 1 or not all(cuts):
            return cuts[0] if all(cuts) else WHOLE
        sizes = [section.size for section in sections]
        if len(set(zip(cuts, sizes, strict=True))) == 1:
            # As a product it can be viewed as (sections, heads, dim), as well as be sliced.
            return Partition((Factor(len(sizes)), Factor(sizes[0], cuts[0].factors[0].splits)))
        return concatenated(list(zip(cuts, sizes, strict=True)), self._mesh)

    def _cut_section(self, section: _Section) -> Partition:
        if self._heads is None:
            return EVENLY if section.size else WHOLE
        by_head = self._divides_groups and not section.by_group
        return _by_shares(section.size, self._shares(self._heads.count if by_head else self._heads.groups), self._mesh)

    def _shares(self, count: int) -> list[int]:
        return [len(part) for part in even_parts(count, self._mesh.count(["tp"]))]


def _by_shares(size: int, shares: Sequence[int], mesh: Mesh) -> Partition:
    unit, rest = divmod(size, sum(shares) or size + 1)
    return WHOLE if rest or not unit else partition_of_sizes([unit * share for share in shares], ("tp",), mesh)


def _modules_below(module: nn.Module, elsewhere: Collection[nn.Module]) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if not any(inner in elsewhere for inner in child.modules()):
            yield from _modules_below(child, elsewhere)
