"""The dry run: a training step of the real wrapper, rules and planner, on fake tensors and a fake back end."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.advise.candidate import Candidate, Memory
from meshwright.advise.fake_backend import FakeBackend
from meshwright.advise.fake_tensors import fake_tensor
from meshwright.comm.hardware import Profile
from meshwright.example_step import call_model, loss_of
from meshwright.integrations.transformers.adapter import TransformersAdapter
from meshwright.parallel.apply import apply
from meshwright.parallel.infer import WrapperOptions, infer
from meshwright.placement.mesh import Mesh
from meshwright.placement.topology import Topology
from meshwright.tensor.debug import fallbacks
from meshwright.tensor.dist_tensor import local_of


@dataclass(frozen=True)
class Workload:
    """The model, batch and hardware that `advise` was asked about."""

    model: nn.Module
    batch: Any
    profile: Profile
    topology: Topology | None
    compute_dtype: torch.dtype | None

    @contextmanager
    def wrapped(self, mesh: Mesh, recompute: bool) -> Iterator[tuple[nn.Module, FakeBackend]]:
        """Parallelize a copy of the model that has fake tensors. Inside the block, the back end is fake too."""
        fakes: dict[int, Any] = {id(x): fake_tensor(x.shape, x.dtype) for x in self.model.buffers()}
        fakes |= {id(x): nn.Parameter(fake_tensor(x.shape, x.dtype), x.requires_grad) for x in self.model.parameters()}
        model, backend = copy.deepcopy(self.model, fakes).train(), FakeBackend(mesh.size, self.profile, self.topology)
        del fakes
        options = WrapperOptions(
            compute_dtype=self.compute_dtype, sequence_parallel="tp" in mesh.axes, recompute=recompute
        )
        adapter = TransformersAdapter()
        with backend.running(), fallbacks(), warnings.catch_warnings(action="ignore"):
            apply(model, infer(model, mesh, options, adapter), adapter)
            yield model, backend


def dry_run(workload: Workload, mesh: Mesh, recompute: bool) -> Candidate:
    """Dry-run two steps and measure the second, since the first prefetches nothing and has no optimizer state."""
    with workload.wrapped(mesh, recompute) as (model, backend):
        trained = [x for x in model.parameters() if x.requires_grad]
        optimizer = torch.optim.AdamW(trained, foreach=workload.profile.accelerator) if trained else None
        gradients, at_peak = [0], [0]

        def arrived(parameter: Tensor) -> None:
            gradients[0] += local_of(parameter).nbytes

        for parameter in trained:
            parameter.register_post_accumulate_grad_hook(arrived)
        backend.mode.on_peak = lambda: at_peak.__setitem__(0, gradients[0])
        for _ in range(2):
            backend.restart()
            gradients[0] = at_peak[0] = 0
            loss = loss_of(call_model(model, workload.batch))
            if optimizer:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            del loss
        states = [x for state in optimizer.state.values() for x in state.values()] if optimizer else []
        own, moments = (sum(local_of(x).nbytes for x in tensors) for tensors in (model.parameters(), states))
    held = min(at_peak[0], backend.mode.peak - own - moments)
    memory = Memory(own, held, moments, backend.mode.peak - own - held - moments)
    strategy = "hybrid" if len(backend.strategies) > 1 else min(backend.strategies, default="local")
    options = recompute, "tp" in mesh.axes, workload.compute_dtype, strategy
    return Candidate(mesh, *options, memory, backend.intra_node_bytes, backend.inter_node_bytes, backend.seconds)
