"""torch.distributed's default group: how it is started, how long it waits, and its roll call."""

import atexit
import math
import os
import sys
import weakref
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from meshwright.placement.errors import CommunicationError
from meshwright.reshard.deadline import within
from meshwright.reshard.roll_call import RollCall, named

DEFAULT_TIMEOUT = 600.0


class _Current(NamedTuple):
    group: "weakref.ref[dist.ProcessGroup]"
    roll_call: RollCall
    number: int
    """How many default groups this process has had, this one included."""


_current: _Current | None = None


def timeout_of(seconds: float | None) -> timedelta:
    """How long a rank waits for another: as given, or else as MESHWRIGHT_TIMEOUT says."""
    given = os.environ.get("MESHWRIGHT_TIMEOUT", DEFAULT_TIMEOUT) if seconds is None else seconds
    try:
        if 0 < float(given) < math.inf:
            return timedelta(seconds=float(given))
    except (TypeError, ValueError, OverflowError):
        pass
    name = "MESHWRIGHT_TIMEOUT" if seconds is None else "timeout"
    raise CommunicationError(f"{name} must be a positive number of seconds, not {given!r}.")


def initialise(
    rank: int, world_size: int, local_rank: int, local_size: int, timeout: timedelta, store: dist.Store | None = None
) -> None:
    """Start the default group: gloo for CPU tensors, and NCCL too if each local rank can have a GPU to itself.

    A given store must outlast every rank.
    """
    _tell_torchrun_at_exit()
    backend, device, lasting = "gloo", None, store is not None
    if dist.is_nccl_available() and torch.cuda.is_available() and torch.cuda.device_count() >= local_size:
        backend, device = "cpu:gloo,cuda:nccl", torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    try:
        store = store or next(dist.rendezvous("env://", rank, world_size, timeout=timeout))[0]
    except RuntimeError as error:
        raise CommunicationError(f"Rank {rank} cannot join the job at MASTER_ADDR and MASTER_PORT: {error}") from error
    store.set_timeout(timeout)
    store = dist.PrefixStore(f"meshwright/{_current.number if _current else 0}", store)
    _meet(store, rank, world_size, timeout)
    # Naming the device connects NCCL at once. Otherwise its first batch would need every rank in it.
    options: dict[str, Any] = {
        "rank": rank,
        "world_size": world_size,
        "store": store,
        "timeout": timeout,
        "device_id": device,
    }
    try:
        # Left to itself, gloo tries to connect for five times the timeout.
        within(timeout.total_seconds(), partial(dist.init_process_group, backend, **options))
    except (RuntimeError, TimeoutError) as error:
        raise CommunicationError(
            f"Rank {rank} cannot connect to the others. On several hosts, set GLOO_SOCKET_IFNAME and "
            f"NCCL_SOCKET_IFNAME to the interface between them. ({str(error) or 'timed out'})"
        ) from error
    atexit.register(_shut_down)
    roll_call(lasting=lasting)


def roll_call(*, lasting: bool = False) -> RollCall:
    """That of the default group, which starts when it is first asked for."""
    global _current
    group = dist.group.WORLD
    assert group is not None
    if _current is None or _current.group() is not group:
        _tell_torchrun_at_exit()
        if _current:
            _current.roll_call.close()
        store = dist.PrefixStore(_attempt(group.size()), group.get_group_store())
        lasting = lasting or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        started = RollCall(store, group.rank(), group.size(), lasting=lasting)
        _current = _Current(weakref.ref(group), started, _current.number + 1 if _current else 1)
    return _current.roll_call


def _attempt(world_size: int) -> str:
    """A store may still hold the keys of a group from before a restart."""
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return f"meshwright/{world_size}/{restarts}/{_current.number if _current else 0}"


def _meet(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> None:
    """torch would wait too, but not say for whom."""
    store.set(f"arrived/{rank}", "1")
    if store.add("arrivals", 1) == world_size:
        store.set("complete", "1")
    try:
        store.wait(["complete"])
    except RuntimeError as error:
        if late := [peer for peer in range(world_size) if not store.check([f"arrived/{peer}"])]:
            raise CommunicationError(
                f"The job cannot start: {named(late)} did not get to a first call of Meshwright within "
                f"{timeout.total_seconds():g} s of rank {rank}. All ranks must, or else start torch.distributed."
            ) from error


@cache
def _tell_torchrun_at_exit() -> None:
    """Its summary, the last thing on the screen, shows a traceback only if the rank has left one in a file."""

    def raise_again() -> None:
        raise sys.last_value  # type: ignore[misc]

    @atexit.register
    def tell() -> None:
        path = os.environ.get("TORCHELASTIC_ERROR_FILE")
        if getattr(sys, "last_value", None) and path and not os.path.exists(path):
            from torch.distributed.elastic.multiprocessing.errors import record

            with suppress(Exception):
                record(raise_again)()


def _shut_down() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
