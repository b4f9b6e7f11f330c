"""Starts and ends torch.distributed's default group and its watchdog, and chooses each rank's device."""

import atexit
import itertools
import os
import secrets
import socket
import sys
import time
import weakref
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from meshwright.base import torch_compat
from meshwright.base.errors import CommunicationError
from meshwright.comm.deadline import all_within, within
from meshwright.comm.error_texts import named
from meshwright.comm.watchdog import Watchdog

EXIT_SECONDS = 10.0
"""Closing a group may wait this long for its other members, and aborting one may wait this long for the device."""

_numbers = itertools.count()
_current: "tuple[weakref.ref[dist.ProcessGroup], Watchdog] | None" = None


def choose_gpu_early() -> None:
    """Under torchrun, make this rank's GPU the current one when CUDA starts, as at a first `model.cuda()`.

    That does not start CUDA, and a program's own `torch.cuda.set_device` comes later and so counts.
    """
    local_rank = os.environ.get("LOCAL_RANK", "")
    if local_rank.isdecimal() and not torch.cuda.is_initialized():
        torch_compat.when_cuda_starts(lambda: torch.cuda.set_device(int(local_rank) % torch.cuda.device_count()))


def take_accelerator(local_rank: int) -> torch.device | None:
    """Make this rank's accelerator the current one, and return it. Ranks share them if there are too few."""
    if (kind := torch.accelerator.current_accelerator(check_available=True)) is None:
        return None
    module = torch.get_device_module(kind)
    if not hasattr(module, "set_device"):
        return None
    module.set_device(device := torch.device(kind.type, local_rank % module.device_count()))
    return device


def initialise(
    rank: int, world_size: int, local_rank: int, timeout: timedelta, store: dist.Store | None = None
) -> None:
    """Start the default group: gloo for CPU tensors, and NCCL or the like too if each rank has a device to itself.

    A given store must outlast every rank.
    """
    device, lasting = take_accelerator(local_rank), store is not None or _agent_holds_store()
    name = dist.Backend.default_device_backend_map.get(device.type, "gloo") if device else "gloo"
    usable = device is not None and name != "gloo" and dist.is_backend_available(name)
    try:
        store = store or next(dist.rendezvous("env://", rank, world_size, timeout=timeout))[0]
    except RuntimeError as error:
        raise CommunicationError(f"Rank {rank} cannot join the job at MASTER_ADDR and MASTER_PORT: {error}") from error
    store.set_timeout(timeout)
    store = dist.PrefixStore(f"meshwright/{world_size}", store)
    store = _meet(store, rank, world_size, timeout.total_seconds(), _identity(device) if device and usable else None)
    own = None if store.check(["devices are short"]) else device

    def connect() -> None:
        if own:
            torch.get_device_module(own).set_device(own)  # Each thread has its own.
        # Naming the device connects NCCL at once. Otherwise its first batch would need every rank in it.
        backend = f"cpu:gloo,{own.type}:{name}" if own else "gloo"
        dist.init_process_group(backend, None, timeout, world_size, rank, store, device_id=own)

    try:
        # Left to itself, gloo tries to connect for five times the timeout.
        within(timeout.total_seconds(), connect)
    except (RuntimeError, TimeoutError) as error:
        raise CommunicationError(
            f"Rank {rank} cannot connect to the others. On several hosts, set GLOO_SOCKET_IFNAME and "
            f"NCCL_SOCKET_IFNAME to the interface between them. ({str(error) or 'timed out'})"
        ) from error
    atexit.register(_shut_down)
    _start_watchdog(dist.PrefixStore("watchdog", store), lasting)


def served_devices() -> dict[str, str]:
    """Return the name of the default group's back end for each type of device."""
    return dict(pair.split(":") for pair in dist.get_backend_config().split(","))


def non_gloo_backends() -> dict[str, str]:
    """Return the entries of `served_devices` whose back end is not gloo, such as {"cuda": "nccl"}."""
    return {kind: name for kind, name in served_devices().items() if name != "gloo"}


def rank_device() -> torch.device:
    """Return the accelerator for which the default group has a back end, or else the CPU."""
    kinds = non_gloo_backends() if dist.is_initialized() else {}
    kind = next((kind for kind in kinds if kind != "cpu"), None)
    return torch.device(kind, torch.get_device_module(kind).current_device()) if kind else torch.device("cpu")


def watchdog() -> Watchdog:
    """Return the default group's watchdog. For a group that the program has started itself, it starts now."""
    group = dist.group.WORLD
    assert group is not None
    if _current and _current[0]() is group:
        return _current[1]
    # Such a group's store may still hold the keys of an earlier group.
    prefix = f"meshwright/{group.size()}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_numbers)}"
    return _start_watchdog(dist.PrefixStore(prefix, group.get_group_store()), _agent_holds_store())


def _start_watchdog(store: dist.Store, lasting: bool) -> Watchdog:
    global _current
    group = dist.group.WORLD
    assert group is not None
    if _current:
        _current[1].close()
    _current = weakref.ref(group), Watchdog(store, group.rank(), group.size(), lasting=lasting)
    return _current[1]


def _identity(device: torch.device) -> str:
    """Return a text that is equal for two ranks only if NCCL sees one device. Each may call its own number 0."""
    uuid = getattr(torch.get_device_module(device).get_device_properties(device), "uuid", device.index)
    return f"{os.environ.get('NCCL_HOSTID') or socket.gethostname()}/{uuid}"


def _agent_holds_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _meet(store: dist.Store, rank: int, world_size: int, seconds: float, device: str | None) -> dist.Store:
    """Wait for all ranks, which torch would do too, but not say for whom. Returns an unused part of the store.

    After torchrun has restarted a job, the store still holds the old keys, and nodes may count restarts differently.
    So rank 0 names a new part. In an old one, this rank has arrived before, or else nobody will call it complete.
    The part also tells whether some rank has no `device`, or the same as another, so that all choose one back end.
    """
    if not rank:
        store.set("part", secrets.token_hex(8))
    name, part, deadline = "", None, time.monotonic() + seconds
    while time.monotonic() < deadline:
        if store.check(["part"]) and (latest := store.get("part").decode()) != name:
            name, part = latest, dist.PrefixStore(latest, store)
            if part.add(f"arrived/{rank}", 1) > 1:
                part = None
                continue
            if device is None or part.add(f"device/{device}", 1) > 1:
                part.set("devices are short", "1")
            if part.add("arrivals", 1) == world_size:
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
    """Write this rank's uncaught error to torchrun's file. Otherwise its final summary shows no traceback."""
    error, path = getattr(sys, "last_value", None), os.environ.get("TORCHELASTIC_ERROR_FILE")
    if isinstance(error, Exception) and path and not os.path.exists(path):
        from torch.distributed.elastic.multiprocessing.errors import record

        def raise_again() -> None:
            raise error

        with suppress(Exception):
            record(raise_again)()


def _shut_down() -> None:
    """Destroy the default group. After an error, abort it: closing NCCL would wait for ranks that wait for us."""
    if (group := dist.group.WORLD) is None:
        return
    on_devices = [torch_compat.backend_of(group, kind) for kind in non_gloo_backends()]
    failed = on_devices and hasattr(sys, "last_value")
    all_within(EXIT_SECONDS, [backend.abort for backend in on_devices] if failed else [dist.destroy_process_group])
