"""Wraps the back ends that calls run on: gloo, an accelerator's, and gloo for an accelerator's tensors.

`new_group` needs every rank of the job, or else members that have made equally many groups. So a group is made here
straight from its back end, under keys in the job's store that only its members touch.

Direct sends on the CPU share the default gloo group, with a tag for each group.

On an accelerator, a wait only orders streams. NCCL's `wait(timeout)` would block the host, so the watchdog's thread
keeps the time, by an event after each wait. No call uses a side stream or `record_stream`: a call's tensors are held
until its wait.
"""

import warnings
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from meshwright.base import torch_compat
from meshwright.comm.call_watch import Call
from meshwright.comm.communicator import CollectiveCall, Message

_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}

_UNUSED_TAG = 2**31 - 1


@dataclass(eq=False, slots=True)
class InFlight:
    """Holds a call that has started and has not been waited for."""

    works: list[tuple[dist.Work, Sequence[int]]]
    """Each handle is paired with the peers that it may be waiting for."""
    tensors: object = None
    """These must not be freed before the wait."""
    device: torch.device | None = None
    """It is set if the call runs on an accelerator, where a wait only orders streams."""
    then: Callable[[], None] | None = None
    """This is called after the wait."""
    call: Call | None = None
    """The watchdog knows the call as this."""


class BackendGroup(ABC):
    """Runs calls on one group of a back end. Peers are named by their ranks in the job."""

    @abstractmethod
    def send_and_receive(self, sends: Sequence[Message], receives: Sequence[Message], title: str) -> InFlight:
        """Start a batch. Its `title` says what it is for, alike on both ends of each message."""

    @abstractmethod
    def collective(self, call: CollectiveCall) -> InFlight: ...

    @abstractmethod
    def abort(self) -> None:
        """End all calls that are under way, from any thread, without waiting for other ranks."""

    def close(self) -> None:  # noqa: B027
        """Give up the group in good order. That may wait for other ranks."""


@dataclass(eq=False)
class _OnBackend(BackendGroup):
    backend: Any
    ranks: Sequence[int]
    places: dict[int, int] | range = field(init=False)

    def __post_init__(self) -> None:
        self.places = self.ranks if isinstance(self.ranks, range) else {rank: i for i, rank in enumerate(self.ranks)}
        own = self.backend.rank()
        self._others = () if isinstance(self.ranks, range) else [*self.ranks[:own], *self.ranks[own + 1 :]]

    def collective(self, call: CollectiveCall) -> InFlight:
        kind, output, given, op = call
        if kind == "all-gather":
            work = torch_compat.all_gather_into(self.backend, output, given)
        elif kind == "all-to-all":
            work = self.backend.alltoall_base(output, given, [], [], dist.AllToAllOptions())
        elif kind == "all-reduce":
            options = dist.AllreduceOptions()
            options.reduceOp = _OPS[op]
            work = self.backend.allreduce([output], options)
        else:
            work = torch_compat.reduce_scatter_into(self.backend, output, given, _OPS[op])
        return InFlight([(work, self._others)], call, None if output.is_cpu else output.device)


@dataclass(eq=False)
class GlooGroup(_OnBackend):
    """Groups that differ in `tag` may share a back end for sends and receives, which gloo matches by tag."""

    tag: int = 0

    def send_and_receive(self, sends: Sequence[Message], receives: Sequence[Message], title: str) -> InFlight:
        """Receives go first: gloo announces each to the peer, and that must not queue behind a large send.

        gloo ends the process at a message that is too long, and accepts one that is too short. So a message's tag
        depends on its size and title. Two that do not belong together then never meet, and the watchdog says why.
        """
        backend, places, base = self.backend, self.places, zlib.crc32(title.encode(), self.tag)

        def tag(data: torch.Tensor) -> int:
            return (base + data.numel()) % _UNUSED_TAG

        works: list[tuple[dist.Work, Sequence[int]]] = [
            (backend.recv([data], places[peer], tag(data)), (peer,)) for peer, data in receives
        ]
        works += [(backend.send([data], places[peer], tag(data)), (peer,)) for peer, data in sends]
        return InFlight(works)

    def abort(self) -> None:
        """gloo's own `abort` does nothing. But a receive that times out closes all of a group's connections."""
        with suppress(RuntimeError):
            buffer = torch.empty(1, device="cpu")
            self.backend.recv_anysource([buffer], _UNUSED_TAG).wait(timedelta(milliseconds=1))


