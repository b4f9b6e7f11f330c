"""What a small operator costs once its decision is cached, against the same on a DTensor. One process, one thread."""

import time
from functools import partial
from statistics import geometric_mean, median

import torch
import torch.distributed as dist

import meshwright as mw

OPERATORS = {
    "x + y": lambda x, y, w: x + y,
    "x * 2": lambda x, y, w: x * 2,
    "x.sin()": lambda x, y, w: x.sin(),
    "x @ w": lambda x, y, w: x @ w,
    "x.sum(1)": lambda x, y, w: x.sum(1),
    "x.softmax(1)": lambda x, y, w: x.softmax(1),
    "x.t()": lambda x, y, w: x.t(),
    "x.view(-1)": lambda x, y, w: x.view(-1),
    "y.add_(1)": lambda x, y, w: y.add_(1),
}


def microseconds(contenders, calls=50, repeats=101):
    times = [[] for _ in contenders]
    for _ in range(repeats):
        for found, run in zip(times, contenders, strict=True):
            start = time.perf_counter()
            for _ in range(calls):
                run()
            found.append((time.perf_counter() - start) / calls * 1e6)
    return list(map(median, times))


def main():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.set_num_threads(1)
    # None of these operators communicates, so one process can stand for rank 0 of 2.
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    mesh = mw.Mesh({"x": 2})
    for tracked in (False, True):
        print(f"Microseconds per call on 8x8 shards, {'with' if tracked else 'without'} autograd: ours, DTensor, ratio")
        ours = [mw.ones((16, 8), mw.Layout(mesh, "x")) for _ in range(2)] + [mw.ones((8, 8), mw.Layout(mesh, "_"))]
        theirs = [mw.to_dtensor(x.clone()) for x in ours]
        for tensors in (ours, theirs):
            tensors[0].requires_grad_(tracked)
        ratios = []
        for name, run in OPERATORS.items():
            our_time, their_time = microseconds([partial(run, *ours), partial(run, *theirs)])
            ratios.append(our_time / their_time)
            print(f"  {name:14} {our_time:6.1f} {their_time:6.1f} {ratios[-1]:5.2f}x")
        print(f"  geometric mean {geometric_mean(ratios):.2f}x, worst {max(ratios):.2f}x")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
