"""Cold planning: against DTensor's min-cost search, and as the mesh grows. No process is started."""

import gc
import logging
import random
import time
from statistics import median

import torch
import torch.distributed as dist
from torch.distributed import tensor as dtensor

# DTensor's search has no public name, and neither has the process group that lets one process stand for many.
from torch.distributed.tensor import _redistribute
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.testing._internal.distributed.fake_pg import FakeStore

import meshwright as mw
from benchmarks.caches import clear_caches
from meshwright.reshard.planner.rank_schedule import rank_schedule

SHAPE = (256, 256, 256, 256)


def pairs(count, partials):
    """What each of 4 axes does before and after: a dim that it splits, "R" or "P"."""
    rng, found = random.Random(0), []
    while len(found) < count:
        src, dst = rng.choices([0, 1, 2, 3, "R", *"P" * partials], k=4), rng.choices([0, 1, 2, 3, "R"], k=4)
        if src != dst and ("P" in src) == partials:
            found.append((src, dst))
    return found


def placements(library, roles):
    return tuple(
        library.Replicate() if r == "R" else library.Partial() if r == "P" else library.Shard(r) for r in roles
    )


def ours(sizes, pair, shape=SHAPE):
    """Seconds to find the plan, and seconds until one rank also has its list of messages."""
    clear_caches()
    start = time.perf_counter()
    mesh = mw.Mesh(dict(zip("abcd", sizes, strict=True)))
    plan = mw.plan_reshard(shape, *(mw.Layout(mesh, placements(mw, roles)) for roles in pair))
    planned = time.perf_counter()
    rank_schedule(plan.steps, mesh.size // 3)
    return planned - start, time.perf_counter() - start


def theirs(device_mesh, pair):
    _redistribute.clear_redistribute_planner_cache()
    meta = TensorMeta(torch.Size(SHAPE), torch.empty(SHAPE, device="meta").stride(), torch.float32)
    src, dst = (DTensorSpec(device_mesh, placements(dtensor, roles), meta) for roles in pair)
    start = time.perf_counter()
    _redistribute._gen_transform_infos_non_cached(src, dst, use_graph_based_transform=True)
    return time.perf_counter() - start


def main():
    logging.getLogger("torch.distributed").setLevel(logging.ERROR)
    sizes = (2, 4, 4, 8)
    dist.init_process_group("fake", rank=0, world_size=256, store=FakeStore())
    device_mesh = dtensor.init_device_mesh("cpu", sizes)
    gc.freeze()  # Otherwise a collection of all of torch's objects lands in one timing or another.
    cases = {"Shard and Replicate": pairs(30, False), "from Partial": pairs(30, True)}
    print("Cold planning of a 4-D tensor on 2x4x4x8, medians of 30 random pairs")
    for name, chosen in cases.items():
        times = [(*ours(sizes, pair), theirs(device_mesh, pair)) for pair in chosen]
        plan, routed, peer = (median(column) * 1e3 for column in zip(*times, strict=True))
        print(
            f"  {name}: {plan:.1f} ms, or {routed:.1f} ms with a rank's messages; DTensor's search {peer:.0f} ms, "
            f"{peer / plan:.0f}x and {peer / routed:.0f}x as long"
        )
    print("A plan and one rank's messages as the mesh grows, medians of the same pairs")
    for sizes in [(2, 4, 4, 8), (4, 4, 8, 8), (8, 8, 8, 8)]:
        times = [
            median(ours(sizes, pair, (512, 512, 4096, 4096))[1] for pair in chosen) * 1e3 for chosen in cases.values()
        ]
        print(f"  {sizes}: " + "; ".join(f"{name} {ms:.1f} ms" for name, ms in zip(cases, times, strict=True)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
