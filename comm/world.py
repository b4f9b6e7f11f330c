"""Which rank this is, and its communicator: under `simulate`, `launch` or torchrun, or in a lone process."""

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


class _Alone(Communicator):
    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise CommunicationError("This process has no peers. Start it with mw.launch, mw.simulate or torchrun.")

    _start = _start_collective = share_text = _refuse


class _Thread(threading.local):
    simulated: Communicator | None = None


this_thread = _Thread()
_alone = cache(partial(_Alone, 0, 1))
_connected: TorchCommunicator | None = None
choose_gpu_early()


def communicator() -> Communicator:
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
            return _alone()
        initialise(rank(), world_size(), int(os.environ.get("LOCAL_RANK", rank())), timeout_of(None))
    _connected = TorchCommunicator()
    return _connected


def known_rank() -> int:
    """The rank, quickly, for code that works on a DistTensor: making that has connected this process."""
    return (this_thread.simulated or _connected or communicator()).rank


def rank() -> int:
    """This rank's number. Asking does not start torch.distributed, so a script may still do that itself."""
    return int(os.environ["RANK"]) if _not_yet_connected() else communicator().rank


def world_size() -> int:
    """The number of ranks; 1 in a lone process."""
    return int(os.environ["WORLD_SIZE"]) if _not_yet_connected() else communicator().world_size


def counters() -> Counters:
    """The bytes and messages that this rank has sent and received so far."""
    return Counters() if _not_yet_connected() else communicator().counters


def set_topology(topology: Topology | None) -> None:
    """Plan all of this rank's later reshards for `topology`, those of operators and wrappers too.

    All ranks must set the same one. It replaces what was detected; None plans by bytes alone.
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
