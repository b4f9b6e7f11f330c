"""Decides which weights stay split over "tp" when they are unsharded, and which modules then communicate."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from torch import Tensor, nn

from meshwright.base.errors import LayoutError
from meshwright.parallel.blocks import repeated_blocks
from meshwright.parallel.model_adapter import ModelAdapter
from meshwright.parallel.patterns import matching
from meshwright.parallel.strategy import ParallelStyle
from meshwright.parallel.tensor_parallel.projections import ColumnRowPair, Projection, pairs_in
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import WHOLE, Factor, Partition, even_parts, partition_of_sizes
from meshwright.placement.region import length
from meshwright.placement.views import concatenated

_EVENLY = Partition.chunks(["tp"])


def default_plan(model: nn.Module, layers: Sequence[Projection], mesh: Mesh) -> dict[Tensor, Layout]:
    """Return the unsharded layouts of the weights that tensor parallelism splits."""
    blocks = list(repeated_blocks(model))
    scopes = [[layer for layer in layers if layer.module in inside] for inside in (set(b.modules()) for b in blocks)]
    scopes = [scope for scope in scopes if len(scope) > 1]
    outside = [layer for layer in layers if not any(layer in scope for scope in scopes)]
    table = _vocabulary(model, blocks)
    heads = [x for x in outside if table is not None and x.out_features == len(table)][-1:]
    splits = [(head, head.out_dim, _EVENLY) for head in heads]
    for scope in scopes or [[layer for layer in outside if layer not in heads]]:
        splits += [split for pair in pairs_in(scope) for split in _split(pair, mesh)]
    plan = {layer.weight: Layout.of(mesh).with_partition(dim, partition) for layer, dim, partition in splits}
    return plan | ({} if table is None else {table: Layout.of(mesh, [_EVENLY])})


def biases(layers: Sequence[Projection], plan: Mapping[Tensor, Layout]) -> Iterator[tuple[Tensor, Layout]]:
    """Yield the layouts of the biases of split layers. A bias is split as its layer's output is."""
    for layer in layers:
        if layer.bias is not None and (layout := plan.get(layer.weight)):
            yield layer.bias, Layout.of(layout.mesh, [layout.partitions(2)[layer.out_dim]])


def users_plan(
    model: nn.Module, plan: Mapping[str, str], meshes: Mapping[Tensor, Mesh], adapter: ModelAdapter
) -> dict[Tensor, Layout]:
    """Return the unsharded layouts that the `plan` argument of `parallelize` asks for."""
    if not isinstance(plan, Mapping):
        raise LayoutError(f'plan maps parameter names to layouts, as in {{"*.up.weight": "tp, _"}}, not {plan!r}.')
    # A pattern that was written for the model still fits once adapters have changed its names.
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for prefix, module in adapter.base_modules(model).items():
        parameters |= dict(nn.Module.named_parameters(module, prefix, recurse=False))
    found: dict[Tensor, Layout] = {}
    for pattern, notation in plan.items():
        for name in matching("plan", pattern, parameters, "parameter"):
            parameter = parameters[name]
            try:
                layout = Layout(meshes[parameter], notation).bind(parameter.shape)
            except LayoutError as error:
                raise LayoutError(f'plan, at "{pattern}", for {name}: {error}') from None
            if layout.partials or not {*layout.split_axes} <= {"tp", "ep"}:
                raise LayoutError(
                    f'plan, at "{pattern}": "{layout}" may only split over tp and ep. It is the layout during '
                    "forward and backward; in between, every parameter is sharded over the other axes as well."
                )
            found[parameter] = layout
    return found


def parallel_styles(
    model: nn.Module, layers: Sequence[Projection], plan: Mapping[Tensor, Layout]
) -> Iterator[tuple[nn.Module, ParallelStyle]]:
    """Yield the modules that are column-parallel or row-parallel under these unsharded layouts."""

    def splits(weight: Tensor, dim: int) -> bool:
        return weight in plan and "tp" in plan[weight].partitions(2)[dim].axes

    for layer in layers:
        if splits(layer.weight, layer.out_dim):
            yield layer.module, "colwise"
        elif splits(layer.weight, 1 - layer.out_dim):
            # MultiheadAttention uses the weights of its output layer, and never calls it.
            yield layer.parent if isinstance(layer.parent, nn.MultiheadAttention) else layer.module, "rowwise"
    for module in model.modules():
        if isinstance(module, nn.Embedding) and any(splits(x, 0) for x in module.parameters(recurse=False)):
            yield module, "rowwise"


def _vocabulary(model: nn.Module, blocks: Collection[nn.Module]) -> Tensor | None:
    """Return the weight of the first embedding outside the blocks, which is taken to be the vocabulary."""
    inside = {module for block in blocks for module in block.modules() if module is not block}
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding) and m not in inside and m.max_norm is None)
    return next((dict(table.named_parameters(recurse=False)).get("weight") for table in tables), None)


def _split(pair: ColumnRowPair, mesh: Mesh) -> Iterator[tuple[Projection, int, Partition]]:
    """Yield each layer with its split dim and partition.

    Attention is cut between whole KV groups or, if there are too few of those, between heads.
    """
    count, columns, row = mesh.count(["tp"]), pair.columns, pair.row
    width = row.in_features if row else 0
    shares, sections = (
        _chunks(width, mesh),
        [[width] * 2 if c.out_features == 2 * width else [c.out_features] for c in columns],
    )
    if pair.head_dim:
        heads, kv_width = width // pair.head_dim, (sum(column.out_features for column in columns) - width) / 2
        groups = int(kv_width // pair.head_dim)
        fused = {1: [[width, int(kv_width), int(kv_width)]], 2: [[width], [int(kv_width)] * 2]}.get(len(columns))
        regular = groups and groups * pair.head_dim == kv_width and heads % groups == 0
        # Where a model's own plan cuts a fused weight anywhere, each head's parts are side by side.
        interleaved = len(columns) == 1 and columns[0].hint == "colwise"
        regular = regular and (not fused or list(map(sum, fused)) == [column.out_features for column in columns])
        sections = fused if fused and regular and not interleaved else [[column.out_features] for column in columns]
        queries = [column for column in columns if column.out_features == width]
        if regular and groups < min(count, heads) and queries:
            columns, sections, groups = queries[:1], [[width]], heads
        shares = [len(part) for part in even_parts(groups if regular else heads, count)]
    for column, sizes in zip(columns, sections, strict=True):
        yield column, column.out_dim, _by_sections(sizes, shares, mesh)
    if row:
        yield row, 1 - row.out_dim, _by_sections([width], shares, mesh)


def _chunks(size: int, mesh: Mesh) -> list[int]:
    return list(map(length, _EVENLY.spans(size, mesh)))


def _by_sections(sizes: Sequence[int], shares: Sequence[int], mesh: Mesh) -> Partition:
    """Cut each of these consecutive sections in proportion to `shares`."""
    total = sum(shares)
    if not total or any(size % total for size in sizes):
        return _EVENLY if sum(sizes) else WHOLE
    cuts = [partition_of_sizes([size // total * share for share in shares], ("tp",), mesh) for size in sizes]
    if len(sizes) == 1:
        return cuts[0]
    if len(set(sizes)) == 1:
        # As a product it can be viewed as (sections, heads, dim), as well as be sliced.
        return Partition((Factor(len(sizes)), Factor(sizes[0], cuts[0].factors[0].splits)))
    return concatenated(list(zip(cuts, sizes, strict=True)), mesh)
