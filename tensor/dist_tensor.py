"""The DistTensor class. Its operators are in `dispatch` and `functions`, its conversions in `convert`."""

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import torch

from meshwright.base import torch_compat
from meshwright.placement.layout import Layout, Shape
from meshwright.placement.topology import Topology
from meshwright.tensor.aliasing import AliasSet, CopiedView
from meshwright.tensor.handle import Handle
from meshwright.tensor.spec import Facts, Spec, spec_for


class DistTensor(torch.Tensor):
    """A tensor with its global shape, of which this rank holds one piece. Make one by `distribute` or `from_local`.

    All ranks of its mesh run the same operators on it. A plain tensor beside it counts as replicated.
    """

    _local: torch.Tensor
    _spec: Spec
    _aliases: AliasSet

    def __new__(cls, *args: Any, **kwargs: Any) -> "DistTensor":
        raise TypeError("Make a DistTensor with mw.distribute(tensor, layout) or mw.from_local(piece, layout).")

    @property
    def layout(self) -> Layout:  # type: ignore[override]
        """This tensor's Layout. torch's own Python code means something else by the name, and gets `torch.strided`."""
        if str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0] == "torch":
            return torch.strided  # type: ignore[return-value]
        return self._spec.layout

    # torch's own would go through `__torch_function__`, and models read these many times per layer.
    shape = property(lambda self: torch.Size(self._spec.shape))
    ndim = property(lambda self: len(self._spec.shape))
    dtype = property(lambda self: self._local.dtype)

    @overload
    def reshard(
        self,
        layout: Layout,
        *,
        topology: Topology | None = None,
        memory_limit: int | None = None,
        copy: bool = False,
        async_op: Literal[False] = False,
    ) -> "DistTensor": ...
    @overload
    def reshard(
        self,
        layout: Layout,
        *,
        topology: Topology | None = None,
        memory_limit: int | None = None,
        copy: bool = False,
        async_op: Literal[True],
    ) -> "Handle[DistTensor]": ...
    def reshard(
        self,
        layout: Layout,
        *,
        topology: Topology | None = None,
        memory_limit: int | None = None,
        copy: bool = False,
        async_op: bool = False,
    ) -> "DistTensor | Handle[DistTensor]":
        """The same tensor in another layout; the ranks of both meshes call it.

        If no rank's piece changes, the result shares this tensor's memory, unless `copy` is set.
        `topology` and `memory_limit` are those of `plan_reshard`, and hold for backward too. With `async_op` it
        returns a handle while the last round of messages travels; do not write to this tensor before its `wait()`.
        """
        return methods.reshard(self, layout, topology, memory_limit, copy, async_op)

    def local_reshape(self, shape: Sequence[int], layout: Layout) -> "DistTensor":
        """The tensor of `shape` and `layout` whose piece, on each rank, is that rank's piece of this one, reshaped.

        Nothing is sent, so elements move within the global tensor. One size may be -1.
        """
        return methods.local_reshape(self, shape, layout)

    def to_local(self, grad_layout: Layout | None = None) -> torch.Tensor:
        """This rank's piece, not a copy of it.

        `grad_layout` says how the pieces' gradients make up the whole one. By default it is this tensor's layout,
        with Replicate for Partial. Where replicas go on to do different work, their axis must be Partial in it.
        """
        return methods.to_local(self, grad_layout, False)

    def full(self, grad_layout: Layout | None = None) -> torch.Tensor:
        """A plain copy of the whole tensor. All ranks of the mesh must call it; other ranks get an empty tensor."""
        return methods.full(self, grad_layout)

    def __repr__(self) -> str:  # type: ignore[override]
        spec = self._spec
        layout = spec.layout.notation(len(spec.shape))
        layout = layout if len(layout) < 200 else f"{layout[:150]} ... {layout[-40:]}"
        return f'DistTensor(shape={spec.shape}, layout="{layout}", mesh={spec.layout.mesh}, local={self._local!r})'

    def __format__(self, format_spec: str) -> str:
        # As in torch, a scalar gives its number. Without a spec, only if this rank can tell that by itself.
        number = not self.ndim and (
            format_spec or not (self._local.ndim or self._local.is_meta or self.layout.partials)
        )
        return format(self.item() if number else str(self), format_spec)

    def tolist(self) -> Any:
        return self.full().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.full().numpy(force=force)
        array.flags.writeable = False  # It is a copy, so a write would be lost.
        return array

    def __deepcopy__(self, memo: dict[int, Any]) -> "DistTensor":
        if not self.is_leaf:
            raise RuntimeError("Only tensors that are leaves of the autograd graph can be deep-copied.")
        twin = wrap(local_of(self).clone(), self._spec)
        twin.requires_grad_(self.requires_grad)
        memo[id(self)] = twin
        twin.grad = None if isinstance(self, torch.nn.Parameter) else copy.deepcopy(self.grad, memo)
        twin.__dict__.update(copy.deepcopy({k: v for k, v in self.__dict__.items() if k not in twin.__dict__}, memo))
        return twin


