"""Runs ranks as real processes on one host. This is the parent's side, and `launched.py` is a rank's."""

import math
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from meshwright.base.errors import CommunicationError, MeshwrightError
from meshwright.base.integers import integer
from meshwright.base.limits import LAUNCHED_RANKS
from meshwright.comm import launched
from meshwright.comm.error_texts import named
from meshwright.comm.launched import GRACE
from meshwright.comm.rank_state import RankState
from meshwright.comm.serialization import IMPORTABLE, dumps, without_missing_script
from meshwright.comm.settings import timeout_of

T = TypeVar("T")

_POLL = 0.25


def launch(fn: Callable[..., T], world_size: int, *args: Any, timeout: float | None = None) -> list[T]:
    """Run a function on new local processes that torch.distributed joins, and return each rank's result.

    Every rank starts from the caller's random state. If one fails, all are ended and its error is raised here. A script
    must call this under `if __name__ == "__main__":`, since each rank imports it.

    Args:
        fn: The function that each rank calls. It and its results are pickled.
        world_size: The number of processes.
        *args: The arguments of `fn`, which are pickled too.
        timeout: The seconds that a rank waits for another at most, also once it has returned. The default is
            MESHWRIGHT_TIMEOUT, or else 600.

    >>> def work(size):
    ...     x = mw.ones(size, layout=mw.Layout(mw.Mesh({"dp": 2}), "dp"))
    ...     return len(x.to_local()), x.sum().item()
    >>> mw.launch(work, 2, 5)
    [(3, 5.0), (2, 5.0)]
    """
    world_size, limit = integer(world_size, "world_size", 1), timeout_of(timeout)
    LAUNCHED_RANKS.check(world_size, "launch's world_size")
    if multiprocessing.current_process().daemon:
        raise CommunicationError("launch was called in a daemon process, which Python lets start no others.")
    try:
        job = dumps((fn, args, RankState(devices="current")))
    except Exception as error:
        raise CommunicationError(
            f"launch cannot send its function and arguments to new processes: {error}. mw.simulate takes any function."
        ) from error
    ranks: list[_RankProcess] = []
    patience = 0.0
    with tempfile.TemporaryDirectory(prefix="meshwright-") as folder:
        Path(folder, launched.JOB).write_bytes(job)
        try:
            for rank in range(world_size):
                ranks.append(_RankProcess(rank, world_size, Path(folder), limit))
                ranks[-1].start()
            results = _collect(ranks, limit.total_seconds())
            patience = limit.total_seconds()
            return results
        finally:
            _stop(ranks, patience)


class _RankProcess:
    """Represents one rank in its parent process."""

    def __init__(self, rank: int, world_size: int, folder: Path, timeout: timedelta) -> None:
        self.rank, self.folder = rank, folder
        self.pipe, self._far_end = multiprocessing.Pipe()
        given = rank, world_size, folder, timeout, self._far_end
        self.process = multiprocessing.get_context("spawn").Process(target=launched.main, args=given)

    def start(self) -> None:
        with without_missing_script():
            self.process.start()
        self._far_end.close()

    def report(self) -> tuple[Any, BaseException | None] | None:
        """Return the rank's result and its error, or None while it runs."""
        # The rank's own children, such as a DataLoader's workers, may keep the pipe open after it has died.
        alive = self.process.is_alive()
        if not self.pipe.poll():
            return None if alive else (None, self._exit_error())
        try:
            data = self.pipe.recv_bytes()
        except (EOFError, ConnectionError):
            return None, self._exit_error()
        return pickle.loads(data)

    def _exit_error(self) -> CommunicationError:
        self.process.join(GRACE)
        if (code := self.process.exitcode) is not None and code < 0:
            hint = " That is also how a process ends when memory runs out." * (code == -signal.SIGKILL)
            name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
            return CommunicationError(f"Rank {self.rank} was ended by {name}.{hint}{self._written_stack()}")
        if launched.stack_file(self.folder, self.rank).exists():
            return CommunicationError(f"Rank {self.rank} exited with code {code} before its function returned.")
        return CommunicationError(f"Rank {self.rank} exited with code {code} while it was starting. {IMPORTABLE}")

    def stack(self) -> str:
        """Terminate the rank, which makes it write its stack, and return that stack."""
        self.process.terminate()
        self.process.join(GRACE / 2)
        return self._written_stack()

    def _written_stack(self) -> str:
        path = launched.stack_file(self.folder, self.rank)
        text = path.read_text(errors="replace").strip() if path.exists() else ""
        return text and f"\nOn rank {self.rank}:\n{text}"


def _collect(ranks: Sequence[_RankProcess], timeout: float) -> list[Any]:
    results, running = {}, list(ranks)
    effect: BaseException | None = None
    deadline = math.inf
    while running and time.monotonic() < deadline:
        wait([rank.pipe for rank in running], _POLL)
        for rank, report in [(rank, report) for rank in running if (report := rank.report())]:
            running.remove(rank)
            results[rank.rank], error = report
            if error and not _is_lost_connection(error):
                raise error
            effect = effect or error
            deadline = min(deadline, time.monotonic() + (GRACE if error else timeout))
    if running:
        late, stacks = named([rank.rank for rank in running]), "".join(rank.stack() for rank in running[:4])
        when = "when another rank lost its connection" if effect else f"{timeout:g} s after another rank had returned"
        cause = f"{late.capitalize()} stalled, or needs a longer `timeout`: it still ran {when}."
        raise CommunicationError(cause + stacks) from effect
    if effect:
        raise effect
    return [results[rank.rank] for rank in ranks]


def _is_lost_connection(error: BaseException) -> bool:
    """Return whether an error is torch.distributed's own. Those are mostly the effect of another rank's fault."""
    from_gloo = type(error) is RuntimeError and "gloo" in str(error).lower()
    return not isinstance(error, MeshwrightError) and (from_gloo or isinstance(error, dist.DistError))


def _stop(ranks: Sequence[_RankProcess], patience: float) -> None:
    started, deadline = [rank.process for rank in ranks if rank.process.pid], time.monotonic() + patience
    try:
        for rank in ranks:
            rank.pipe.close()
        for process in started:
            process.join(max(0.0, deadline - time.monotonic()))
    finally:
        for process in started:
            process.kill()
            with suppress(OSError):  # The group is empty by now, or the rank never got to make it.
                os.killpg(process.pid, signal.SIGKILL)  # type: ignore[arg-type]
        for process in started:
            process.join()
