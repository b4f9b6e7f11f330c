"""CPU time and peak memory at a usual size and at ten times that. A ratio near 10, or below, is linear.

Give words to run only the cases whose names have one of them.
"""

import contextlib
import gc
import io
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import torch

import meshwright as mw
from benchmarks.caches import clear_caches
from meshwright import cli
from meshwright.placement.views import sliced

CASES = {}
SHAPE = (2**17, 2**17)


def case(name, usual):
    """A case takes a size and an empty folder, prepares, and returns the work to measure."""
    return lambda prepare: CASES.setdefault(name, (usual, prepare))


def on(ranks, notation):
    return mw.Layout(mw.Mesh({"dp": ranks // 8, "tp": 8}), notation)


def module_with(tensors):
    module = torch.nn.Module()
    for number, tensor in enumerate(tensors):
        module.register_buffer(f"t{number}", tensor)
    return module


def inspect(folder):
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.main(["inspect", str(folder)]) == 0


@case("ranks: Mesh, flatten and submesh", 1024)
def _(n, folder):
    return lambda: mw.Mesh({"dp": n // 8, "tp": 8}).flatten("tp", "dp").submesh(tp_dp=slice(1, None))


@case("ranks: every region", 1024)
def _(n, folder):
    return lambda: on(n, "zigzag(dp), tp").regions(SHAPE)


@case("ranks: a picture", 1024)
def _(n, folder):
    return lambda: on(n, "dp, tp").picture(SHAPE).svg()


@case("ranks: a slice of a split dim", 1024)
def _(n, folder):
    layout = on(n, "dp*tp")
    return lambda: sliced(layout.partitions(1)[0], SHAPE[0], range(1, SHAPE[0]), layout.mesh)


def on_two_ranks(program, n, folder):
    def run():
        rows = mw.Layout(mw.Mesh({"x": 2}), "x")
        program([mw.ones((4, 2), rows, requires_grad=True) for _ in range(n)])

    return partial(mw.simulate, run, 2)


def clip(tensors):
    for x in tensors:
        x.grad = x.detach()
    torch.nn.utils.clip_grad_norm_(tensors, 1.0)


for name, program in {
    "stack, unbind and backward": lambda xs: torch.stack(torch.stack(xs).unbind()).sum().backward(),
    "cat, split and backward": lambda xs: torch.cat(torch.cat(xs).split(4)).sum().backward(),
    "clip_grad_norm_": clip,
}.items():
    case(f"operands: {name}", 100)(partial(on_two_ranks, program))


def planning(src, dst, topology, n, folder):
    return lambda: mw.plan_reshard(SHAPE, on(n, src), on(n, dst), topology=topology)


case("ranks: plan an all-to-all", 1024)(partial(planning, "dp, tp", "tp, dp", None))
case("ranks: plan a reduction", 1024)(partial(planning, "tp | sum(dp)", "_, tp", None))
case("ranks: plan a reduction over hosts of 8", 128)(partial(planning, "| sum(dp*tp)", "dp", mw.Topology(8)))
case("ranks: plan a reduction over hosts of 6", 8)(partial(planning, "| sum(dp*tp)", "dp", mw.Topology(6)))


@case("ranks: simulate", 64)
def _(n, folder):
    return lambda: mw.simulate(mw.rank, n)


@case("ranks: inspect a checkpoint", 8)
def _(n, folder):
    mw.simulate(lambda: mw.save(folder, module_with(mw.zeros(n, 2, layout=on(n, "dp*tp")) for _ in range(4))), n)
    return partial(inspect, folder)


@case("dims: plan a reduction over hosts of 8", 6)
def _(n, folder):
    shape = (64, 64, *[1] * (n - 2))
    return lambda: mw.plan_reshard(shape, on(64, "tp | sum(dp)"), on(64, "_, tp"), topology=mw.Topology(8))


@case("characters of notation: parse and print", 6000)
def _(n, folder):
    mesh, text = mw.Mesh({"x": n // 6}), f"x{[1000] * (n // 6)}"
    return lambda: str(mw.Layout(mesh, text))


@case("striped tokens: every region", 2048)
def _(n, folder):
    return lambda: on(64, "striped(dp)*tp").regions((n,))


@case("striped tokens: plan to zigzag", 2048)
def _(n, folder):
    return lambda: mw.plan_reshard((n,), on(64, "striped(dp)"), on(64, "zigzag(dp)"))


def saving(make, n, folder):
    return partial(mw.save, folder, module_with(make(n)), progress=False)


def loading(make, n, folder):
    mw.save(folder, model := module_with(make(n)), progress=False)
    return partial(mw.load, folder, model, progress=False)


def many(n):
    return [torch.ones(4) for _ in range(n)]


def large(n):
    return [torch.ones(n * 2**18)]


case("tensors: save", 200)(partial(saving, many))
case("tensors: load", 200)(partial(loading, many))
case("MiB in a tensor: save", 16)(partial(saving, large))
case("MiB in a tensor: load", 16)(partial(loading, large))


@case("tensors: inspect", 100)
def _(n, folder):
    mw.save(folder, module_with(many(n)))
    return partial(inspect, folder)


@case("tensors: export and load", 200)
def _(n, folder):
    model = module_with(many(n))
    return lambda: (mw.export(folder, model, progress=False), mw.load(folder, model, progress=False))


def seconds(work):
    clear_caches()
    gc.collect()
    start = time.process_time()
    work()
    return time.process_time() - start


def peak_bytes(work):
    """Of Python's and numpy's memory. torch's own is not traced."""
    clear_caches()
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def measure(prepare, size):
    with tempfile.TemporaryDirectory() as folder:
        work = prepare(size, Path(folder))
        times = [seconds(work)]
        # A slow job is repeated too, or its one cold run would be set against the best of five of the small job.
        while len(times) < 3 or (len(times) < 5 and sum(times) < 0.3):
            times.append(seconds(work))
        return min(times), peak_bytes(work)


def main(words):
    torch.set_num_threads(1)
    gc.freeze()  # Otherwise a collection of all of torch's objects lands in one timing or another.
    print(f"{'':42}{'usual':>7}{'ms':>9}{'at 10x':>9}{'ratio':>7}{'KiB':>9}{'at 10x':>9}{'ratio':>7}")
    for name, (usual, prepare) in CASES.items():
        if not words or any(word in name for word in words):
            (short, small), (long, big) = (measure(prepare, size) for size in (usual, 10 * usual))
            times = f"{short * 1e3:9.1f}{long * 1e3:9.1f}{long / short:7.1f}"
            print(f"{name:42}{usual:7}{times}{small // 1024:9}{big // 1024:9}{big / small:7.1f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
