"""The kernel for random bits without a GPU. `test_random.py` runs each function here in a process of its own."""

import sys
from itertools import product
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch.nn import functional as F
from triton.backends.compiler import GPUTarget

import meshwright as mw
from meshwright.tensor import random, random_kernel
from tests.layouts import on

NOTATIONS = ["x*y", "_, zigzag(x), y", "striped(x), _, zigzag(y)", "x[1, 4], y[0, 9]"]


def draws(layout, device):
    """Some shards take several programs, and one has a single element."""
    torch.manual_seed(1)
    x = mw.ones((5, 9, 101), layout, device=device)
    found = [torch.native_dropout(x, p, True)[1] for p in (0.0, 0.3, 1.0)]
    found += [F.dropout(x.transpose(0, 2), 0.5), x.long().random_(-(2**63), None), x.clone().uniform_()]
    found.append(mw.rand((), mw.Layout(layout.mesh, ""), device=device))
    return [each.full().cpu() for each in found]


def compare_with_cpu(expected, device):
    for notation in NOTATIONS:
        for found in mw.simulate(draws, 4, on({"x": 2, "y": 2}, notation), device):
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


def interpret():
    expected, cpu = draws(on({"x": 1}, "_"), "cpu"), torch.device("cpu")
    assert random._tried_kernel(cpu) is random_kernel.launch
    kernel = mock.Mock(wraps=random_kernel.launch)
    with mock.patch.object(random, "_kernel_for", lambda shard: kernel):
        compare_with_cpu(expected, "cpu")
    assert kernel.call_count > 4 * len(NOTATIONS)

    # Flat indices far beyond 32 bits.
    region, shape = ((range(2**20 - 3, 2**20),), (range(5), range(2**30 - 5, 2**30))), (2**20, 2**30)
    states = random._states(region, shape, 2**63 - 1, cpu)
    random_kernel.launch(found := torch.empty(3, 10, dtype=torch.int64), *states, None)
    assert torch.equal(found, random._bits(*states, cpu))


def compile_for_gpus():
    targets = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}
    regions = [((range(4),), (range(8),), (range(6),)), ((range(2),), (range(2), range(6, 8)), (range(3),))]
    compiled, kernel = [], random_kernel.splitmix64

    class Compiler:
        def __getitem__(self, grid):
            return lambda *args: compiled.append(kernel.warmup(*args, grid=grid))

    for name, region, threshold in [*product(["sm_90"], regions, [None, -(2**62)]), ("gfx942", regions[1], 0)]:
        driver = {"get_current_device": lambda name=name: name, "get_current_stream": lambda _: 0}
        triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda name=name: targets[name], **driver))
        out = torch.empty(192, dtype=torch.int64 if threshold is None else torch.bool)
        with mock.patch.object(random_kernel, "splitmix64", Compiler()):
            random_kernel.launch(out, *random._states(region, (4, 8, 6), 7, out.device), threshold)
        # The shifts must bring in zeros, not the sign.
        assert "arith.shrui" in compiled[-1].asm["ttir"] and "arith.shrsi" not in compiled[-1].asm["ttir"]
        assert compiled[-1].asm["cubin" if name == "sm_90" else "hsaco"]


if __name__ == "__main__":
    globals()[sys.argv[1]]()
