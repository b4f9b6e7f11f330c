"""A function of plain tensors, run on each rank's pieces."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from meshwright.base.errors import LayoutError, UnsupportedError
from meshwright.base.torch_compat import keep_from_compiler
from meshwright.placement.layout import Layout, check_layout
from meshwright.tensor.convert import averaged, averaged_terms, from_local, known_equal
from meshwright.tensor.dist_tensor import DistTensor, write_count
from meshwright.tensor.redistribute import Options, reshard

Layouts = Layout | Sequence[Layout | None] | None

_unsplit = ContextVar("unsplit", default=False)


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
            if any(isinstance(x, DistTensor) or (x.requires_grad and torch.is_grad_enabled()) for x in _inside(value)):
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
        moved = reshard(value, layout, Options(tag=f"local_map of {name}"))
        if grad or not shared:
            return moved.to_local(grad)
        return _scaled_gradient(moved.to_local(layout.with_partials(shared)), averaged_terms(layout))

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
        pieces = list(map(piece, args, inputs, grads, range(len(args))))
        counts = {i: write_count(pieces[i]) for i, layout in enumerate(inputs) if layout and pieces[i] is not None}
        found = fn(*pieces, **{key: piece(value, None, None, key) for key, value in kwargs.items()})
        for i, before in counts.items():
            if write_count(pieces[i]) != before:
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
    """Let mapped functions run on whole tensors, whatever their layouts say. That is their one-device meaning."""
    token = _unsplit.set(True)
    try:
        yield
    finally:
        _unsplit.reset(token)


def _inside(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, torch.nn.Module):
        yield from value.parameters()
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _inside(item)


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
