"""Ranks as real processes on this machine."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from meshwright.placement.errors import CommunicationError
from meshwright.placement.mesh import integer
from meshwright.reshard.distributed import initialise, timeout_of
from meshwright.reshard.rank_state import RankState, blame

T = TypeVar("T")

_GRACE = 2.0
"""Seconds for stragglers: a cause that is reported after its effect, or a peer still reading a last message."""

_IMPORTABLE = (
    "Its function must be defined at the top level of a file, and a script must call launch under "
    '`if __name__ == "__main__":`. mw.simulate takes any function.'
)


def launch(fn: Callable[..., T], world_size: int, *args: Any, timeout: float | None = None) -> list[T]:
    """Run `fn(*args)` on `world_size` new processes, joined by torch.distributed, and return each rank's result.

    `fn`, `args` and the results are pickled. Every rank starts from the caller's random state. A rank waits
    `timeout` seconds at most for another. If one fails, all are ended and its error is raised here.
    """
    world_size, limit = integer(world_size, "world_size", 1), timeout_of(timeout)
    try:
        job = pickle.dumps((fn, args, RankState(with_gpus=False)))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise CommunicationError(f"launch cannot send its job to new processes ({error}). {_IMPORTABLE}") from error
    context = multiprocessing.get_context("spawn")
    processes: list[BaseProcess] = []
    pipes: list[Connection] = []
    patience = 0.0
    with tempfile.TemporaryDirectory(prefix="meshwright-") as folder:
        Path(folder, "job").write_bytes(job)
        try:
            for rank in range(world_size):
                pipe, far_end = context.Pipe()
                pipes.append(pipe)
                process = context.Process(target=_rank_main, args=(rank, world_size, folder, limit, far_end))
                process.start()
                processes.append(process)
                far_end.close()
            results = _collect(processes, pipes)
            patience = limit.total_seconds()
            return results
        finally:
            _stop(processes, pipes, patience)


def _collect(processes: list[BaseProcess], pipes: list[Connection]) -> list[Any]:
    results: dict[int, Any] = {}
    waiting = {pipe: rank for rank, pipe in enumerate(pipes)}
    effect: BaseException | None = None
    while waiting and (ready := wait(list(waiting), _GRACE if effect else None)):
        for pipe in [pipe for pipe in waiting if pipe in ready]:
            rank = waiting.pop(pipe)
            try:
                results[rank], error = pickle.loads(pipe.recv_bytes())
            except (EOFError, ConnectionError):
                raise _died(processes[rank], rank) from None
            # A lost connection is mostly the effect of another rank's failure, which is the one to report.
            if isinstance(error, CommunicationError):
                effect = effect or error
            elif error:
                raise error
    if effect:
        if waiting:
            effect.add_note(f"Ranks {sorted(waiting.values())} were still running.")
        raise effect
    return [results[rank] for rank in range(len(pipes))]


def _died(process: BaseProcess, rank: int) -> CommunicationError:
    process.join(_GRACE)
    code = process.exitcode
    if code is not None and code < 0:
        return CommunicationError(f"Rank {rank} was ended by {signal.Signals(-code).name}.")
    return CommunicationError(f"Rank {rank} exited with code {code} before launch got its result. {_IMPORTABLE}")


def _stop(processes: list[BaseProcess], pipes: list[Connection], patience: float) -> None:
    deadline = time.monotonic() + patience
    try:
        for pipe in pipes:
            pipe.close()
        for process in processes:
            process.join(max(0.0, deadline - time.monotonic()))
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def _rank_main(rank: int, world_size: int, folder: str, timeout: timedelta, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent takes Ctrl-C, and ends all ranks.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // world_size))
    try:
        try:
            fn, args, state = pickle.loads(Path(folder, "job").read_bytes())
        except (AttributeError, ImportError) as error:
            raise CommunicationError(f"launch cannot load its job ({error}). {_IMPORTABLE}") from error
        initialise(rank, world_size, rank, world_size, timeout, dist.FileStore(f"{folder}/store", world_size))
        state.restore()
        report = pickle.dumps((fn(*args), None))
    except BaseException as error:
        report = _failure(error, rank)
    sys.stdout.flush()
    pipe.send_bytes(report)
    # Peers may still be reading from this rank. But do not stay long: one that waits for it must find it gone.
    pipe.poll(_GRACE)


def _failure(error: BaseException, rank: int) -> bytes:
    trace = "".join(traceback.format_exception(error))
    try:
        if not isinstance(error, Exception):
            raise error
        error = pickle.loads(pickle.dumps(error))
    except BaseException:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    blame(error, rank).add_note(f"On rank {rank}:\n{trace}")
    return pickle.dumps((None, error))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
