"""Runs the operators that address a tensor's storage, and those that change a tensor's shape in place.

A DistTensor knows the strides and the offset that it would have on one device, and the tensor whose memory it views.
So `as_strided` is an ordinary view where it only reorders dims. Otherwise it is a copied view of that whole memory.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from meshwright.base import torch_compat
from meshwright.base.errors import UnsupportedError
from meshwright.base.torch_compat import Operator
from meshwright.comm.world import communicator
from meshwright.placement.layout import Layout, Shape
from meshwright.tensor.aliasing import AliasSet, CopiedView, TensorParts, whole_storage
from meshwright.tensor.debug import ImplicitTag
from meshwright.tensor.dispatch.call import argument
from meshwright.tensor.dispatch.registry import decomposition_for, overloads_of
from meshwright.tensor.dispatch.torch_function import torch_function_override
from meshwright.tensor.dist_tensor import DistTensor, parts_of, rebind, wrap_view
from meshwright.tensor.rules.statistics import positions
from meshwright.tensor.spec import spec_for
from meshwright.tensor.strides import is_dense, memory_order, storage_size

aten = torch.ops.aten


@decomposition_for(aten.as_strided.default)
def _as_strided(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> DistTensor:
    x, shape, stride = args[0], tuple(args[1]), tuple(args[2])
    start, itemsize = argument(op, args, kwargs, "storage_offset"), x._local.itemsize
    offset = x._offset if start is None else start * itemsize
    if len(shape) != len(stride) or min((offset, *shape, *stride)) < 0:
        raise RuntimeError(f"as_strided needs a stride for each size, and no negative number, but got {args[1:]}.")
    if offset == x._offset and (view := _reordered(x, shape, stride)) is not None:
        spec = spec_for(shape, stride, view._spec.layout, x._spec.own_batches)
        return wrap_view(x, view._local, spec, view._aliases, offset)
    base, end = parts_of(x), offset + storage_size(shape, stride) * itemsize
    if x._aliases.root is None:
        x._aliases.root = x._local, x._spec
    plain = not (x._local.is_conj() or x._local.is_neg())
    if not (plain and is_dense(x._spec.shape, x._spec.stride) and x._offset <= offset and end <= _end(base)):
        base = base.root()
    if end > _end(base) and 0 not in shape:
        raise RuntimeError(
            f"as_strided: sizes {list(shape)}, strides {list(stride)} and storage offset {offset // itemsize} are out "
            f"of bounds for a storage of {_end(base) // itemsize} elements."
        )
    spec = spec_for(shape, stride, Layout.of(base.spec.layout.mesh), x._spec.own_batches)
    memory, aliases = whole_storage(base, x.dtype, ImplicitTag(op))
    if communicator().rank in spec.layout.mesh:
        shard = memory.as_strided(shape, stride, memory.storage_offset() + (offset - base.offset) // itemsize)
    else:
        shard = memory.view(spec.local_shape(communicator().rank))
    shard = shard.conj() if x._local.is_conj() else shard
    return wrap_view(x, aten._neg_view(shard) if x._local.is_neg() else shard, spec, aliases, offset)


def _end(x: TensorParts) -> int:
    """Return the address, in bytes, that follows a tensor's last."""
    return x.offset + storage_size(x.spec.shape, x.spec.stride) * x.local.itemsize


def _reordered(x: DistTensor, shape: Shape, stride: Shape) -> Any:
    """Return the view of `x` with these sizes and strides if it has just the elements of `x`, and otherwise None."""
    old = x._spec.shape, x._spec.stride
    steps = [sorted(dim for dim in zip(*each, strict=True) if dim[0] != 1) for each in (old, (shape, stride))]
    if steps[0] != steps[1] and not (prod(shape) == prod(old[0]) > 0 and is_dense(*old) and is_dense(shape, stride)):
        return None
    before, after = memory_order(old[1]), memory_order(stride)
    if steps[0] == steps[1] and [old[0][d] for d in before if old[0][d] != 1] != [
        shape[d] for d in after if shape[d] != 1
    ]:
        return None
    return (
        x.permute(before).view([shape[dim] for dim in after]).permute([after.index(dim) for dim in range(len(shape))])
    )


class AsStridedOutsideItsView(torch.autograd.Function):
    """Marks a view, since autograd refuses to follow a write to one that a custom function has returned."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return aten.alias(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """There is nothing to save."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _strided_view(self: Any, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Any:
    """Run `as_strided` above autograd, where it may take elements that the view `self` does not have.

    After a write, autograd repeats a subclass's views one by one, so no gradient would reach those elements. A view
    without a gradient can be left out of that chain. With one, the write is refused.
    """
    with torch_compat.without_torch_function():
        view, base = aten.as_strided(self, size, stride, storage_offset), torch_compat.base_of(self)
        if base is self or not torch.is_grad_enabled() or torch_compat.in_forward_mode() or _lies_in(view, self):
            return view
        if self.requires_grad:
            return AsStridedOutsideItsView.apply(view)
        alike = (base.dtype, base.is_conj(), base.is_neg()) == (self.dtype, self.is_conj(), self.is_neg())
        return aten.as_strided(base, size, stride, view.storage_offset()) if alike else view


