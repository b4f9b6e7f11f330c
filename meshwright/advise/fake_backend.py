"""The dry run's fake back end. It plays rank 0 of a job: it sends nothing, and counts bytes and predicted seconds."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from meshwright.advise.fake_tensors import FakeTensorMode, fake_tensor, is_fake
from meshwright.attention.backends.backend import Backend, Request
from meshwright.attention.backends.block import Block, Gradients, Upstream
from meshwright.attention.backends.registry import backend_for
from meshwright.base import torch_compat
from meshwright.base.injection import Replacements, injected
from meshwright.comm.buffers import BufferPool, new_buffer
from meshwright.comm.collectives import all_gather
from meshwright.comm.communicator import CollectiveCall, Communicator, Group, Message, Tag, Wait, Watcher
from meshwright.comm.copy_stream import start_copy
from meshwright.comm.fingerprint import digest
from meshwright.comm.hardware import Profile
from meshwright.comm.rank_state import RankState
from meshwright.comm.world import this_thread
from meshwright.parallel.compute_device import is_accelerator
from meshwright.parallel.expert_parallel.routing import count_choices
from meshwright.parallel.unsplit_work import report_unsplit
from meshwright.placement.cost_model import KernelWork, attention_work, kernel_seconds, transfer_seconds
from meshwright.placement.partition import even_parts
from meshwright.placement.topology import Topology
from meshwright.reshard.executor import Round, Rounds, rounds_for
from meshwright.reshard.planner.plan import Plan
from meshwright.reshard.planner.step import Step
from meshwright.tensor import random

_MOST_LISTED_RANKS = 8
"""Up to this many ranks the real executor lists every message. With more, only each step's bytes are counted."""

HOST_LINK_BANDWIDTH, HOST_MEMORY_BANDWIDTH = 25e9, 25e9
"""The bytes a second that are assumed for one rank's offloading: over PCIe, and in the CPU's own arithmetic."""


@dataclass
class _FakeCopy:
    """Stands in for an `AsyncCopy`, and like it holds both ends until it is waited for."""

    backend: "FakeBackend"
    done: float
    sources: Sequence[Tensor]
    targets: list[Tensor]

    def wait(self) -> None:
        self.backend.device_done = max(self.backend.device_done, self.done)
        self.sources, self.targets = (), []

    def synchronize(self) -> None:
        self.backend.host = max(self.backend.host, self.done)
        self.wait()


@dataclass
class _CountedRound:
    """The intra-node and inter-node bytes of a round that several plans share."""

    sizes: Sequence[int] = (0, 0)
    wait: Wait | None = None


