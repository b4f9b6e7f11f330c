"""Runs a function of plain tensors on each rank's local shards."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from meshwright.base.errors import LayoutError, UnsupportedError
from meshwright.base.torch_compat import keep_from_compiler
from meshwright.placement.layout import Layout, check_layout
from meshwright.tensor.convert import averaged, averaged_count, from_local, known_equal
from meshwright.tensor.dist_tensor import DistTensor, write_count
from meshwright.tensor.redistribute import ReshardOptions, reshard

Layouts = Layout | Sequence[Layout | None] | None

_unsplit = ContextVar("unsplit", default=False)


def local_map(
    fn: Callable[..., Any], in_layouts: Layouts, out_layouts: Layouts, grad_layout: Layouts = None
) -> Callable[..., Any]:
    """Turn a function of local shards into a differentiable function of DistTensors.

    A mesh axis divides the work if some result is sharded or Partial over it. The gradient of an input that is
    replicated over such an axis is summed over that axis.

    Args:
        fn: The function. It gets plain tensors, and must not write to them.
        in_layouts: For each positional argument, the layout to reshard it to, or None if it is no tensor.
        out_layouts: For each result, the layout in which the ranks' results form a tensor, or None if it is no tensor.
            The ranks exchange the shapes.
        grad_layout: For each argument, a layout that overrides that rule for its gradient, as in `DistTensor.to_local`.

    Example:
        >>> def program():
        ...     rows = mw.Layout(mw.Mesh({"dp": 2}), "dp")
        ...     keep_positive = mw.local_map(lambda x: x[x > 0], rows, rows)
        ...     return keep_positive(mw.distribute(torch.tensor([1, -2, 3, 4]), rows)).tolist()
        >>> mw.simulate(program, 2)[0]
        [1, 3, 4]
    """
    inputs, outputs = _listed(in_layouts, "in_layouts"), _listed(out_layouts, "out_layouts")
    grads = [None] * len(inputs) if grad_layout is None else _listed(grad_layout, "grad_layout")
    meshes = list(dict.fromkeys(layout.mesh for layout in (*inputs, *outputs) if layout))
    if len(meshes) != 1 or len(grads) != len(inputs):
        raise LayoutError(f"local_map needs layouts on one mesh, not on {meshes}, and one grad_layout for each input.")
    [mesh], name = meshes, getattr(fn, "__name__", "fn")
    working = [axis for axis in mesh.axes if any(layout and axis not in layout.replicated_axes for layout in outputs)]

    def shard(value: Any, layout: Layout | None, grad: Layout | None, label: object) -> Any:
        if not isinstance(value, torch.Tensor):
            if layout and value is not None:
                raise LayoutError(f"local_map: argument {label} of {name} has a layout, but is {type(value).__name__}.")
            if any(
                isinstance(x, DistTensor) or (x.requires_grad and torch.is_grad_enabled())
                for x in _nested_tensors(value)
            ):
                raise LayoutError(f"local_map: argument {label} of {name} holds a DistTensor or weight. Pass it alone.")
            return value
        if layout is None and isinstance(value, DistTensor):
            raise LayoutError(
                f"local_map: argument {label} of {name} is a DistTensor, but has no layout in in_layouts."
            )
        if layout is None and not value.requires_grad:
            return value
        layout = layout or Layout.of(mesh)
        shared = [(axis, "sum") for axis in layout.replicated_axes if axis in working]
        moved = reshard(value, layout, ReshardOptions(tag=f"local_map of {name}"))
        if grad or not shared:
            return moved.to_local(grad)
        return _scaled_gradient(moved.to_local(layout.with_partials(shared)), averaged_count(layout))

    def result(value: Any, layout: Layout | None, number: int) -> Any:
        if isinstance(value, torch.Tensor) != (layout is not None):
            raise LayoutError(
                f"local_map: result {number} of {name} is {type(value).__name__}, with layout {layout!r}."
            )
        if layout is None:
            return value
        # The inputs' gradients are summed over such an axis, so each replica must pass back only its share.
        repeated = [axis for axis in layout.replicated_axes if axis in working and value.requires_grad]
        return known_equal(from_local(value, averaged(layout, repeated)), layout.partials)

    @functools.wraps(fn)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if len(args) != len(inputs):
            raise LayoutError(f"local_map: {name} got {len(args)} arguments, but in_layouts has {len(inputs)}.")
        if _unsplit.get():
            return fn(*(x.full() if isinstance(x, DistTensor) else x for x in args), **kwargs)
        shards = list(map(shard, args, inputs, grads, range(len(args))))
        counts = {i: write_count(shards[i]) for i, layout in enumerate(inputs) if layout and shards[i] is not None}
        found = fn(*shards, **{key: shard(value, None, None, key) for key, value in kwargs.items()})
        for i, before in counts.items():
            if write_count(shards[i]) != before:
                raise UnsupportedError(f"local_map: {name} writes to argument {i}, which may be a copy.")
        values = found if isinstance(found, list | tuple) else [found]
        if len(values) != len(outputs):
            raise LayoutError(f"local_map: {name} gave {len(values)} results, but out_layouts has {len(outputs)}.")
        results = list(map(result, values, outputs, range(len(values))))
        return results[0] if values is not found else results if isinstance(found, list) else tuple(results)

    keep_from_compiler(mapped)
    return mapped


@contextmanager
def unsplit() -> Iterator[None]:
    """Run mapped functions on whole tensors inside the context, whatever their layouts say, as one device would."""
    token = _unsplit.set(True)
    try:
        yield
    finally:
        _unsplit.reset(token)


def _nested_tensors(value: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors in a nest of containers, and the parameters of any module in it."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, torch.nn.Module):
        yield from value.parameters()
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _nested_tensors(item)


def _listed(layouts: Layouts, argument: str) -> list[Layout | None]:
    found = list(layouts) if isinstance(layouts, list | tuple) else [layouts]
    for layout in found:
        if layout is not None:
            check_layout(layout, f"Each of {argument}")
    return found  # type: ignore[return-value]


def _scaled_gradient(x: torch.Tensor, scale: float) -> torch.Tensor:
    if scale != 1 and x.requires_grad:
        x = x.view_as(x)
        x.register_hook(lambda grad: None if grad is None else grad * scale)
    return x
