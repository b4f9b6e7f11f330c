"""Shows on stderr how far a long job is: as a bar on a terminal, and as a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from meshwright.base.printable import printable
from meshwright.base.terminal import Terminal

QUIET_SECONDS = 2.0
"""A job that ends sooner shows nothing."""

_LINE_SECONDS = 15.0


@contextmanager
def show_progress(label: str, total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Yield a function that the job calls with each further number of bytes that it has done."""
    due, done = time.monotonic() + QUIET_SECONDS, 0
    bar: Progress | None = None

    def advance(size: int) -> None:
        nonlocal due, done, bar
        done += size
        if bar:
            bar.update(bar.task_ids[0], completed=done)
        elif shown and time.monotonic() >= due:
            console = Terminal(stderr=True)
            if console.is_terminal:
                columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn()
                bar = Progress(*columns, TimeRemainingColumn(), console=console, redirect_stdout=False)
                bar.add_task(printable(label), total=total, completed=done)
                stack.enter_context(bar)
            else:
                console.print(f"{label}: {decimal(done)} of {decimal(total)}", soft_wrap=True)
                due = time.monotonic() + _LINE_SECONDS

    with ExitStack() as stack:
        yield advance