class FakeBackend(Communicator, Backend, Watcher):
    """A communicator that advances three clocks instead of sending: the host's, the device's and the links'.

    It also serves as the attention kernel, since a real one would walk through every tile.
    """

    def __init__(self, world_size: int, profile: Profile, topology: Topology | None) -> None:
        super().__init__(0, world_size)
        self.profile, self.topology = profile, topology
        self.links = topology or profile.topology
        self.mode = FakeTensorMode(self._work, self._dispatch)
        self._round: _CountedRound | None = None
        self.watchers = (self,)
        self.restart()

    def restart(self) -> None:
        self.host = self.device_done = self.links_done = self.computing = 0.0
        self._copies_done = {False: 0.0, True: 0.0}
        self.intra_node_bytes = self.inter_node_bytes = 0
        self.strategies: set[str] = set()
        self.mode.peak = self.mode.bytes

    @property
    def seconds(self) -> float:
        return max(self.host, self.device_done, self.links_done)

    @contextmanager
    def running(self) -> Iterator[None]:
        state, before, this_thread.simulated = RankState(devices="none"), this_thread.simulated, self
        replacements: Replacements = {
            rounds_for: self._rounds_for,
            all_gather: self._all_gather,
            is_accelerator: lambda device: self.profile.accelerator,
            start_copy: self._start_copy,
            digest: _digest_by_shapes,
            backend_for: lambda name, request: self,
            report_unsplit: lambda message: None,
            random.fill: lambda *arguments: None,
            count_choices: lambda choices, total: count_evenly(len(choices), total),
        }
        if self.profile.accelerator:  # Only the CPU keeps idle buffers.
            replacements = {
                **replacements,
                BufferPool.take: lambda _, like, shape, dtype: like.new_empty(shape, dtype=dtype),
            }
        try:
            on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
            with on_cpu, torch.enable_grad(), self.mode, injected(replacements):
                yield
        finally:
            this_thread.simulated = before
            state.restore()

    def attends(self, strategy: str) -> None:
        self.strategies.add(strategy)

    def _dispatch(self) -> None:
        self.host += self.profile.operator_seconds

    def _work(self, work: KernelWork, on_host: bool = False) -> None:
        if on_host:
            self.host += work.nbytes / HOST_MEMORY_BANDWIDTH
            return
        profile = self.profile
        seconds = kernel_seconds(work, profile.rates)
        self.computing += seconds
        self.device_done = max(self.device_done, self.host) + seconds
        self.host = self.host if profile.accelerator else self.device_done

    def _start_copy(self, sources: Sequence[Tensor], device: torch.device) -> _FakeCopy:
        """Copy to the other side. Both are the CPU here, so the sources tell the direction."""
        to_host = not self.mode.is_offloaded(sources[0])
        with torch_compat.without_dispatch_modes():
            targets = [fake_tensor(x.shape, x.dtype) if is_fake(x) else x.detach().clone() for x in sources]
        for x in targets:
            (self.mode.offload if to_host else self.mode.count)(x)
        start = max(self._copies_done[to_host], self.host, self.device_done)
        self._copies_done[to_host] = start + sum(x.nbytes for x in sources) / HOST_LINK_BANDWIDTH
        return _FakeCopy(self, self._copies_done[to_host], sources, targets)

    def _carrier(self, device: torch.device) -> torch.device:
        """Return the profile's kind of device, although the fake tensors are on the CPU."""
        return torch.device("cuda" if self.profile.accelerator else "cpu")

    def connect(self, group: Group, tag: Tag) -> None:
        """There is nobody to connect to."""

    def share_text(self, text: str, ranks: Sequence[int], tag: Tag) -> dict[str, list[int]]:
        """Answer as if all ranks had this text. A steady step shares nothing, so it takes no time."""
        return {text: list(ranks)}

    def _start_collective(self, call: CollectiveCall, tag: Tag, group: Group, nbytes: int) -> Wait:
        if not is_fake(call.output):
            call.output.zero_()
        hosts = [rank // self.links.ranks_per_host for rank in group.ranks]
        far = sum(map(bool, hosts)) if call.kind == "all-to-all" else len(set(hosts)) - 1
        sizes = [nbytes - (between := nbytes * far // (len(hosts) - 1)), between]
        return self._transfer(sizes, sizes)

    def _start(self, sends: Sequence[Message], receives: Sequence[Message], tag: Tag, group: Group) -> Wait:
        for _, data in receives:
            if not is_fake(data):
                data.zero_()
        sizes = [[0, 0], [0, 0]]
        for side, messages in zip(sizes, (sends, receives), strict=True):
            for peer, data in messages:
                side[peer >= self.links.ranks_per_host] += data.numel()
        return self._transfer(sizes[0], sizes[1])

    def _transfer(self, sent: Sequence[int], received: Sequence[int]) -> Wait:
        """Time a round. Both arguments are (intra-node, inter-node) bytes. Rounds follow one another."""
        self.intra_node_bytes += received[0]
        self.inter_node_bytes += received[1]
        seconds = transfer_seconds(self.links, max(sent[0], received[0]), max(sent[1], received[1]))
        done = self.links_done = max(self.seconds if self.profile.accelerator else 0, self.host) + seconds
        if not self.profile.accelerator:
            self.host = done

        def wait() -> None:
            self.device_done = max(self.device_done, done)

        return wait

    def _all_gather(self, own: Tensor, ranks: Sequence[int], tag: Tag) -> Callable[[], Tensor]:
        """Answer as if all ranks had this tensor."""
        if len(ranks) == 1:
            return lambda: own.unsqueeze(0)
        near = int((np.array(ranks) < self.links.ranks_per_host).sum())
        sizes = [(near - 1) * own.nbytes, (len(ranks) - near) * own.nbytes]
        self._transfer(sizes, sizes)
        return lambda: own.expand(len(ranks), *own.shape)

    def _rounds_for(self, plan: Plan, rank: int, shard: Tensor, into: Tensor | None) -> tuple[Tensor, Rounds]:
        if self.world_size <= _MOST_LISTED_RANKS or not plan.rounds:
            return inspect.unwrap(rounds_for)(plan, rank, shard, into)
        result = new_buffer(shard, plan.dst.local_shape(plan.shape, 0)) if into is None else into
        if not is_fake(result) and not is_fake(shard) and result.shape == shard.shape:
            result.copy_(shard)
        return result, self._counted_rounds([step for step in plan.steps if step.cost.rounds], shard)

    def _counted_rounds(self, steps: list[Step], shard: Tensor) -> Rounds:
        """Count the steps' bytes. The argument `shard` keeps the source alive for as long as a real reshard would."""
        for step in steps:
            assert step.received is not None
            total = int(step.received[step.dst.mesh.place(0)]) if 0 in step.dst.mesh else 0
            far = round(total * step.inter_node_bytes / step.cost.total)
            far = total if not self.topology and self.world_size > self.links.ranks_per_host else far
            self._round = round_ = self._round or _CountedRound()
            round_.sizes = [round_.sizes[0] + total - far, round_.sizes[1] + far]
            staged = self.mode.allocate(total)
            yield Round(step, [], [])
            # All the plans of this round have been asked for their messages.
            if round_.wait is None:
                round_.wait, self._round = self._transfer(round_.sizes, round_.sizes), None
            yield None
            round_.wait()
            del staged

    def refusal(self, request: Request) -> None:
        return None

    def forward(self, block: Block, out: Tensor, lse: Tensor) -> None:
        self._attend(block, [out], backward=False)

    def backward(self, block: Block, upstream: Upstream, gradients: Gradients) -> None:
        self._attend(block, gradients[:3], backward=True)

    def _attend(self, block: Block, totals: Sequence[Tensor], *, backward: bool) -> None:
        q, _, v, mask, _ = block
        if FakeBackend not in mask.memo:
            mask.memo[FakeBackend] = int(np.diff(mask.bounds).sum(dtype=np.int64)) / mask.bounds.shape[1]
        pairs = int(mask.memo[FakeBackend] * q.shape[0] * q.shape[1])
        self._work(attention_work(pairs, q.shape[3] + v.shape[3], q.itemsize, backward=backward))
        if not self.profile.accelerator:
            # torch's kernel returns results of its own, which are then added in.
            parts = [torch.empty(total.shape, dtype=q.dtype) for total in totals]
            for total, part in zip(totals, parts, strict=True):
                total += part


def _digest_by_shapes(items: Iterable[object]) -> str:
    """Do `digest` without reading tensors. A fake batch may have gigabytes of addresses."""
    return inspect.unwrap(digest)((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in items)


def count_evenly(choices: int, experts: int) -> Tensor:
    return torch.tensor([*map(len, even_parts(choices, experts)), 0])
