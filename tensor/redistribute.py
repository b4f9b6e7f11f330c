"""Reshards DistTensors, one or many at a time, and synchronously or in the background.

A gradient is the gradient of the global tensor, in whatever layout. So the backward of a reshard is a reshard.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar, overload

import torch

from meshwright.base import torch_compat
from meshwright.base.errors import LayoutError, UnsupportedError
from meshwright.comm.world import check_mesh, communicator
from meshwright.placement.layout import Layout, check_layout
from meshwright.placement.mesh import Mesh
from meshwright.placement.topology import Topology
from meshwright.reshard.buckets import begin_in_buckets
from meshwright.reshard.executor import begin, execute
from meshwright.reshard.planner.search import check_options, plan_for
from meshwright.tensor.debug import ImplicitTag
from meshwright.tensor.dist_tensor import DistTensor, alias, local_of, methods, with_layout, wrap, write_count
from meshwright.tensor.handle import ReshardHandle
from meshwright.tensor.spec import spec_for

K = TypeVar("K")
T = TypeVar("T")

BUCKET_BYTES = 256 * 2**20
"""With no `memory_limit`, tensors that are waited for at once travel together up to this much scratch memory."""


class ReshardOptions(NamedTuple):
    """The options of `DistTensor.reshard`, and the tag that names its messages in traces and errors."""

    topology: Topology | None = None
    memory_limit: int | None = None
    copy: bool = False
    tag: str = "reshard"


_DEFAULT_OPTIONS = ReshardOptions()


def reshard(tensor: torch.Tensor, layout: Layout, options: ReshardOptions = _DEFAULT_OPTIONS) -> DistTensor:
    """Return `tensor` in `layout`. A plain tensor counts as replicated."""
    _check(layout, options)
    return _begin([tensor], [layout], options)()[0]


def reshard_for(operator: object, tensor: torch.Tensor, layout: Layout) -> DistTensor:
    """Reshard on behalf of an operator. `strict(communication=True)` forbids this, as the user did not ask for it."""
    return reshard(tensor, layout, ReshardOptions(tag=ImplicitTag(operator)))


def reshard_all_for(operator: object, tensors: Sequence[torch.Tensor], layouts: Sequence[Layout]) -> list[DistTensor]:
    """Reshard several tensors on behalf of an operator, in the same rounds of messages."""
    return _begin(tensors, layouts, ReshardOptions(tag=ImplicitTag(operator)))()


def reshard_method(
    tensor: DistTensor, layout: Layout, topology: Topology | None, memory_limit: int | None, copy: bool, async_op: bool
) -> DistTensor | ReshardHandle[DistTensor]:
    """Implement `DistTensor.reshard`."""
    options = ReshardOptions(topology, memory_limit, copy)
    _check(layout, options)
    if not async_op:
        return _begin([tensor], [layout], options)()[0]
    finish = _unless_written([tensor], _begin([tensor], [layout], options, background=True))
    return ReshardHandle(lambda: finish()[0])


def copy_in(tensor: torch.Tensor, layout: Layout) -> DistTensor:
    """Reshard into new memory, even if no rank's shard changes.

    Backward needs that: autograd assumes that a new tensor object shares no memory, and would make it a leaf's `.grad`.
    """
    return _begin([tensor], [layout], ReshardOptions(copy=True))()[0]


@overload
def reshard_all(
    tensors: Mapping[K, torch.Tensor],
    layouts: Mapping[K, Layout],
    *,
    topology: Topology | None = None,
    memory_limit: int | None = None,
    copy: bool = False,
    async_op: Literal[False] = False,
) -> dict[K, DistTensor]: ...
@overload
def reshard_all(
    tensors: Mapping[K, torch.Tensor],
    layouts: Mapping[K, Layout],
    *,
    topology: Topology | None = None,
    memory_limit: int | None = None,
    copy: bool = False,
    async_op: Literal[True],
) -> ReshardHandle[dict[K, DistTensor]]: ...
def reshard_all(
    tensors: Mapping[K, torch.Tensor],
    layouts: Mapping[K, Layout],
    *,
    topology: Topology | None = None,
    memory_limit: int | None = None,
    copy: bool = False,
    async_op: bool = False,
) -> dict[K, DistTensor] | ReshardHandle[dict[K, DistTensor]]:
    """Reshard a dict of tensors together, and return a dict with the same keys.

    The tensors share rounds of communication, and small shards for one peer share a message. All ranks of the meshes
    must pass the same keys.

    Args:
        tensors: The tensors by key. A plain tensor counts as replicated.
        layouts: The new layout for each key.
        topology: The hosts to plan for. The default is the one given to `set_topology`.
        memory_limit: The most bytes of scratch memory that a rank may use, for all the tensors together.
        copy: Whether to return new memory also for a tensor whose shards do not change.
        async_op: Whether to return a handle, whose `wait()` returns the dict. Do not write to the tensors before that.

    Example:
        >>> def program():
        ...     mesh = mw.Mesh({"fsdp": 2})
        ...     state = {name: mw.ones((4,), mw.Layout(mesh, "fsdp")) for name in ("weight", "bias")}
        ...     whole = mw.reshard_all(state, dict.fromkeys(state, mw.Layout(mesh, "_")))
        ...     return whole["bias"].to_local().tolist(), mw.counters().messages_received
        >>> mw.simulate(program, 2)[0]
        ([1.0, 1.0, 1.0, 1.0], 1)
    """
    if not (isinstance(tensors, Mapping) and isinstance(layouts, Mapping)):
        raise LayoutError("reshard_all takes two dicts with the same keys: one of tensors, and one of layouts.")
    if odd := [key for key in (*tensors, *layouts) if key not in tensors or key not in layouts]:
        raise LayoutError(f"reshard_all needs a tensor and a layout for each key, but {odd} have only one.")
    given, options = list(tensors), ReshardOptions(topology, memory_limit, copy)
    # Ranks may have filled their dicts in different orders, and messages match by order.
    keys = sorted(given, key=_order)
    for key in keys:
        try:
            _check(layouts[key], options)
            if not isinstance(tensors[key], torch.Tensor):
                raise LayoutError(f"it needs a tensor, not {type(tensors[key]).__name__}.")
            layouts[key].bind(tensors[key].shape)
        except LayoutError as error:
            raise LayoutError(f"reshard_all, at key {key!r}: {error}") from None
    ordered = [tensors[key] for key in keys]
    finish = _begin(ordered, [layouts[key] for key in keys], options, list(map(_order, keys)), background=async_op)
    finish = _unless_written(ordered, finish) if async_op else finish

    def by_key() -> dict[K, DistTensor]:
        moved = dict(zip(keys, finish(), strict=True))
        return {key: moved[key] for key in given}

    return ReshardHandle(by_key) if async_op else by_key()


def _order(key: object) -> str:
    """Return a sort key on which ranks agree for strings, integers and their tuples. Other keys keep their order."""
    if isinstance(key, tuple):
        return f"({','.join(map(_order, key))})"
    return repr(key) if isinstance(key, str | int) else ""


def check_plain(tensor: object, function: str) -> torch.Tensor:
    """Return `tensor` if it is a plain dense tensor, and otherwise raise an error that names `function`."""
    if isinstance(tensor, DistTensor):
        raise LayoutError(f"{function} takes a plain tensor. To change a DistTensor's layout, use x.reshard(layout).")
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise LayoutError(f"{function} takes a dense tensor, not {getattr(tensor, 'layout', type(tensor).__name__)}.")
    return tensor


def check_derivatives(name: str, *tensors: torch.Tensor) -> None:
    """Raise if a conversion would have to be batched or differentiated in another way than by backward."""
    if torch_compat.in_function_transform() or (torch_compat.in_forward_mode() and any(map(_has_tangent, tensors))):
        raise UnsupportedError(
            f"{name} converts or reshards a DistTensor, which works with backward, but not inside a transform of "
            "torch.func or with forward-mode autograd. Convert before the transform, or use torch.autograd.grad."
        )


def _has_tangent(tensor: torch.Tensor) -> bool:
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def _check(layout: Layout, options: ReshardOptions) -> None:
    check_options(options.topology, options.memory_limit)
    check_layout(layout, "layout")
    check_mesh(layout.mesh)


def _begin(
    tensors: Sequence[torch.Tensor],
    layouts: Sequence[Layout],
    options: ReshardOptions,
    names: Sequence[str] | None = None,
    *,
    background: bool = False,
) -> Callable[[], list[DistTensor]]:
    """Start the messages now, outside autograd. The returned function waits, and joins the results to the graph."""
    topology, limit, copy = options.topology or communicator().topology, options.memory_limit, options.copy
    check_derivatives(options.tag, *tensors)
    results: list[Any] = list(tensors)
    numbers, moving, plans, shards = [], [], [], []
    for i, (tensor, layout) in enumerate(zip(tensors, layouts, strict=True)):
        if not isinstance(tensor, DistTensor):
            results[i] = Distribute.apply(check_plain(tensor, "distribute"), Layout.of(layout.mesh), layout)
            continue
        plan = plan_for(tensor._spec.shape, tensor._spec.layout, layout, tensor._local.dtype, topology, limit)
        if plan.steps or copy:
            numbers.append(i)
            moving.append(tensor)
            plans.append(plan)
            shards.append(local_of(tensor))
    if not moving:
        return lambda: results
    # Nothing counts the writes to an inference tensor. So it travels as a copy, or at once if memory is limited.
    writes_uncounted = background and any(shard.is_inference() for shard in shards)
    if writes_uncounted and limit is None:
        shards = [x.clone() if plan.rounds and x.is_inference() else x for plan, x in zip(plans, shards, strict=True)]
    if names is None:
        arrive = begin(plans, shards, tag=options.tag)
    else:
        names = [names[i] for i in numbers]
        arrive = begin_in_buckets(plans, shards, names, BUCKET_BYTES if limit is None and not background else limit)
    if writes_uncounted and limit is not None:
        arrive = partial(list, arrive())
    with torch_compat.without_torch_function():
        tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in moving)

    def wrapped() -> list[DistTensor]:
        found = []
        for tensor, plan, old, new in zip(moving, plans, shards, arrive(), strict=True):
            if new is old and not copy:
                found.append(alias(tensor, new, plan.dst, tracked=tracked))
            else:
                found.append(wrap(new.clone() if new is old else new, with_layout(tensor._spec, plan.dst)))
        return found

    def finish() -> list[DistTensor]:
        moved = _Reshard.apply(wrapped, options, names, *moving) if tracked else wrapped()
        for i, tensor in zip(numbers, moved, strict=True):
            results[i] = tensor
        return results

    return finish


def _unless_written(tensors: Sequence[torch.Tensor], finish: Callable[[], T]) -> Callable[[], T]:
    """Wrap `finish` so that it raises if a tensor has been written to in the meantime.

    Messages are sent straight from the local shards, so such a write may have reached some peers and not others.
    """

    def writes() -> list[int]:
        return [write_count(x) for x in tensors if isinstance(x, DistTensor)]

    before = writes()

    def checked() -> T:
        result = finish()
        if writes() != before:
            raise UnsupportedError("A tensor was written to while it was being resharded. Call wait() first.")
        return result

    return checked


class _Reshard(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, wrapped: Callable[[], list[DistTensor]], options: ReshardOptions, names: Any, *tensors: DistTensor
    ) -> tuple[DistTensor, ...]:
        ctx.layouts, ctx.options, ctx.names = [x._spec.layout.with_partials() for x in tensors], options, names
        ctx.set_materialize_grads(False)
        moved = wrapped()
        ctx.mark_non_differentiable(*(x for x, needs in zip(moved, ctx.needs_input_grad[3:], strict=True) if not needs))
        return tuple(moved)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[Any, ...]:
        used = {i: grad for i, grad in enumerate(grads) if grad is not None}
        layouts, names = [ctx.layouts[i] for i in used], ctx.names and [ctx.names[i] for i in used]
        finish = _begin(list(used.values()), layouts, ctx.options._replace(copy=True), names)
        moved = dict(zip(used, finish(), strict=True))
        return None, None, None, *map(moved.get, range(len(grads)))


class Distribute(torch.autograd.Function):
    """Reshards a plain tensor, which the ranks of `origin` hold whole, to a DistTensor in `layout`."""

    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, origin: Layout, layout: Layout) -> DistTensor:
        ranks = sorted({*origin.mesh.ranks, *layout.mesh.ranks})
        ctx.everywhere = Layout.of(origin.mesh if len(ranks) == origin.mesh.size else Mesh({"all": len(ranks)}, ranks))
        plan = plan_for(tuple(whole.shape), origin, layout, whole.dtype)
        shard = whole.new_empty(plan.dst.local_shape(plan.shape, communicator().rank))
        if communicator().rank in ranks:
            execute([plan], [whole.detach()], [shard], "distribute")
        return wrap(shard, spec_for(plan.shape, None, layout, False))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        whole = methods.to_local(copy_in(grad, ctx.everywhere), None, True)
        return whole if communicator().rank in ctx.everywhere.mesh else None, None, None
