"""A function of plain tensors, run on each rank's pieces."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshwright.placement.errors import LayoutError
from meshwright.placement.layout import Layout, check_layout
from meshwright.tensor.convert import averaged_terms, from_local
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.resharding import Options, reshard
from meshwright.tensor.torch_private import keep_from_compiler

Layouts = Layout | Sequence[Layout | None] | None


def local_map(
    fn: Callable[..., Any], in_layouts: Layouts, out_layouts: Layouts, grad_layout: Layouts = None
) -> Callable[..., Any]:
    """`fn` as a function of DistTensors: its arguments are resharded to `in_layouts`, and it gets their pieces.

    Its results are taken for the pieces of tensors in `out_layouts`, whose shapes the ranks tell each other. There is
    one layout for each positional argument and each result, or None for one that is no tensor.

    An axis splits the work if some result is split or pending over it. An input that is replicated over such an axis
    gets its gradient summed over it. `grad_layout` says otherwise, for each input, as in `to_local`.
    """
    inputs, outputs = _listed(in_layouts, "in_layouts"), _listed(out_layouts, "out_layouts")
    grads = [None] * len(inputs) if grad_layout is None else _listed(grad_layout, "grad_layout")
    meshes = list(dict.fromkeys(layout.mesh for layout in (*inputs, *outputs) if layout))
    if len(meshes) != 1 or len(grads) != len(inputs):
        raise LayoutError(f"local_map needs layouts on one mesh, not on {meshes}, and one grad_layout for each input.")
    [mesh], name = meshes, getattr(fn, "__name__", "fn")
    working = [axis for axis in mesh.axes if any(layout and axis not in layout.replicated_axes for layout in outputs)]

    def piece(value: Any, layout: Layout | None, grad: Layout | None, label: object) -> Any:
        if not isinstance(value, torch.Tensor):
            if layout and value is not None:
                raise LayoutError(f"local_map: argument {label} of {name} has a layout, but is {type(value).__name__}.")
            return value
        if layout is None and isinstance(value, DistTensor):
            raise LayoutError(
                f"local_map: argument {label} of {name} is a DistTensor, but has no layout in in_layouts."
            )
        if layout is None and not value.requires_grad:
            return value
        layout = layout or Layout.of(mesh)
        shared = [(axis, "sum") for axis in layout.replicated_axes if axis in working]
        moved = reshard(value, layout, Options(purpose=f"local_map of {name}"))
        if grad or not shared:
            return moved.to_local(grad)
        return _scaled_gradient(moved.to_local(layout.with_pending(shared)), averaged_terms(layout))

    def result(value: Any, layout: Layout | None, number: int) -> Any:
        if isinstance(value, torch.Tensor) != (layout is not None):
            raise LayoutError(
                f"local_map: result {number} of {name} is {type(value).__name__}, with layout {layout!r}."
            )
        if layout is None:
            return value
        # All ranks along such an axis pass the same gradient back, and the inputs' gradients are summed over it.
        repeats = mesh.count(axis for axis in layout.replicated_axes if axis in working)
        return from_local(_scaled_gradient(value, 1 / repeats), layout)

    @functools.wraps(fn)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if len(args) != len(inputs):
            raise LayoutError(f"local_map: {name} got {len(args)} arguments, but in_layouts has {len(inputs)}.")
        pieces = map(piece, args, inputs, grads, range(len(args)))
        found = fn(*pieces, **{key: piece(value, None, None, key) for key, value in kwargs.items()})
        values = found if isinstance(found, list | tuple) else [found]
        if len(values) != len(outputs):
            raise LayoutError(f"local_map: {name} gave {len(values)} results, but out_layouts has {len(outputs)}.")
        results = list(map(result, values, outputs, range(len(values))))
        return results[0] if values is not found else results if isinstance(found, list) else tuple(results)

    keep_from_compiler(mapped)
    return mapped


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
