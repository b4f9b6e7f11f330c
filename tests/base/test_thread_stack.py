"""Another thread's stack can be read at any moment."""

import gc
import threading

from meshwright.base.thread_stack import format_stack, stack_of


def test_garbage_that_lets_the_thread_leave_its_frames_does_not_crash_the_reader():
    def descend(depth):
        if depth:
            return descend(depth - 1)
        arrived.set()
        leave.wait()

    class Garbage:
        def __del__(self):
            leave.set()
            thread.join()

    arrived, leave, thresholds = threading.Event(), threading.Event(), gc.get_threshold()
    (thread := threading.Thread(target=descend, args=[500], daemon=True)).start()
    arrived.wait()
    gc.collect(0)
    garbage = Garbage()
    garbage.cycle = garbage
    del garbage
    gc.set_threshold(100)
    try:
        stack = stack_of(thread)
    finally:
        gc.set_threshold(*thresholds)
        leave.set()
    assert gc.isenabled()
    assert format_stack(stack).count("in descend") > 1
    assert sum(frame.f_code is descend.__code__ for frame, _ in stack) == 501
