from contextlib import closing

import pytest

from tests.accelerator.worker import Worker


@pytest.fixture(scope="session")
def on_device():
    """`on_device(fn, *args)` runs `fn(*args)` in a process that has the Python accelerator, and returns its result."""
    with closing(Worker()) as worker:
        yield worker
