"""torch.distributed's default group: how it is started, how long it waits, and its roll call."""

import atexit
import itertools
import math
import os
import secrets
import sys
import time
import weakref
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from meshwright.comm.deadline import within
from meshwright.comm.watchdog import RollCall, named
from meshwright.placement.errors import CommunicationError

DEFAULT_TIMEOUT = 600.0

_LONGEST = 10**6
"""Seconds. Some of torch's waits count milliseconds in 32 bits."""

_numbers = itertools.count()
_current: "tuple[weakref.ref[dist.ProcessGroup], RollCall] | None" = None


def timeout_of(seconds: float | None) -> timedelta:
    """How long a rank waits for another: as given, or else as MESHWRIGHT_TIMEOUT says."""
    given = os.environ.get("MESHWRIGHT_TIMEOUT", DEFAULT_TIMEOUT) if seconds is None else seconds
    try:
        if 0 < float(given) < math.inf:
            return timedelta(seconds=min(float(given), _LONGEST))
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
    backend, device, lasting = "gloo", None, store is not None or _agent_holds_store()
    if dist.is_nccl_available() and torch.cuda.is_available() and torch.cuda.device_count() >= local_size:
        backend, device = "cpu:gloo,cuda:nccl", torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    try:
        store = store or next(dist.rendezvous("env://", rank, world_size, timeout=timeout))[0]
    except RuntimeError as error:
        raise CommunicationError(f"Rank {rank} cannot join the job at MASTER_ADDR and MASTER_PORT: {error}") from error
    store.set_timeout(timeout)
    store = _meet(dist.PrefixStore(f"meshwright/{world_size}", store), rank, world_size, timeout.total_seconds())

    def connect() -> None:
        if device:
            torch.cuda.set_device(device)  # Each thread has its own.
        # Naming the device connects NCCL at once. Otherwise its first batch would need every rank in it.
        dist.init_process_group(backend, None, timeout, world_size, rank, store, device_id=device)

    try:
        # Left to itself, gloo tries to connect for five times the timeout.
        within(timeout.total_seconds(), connect)
    except (RuntimeError, TimeoutError) as error:
        raise CommunicationError(
            f"Rank {rank} cannot connect to the others. On several hosts, set GLOO_SOCKET_IFNAME and "
            f"NCCL_SOCKET_IFNAME to the interface between them. ({str(error) or 'timed out'})"
        ) from error
    atexit.register(_shut_down)
    _start_roll_call(dist.PrefixStore("roll call", store), lasting)


def roll_call() -> RollCall:
    """That of the default group. For a group that the program has started itself, it starts now."""
    group = dist.group.WORLD
    assert group is not None
    if _current and _current[0]() is group:
        return _current[1]
    # Such a group's store may still hold the keys of an earlier group.
    prefix = f"meshwright/{group.size()}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_numbers)}"
    return _start_roll_call(dist.PrefixStore(prefix, group.get_group_store()), _agent_holds_store())


def _start_roll_call(store: dist.Store, lasting: bool) -> RollCall:
    global _current
    group = dist.group.WORLD
    assert group is not None
    if _current:
        _current[1].close()
    _current = weakref.ref(group), RollCall(store, group.rank(), group.size(), lasting=lasting)
    return _current[1]


def _agent_holds_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _meet(store: dist.Store, rank: int, world_size: int, seconds: float) -> dist.Store:
    """Wait for all ranks, which torch would do too, but not say for whom. Returns an unused part of the store.

    After torchrun has restarted a job, the store still holds the old keys, and nodes may count restarts differently.
    So rank 0 names a new part. In an old one, this rank has arrived before, or else nobody will call it complete.
    """
    if not rank:
        store.set("part", secrets.token_hex(8))
    name, part, deadline = "", None, time.monotonic() + seconds
    while time.monotonic() < deadline:
        if store.check(["part"]) and (latest := store.get("part").decode()) != name:
            name, part = latest, dist.PrefixStore(latest, store)
            if part.add(f"arrived/{rank}", 1) > 1:
                part = None
            elif part.add("arrivals", 1) == world_size:
                part.set("last", "1")
        if part and not rank and part.check(["last"]):
            part.set("complete", "1")
        if part and part.check(["complete"]):
            return part
        time.sleep(0.01 + world_size / 5000)
    late = [peer for peer in range(world_size) if not part.check([f"arrived/{peer}"])] if part else []
    raise CommunicationError(
        f"The job cannot start: {named(late or [0])} did not get to a first call of Meshwright within {seconds:g} s of "
        f"rank {rank}. All ranks must, or else start torch.distributed."
    )


@atexit.register
def _tell_torchrun() -> None:
    """Its summary, the last thing on the screen, shows a traceback only if the rank has left one in a file."""
    error, path = getattr(sys, "last_value", None), os.environ.get("TORCHELASTIC_ERROR_FILE")
    if isinstance(error, Exception) and path and not os.path.exists(path):
        from torch.distributed.elastic.multiprocessing.errors import record

        def raise_again() -> None:
            raise error

        with suppress(Exception):
            record(raise_again)()


def _shut_down() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
