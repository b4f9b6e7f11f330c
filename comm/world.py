"""Finds this rank's number and its communicator: under `simulate`, `launch` or torchrun, or in a lone process."""

import os
import threading
from functools import cache, partial
from typing import NoReturn

import torch.distributed as dist

from meshwright.base.errors import CommunicationError, LayoutError
from meshwright.comm.communicator import Communicator, Counters
from meshwright.comm.distributed import TorchCommunicator
from meshwright.comm.process_group import choose_gpu_early, initialise
from meshwright.comm.settings import timeout_of
from meshwright.placement.mesh import Mesh
from meshwright.placement.topology import Topology, check_topology


class _SingleProcess(Communicator):
    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise CommunicationError("This process has no peers. Start it with mw.launch, mw.simulate or torchrun.")

    _start = _start_collective = share_text = _refuse


class _ThreadCommunicator(threading.local):
    simulated: Communicator | None = None


this_thread = _ThreadCommunicator()
_single_process = cache(partial(_SingleProcess, 0, 1))
_connected: TorchCommunicator | None = None
choose_gpu_early()


def communicator() -> Communicator:
    """Return this rank's communicator. Under torchrun, the first call starts torch.distributed if nothing else has."""
    global _connected
    if this_thread.simulated:
        return this_thread.simulated
    if _connected and _connected.group is dist.group.WORLD:
        return _connected
    if _connected:
        _connected.close()
        _connected = None
    if not dist.is_initialized():
        if not _under_torchrun():
            return _single_process()
        initialise(rank(), world_size(), int(os.environ.get("LOCAL_RANK", rank())), timeout_of(None))
    _connected = TorchCommunicator()
    return _connected


def known_rank() -> int:
    """Return the rank quickly, for code that works on a DistTensor. Making that tensor has connected this process."""
    return (this_thread.simulated or _connected or communicator()).rank


def rank() -> int:
    """Return this rank's number, which is 0 in a lone process.

    Asking does not start torch.distributed, so a script may still do that itself.

    >>> mw.simulate(mw.rank, 3)
    [0, 1, 2]
    """
    return int(os.environ["RANK"]) if _not_yet_connected() else communicator().rank


def world_size() -> int:
    """Return the number of ranks, which is 1 in a lone process.

    >>> mw.world_size(), mw.simulate(mw.world_size, 2)
    (1, [2, 2])
    """
    return int(os.environ["WORLD_SIZE"]) if _not_yet_connected() else communicator().world_size


def counters() -> Counters:
    """Return the bytes and messages that this rank has sent and received so far. Subtract two readings to measure.

    >>> def work():
    ...     x = mw.ones(8, layout=mw.Layout(mw.Mesh({"dp": 2}), "dp"))
    ...     before = mw.counters()
    ...     x.full()
    ...     return mw.counters() - before
    >>> mw.simulate(work, 2)[0]
    Counters(bytes_sent=16, bytes_received=16, messages_sent=1, messages_received=1)
    """
    return Counters() if _not_yet_connected() else communicator().counters


def set_topology(topology: Topology | None) -> None:
    """Plan all of this rank's later reshards for these hosts, also those of operators and wrapped models.

    Args:
        topology: The hosts and their links, the same on all ranks. It replaces what was detected from torchrun. With
            None, plans count bytes alone.

    On two hosts of two ranks, an all-gather takes one message from the other host and one from this host:

    >>> def messages(topology):
    ...     mw.set_topology(topology)
    ...     mw.ones(8, layout=mw.Layout(mw.Mesh({"dp": 4}), "dp")).full()
    ...     return mw.counters().messages_received
    >>> mw.simulate(messages, 4, None)[0], mw.simulate(messages, 4, mw.Topology(ranks_per_host=2))[0]
    (3, 2)
    """
    check_topology(topology)
    communicator().topology = topology


def check_mesh(mesh: Mesh) -> None:
    """Refuse a mesh with ranks that do not exist, which others would wait for."""
    size = communicator().world_size
    if max(mesh.ranks) >= size:
        needed = max(mesh.ranks) + 1
        raise LayoutError(
            f"{mesh} needs {needed} ranks, but this program has {size}. "
            f"Start it with mw.launch(fn, {needed}), mw.simulate(fn, {needed}) or torchrun --nproc-per-node {needed}."
        )


def _under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def _not_yet_connected() -> bool:
    return not this_thread.simulated and not dist.is_initialized() and _under_torchrun()
