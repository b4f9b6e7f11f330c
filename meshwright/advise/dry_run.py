"""A training step of the real wrapper, rules and planner, rehearsed for one mesh."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.advise.candidate import Candidate, Memory
from meshwright.advise.fake_backend import Rehearsal
from meshwright.advise.fake_tensors import hollow
from meshwright.comm.hardware import Profile
from meshwright.example_step import called, loss_of
from meshwright.parallel.apply import spread
from meshwright.placement.mesh import Mesh
from meshwright.placement.topology import Topology
from meshwright.tensor.debug import fallbacks
from meshwright.tensor.dist_tensor import local_of


@dataclass(frozen=True)
class Job:
    model: nn.Module
    batch: Any
    profile: Profile
    topology: Topology | None
    compute_dtype: torch.dtype | None

    @contextmanager
    def wrapped(self, mesh: Mesh, recompute: bool) -> Iterator[tuple[nn.Module, Rehearsal]]:
        """A hollow copy of the model on the mesh."""
        twins: dict[int, Any] = {id(x): hollow(x.shape, x.dtype) for x in self.model.buffers()}
        twins |= {id(x): nn.Parameter(hollow(x.shape, x.dtype), x.requires_grad) for x in self.model.parameters()}
        model, rehearsal = copy.deepcopy(self.model, twins).train(), Rehearsal(mesh.size, self.profile, self.topology)
        del twins
        with rehearsal.running(), fallbacks(), warnings.catch_warnings(action="ignore"):
            options: dict[str, Any] = {"recompute": recompute, "compute_dtype": self.compute_dtype}
            yield spread(model, mesh, sequence_parallel="tp" in mesh.axes, **options), rehearsal


def predict(job: Job, mesh: Mesh, recompute: bool) -> Candidate:
    """The second step counts, since the first prefetches nothing and has no optimizer state."""
    with job.wrapped(mesh, recompute) as (model, rehearsal):
        trained = [x for x in model.parameters() if x.requires_grad]
        optimizer = torch.optim.AdamW(trained, foreach=job.profile.accelerator) if trained else None
        gradients, at_peak = [0], [0]

        def arrived(parameter: Tensor) -> None:
            gradients[0] += local_of(parameter).nbytes

        for parameter in trained:
            parameter.register_post_accumulate_grad_hook(arrived)
        rehearsal.mode.on_peak = lambda: at_peak.__setitem__(0, gradients[0])
        for _ in range(2):
            rehearsal.restart()
            gradients[0] = at_peak[0] = 0
            loss = loss_of(called(model, job.batch))
            if optimizer:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            del loss
        states = [x for state in optimizer.state.values() for x in state.values()] if optimizer else []
        own, moments = (sum(local_of(x).nbytes for x in tensors) for tensors in (model.parameters(), states))
    held = min(at_peak[0], rehearsal.mode.peak - own - moments)
    memory = Memory(own, held, moments, rehearsal.mode.peak - own - held - moments)
    strategy = "hybrid" if len(rehearsal.strategies) > 1 else min(rehearsal.strategies, default="local")
    options = recompute, "tp" in mesh.axes, job.compute_dtype, strategy
    return Candidate(mesh, *options, memory, rehearsal.inside, rehearsal.between, rehearsal.seconds)
