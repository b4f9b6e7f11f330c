"""Keeps the ranks of a save or a load in step, so that what fails on one of them is raised on all."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from meshwright.checkpoint.errors import CheckpointError
from meshwright.comm.agreement import all_values, distinct_values
from meshwright.comm.fingerprint import digest
from meshwright.comm.world import communicator
from meshwright.parallel.wrapped_model import adopt_changes
from meshwright.tensor.dist_tensor import DistTensor


@dataclass(frozen=True)
class CheckpointGroup:
    function: str
    ranks: tuple[int, ...]
    group_rank: int
    """This is this rank's place in `ranks`."""
    own_batches: bool
    """This is true if each rank runs a batch of its own, as under `fully_shard`."""

    @staticmethod
    def of(function: str, model: nn.Module) -> "CheckpointGroup":
        """Return the group of the ranks in the model's meshes. A plain model has no mesh, and its rank acts alone."""
        if not isinstance(model, nn.Module):
            raise TypeError(f"{function} takes a path and then a Module, not {type(model).__name__}.")
        adopt_changes(model)
        sharded = [x for x in (*model.parameters(), *model.buffers()) if isinstance(x, DistTensor)]
        meshes, rank = dict.fromkeys(x.layout.mesh for x in sharded), communicator().rank
        ranks = tuple(dict.fromkeys(member for mesh in meshes for member in mesh.ranks)) or (rank,)
        if rank not in ranks:
            raise CheckpointError(f"{function} was called on rank {rank}, but the model is on ranks {list(ranks)}.")
        return CheckpointGroup(function, ranks, ranks.index(rank), any(x._spec.own_batches for x in sharded))

    @property
    def is_coordinator(self) -> bool:
        return self.group_rank == 0

    @contextmanager
    def stage(self, activity: str) -> Iterator[None]:
        """Run a block that sends nothing, and then wait for all ranks. If it has failed on any, raise on all."""
        failure = message = None
        try:
            yield
        except Exception as error:
            failure, known = error, isinstance(error, CheckpointError)
            message = (
                str(error) if known else f"{self.function} failed while {activity}: {type(error).__name__}: {error}"
            )
        failed = [pair for pair in distinct_values(message, self.ranks, self.tag(activity)) if pair[0] is not None]
        if failed:
            text, ranks = failed[0]
            raise CheckpointError(
                text if len(ranks) == len(self.ranks) else f"{text} (Found by rank {ranks[0]}.)"
            ) from failure

    def require_same(self, value: Any, subject: str) -> None:
        """Raise on all ranks unless they pass the same JSON value."""
        tag = self.tag(f"comparing {subject}")
        if len(distinct_values(digest([json.dumps(value, sort_keys=True)]), self.ranks, tag)) > 1:
            values = all_values(value, self.ranks, tag).values()
            first = next(iter(values))
            raise CheckpointError(
                f"{self.function}: the ranks disagree on {subject}: "
                f"{_contrast(first, next((x for x in values if x != first), first))}. "
                "All must make the same call, and see the same files."
            )

    def tag(self, activity: str) -> str:
        return f"{self.function}, {activity}"


def _contrast(first: Any, own: Any) -> str:
    if isinstance(first, dict) and isinstance(own, dict):
        names: Iterable[str] = first | own
        name = next(name for name in names if first.get(name) != own.get(name))
        return f'for "{name}", {_contrast(first.get(name, "nothing"), own.get(name, "nothing"))}'
    return f"the first has {first}, and another has {own}"
