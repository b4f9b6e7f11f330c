"""Lets one rank alone make a call that needs the others, and prints how each rank of each such job has ended.

It runs as a program of its own, which forks every rank, so that torch is imported once. The watchdogs take seconds to
find the mistake, so the jobs run side by side.
"""

import json
import os
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import meshwright as mw
from meshwright.comm.process_group import initialise, watchdog

TIMEOUT = 100


class Job(NamedTuple):
    call: str
    wrapper: str = "fully_shard"
    sizes: str = "fsdp=2"
    step: int = 3
    """The call comes after so many steps."""
    then: str = "train"
    """The other ranks go on to "train", to a "barrier", to a "broadcast" from the lone rank, or to the "end"."""
    rank: int = 0
    collectives: str = "direct"

    @property
    def mesh(self):
        return mw.Mesh({axis: int(size) for axis, size in (pair.split("=") for pair in self.sizes.split())})


def evaluate(model, rows=4):
    with torch.no_grad():
        return model(torch.ones(rows, 4))


CALLS = {
    "save": lambda model, out, folder: mw.save(folder / "lone", model),
    "load": lambda model, out, folder: mw.load(folder / "run", model),
    "export": lambda model, out, folder: mw.export(folder / "lone", model),
    "full_state_dict": lambda model, out, folder: mw.full_state_dict(model, rank=0),
    "full": lambda model, out, folder: model[0].weight.full(),
    "norm": lambda model, out, folder: print(f"{model[0].weight.norm():.3f}"),
    "accuracy": lambda model, out, folder: (out.argmax(-1) == 1).float().mean().item(),
    "print": lambda model, out, folder: print(model[0].bias.tolist()),
    "evaluate": lambda model, out, folder: evaluate(model),
    "evaluate more rows": lambda model, out, folder: evaluate(model, 64),
    "subgroup": lambda model, out, folder: model.strided.full(),
    "nothing": lambda model, out, folder: time.sleep(8),
}


def program(job, folder):
    mesh, model = job.mesh, nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))
    if job.wrapper:
        model = getattr(mw, job.wrapper)(model, mesh)
    else:
        for layer in model[::2]:
            for name, x in layer.named_parameters():
                setattr(layer, name, nn.Parameter(mw.distribute(x.detach(), mw.Layout(mesh, mesh.axes[0]))))
    model.strided = mw.ones(8, mw.Layout(mesh, mesh.axes[0]))
    mw.save(folder / "run", model)
    out = evaluate(model)
    for step in range(6):
        if step == job.step:
            if mw.rank() == job.rank:
                CALLS[job.call](model, out, folder)
            if job.then == "end":
                return
            if job.then == "barrier":
                dist.barrier()
            if job.then == "broadcast":
                dist.broadcast_object_list([1], job.rank)
        if job.call in ("full", "print", "norm"):
            model[2].bias.full()  # All ranks log this, so a lone full() comes where another is expected.
        out = model(torch.ones(4, 4))
        out.square().mean().backward()
        model.zero_grad()


def run_rank(job, folder, rank, size):
    os.environ["MESHWRIGHT_COLLECTIVES"] = job.collectives
    os.dup2(2, 1)
    torch.manual_seed(0)
    initialise(rank, size, rank, timedelta(seconds=TIMEOUT), dist.FileStore(str(folder / "store"), -1))
    start, error = time.monotonic(), ""
    try:
        program(job, folder)
    except mw.CommunicationError as raised:
        error = str(raised)
    (folder / str(rank)).write_text(json.dumps([error, time.monotonic() - start]))
    if not error:
        watchdog()._leave()  # A forked process runs no exit handlers.


def run(job, folder):
    """Return each rank's exit code, its error and its seconds."""
    folder.mkdir()
    size, children = job.mesh.size, []
    for rank in range(size):
        if not (child := os.fork()):
            try:
                run_rank(job, folder, rank, size)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        children.append(child)
    codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    return [
        [code, *(["", 0] if code else json.loads((folder / str(rank)).read_text()))] for rank, code in enumerate(codes)
    ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    jobs, scratch = [Job(*fields) for fields in json.loads(sys.argv[2])], Path(sys.argv[1])
    # What the first calls import and plan is then shared by all processes.
    for wrapper in ("fully_shard", "parallelize"):
        mw.simulate(program, 2, Job("", wrapper, step=-1), scratch / wrapper)
    with ProcessPoolExecutor(16, get_context("fork")) as pool:
        print(json.dumps(list(pool.map(run, jobs, [scratch / str(number) for number in range(len(jobs))]))))
