"""How torch's own operator samples fare under random layouts on a 2x2 mesh, here and on DTensor.

    python -m benchmarks.operators [EVERY]

Both get the same two samples of every EVERY-th operator, in the same layouts. Those are the ones that DTensor has:
uneven chunks, replicas and Partial layouts. An operator counts under its worst sample.
"""

import logging
import multiprocessing
import random
import signal
import sys
import warnings
from collections import ChainMap, Counter
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist
from torch.distributed import tensor as dtensor

# This runs all ranks in one process, so that an error on some ranks cannot leave the others waiting.
from torch.distributed._local_tensor import LocalTensor, LocalTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

import meshwright as mw
from tests.tensor.rules.op_database import MESH, cases, exact_partial_value, operators, outcome, random_layout

WORST_FIRST = ["wrong", "crashed", "out of time", "refused", "by fallback", "by rule"]
CHUNKS = ["chunk"]
PATIENCE = 5
"""Seconds for DTensor on one sample."""


class OutOfTime(BaseException):
    pass


def give_up(*_):
    raise OutOfTime


def their_placement(placement):
    if isinstance(placement, mw.Shard):
        return dtensor.Shard(placement.dim)
    return dtensor.Partial(placement.op) if isinstance(placement, mw.Partial) else dtensor.Replicate()


def on_dtensor(case, device_mesh):
    rng, mode = random.Random(case.seed), LocalTensorMode(MESH.size)

    def place(x):
        with mode.disable():
            x = plain(x).detach()
            layout = random_layout(rng, x, CHUNKS)
            shards = {rank: exact_partial_value(x, layout, rank).contiguous() for rank in MESH.ranks}
            stride = torch.empty(x.shape, device="meta").stride()
        placements = list(map(their_placement, layout.placements))
        return dtensor.DTensor.from_local(LocalTensor(shards), device_mesh, placements, shape=x.shape, stride=stride)

    def plain(x):
        return x._local_tensors[0] if isinstance(x, LocalTensor) else x

    def whole(x):
        x = x.full_tensor() if isinstance(x, dtensor.DTensor) else x
        return x.wait() if hasattr(x, "wait") else x

    try:
        signal.alarm(PATIENCE)
        with mode:
            found = case.run(place, whole)
    except OutOfTime:
        return "out of time"
    except Exception:
        return "refused"
    finally:
        signal.alarm(0)
    return "by rule" if case.agrees(list(map(plain, found))) else "wrong"


def share(part, every):
    """For half of the operators, each one's number of samples and its worst outcome in each library."""
    torch.set_num_threads(1)
    signal.signal(signal.SIGALRM, give_up)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    chosen = {name: found for name in list(operators())[::every][part::2] if (found := list(cases(name, 2)))}
    dist.init_process_group("fake", rank=0, world_size=MESH.size, store=FakeStore())
    with LocalTensorMode(MESH.size):
        device_mesh = dtensor.init_device_mesh("cpu", MESH.shape)
    runs = [lambda case: outcome(case, CHUNKS)[0], lambda case: on_dtensor(case, device_mesh)]
    return {
        name: (len(found), *(min(map(run, found), key=WORST_FIRST.index) for run in runs))
        for name, found in chosen.items()
    }


def main(every):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results = dict(ChainMap(*pool.map(share, [0, 1], [every] * 2)))
    print(f"{len(results)} operators, {sum(row[0] for row in results.values())} samples")
    for column, library in enumerate(["Meshwright", "DTensor"], 1):
        counts = Counter(row[column] for row in results.values())
        print(f"{library}: " + ", ".join(f"{counts[kind]} {kind}" for kind in reversed(WORST_FIRST)))
        print("  wrong:", *(name for name, row in results.items() if row[column] == "wrong"))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 4)
