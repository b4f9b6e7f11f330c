"""Selects rows of a layer's tokens so that each row stays on the rank that holds its token."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshwright.base.kept_results import keep
from meshwright.comm.collectives import all_gather
from meshwright.comm.host_copy import to_device
from meshwright.comm.world import communicator
from meshwright.parallel.expert_parallel.routing import FROM_EXPERTS, TO_EXPERTS, on_one_rank_each
from meshwright.placement.layout import Layout, Shape
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Partition, partition_of_sizes, partition_with_runs
from meshwright.placement.runs import Numbers, Runs
from meshwright.placement.views import reshaped
from meshwright.tensor.convert import from_local
from meshwright.tensor.dist_tensor import DistTensor, write_count
from meshwright.tensor.random import mixed
from meshwright.tensor.redistribute import ReshardOptions, reshard
from meshwright.tensor.spans import indices

CHOICES = ReshardOptions(tag="the choices of experts")


@dataclass(frozen=True, eq=False)
class Selection:
    """Says which rank holds each of some rows. Ranks are numbered by their places in the mesh."""

    mesh: Mesh
    counts: Numbers
    """How many rows each rank holds."""
    key: Hashable
    """Selections with equal keys are equal."""
    find_holders: Callable[[], Numbers]
    layouts: tuple[Layout, Layout] | None = None
    """If the rows are all the tokens', these are their layout here and the one in which the model has them."""

    @staticmethod
    def of(holders: Numbers, mesh: Mesh) -> "Selection":
        return Selection(mesh, np.bincount(holders, minlength=mesh.size), holders.tobytes(), lambda: holders)

    @cached_property
    def holders(self) -> Numbers:
        """Return the holder of each row. The usual loop never asks, since that may take a message from every rank."""
        return self.find_holders()

    @property
    def size(self) -> int:
        return int(self.counts.sum())

    @property
    def place(self) -> int:
        return self.mesh.place(communicator().rank)

    def equals(self, other: "Selection") -> bool:
        return self.key == other.key or (
            np.array_equal(self.counts, other.counts) and np.array_equal(self.holders, other.holders)
        )

    @cached_property
    def layout(self) -> Layout:
        if self.layouts:
            return self.layouts[0]
        runs = Runs.of(np.arange(self.size), self.holders, self.size, self.mesh.size)
        axes = _split_axes(self.mesh)
        return Layout.of(
            self.mesh, [partition_with_runs(runs, axes, self.mesh) if self.size else Partition.chunks(axes)]
        )

    def local(self, x: Tensor, shape: Shape) -> Tensor:
        """Return this rank's rows of a tensor that is viewed in `shape`, whose first dim is the rows."""
        if (layout := reshaped(self.layout, shape, tuple(x.shape))) is None:
            x, layout = x.reshape(shape), self.layout
        return reshard(x, layout, TO_EXPERTS).to_local().reshape(int(self.counts[self.place]), *shape[1:])

    def joined(self, local: Tensor) -> DistTensor:
        """Undo `local`."""
        rows = from_local(local, self.layout, (self.size, *local.shape[1:]))
        return reshard(rows, self.layouts[1], FROM_EXPERTS) if self.layouts else rows


class Hits(NamedTuple):
    """This rank's true elements of a mask that has the tokens in its dims from `start` on."""

    selection: Selection
    shape: Shape
    start: int
    flat: Tensor
    """Their positions in the whole mask, flattened."""
    tokens: Tensor
    """The positions of their tokens among this rank's."""

    def coordinate(self, dim: int) -> Tensor:
        return self.flat // prod(self.shape[dim + 1 :]) % self.shape[dim]