class MethodTable:
    """The functions behind DistTensor's public methods. Their modules import this one, so `install` fills them in."""

    reshard: Callable[[DistTensor, Layout, Topology | None, int | None, bool, bool], DistTensor | Handle[DistTensor]]
    local_reshape: Callable[[DistTensor, Sequence[int], Layout], DistTensor]
    to_local: Callable[[DistTensor, Layout | None, bool], torch.Tensor]
    full: Callable[[DistTensor, Layout | None], torch.Tensor]


methods = MethodTable()

USE_PLAIN = "Use x.full(), called on all ranks, for the whole tensor, or x.to_local() for the piece."


def wrap(piece: torch.Tensor, spec: Spec, memory: AliasSet | None = None) -> DistTensor:
    """A DistTensor around a piece that needs no gradient, outside autograd."""
    dtype = piece.dtype
    tensor: DistTensor = torch_compat.make_wrapper(
        DistTensor, spec.shape, spec.stride, dtype=dtype, device=piece.device
    )
    tensor._local, tensor._spec, tensor._aliases = piece, spec, memory or AliasSet()
    if piece.is_neg() or (dtype.is_complex and piece.is_conj()):
        torch_compat.copy_sign_bits(tensor, piece)
    return tensor


def alias(
    tensor: DistTensor, piece: torch.Tensor, layout: Layout, shape: Shape | None = None, *, tracked: bool
) -> DistTensor:
    """A view of `tensor` in another layout, around a reshape of its piece. Only a contiguous one may change shape.

    A `tracked` one is the result of an autograd function. Autograd knows it for a view that it cannot replay, and
    refuses the writes that it would have to follow. Any other is detached.
    """
    old = tensor._spec
    view: DistTensor = torch.ops.aten.alias.default(tensor) if tracked else torch.ops.aten.detach.default(tensor)
    if shape is None:
        view._spec = spec_for(old.shape, old.stride, layout, old.own_batches)
    else:
        view._spec = spec_for(shape, None, layout, old.own_batches)
        with torch_compat.not_a_write(view):
            torch_compat.restride(view, shape, view._spec.stride)
    view._local, view._aliases = piece, memory_of_view(tensor, tensor._local, old.layout, piece)
    return view


def memory_of_view(base: DistTensor, viewed: torch.Tensor, layout: Layout, piece: torch.Tensor) -> AliasSet:
    """For `piece`, taken from `viewed`, which holds `base` in `layout`: its own piece, or a resharded copy."""
    if not torch_compat.shares_memory(piece, viewed):
        viewed = piece.view(viewed.shape)  # The local strides made a reshape copy.
    if viewed is base._local:
        return base._aliases
    return AliasSet(CopiedView(viewed, layout, base._local, base._spec, base._aliases))


def rebind(tensor: DistTensor, source: DistTensor) -> None:
    """Give `tensor` the shape and the memory of `source`, in place and outside autograd."""
    torch_compat.restride(tensor, source._spec.shape, source._spec.stride)
    tensor._local, tensor._spec, tensor._aliases = source._local, source._spec, source._aliases


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank holds of a DistTensor, or all of a plain tensor, outside autograd."""
    if not isinstance(tensor, DistTensor):
        return tensor
    tensor._aliases.before_read()
    return tensor._local


def write_count(tensor: torch.Tensor) -> int:
    """Return a number that grows with every write to this rank's memory of a tensor, plain or not, through any view.

    Only changes of the number have a meaning, and it is 0 for memory that was never written to. Code that may not keep
    a DistTensor alive keeps its `_local` and `_aliases`, and calls `aliases.write_count(local)`.
    """
    if not isinstance(tensor, DistTensor):
        return torch_compat.version(tensor)
    return tensor._aliases.write_count(tensor._local)


def facts_of(tensor: DistTensor) -> Facts:
    return Facts(tensor._spec.shape, tensor._local.dtype, tensor._spec.layout)


def record_write(tensor: DistTensor, op: torch_compat.Operator) -> None:
    """Tell a tensor's views of a write, and autograd too if the operator is of the kind that it overlooks."""
    tensor._aliases.after_write()
    if torch_compat.returns_nothing(op):
        torch.autograd.graph.increment_version(tensor)


def with_layout(spec: Spec, layout: Layout) -> Spec:
    """The spec of a contiguous copy in another layout."""
    return spec_for(spec.shape, None, layout, spec.own_batches)
