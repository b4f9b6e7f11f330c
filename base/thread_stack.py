"""Reads another thread's stack while that thread runs."""

import gc
import sys
import threading
import traceback
from types import FrameType

Stack = list[tuple[FrameType, int]]

_reading = threading.Lock()


def stack_of(thread: threading.Thread) -> Stack:
    """Return a thread's frames with their lines, innermost first.

    Python 3.11 may collect garbage while it makes a frame's object. Freeing a tensor then lets the other thread run and
    leave that frame, which crashes the process. So the collector pauses meanwhile.
    """
    with _reading:
        if pauses := sys.version_info[:2] == (3, 11) and gc.isenabled():
            gc.disable()
        try:
            frame = sys._current_frames().get(thread.ident or 0)
            return list(traceback.walk_stack(frame)) if frame else []
        finally:
            if pauses:
                gc.enable()


def format_stack(stack: Stack) -> str:
    """Format frames as a traceback does, innermost last."""
    return "".join(traceback.StackSummary.extract(iter(stack[::-1])).format()).rstrip()
