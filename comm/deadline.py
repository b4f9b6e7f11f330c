"""Puts a time limit on calls into torch.distributed that would wait longer than they should."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


def within(seconds: float, work: Callable[[], T]) -> T:
    """Run `work` in a thread, and return its result. After a TimeoutError it goes on, but does not hold up the exit."""
    return _started(work).result(seconds)


def all_within(seconds: float, works: Sequence[Callable[[], object]]) -> bool:
    """Run `works` side by side, so that none waits for another. Returns whether all have succeeded in time."""
    ended, left = wait([_started(work) for work in works], seconds)
    return not left and not any(outcome.exception() for outcome in ended)


def _started(work: Callable[[], T]) -> Future[T]:
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, daemon=True).start()
    except RuntimeError:  # Some Pythons start no thread at exit.
        run()
    return outcome
