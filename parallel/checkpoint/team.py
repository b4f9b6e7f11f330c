"""The ranks that save or load together. What fails on one of them is raised on all."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from meshwright.comm.p2p import post
from meshwright.comm.world import communicator
from meshwright.parallel.checkpoint.errors import CheckpointError
from meshwright.placement.errors import CommunicationError
from meshwright.tensor.dist_tensor import DistTensor


@dataclass(frozen=True)
class Team:
    function: str
    ranks: tuple[int, ...]
    position: int
    """This rank's place in `ranks`."""
    own_batches: bool
    """Whether each rank runs a batch of its own, as under `fully_shard`."""

    @staticmethod
    def of(function: str, model: nn.Module) -> "Team":
        """The ranks of the model's meshes. A plain model has none, and its rank acts alone."""
        if not isinstance(model, nn.Module):
            raise TypeError(f"{function} takes a path and then a Module, not {type(model).__name__}.")
        shards = [x for x in (*model.parameters(), *model.buffers()) if isinstance(x, DistTensor)]
        meshes, rank = dict.fromkeys(x.layout.mesh for x in shards), communicator().rank
        ranks = tuple(dict.fromkeys(member for mesh in meshes for member in mesh.ranks)) or (rank,)
        if rank not in ranks:
            raise CheckpointError(f"{function} was called on rank {rank}, but the model is on ranks {list(ranks)}.")
        return Team(function, ranks, ranks.index(rank), any(x._spec.guarded for x in shards))

    @property
    def leads(self) -> bool:
        return self.position == 0

    @contextmanager
    def together(self, stage: str) -> Iterator[None]:
        """A block that sends nothing. No rank goes on before all have ended it, nor if any has failed in it."""
        failure = message = None
        try:
            yield
        except Exception as error:
            failure, known = error, isinstance(error, CheckpointError)
            message = str(error) if known else f"{self.function} failed while {stage}: {type(error).__name__}: {error}"
        messages = self.gather(message, stage)
        failed = [(rank, text) for rank, text in zip(self.ranks, messages, strict=False) if text is not None]
        verdict = None
        if failed:
            rank, text = failed[0]
            verdict = text if messages.count(text) == len(self.ranks) else f"{text} (Found by rank {rank}.)"
        if (verdict := self.broadcast(verdict, stage)) is not None:
            raise CheckpointError(verdict) from failure

    def require_same(self, value: Any, subject: str) -> None:
        """`value` must be as JSON gives it back."""
        first = self.broadcast(value, f"sharing {subject}")
        with self.together(f"comparing {subject}"):
            if value != first:
                raise CheckpointError(
                    f"{self.function}: the ranks disagree on {subject}: {_contrast(first, value)}. "
                    "All must make the same call, and see the same files."
                )

    def gather(self, value: Any, stage: str) -> list[Any]:
        """Each rank's JSON value, on the first rank. The others get an empty list."""
        if self.leads:
            return [value, *self._exchange(None, (), self.ranks[1:], stage)]
        return self._exchange(value, self.ranks[:1], (), stage)

    def broadcast(self, value: Any, stage: str) -> Any:
        """The first rank's JSON value."""
        if not self.leads:
            return self._exchange(None, (), self.ranks[:1], stage)[0]
        self._exchange(value, self.ranks[1:], (), stage)
        return value

    def _exchange(self, value: Any, targets: Sequence[int], sources: Sequence[int], stage: str) -> list[Any]:
        if not targets and not sources:
            return []
        device, purpose = communicator().device, f"{self.function}, {stage}"
        own = torch.frombuffer(bytearray(json.dumps([purpose, value]).encode()), dtype=torch.uint8).to(device)
        size = torch.tensor([len(own)], device=device)
        sizes = [(peer, torch.empty_like(size)) for peer in sources]
        post([(peer, size) for peer in targets], sizes, (purpose,))()
        rooms = [(peer, own.new_empty(int(found))) for peer, found in sizes]
        post([(peer, own) for peer in targets], rooms, (purpose,))()
        values = []
        for peer, room in rooms:
            theirs, found = json.loads(room.cpu().numpy().tobytes())
            if theirs != purpose:
                raise CommunicationError(f"Rank {peer} is at {theirs}, but this rank is at {purpose}.")
            values.append(found)
        return values


def _contrast(first: Any, own: Any) -> str:
    if isinstance(first, dict) and isinstance(own, dict):
        names: Iterable[str] = first | own
        name = next(name for name in names if first.get(name) != own.get(name))
        return f'for "{name}", {_contrast(first.get(name, "nothing"), own.get(name, "nothing"))}'
    return f"the first has {first}, and another has {own}"
