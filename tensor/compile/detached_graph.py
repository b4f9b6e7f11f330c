"""An autograd graph that holds no tensors, so that its backward can run on those of any call that was alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from meshwright.base import torch_compat
from meshwright.tensor.compile.opaque import OpaqueTensor
from meshwright.tensor.dist_tensor import DistTensor, local_of, wrap
from meshwright.tensor.spec import Spec

Tensors = Sequence[Tensor | None]


def spec_of(x: object) -> Spec | None:
    return x._spec if isinstance(x, DistTensor) else None


def wrapped(local: Any, spec: Spec | None) -> Any:
    """Return a local shard as a DistTensor, or a plain tensor itself if there is no spec."""
    return wrap(local, spec) if spec else local


@dataclass(eq=False)
class _Ends:
    """What enters and leaves the graph during one forward or backward."""

    saved: list[Tensor] = field(default_factory=list)
    packed: list[tuple[Tensor, int]] = field(default_factory=list)
    places: dict[int, int] = field(default_factory=dict)
    """A tensor that several operators save is kept once. This has its place by its id, while `packed` holds it."""
    tangents: Tensors = ()
    grads: Tensors = ()
    overwritten: str = ""
    on_save: Callable[[], None] | None = None

    def pack(self, x: Tensor) -> tuple[int, Spec | None]:
        x = x.clone() if isinstance(x, OpaqueTensor) else x
        self.packed.append((x, torch_compat.version(x)))
        if (place := self.places.setdefault(id(local := local_of(x)), len(self.saved))) == len(self.saved):
            self.saved.append(local.detach())
            self.packed.append((local, torch_compat.version(local)))
        if self.on_save:
            self.on_save()
        return place, spec_of(x)

    def unpack(self, place: tuple[int, Spec | None]) -> Tensor:
        return wrapped(self.saved[place[0]], place[1])


class DetachedGraph:
    """The autograd graph of one call of a function. The caller keeps the tensors that the graph has saved."""

    def __init__(self) -> None:
        self._ends = _Ends()
        self._roots: list[Tensor] = []
        """There is one for each differentiable result, so that backward leaves out what only unused ones need."""
        self._start = torch.empty(0, device="cpu", requires_grad=True)
        self.differentiable: list[bool] = []
        """It says for each result whether it has a gradient."""

    def forward(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        trains: Sequence[bool],
        on_save: Callable[[], None] | None = None,
    ) -> tuple[Sequence[Any], list[Tensor]]:
        """Return the function's results, and the local tensors that backward will need.

        The tensors in `args` must be outside any graph. `trains` says which of them get gradients.
        """
        ends, args = self._ends, list(args)
        ends.on_save = on_save
        hooks = torch.autograd.graph.saved_tensors_hooks(ends.pack, ends.unpack)
        with torch.set_grad_enabled(any(trains)), hooks, torch_compat.with_torch_function():
            if places := [i for i, trained in enumerate(trains) if trained]:
                for i, x in zip(places, _Start.apply(ends, self._start, [args[i] for i in places]), strict=True):
                    args[i] = x
            results = function(*args)
            self.differentiable = [isinstance(x, Tensor) and x.requires_grad for x in results]
            self._roots = [_End.apply(ends, i, x) for i, x in enumerate(compress(results, self.differentiable))]
        # As in autograd's own check, batch norm's update of its running statistics does not count.
        for x, version in ends.packed:
            if torch_compat.version(x) != version:
                ends.overwritten = f"A {x.dtype} tensor of shape {tuple(x.shape)}"
        saved, ends.saved, ends.packed, ends.places, ends.on_save = ends.saved, [], [], {}, None
        return results, saved

    def backward(self, saved: Sequence[Tensor], tangents: Tensors) -> Tensors:
        """Return the gradients of the arguments that train, given those of the differentiable results.

        The sequence is empty if there are none at all.
        """
        ends = self._ends
        if ends.overwritten:
            raise RuntimeError(
                f"{ends.overwritten} that is needed for gradient computation has been modified by an inplace operation."
            )
        if not (roots := [root for root, x in zip(self._roots, tangents, strict=True) if x is not None]):
            return ()
        ends.saved, ends.tangents = list(saved), tangents
        try:
            with torch.autograd.set_multithreading_enabled(False):
                empty = [self._start.detach()] * len(roots)
                torch.autograd.grad(roots, self._start, empty, retain_graph=True, allow_unused=True)
            return ends.grads
        finally:
            ends.saved, ends.tangents, ends.grads = [], (), ()


class _Start(torch.autograd.Function):
    """It makes the arguments part of the graph. As leaves, they would be kept alive by it."""

    @staticmethod
    def forward(ctx: Any, ends: _Ends, start: Tensor, args: Sequence[Tensor]) -> tuple[Tensor, ...]:
        ctx.ends = ends
        ctx.set_materialize_grads(False)
        return tuple(wrapped(local_of(x).detach(), spec_of(x)) for x in args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, None, None]:
        ctx.ends.grads = grads
        return None, None, None


class _End(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ends: _Ends, place: int, result: Tensor) -> Tensor:
        ctx.ends, ctx.place = ends, place
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Any, ...]:
        return None, None, ctx.ends.tangents[ctx.place]
