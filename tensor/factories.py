"""Creates DistTensors. Each rank allocates only its local shard, and random values do not depend on the layout."""

from collections.abc import Callable
from typing import Any

import torch

from meshwright.base.errors import LayoutError
from meshwright.comm.world import check_mesh, communicator
from meshwright.placement.layout import Layout, check_layout, check_shape
from meshwright.tensor.dist_tensor import DistTensor, wrap
from meshwright.tensor.spec import spec_for


def empty(*shape: Any, layout: Layout | None = None, **options: Any) -> DistTensor:
    """Create a DistTensor with uninitialized values.

    Args:
        *shape: The global shape, as a tuple or as separate sizes. The layout may follow it.
        layout: The layout, unless it follows the shape.
        **options: `dtype`, `device` and `requires_grad`, as in torch.

    Example:
        >>> layout = mw.Layout(mw.Mesh({"dp": 2}), "dp, _")
        >>> mw.simulate(lambda: mw.empty((8, 3), layout).to_local().shape, 2)
        [torch.Size([4, 3]), torch.Size([4, 3])]
    """
    return _create(lambda x: x, shape, layout, **options)


def zeros(*shape: Any, layout: Layout | None = None, **options: Any) -> DistTensor:
    """Create a DistTensor of zeros.

    Args:
        *shape: The global shape, as a tuple or as separate sizes. The layout may follow it.
        layout: The layout, unless it follows the shape.
        **options: `dtype`, `device` and `requires_grad`, as in torch.

    Example:
        >>> layout = mw.Layout(mw.Mesh({"dp": 2}), "dp")
        >>> mw.simulate(lambda: mw.zeros(3, layout=layout).to_local(), 2)
        [tensor([0., 0.]), tensor([0.])]
    """
    return _create(torch.Tensor.zero_, shape, layout, **options)


def ones(*shape: Any, layout: Layout | None = None, **options: Any) -> DistTensor:
    """Create a DistTensor of ones.

    Args:
        *shape: The global shape, as a tuple or as separate sizes. The layout may follow it.
        layout: The layout, unless it follows the shape.
        **options: `dtype`, `device` and `requires_grad`, as in torch.

    Example:
        >>> layout = mw.Layout(mw.Mesh({"dp": 2}), "dp, _")
        >>> mw.simulate(lambda: mw.ones((4, 3), layout, dtype=torch.int64).sum().item(), 2)
        [12, 12]
    """
    return _create(lambda x: x.fill_(1), shape, layout, **options)


def full(shape: Any, fill_value: complex, layout: Layout, **options: Any) -> DistTensor:
    """Create a DistTensor that has one value throughout.

    Args:
        shape: The global shape.
        fill_value: The value. It decides the dtype unless one is given.
        layout: The layout.
        **options: `dtype`, `device` and `requires_grad`, as in torch.

    Example:
        >>> layout = mw.Layout(mw.Mesh({"dp": 2}), "dp")
        >>> mw.simulate(lambda: mw.full((4,), 7, layout).to_local(), 2)
        [tensor([7, 7]), tensor([7, 7])]
    """
    dtype = options.pop("dtype", None) or torch.full((), fill_value, device="meta").dtype
    return _create(lambda x: x.fill_(fill_value), (shape,), layout, dtype=dtype, **options)


def rand(
    *shape: Any, layout: Layout | None = None, generator: torch.Generator | None = None, **options: Any
) -> DistTensor:
    """Create a DistTensor of uniform values from 0 up to 1. A seed gives the same tensor in every layout.

    Args:
        *shape: The global shape, as a tuple or as separate sizes. The layout may follow it.
        layout: The layout, unless it follows the shape.
        generator: The generator to draw from, in place of torch's default one. All ranks should seed it alike.
        **options: `dtype`, `device` and `requires_grad`, as in torch.

    Example:
        >>> def program():
        ...     torch.manual_seed(0)
        ...     return mw.rand((6,), mw.Layout(mw.Mesh({"dp": mw.world_size()}), "dp")).tolist()
        >>> mw.simulate(program, 2)[0] == mw.simulate(program, 3)[0]
        True
    """
    return _create(lambda x: x.uniform_(generator=generator), shape, layout, **options)


def randn(
    *shape: Any, layout: Layout | None = None, generator: torch.Generator | None = None, **options: Any
) -> DistTensor:
    """Create a DistTensor of standard normal values. A seed gives the same tensor in every layout.

    Args:
        *shape: The global shape, as a tuple or as separate sizes. The layout may follow it.
        layout: The layout, unless it follows the shape.
        generator: The generator to draw from, in place of torch's default one. All ranks should seed it alike.
        **options: `dtype`, `device` and `requires_grad`, as in torch.

    Example:
        >>> def program(notation):
        ...     layout = mw.Layout(mw.Mesh({"tp": 2}), notation)
        ...     return mw.randn(4, 4, layout=layout, generator=torch.Generator().manual_seed(0)).tolist()
        >>> mw.simulate(program, 2, "tp, _") == mw.simulate(program, 2, "_, tp")
        True
    """
    return _create(lambda x: x.normal_(generator=generator), shape, layout, **options)


def randint(
    low: int, high: int, shape: Any, layout: Layout, *, generator: torch.Generator | None = None, **options: Any
) -> DistTensor:
    """Create a DistTensor of random integers. A seed gives the same tensor in every layout.

    Args:
        low: The least value.
        high: One more than the greatest value.
        shape: The global shape.
        layout: The layout.
        generator: The generator to draw from, in place of torch's default one. All ranks should seed it alike.
        **options: `dtype`, which is int64 by default, and `device` and `requires_grad`, as in torch.

    Example:
        >>> layout = mw.Layout(mw.Mesh({"dp": 2}), "dp")
        >>> mw.simulate(lambda: sorted(set(mw.randint(1, 4, (100,), layout).tolist())), 2)[0]
        [1, 2, 3]
    """
    dtype = options.pop("dtype", None) or torch.int64
    return _create(lambda x: x.random_(low, high, generator=generator), (shape,), layout, dtype=dtype, **options)


def _create(
    set_values: Callable[[torch.Tensor], object],
    given: tuple[Any, ...],
    layout: Layout | None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
) -> DistTensor:
    """Allocate a DistTensor and fill it by `set_values`. `given` holds the sizes, and maybe the layout after them."""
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
