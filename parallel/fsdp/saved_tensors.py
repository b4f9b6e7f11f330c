"""Lets a unit's whole parameters go after its forward, although autograd has saved them for backward.

Autograd is given a note of where in which parameter a saved tensor lies. Nothing is freed by force, so a reference
that the model keeps for itself costs memory but stays valid.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright.base import torch_compat
from meshwright.parallel.fsdp.autograd import Gathered
from meshwright.tensor.dist_tensor import DistTensor, wrap


@dataclass(eq=False)
class _Cell:
    """One whole parameter, which lives as long as a saved tensor refers to it."""

    whole: Tensor | None
    shard: DistTensor
    writes: int


class SavedParameters(torch.autograd.graph.saved_tensors_hooks):
    """Active during a forward."""

    def __init__(self, gathered: Gathered, wholes: Sequence[Tensor]) -> None:
        super().__init__(self._pack, lambda unpack: unpack())
        self._group, self._prefetcher = gathered.group, gathered.prefetcher
        cells = [_Cell(whole, x, x._aliases.writes) for whole, x in zip(wholes, gathered.shards, strict=True)]
        self._cells = list(map(weakref.ref, cells))
        self._by_memory = {torch_compat.memory_id(whole): cell for whole, cell in zip(wholes, cells, strict=True)}
        self._waiting = self._released = False
        self._kept: Sequence[Tensor] | None = None

    @staticmethod
    def can_apply() -> bool:
        """Not inside other hooks, such as checkpointing's: those decide what is saved, and ours would hide them."""
        hook = torch_compat.innermost_pack_hook()
        return torch.is_grad_enabled() and (
            hook is None or isinstance(getattr(hook, "__self__", None), SavedParameters)
        )

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._by_memory = {}
        del self.pack_hook  # It refers back to this object, which must go with the graph.

    def start_backward_at(self, outputs: Sequence[Tensor]) -> None:
        """For the root: let the first gather of backward start as soon as backward does."""
        self._waiting = True
        _before(outputs, self._start)

    def set_aside_until(self, outputs: Sequence[Tensor], kept: Sequence[Tensor] | None) -> None:
        """Drop the parameters, unless they are `kept`, until backward reaches an output or needs one sooner."""
        self._released, self._kept = True, kept
        for cell in self._cells if kept is None else ():
            if alive := cell():
                alive.whole = None
        # Ranks with batches of their own may have saved different parameters, but all of them get to the outputs.
        _before(outputs, self._refill)

    def _start(self, _: Any) -> None:
        if self._waiting:
            self._waiting = False
            self._prefetcher.start_backward(self._group)

    def _refill(self, _: Any = None) -> None:
        if self._released:
            wholes = self._prefetcher.gather(self._group) if self._kept is None else self._kept
            self._released, self._kept = False, None
            if torch_compat.in_backward():
                self._prefetcher.hold(self._group, wholes)
            for cell, whole in zip(self._cells, wholes, strict=True):
                if alive := cell():
                    alive.whole = whole

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        spec, piece = (tensor._spec, tensor._local) if isinstance(tensor, DistTensor) else (None, tensor)
        cell = self._by_memory.get(torch_compat.memory_id(piece))
        if cell is None or cell.whole is None or piece.dtype != cell.whole.dtype or piece.is_conj():
            return _checked(tensor)
        place = piece.shape, piece.stride(), piece.storage_offset()

        def unpack() -> Tensor:
            if cell.shard._aliases.writes != cell.writes:
                name = self._group.name
                raise RuntimeError(f"A parameter of {name} was modified in place between forward and backward.")
            self._refill()
            assert cell.whole is not None
            view = cell.whole.as_strided(*place)
            return wrap(view, spec) if spec else view

        return unpack


def _before(outputs: Sequence[Tensor], hook: Callable[[Any], None]) -> None:
    for node in {node for x in outputs for node in (x.grad_fn, torch_compat.base_of(x).grad_fn) if node}:
        node.register_prehook(hook)


def _checked(tensor: Tensor) -> Callable[[], Tensor]:
    """Autograd checks for writes to a saved tensor only where no hooks are active."""
    # It must not be kept itself, since its own node may be the one that saves it.
    if isinstance(tensor, DistTensor):
        piece, spec, memory = tensor._local, tensor._spec, tensor._aliases
    else:
        piece, spec, memory = tensor.detach(), None, None

    def writes() -> int:
        if memory is None:
            return torch_compat.version(piece)
        memory.before_read()  # A view that had to copy learns here of writes to its base.
        return memory.writes

    before, shape = writes(), tuple(tensor.shape)

    def unpack() -> Tensor:
        if writes() != before:
            raise RuntimeError(
                f"A {piece.dtype} tensor of shape {shape} that is needed for gradient computation "
                "has been modified by an inplace operation."
            )
        return wrap(piece, spec, memory) if spec else piece

    return unpack
