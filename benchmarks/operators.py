"""How torch's own operator samples fare under random layouts on a 2x2 mesh, here and on DTensor.

    python -m benchmarks.operators [SAMPLES]

Both get the same samples, at most SAMPLES of each operator, in the same layouts. Those are the ones that DTensor has:
uneven chunks, replicas and pending reductions. An operator counts under its worst sample.
"""

import logging
import random
import sys
import warnings
from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed import tensor as dtensor

# This runs all ranks in one process, so that an error on some ranks cannot leave the others waiting.
from torch.distributed._local_tensor import LocalTensor, LocalTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

import meshwright as mw
from tests.tensor.op_database import MESH, cases, exact_term, operators, outcome, random_layout

WORST_FIRST = ["wrong", "crashed", "refused", "by fallback", "by rule"]
CHUNKS = ["chunk"]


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
            pieces = {rank: exact_term(x, layout, rank).contiguous() for rank in MESH.ranks}
            stride = torch.empty(x.shape, device="meta").stride()
        placements = list(map(their_placement, layout.placements))
        return dtensor.DTensor.from_local(LocalTensor(pieces), device_mesh, placements, shape=x.shape, stride=stride)

    def plain(x):
        return x._local_tensors[0] if isinstance(x, LocalTensor) else x

    def whole(x):
        x = x.full_tensor() if isinstance(x, dtensor.DTensor) else x
        return x.wait() if hasattr(x, "wait") else x

    try:
        with mode:
            found = case.run(place, whole)
    except Exception:
        return "refused"
    return "by rule" if case.agrees(list(map(plain, found))) else "wrong"


def main(most):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    chosen = {name: found for name in operators() if (found := list(cases(name, most)))}
    dist.init_process_group("fake", rank=0, world_size=MESH.size, store=FakeStore())
    with LocalTensorMode(MESH.size):
        device_mesh = dtensor.init_device_mesh("cpu", MESH.shape)
    print(f"{len(chosen)} operators, {sum(map(len, chosen.values()))} samples")
    for library, run in [
        ("DTensor", lambda c: on_dtensor(c, device_mesh)),
        ("Meshwright", lambda c: outcome(c, CHUNKS)[0]),
    ]:
        worst = {name: min(map(run, found), key=WORST_FIRST.index) for name, found in chosen.items()}
        counts = Counter(worst.values())
        print(f"{library}: " + ", ".join(f"{counts[kind]} {kind}" for kind in reversed(WORST_FIRST)), flush=True)
        print("  wrong:", *(name for name, kind in worst.items() if kind == "wrong"))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2)
