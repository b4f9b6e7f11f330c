"""Tells the watchdog's thread where the main thread is, from its stack."""

import linecache
import sysconfig
import threading
from types import FrameType

from meshwright.base.thread_stack import Stack, stack_of

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))

_COLLECTIVES = ("all_", "barrier", "monitored_barrier", "broadcast", "gather", "reduce", "scatter")
"""The names of torch.distributed's collectives begin so."""


def program_place(rank: int) -> str:
    """Describe the innermost three lines of the user's own code that the main thread is in, if it is in any."""
    lines = [
        f"  {file}:{line}: {linecache.getline(file, line).strip():.120}"
        for frame, line in _stack()
        if line
        and not (file := frame.f_code.co_filename).startswith(_LIBRARIES)
        and not (file.startswith("<") or _module(frame).partition(".")[0] in ("meshwright", "torch"))
    ]
    return "\n".join([f"Rank {rank} is at:", *lines[2::-1]]) if lines else ""


def own_collective() -> str | None:
    """Return the name of the collective of torch.distributed that the main thread is in, or None."""
    names = [frame.f_code.co_name for frame, _ in _stack() if _module(frame) == "torch.distributed.distributed_c10d"]
    return next((name for name in reversed(names) if name.startswith(_COLLECTIVES)), None)


def _stack() -> Stack:
    return stack_of(threading.main_thread())


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