def _lies_in(view: DistTensor, x: DistTensor) -> bool:
    """Return whether `x` has each element of `view`. Both are in one storage, and have one dtype."""
    if not view.numel():
        return True
    if view._offset < x._offset or _end(parts_of(view)) > _end(parts_of(x)):
        return False
    steps = [sorted(zip(each.shape, each.stride(), strict=True)) for each in (view, x)]
    if is_dense(x._spec.shape, x._spec.stride) or steps[0] == steps[1]:
        return True
    taken = torch.zeros(storage_size(x._spec.shape, x._spec.stride), dtype=torch.bool, device="cpu")
    taken.as_strided(x.shape, x.stride()).fill_(True)
    return bool(taken.as_strided(view.shape, view.stride(), view.storage_offset() - x.storage_offset()).all())


def _as_strided_function(*args: Any, **kwargs: Any) -> Any:
    """`torch.as_strided` calls its tensor `input`, and the operator calls it `self`."""
    return _strided_view(*args, **{"self" if name == "input" else name: value for name, value in kwargs.items()})


for _form in (Tensor.as_strided, torch.as_strided, aten.as_strided, aten.as_strided.default):
    torch_function_override(_form)(_as_strided_function)


@decomposition_for(aten.as_strided_copy.default)
def _as_strided_copy(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    return aten.as_strided(*args, **kwargs).clone(memory_format=torch.contiguous_format)


@decomposition_for(aten.as_strided_scatter.default)
def _as_strided_scatter(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    x, source, shape, stride = args[:4]
    start = argument(op, args, kwargs, "storage_offset")
    size = _end(parts_of(x).root()) if isinstance(x, DistTensor) else x.untyped_storage().nbytes()
    memory = x.as_strided((size // x.itemsize,), (1,), 0).clone()
    memory.as_strided(shape, stride, x.storage_offset() if start is None else start).copy_(source)
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())


def _resized(x: DistTensor, size: Sequence[int], *, memory_format: torch.memory_format | None = None) -> Tensor:
    """Return the view that `resize_` turns `x` into. Where the memory is too small, it grows for all its views."""
    like = torch.empty(size, device="meta", memory_format=memory_format)
    if like.shape == x.shape and memory_format is None:
        return aten.alias(x)
    root, needed = parts_of(x).root(), x._offset + like.numel() * x._local.itemsize
    if needed > _end(root) and like.numel():
        root.aliases.before_read()
        old, replicated, rank = root.spec, Layout.of(root.spec.layout.mesh), communicator().rank
        spec = spec_for((-(-needed // root.local.itemsize),), None, replicated, old.own_batches)
        memory, aliases = root.local.new_empty(spec.local_shape(rank)), AliasSet()
        aliases.root, kept = (memory, spec), memory
        if rank in replicated.mesh:
            kept = memory.as_strided(old.shape, old.stride)
            kept.copy_(whole_storage(root, memory.dtype, ImplicitTag("resize_"))[0].as_strided(old.shape, old.stride))
        base = TensorParts(kept, spec_for(old.shape, old.stride, replicated, old.own_batches), aliases)
        root.aliases.follow(CopiedView(root.local, old.layout, base))
    return x.as_strided(like.shape, like.stride())


def _resized_as(x: DistTensor, the_template: Tensor, *, memory_format: torch.memory_format | None = None) -> Tensor:
    if memory_format is torch.preserve_format:
        like = torch.empty_strided(the_template.shape, the_template.stride(), device="meta")
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        memory_format = formats.get(like.ndim, torch.contiguous_format)
        if like.is_contiguous() or not like.is_contiguous(memory_format=memory_format):
            memory_format = torch.contiguous_format
    return _resized(x, the_template.shape, memory_format=memory_format)


_VIEWS: dict[str, Callable[..., Any]] = {
    "t_": aten.t,
    "transpose_": aten.transpose,
    "swapaxes_": aten.swapaxes,
    "swapdims_": aten.swapdims,
    "squeeze_": aten.squeeze,
    "unsqueeze_": aten.unsqueeze,
    "as_strided_": aten.as_strided,
    "resize_": _resized,
    "resize_as_": _resized_as,
}
"""Each operator that changes a shape in place has here the function that returns the result as a view."""


@decomposition_for(overloads_of(*_VIEWS))
def _change_shape(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    x, *others = args
    if not isinstance(x, DistTensor):
        return x.resize_(others[0].shape)
    viewed = x._viewed
    rebind(x, _VIEWS[op.overloadpacket.__name__](*args, **kwargs))
    x._viewed = viewed
    return x


def _become_view(name: str, *args: Any, **kwargs: Any) -> Any:
    """Change the shape of a tensor that is a view or has some, by letting its Python object take a new view's place.

    After a write, autograd finds a subclass's view again by repeating on the base the operators that made it. That
    gives other elements if the shape of either has changed since. So both stay as they are, behind the scenes.
    """
    x = args[0] if args else None
    if not isinstance(x, DistTensor):
        return NotImplemented
    with torch_compat.without_torch_function():
        is_view, base = torch_compat.is_view(x), torch_compat.base_of(x)
        if x.is_inference() or not (is_view or (x._viewed and torch_compat.is_held_by_torch(x))):
            return NotImplemented
        trains = base.is_leaf and base.requires_grad
        if (trains and torch.is_grad_enabled()) or (x.requires_grad and name.startswith("resize")):
            return NotImplemented  # torch refuses these.
        if x.is_leaf and x.requires_grad and (not is_view or not base.requires_grad):
            raise UnsupportedError(
                f"{name} would change the shape of a leaf that requires grad, while views or a graph refer to it. "
                "Delete those first, or assign to its .data."
            )
        if (name == "squeeze_" and len(args) > 2) or (
            name == "resize_" and len(args) > 1 and not isinstance(args[1], Sequence)
        ):
            args = (x, args[1:])
        with torch.inference_mode(False):
            view = (_as_strided_function if name == "as_strided_" else _VIEWS[name])(*args, **kwargs)
            if is_view and name.startswith("resize") and not _lies_in(view, x):
                view = _strided_view(x, view.shape, view.stride())
        stands_for_base = x._stands_for_base or not is_view
        _swap(name, x, view)
        x._stands_for_base = stands_for_base
        torch.autograd.graph.increment_version(x)
    return x


def _swap(name: str, x: DistTensor, other: DistTensor) -> None:
    """Let two Python objects trade their tensors. Each keeps the attributes that its user gave it."""
    try:
        torch_compat.swap_behind_objects(x, other)
    except RuntimeError:
        raise UnsupportedError(
            f"{name} cannot change a DistTensor that is a view or has some, and that retain_grad or autocast keeps "
            "track of. Use the operator that returns a new tensor."
        ) from None
    mine, theirs = parts_of(x), parts_of(other)
    x._local, x._spec, x._aliases, x._offset = theirs
    other._local, other._spec, other._aliases, other._offset = mine
    x._viewed, other._viewed = other._viewed, True


for _name in _VIEWS:
    _packet = getattr(aten, _name)
    _forms = [getattr(Tensor, _name), getattr(torch, _name, _packet), _packet]
    for _form in (*_forms, *(getattr(_packet, overload) for overload in _packet.overloads())):
        torch_function_override(_form)(partial(_become_view, _name))


@torch_function_override(Tensor.detach_)
@torch_function_override(torch.detach_)
def _detach_in_place(x: DistTensor) -> Any:
    """torch detaches no view in place, but this one stands for its base."""
    if not x._stands_for_base:
        return NotImplemented
    with torch_compat.without_torch_function(), torch.inference_mode(False):
        _swap("detach_", x, torch_compat.replay_view(x, torch_compat.base_of(x).detach_()))  # type: ignore[arg-type]
    return x


@torch_function_override(Tensor.fill_diagonal_)
def _fill_diagonal(x: Tensor, fill_value: Any, wrap: bool = False) -> Any:
    """torch writes through `as_strided`, which would gather the tensor."""
    if not isinstance(x, DistTensor) or x.ndim < 2 or (x.ndim > 2 and len({*x.shape}) > 1):
        return NotImplemented
    first = positions(x, 0) % (x.shape[1] + 1) if wrap else positions(x, 0)
    on_diagonal = first == positions(x, 1)
    for dim in range(2, x.ndim):
        on_diagonal = on_diagonal & (first == positions(x, dim))
    return x.masked_fill_(on_diagonal, fill_value)


def _average_over_image(dims: int, input: Tensor, output_size: Any) -> Any:
    """torch restrides this mean by `as_strided_`, whose backward would give every rank the whole batch's gradient."""
    sizes = output_size if isinstance(output_size, Sequence) else [output_size] * dims
    if list(sizes) != [1] * dims or input.ndim - dims not in (1, 2) or not input.numel():
        return NotImplemented
    return input.mean(list(range(-dims, 0)), keepdim=True)


for _dims, _pool in enumerate([F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d], 1):
    torch_function_override(_pool)(partial(_average_over_image, _dims))
