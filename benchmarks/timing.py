"""How every benchmark measures."""

import statistics
import time

import torch
import torch.distributed as dist


def race(contenders, repeats, warmups=1):
    """Each contender's median seconds. They take turns, so that drift hits all alike; the slowest rank counts."""
    torch.set_num_threads(1)
    seconds = torch.zeros(len(contenders), warmups + repeats, dtype=torch.float64)
    for repeat in range(warmups + repeats):
        for number, run in enumerate(contenders):
            dist.barrier()
            start = time.perf_counter()
            run()
            seconds[number, repeat] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return [statistics.median(row[warmups:]) for row in seconds.tolist()]
