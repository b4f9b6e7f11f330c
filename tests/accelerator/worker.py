"""One process that has the Python accelerator and serves many tests, since no process can be rid of it again."""

import multiprocessing
import warnings
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import cloudpickle
import torch

import meshwright as mw
from meshwright.tensor import debug
from tests.accelerator import device


def serve(job):
    """Start as tests/conftest.py and pyproject.toml make every test start."""
    device.install()
    torch.set_num_threads(1)
    fn, args, kwargs = cloudpickle.loads(job)
    torch.manual_seed(0)
    debug.warned.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", mw.FallbackWarning)
        return cloudpickle.dumps(fn(*args, **kwargs))


class Worker:
    """Call it with a function, which may be a lambda, and its arguments. Tensors come and go on the CPU.

    The function's error is raised here, with its traceback. Only a function at the top of a module keeps its file's
    name, for tracebacks and for the log of waits. After a crash, the next call starts a new process.
    """

    def __init__(self):
        self.pool = None

    def __call__(self, fn, *args, **kwargs):
        self.pool = self.pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return cloudpickle.loads(self.pool.submit(serve, cloudpickle.dumps((fn, args, kwargs))).result())
        except BrokenProcessPool:
            self.pool = None
            raise

    def close(self):
        if self.pool:
            self.pool.shutdown()