@dataclass(eq=False)
class AcceleratorGroup(_OnBackend):
    """Runs calls on NCCL, or on another back end that uses a device's streams, such as HCCL."""

    device: torch.device

    def send_and_receive(self, sends: Sequence[Message], receives: Sequence[Message], title: str) -> InFlight:
        names, backend = ["irecv"] * len(receives) + ["isend"] * len(sends), self.backend
        places = [self.places[peer] for peer, _ in (*receives, *sends)]
        tensors = [_unrecorded(data) for _, data in (*receives, *sends)]
        if hasattr(backend, "batch_isend_irecv"):  # HCCL's way to start them together.
            work = backend.batch_isend_irecv(names, tensors, places)
        else:
            torch_compat.start_coalescing(backend)
            for name, data, place in zip(names, tensors, places, strict=True):
                (backend.recv if name == "irecv" else backend.send)([data], place, 0)
            work = torch_compat.end_coalescing(backend)
        peers = sorted({peer for peer, _ in (*sends, *receives)})
        return InFlight([(work, peers)], (sends, receives), self.device)

    def abort(self) -> None:
        self.backend.abort()

    def close(self) -> None:
        self.backend.shutdown()

    def is_broken(self) -> bool:
        """Return whether the back end has met an error, as when a peer's host is gone. torch then ends the process."""
        with suppress(AttributeError, RuntimeError):  # Not every back end tells.
            return self.backend.get_error().name != "SUCCESS"
        return False


def _unrecorded(data: torch.Tensor) -> torch.Tensor:
    """Return the same memory as a tensor that CUDA's caching allocator does not know.

    NCCL's sends and receives call `record_stream`, after which freed memory is not reused until the device has caught
    up with the host. That call passes over foreign memory. The real tensor is instead kept until the wait, as torch
    itself does for collectives.
    """
    if not data.is_cuda or torch.cuda.get_allocator_backend() != "native":
        return data
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(data))


@dataclass(eq=False)
class ThroughHost(BackendGroup):
    """Carries an accelerator's tensors over gloo, which would take their addresses for the host's."""

    host: GlooGroup

    def send_and_receive(self, sends: Sequence[Message], receives: Sequence[Message], title: str) -> InFlight:
        copies = {id(data): data.cpu() for data in {id(data): data for _, data in sends}.values()}
        buffers = [(peer, torch.empty_like(data, device="cpu")) for peer, data in receives]
        started = self.host.send_and_receive([(peer, copies[id(data)]) for peer, data in sends], buffers, title)
        return _copied_back(started, [(data, buffer) for (_, data), (_, buffer) in zip(receives, buffers, strict=True)])

    def collective(self, call: CollectiveCall) -> InFlight:
        given = call.input.cpu()
        buffer = given if call.kind == "all-reduce" else torch.empty_like(call.output, device="cpu")
        return _copied_back(self.host.collective(call._replace(output=buffer, input=given)), [(call.output, buffer)])

    def abort(self) -> None:
        self.host.abort()


def _copied_back(started: InFlight, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> InFlight:
    def copy() -> None:
        for data, buffer in pairs:
            data.copy_(buffer)

    started.then = copy
    return started


def through_host(host: GlooGroup, device: torch.device) -> ThroughHost:
    warnings.warn(
        f"The process group has no back end for {device.type} tensors, so they travel through the CPU, which is slow. "
        "Give each rank a device of its own; or, if you start the group yourself, name a back end such as nccl.",
        stacklevel=1,
    )
    return ThroughHost(host)


def new_accelerator_group(
    name: str, store: dist.Store, ranks: Sequence[int], rank: int, device: torch.device, timeout: timedelta, label: str
) -> AcceleratorGroup:
    """Make a group of the back end called `name`. It connects at once, since a first batch may leave members out."""
    module = torch.get_device_module(device)
    module.set_device(device)  # Each thread has its own.
    module.empty_cache()  # The back end allocates outside torch's cache, maybe at the peak of the first backward.
    backend = torch_compat.new_backend(name, store, ranks, rank, timeout, label)
    backend.eager_connect_single_device(device)
    return AcceleratorGroup(backend, ranks, device)
