"""New DistTensors, of which each rank makes only its own piece.

Each takes a shape and a layout, as `zeros((8, 4), layout)` or as `zeros(8, 4, layout=layout)`, and torch's `dtype`,
`device` and `requires_grad`. The random ones give the same tensor in every layout.
"""

from collections.abc import Callable
from typing import Any

import torch

from meshwright.base.errors import LayoutError
from meshwright.comm.world import check_mesh, communicator
from meshwright.placement.layout import Layout, check_layout, check_shape
from meshwright.tensor.dist_tensor import DistTensor, wrap
from meshwright.tensor.spec import spec_for


def empty(*shape: Any, layout: Layout | None = None, **options: Any) -> DistTensor:
    """Uninitialised values."""
    return _made(lambda x: x, shape, layout, **options)


def zeros(*shape: Any, layout: Layout | None = None, **options: Any) -> DistTensor:
    """Zeros, as in `zeros((8, 4), layout)` or `zeros(8, 4, layout=layout)`."""
    return _made(torch.Tensor.zero_, shape, layout, **options)


def ones(*shape: Any, layout: Layout | None = None, **options: Any) -> DistTensor:
    """Ones."""
    return _made(lambda x: x.fill_(1), shape, layout, **options)


def full(shape: Any, fill_value: complex, layout: Layout, **options: Any) -> DistTensor:
    """`fill_value` throughout."""
    dtype = options.pop("dtype", None) or torch.full((), fill_value, device="meta").dtype
    return _made(lambda x: x.fill_(fill_value), (shape,), layout, dtype=dtype, **options)


def rand(
    *shape: Any, layout: Layout | None = None, generator: torch.Generator | None = None, **options: Any
) -> DistTensor:
    """Uniform values from 0 to 1, the same in every layout."""
    return _made(lambda x: x.uniform_(generator=generator), shape, layout, **options)


def randn(
    *shape: Any, layout: Layout | None = None, generator: torch.Generator | None = None, **options: Any
) -> DistTensor:
    """Standard normal values, the same in every layout."""
    return _made(lambda x: x.normal_(generator=generator), shape, layout, **options)


def randint(
    low: int, high: int, shape: Any, layout: Layout, *, generator: torch.Generator | None = None, **options: Any
) -> DistTensor:
    """Integers from `low` up to but not including `high`, the same in every layout."""
    dtype = options.pop("dtype", None) or torch.int64
    return _made(lambda x: x.random_(low, high, generator=generator), (shape,), layout, dtype=dtype, **options)


def _made(
    set_values: Callable[[torch.Tensor], object],
    given: tuple[Any, ...],
    layout: Layout | None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
) -> DistTensor:
    if layout is None and given and isinstance(given[-1], Layout):
        given, layout = given[:-1], given[-1]
    if layout is None:
        raise LayoutError("A new DistTensor needs a shape and a layout, as in mw.zeros((8, 4), layout).")
    check_layout(layout, "layout")
    check_mesh(layout.mesh)
    shape = check_shape(given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given)
    spec = spec_for(shape, None, layout.with_partials(), False)
    tensor = wrap(torch.empty(spec.local_shape(communicator().rank), dtype=dtype, device=device), spec)
    set_values(tensor)
    tensor = tensor.reshard(layout)
    # A relabel would be a view, which cannot be a leaf.
    return wrap(tensor._local, tensor._spec).requires_grad_(requires_grad)  # type: ignore[return-value]
