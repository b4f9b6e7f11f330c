"""Makes adapters, such as LoRA's, follow the split of the layers that they are added to.

In a column-parallel layer, LoRA's second matrix is split as the output is, and all its paths share one input, whose
gradient is reduced once. In a row-parallel layer, the first matrix is split as the input is, and only its narrow output
is reduced. The other matrix is whole. So an adapter adds no collective of the size of the activations.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import get_args

from torch import Tensor, nn

from meshwright.parallel.model_adapter import AdaptedLayer, SharedDim
from meshwright.parallel.strategy import ParallelStyle
from meshwright.placement.layout import Layout
from meshwright.placement.partition import WHOLE
from meshwright.placement.views import reshaped

StyledModule = tuple[nn.Module, ParallelStyle]
"""A module may have two styles, as `nn.MultiheadAttention` has."""

STYLES: tuple[ParallelStyle, ...] = get_args(ParallelStyle)


def adapter_layouts(layers: Sequence[AdaptedLayer], plan: Mapping[Tensor, Layout]) -> dict[Tensor, Layout]:
    """Return the unsharded layouts of the adapters' parameters, from those of the base layers in `plan`."""
    found: dict[Tensor, Layout] = {}
    for layer in layers:
        for shared in layer.shared_dims:
            if shared.base in plan and (layout := _layout(shared, plan[shared.base])):
                found[shared.parameter] = layout
        originals = dict(layer.base.named_parameters())
        for name, x in (pair for copy in layer.copies for pair in copy.named_parameters()):
            if (original := originals.get(name)) is not None and original in plan and x.shape == original.shape:
                found.setdefault(x, plan[original])
    return found


def with_adapter_styles(layers: Sequence[AdaptedLayer], styles: Iterable[StyledModule]) -> set[StyledModule]:
    """Add how the adapters' modules communicate to the `styles` of the base layers."""
    found = set(styles)
    for layer in layers:
        for style in (style for style in STYLES if (layer.base, style) in found):
            if style in ("colwise", "replicated"):
                found.add((layer.module, style))
            elif style in ("rowwise", "inner_rowwise"):
                found.update((module, style) for module in layer.row_parallel)
        originals = dict(layer.base.named_modules())
        for name, module in (pair for copy in layer.copies for pair in copy.named_modules()):
            found.update([(module, style) for style in STYLES if (originals.get(name), style) in found])
    return found


def _layout(shared: SharedDim, base: Layout) -> Layout | None:
    size, partition = shared.base.shape[shared.base_dim], base.partitions(shared.base.ndim)[shared.base_dim]
    shape, dim = tuple(shared.parameter.shape), shared.dim
    factors = shared.outer, size, shape[dim] // max(shared.outer * size, 1)
    if factors[0] * size * factors[2] != shape[dim]:
        return None
    apart = Layout.of(base.mesh, [*[WHOLE] * (dim + 1), partition])
    return reshaped(apart, (*shape[:dim], *factors, *shape[dim + 1 :]), shape)
