"""Sends Python objects between the data shares of a mesh."""

import io
import pickle
from collections.abc import Container
from typing import Any, TypeVar

import numpy as np
import torch

from meshwright.comm.world import communicator
from meshwright.parallel.data import data_axes
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.tensor.convert import from_local

T = TypeVar("T")


def first_ranks_of_shares(mesh: Mesh) -> list[int]:
    """Return for each share the first of the ranks that load it."""
    axes = data_axes(mesh)
    first = {mesh.index(axes, rank): rank for rank in reversed(mesh.ranks)}
    return [first[index] for index in range(len(first))]


def exchange(value: T, mesh: Mesh, shares: Container[int] | None = None) -> list[T]:
    """Return on all ranks each share's value, as its first rank has it. With `shares`, only those are sent."""
    senders = [rank for index, rank in enumerate(first_ranks_of_shares(mesh)) if shares is None or index in shares]
    file, rank = io.BytesIO(), communicator().rank
    if rank in senders:
        _Pickler(file).dump((rank, value))
    own = torch.from_numpy(np.frombuffer(file.getbuffer(), np.uint8))
    whole = from_local(own, Layout(Mesh({"ranks": mesh.size}, mesh.ranks), "ranks")).full()
    received = io.BytesIO(whole.numpy().data)
    values = dict(pickle.load(received) for _ in senders)
    return [values[sender] for sender in senders]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """An example may be a view of the whole dataset, all of which pickle would store."""
        return value.detach().clone().__reduce_ex__(4) if type(value) is torch.Tensor else NotImplemented