class Tokens:
    """The tokens of one call of a layer, each on one rank. They are the batch and sequence dims of its input."""

    def __init__(self, x: Tensor, mesh: Mesh) -> None:
        shape = tuple(x.shape[: min(2, x.ndim - 1)])
        partitions = x.layout.partitions(x.ndim)[: len(shape)] if isinstance(x, DistTensor) else ()
        self.mesh, self.count, self.device, self.width = mesh, prod(shape), x.device, x.shape[-1]
        self.given = reshaped(Layout.of(mesh, partitions), shape, (self.count,)) or Layout.of(mesh)
        self.layout = on_one_rank_each(self.given)
        self._partition = self.layout.partitions(1)[0]
        self._shards = _shard_of_each_rank(self._partition.axes, mesh)
        self._selections: dict[int, Selection] = {}
        self._locals: dict[tuple[int, int, int], tuple[Tensor, Tensor]] = {}

    def all(self, size: int) -> Selection:
        """Return the selection of `size` rows, among which each token has equally many in a run."""
        if size not in self._selections:
            each, (own, given) = size // self.count, (self._flat(x, size) for x in (self.layout, self.given))
            counts = self._partition.runs(self.count, self.mesh).lengths[self._shards] * each
            holders = partial(self._holders_of_rows, each)
            self._selections[size] = Selection(self.mesh, counts, (self.layout, size), holders, (own, given))
        return self._selections[size]

    def local(self, x: Tensor, dims: int) -> Tensor:
        """Return this rank's rows of x, with the first `dims` dims merged. Their size is a multiple of the tokens'."""
        shape = prod(x.shape[:dims]), *x.shape[dims:]
        # One move serves all experts, and so does one reduction of its gradient.
        if (key := (id(x), write_count(x), dims)) not in self._locals or not isinstance(x, DistTensor):
            self._locals[key] = x, self.all(shape[0]).local(x, shape)
        return self._locals[key][1]

    def layout_of(self, shape: Shape) -> Layout | None:
        """Return the layout of the input's tokens for a tensor that has them in its first dims, or else None."""
        size = next((size for size in accumulate(shape[:-1], mul) if size % self.count == 0), None)
        return reshaped(self.given, (self.count, prod(shape) // self.count), shape) if size else None

    def hits(self, mask: DistTensor) -> Hits | None:
        """Do what `nonzero` does, or return None if the mask does not have the tokens in its split dims."""
        shape, split = tuple(mask.shape), [dim for dim, _ in mask.layout.dims]
        if not split or not mask.numel() or (start := self._start_in(shape, split)) is None:
            return None
        before, after = prod(shape[:start]), prod(shape[start:]) // self.count
        apart = Layout.of(self.mesh).with_partition(1, self._partition)
        own = indices(self._partition.span(self.count, self.mesh, communicator().rank), mask.device)
        local = reshard(mask.detach().reshape(before, self.count, after), apart, CHOICES).to_local()
        outer, tokens, inner = local.nonzero(as_tuple=True)
        flat = (outer * self.count + own[tokens]) * after + inner
        # The hash shows two masks to be equal, as in `out[chosen == i] += expert(x[chosen == i])`.
        record = torch.stack([flat.new_full((), len(flat)), mixed(flat + 1).sum()])
        tag = CHOICES.tag, shape
        table = keep(tag, lambda: [all_gather(record, self.mesh.ranks, tag)().cpu()])[0].numpy()
        holders = partial(_holders_by_position, flat, table[:, 0], self.mesh)
        return Hits(Selection(self.mesh, table[:, 0], (table.tobytes(),), holders), shape, start, flat, tokens)

    def select(self, rows: Numbers, size: int) -> tuple[Selection, Tensor]:
        """Select among the rows of `all(size)` by numbers that every rank has. Return the own ones' positions too."""
        each = size // self.count
        selection = Selection.of(self._holders[rows // each], self.mesh)
        own, held = rows[selection.holders == selection.place], self._holders == selection.place
        positions = (held.cumsum() - 1)[own // each] * each + own % each
        return selection, to_device(torch.from_numpy(positions), self.device)

    @cached_property
    def _holders(self) -> Numbers:
        runs = self._partition.runs(self.count, self.mesh)
        return np.repeat(self._shards.argsort()[runs.shards], np.diff(runs.edges))

    def _holders_of_rows(self, each: int) -> Numbers:
        return np.repeat(self._holders, each)

    def _flat(self, layout: Layout, size: int) -> Layout:
        merged = reshaped(layout, (self.count, size // self.count), (size,))
        assert merged is not None
        return merged

    def _start_in(self, shape: Shape, split: Sequence[int]) -> int | None:
        """Return the first of the dims that hold the tokens, with the shape of the input if possible."""
        starts = range(split[0] + 1)
        exact = (start for start in starts if self.count in list(accumulate(shape[start:], mul))[split[-1] - start :])
        return next(exact, split[0] if shape[split[0]] % self.count == 0 else None)


@lru_cache(maxsize=64)
def _shard_of_each_rank(axes: tuple[str, ...], mesh: Mesh) -> Numbers:
    return np.array([mesh.index(axes, rank) for rank in mesh.ranks])


def _split_axes(mesh: Mesh) -> tuple[str, ...]:
    return tuple(axis for axis in mesh.axes if mesh.count([axis]) > 1)


def _holders_by_position(positions: Tensor, counts: Numbers, mesh: Mesh) -> Numbers:
    layout = Layout.of(mesh, [partition_of_sizes(counts.tolist(), _split_axes(mesh), mesh)])
    whole = reshard(from_local(positions, layout, (int(counts.sum()),)), Layout.of(mesh), CHOICES).to_local()
    return np.repeat(np.arange(mesh.size), counts)[whole.cpu().numpy().argsort()]
