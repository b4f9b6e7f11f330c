"""Runs inside each process that `launch` has started: it joins the others, calls the function, and reports back."""

import faulthandler
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

from meshwright.base.errors import CommunicationError, blame
from meshwright.comm.process_group import initialise
from meshwright.comm.serialization import IMPORTABLE, dumps

JOB = "job"
"""This file has the function, its arguments and the caller's state."""

GRACE = 2.0
"""This many seconds are allowed for a cause that is reported after its effect, or a peer that reads a last message."""


def stack_file(folder: Path, rank: int) -> Path:
    """Return the file to which a rank writes its stack when it crashes or is terminated."""
    return folder / f"stack-{rank}"


def main(rank: int, world_size: int, folder: Path, timeout: timedelta, pipe: Connection) -> None:
    # So Ctrl-C reaches only the parent, which ends each rank together with the processes that it has started.
    os.setpgid(0, 0)
    multiprocessing.set_start_method(None, force=True)  # The platform's default, as under torchrun, and not ours.
    stack = os.open(stack_file(folder, rank), os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGTERM, stack, all_threads=False, chain=True)
    threading.Thread(target=_exit_with_parent, args=(folder,), daemon=True).start()
    _set_environment(rank, world_size)
    try:
        try:
            fn, args, state = pickle.loads((folder / JOB).read_bytes())
        except (AttributeError, ImportError) as error:
            raise CommunicationError(f"launch cannot load its job ({error}). {IMPORTABLE}") from error
        # A file, so that nothing listens for the ranks to find each other.
        initialise(rank, world_size, rank, timeout, dist.FileStore(str(folder / "store"), -1))
        state.restore()
        report = dumps((fn(*args), None))
    except BaseException as error:
        report = _failure(error, rank)
    sys.stdout.flush()
    pipe.send_bytes(report)
    # Peers may still be reading from this rank. But do not stay long: one that waits for it must find it gone.
    pipe.poll(GRACE)


def _set_environment(rank: int, world_size: int) -> None:
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world_size)))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback))
    # The group gets the timeout that `launch` has chosen. The others describe a torchrun job that the caller is in.
    for name in ("MESHWRIGHT_TIMEOUT", "GROUP_WORLD_SIZE", "TORCHELASTIC_ERROR_FILE"):
        os.environ.pop(name, None)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // world_size))


def _failure(error: BaseException, rank: int) -> bytes:
    trace = "".join(traceback.format_exception(error))
    try:
        if not isinstance(error, Exception):
            raise error
        error = pickle.loads(dumps(error))
    except BaseException:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    blame(error, rank).add_note(f"On rank {rank}:\n{trace}")
    return dumps((None, error))


def _exit_with_parent(folder: Path) -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)
