"""The dry run: a training step of the real wrapper, rules and planner, on fake tensors and a fake back end."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from meshwright.advise.candidate import Candidate, Memory
from meshwright.advise.fake_backend import FakeBackend
from meshwright.advise.fake_tensors import fake_tensor
from meshwright.advise.optimizers import OptimizerName, make_optimizers
from meshwright.comm.hardware import Profile
from meshwright.example_step import call_model, loss_of
from meshwright.integrations.transformers.adapter import TransformersAdapter
from meshwright.parallel.apply import apply
from meshwright.parallel.compute_device import is_offloaded
from meshwright.parallel.containers import tensor_paths
from meshwright.parallel.infer import WrapperOptions, infer, offloaded
from meshwright.parallel.recompute_option import RecomputeOption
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
    options: WrapperOptions
    """Each dry run has its own `recompute` and `sequence_parallel`."""
    optimizer: OptimizerName
    recomputes: tuple[RecomputeOption, ...]
    """The values of `recompute` to choose from, fastest first."""

    @contextmanager
    def wrapped(self, mesh: Mesh, recompute: RecomputeOption) -> Iterator[tuple[nn.Module, FakeBackend]]:
        """Parallelize a copy of the model that has fake tensors. Inside the block, the back end is fake too."""
        fakes: dict[int, Any] = {id(x): fake_tensor(x.shape, x.dtype) for x in self.model.buffers()}
        fakes |= {id(x): nn.Parameter(fake_tensor(x.shape, x.dtype), x.requires_grad) for x in self.model.parameters()}
        model, backend = copy.deepcopy(self.model, fakes).train(), FakeBackend(mesh.size, self.profile, self.topology)
        del fakes
        options = replace(self.options, sequence_parallel="tp" in mesh.axes, recompute=recompute)
        adapter = TransformersAdapter()
        with backend.running(), fallbacks(), warnings.catch_warnings(action="ignore"):
            apply(model, infer(model, mesh, options, adapter), adapter)
            for shard in filter(is_offloaded, model.parameters()):
                backend.mode.offload(local_of(shard))
            yield model, backend


def dry_run(workload: Workload, mesh: Mesh, recompute: RecomputeOption) -> Candidate:
    """Dry-run two steps and measure the second, since the first prefetches nothing and has no optimizer state."""
    with workload.wrapped(mesh, recompute) as (model, backend):
        optimizers = make_optimizers(workload.optimizer, model, accelerator=workload.profile.accelerator)
        offloads = any(map(is_offloaded, model.parameters()))
        mode, gradients, at_peak = backend.mode, [0], [0]

        def on_device(*tensors: Tensor) -> int:
            return 0 if offloads else sum(local_of(x).nbytes for x in tensors)

        def arrived(parameter: Tensor) -> None:
            gradients[0] += on_device(parameter)

        for parameter in (x for x in model.parameters() if x.requires_grad):
            parameter.register_post_accumulate_grad_hook(arrived)
        mode.on_peak = lambda: at_peak.__setitem__(0, gradients[0])
        for _ in range(2):
            backend.restart()
            gradients[0] = at_peak[0] = 0
            loss = loss_of(call_model(model, workload.batch))
            if optimizers:
                loss.backward()
            mode.on_host = offloads
            for optimizer in optimizers:
                optimizer.step()
            mode.on_host = False
            for optimizer in optimizers:
                optimizer.zero_grad()
            del loss
        states = [x for optimizer in optimizers for _, x in tensor_paths(list(optimizer.state.values()))]
        own, moments = on_device(*model.parameters()), on_device(*states)
    held, options = min(at_peak[0], mode.peak - own - moments), workload.options
    return Candidate(
        mesh,
        recompute,
        "tp" in mesh.axes,
        options.compute_dtype,
        "hybrid" if len(backend.strategies) > 1 else min(backend.strategies, default="local"),
        Memory(own, held, moments, mode.peak - own - held - moments),
        backend.intra_node_bytes,
        backend.inter_node_bytes,
        backend.seconds,
        bool(options.fused_loss),
        offloaded(options.offload),
        workload.optimizer,
    )
