import os
import subprocess
import sys

import pytest
import torch

import meshwright as mw
from meshwright.reshard.planner.search import plan_for
from tests.layouts import on

GRID = {"x": 2, "y": 4}


@pytest.mark.parametrize(
    ("src", "dst", "kinds"),
    [
        ("x, y", "x, y", []),
        ("_", "x, y", ["slice"]),
        ("x, y", "x", ["all-gather"]),
        ("y, _", "_, y", ["all-to-all"]),
        ("x*y", "y*x", ["permute"]),
        ("x", "y", ["exchange"]),
        ("x[8, 8]", "x", ["relabel"]),
        ("_, x | sum(y)", "y, x", ["reduce-scatter"]),
        ("y | sum(x)", "y", ["all-reduce"]),
        ("x | sum(y)", "x", ["reduce-scatter", "all-gather"]),
        ("y", "| sum(y)", ["defer"]),
        ("y", "x | sum(y)", ["defer", "slice"]),
        ("x | sum(y)", "_, x | sum(y)", ["all-to-all"]),
    ],
)
def test_steps_are_named_for_their_collectives(src, dst, kinds):
    assert [step.kind for step in mw.plan_reshard((16, 16), on(GRID, src), on(GRID, dst)).steps] == kinds


@pytest.mark.parametrize("n", [2, 3, 8])
def test_reductions_on_one_axis_are_at_the_lower_bound(n):
    def received(dst):
        return set(mw.plan_reshard((24, 5), on({"x": n}, "| sum(x)"), on({"x": n}, dst)).bytes_received.values())

    assert received("x") == {480 * (n - 1) // n}
    assert received("_") == {2 * 480 * (n - 1) // n}


def test_the_search_slices_first_to_reduce_less():
    sizes = {"x": 4, "y": 4}
    plan = mw.plan_reshard((16,), on(sizes, "| sum(x)"), on(sizes, "_"), torch.int8)
    # 3 partial values of one element, then the other 15 elements; a plain all-reduce over x would take 24.
    assert set(plan.bytes_received.values()) == {18}


def test_no_step_gives_a_rank_the_whole_tensor():
    sizes, shape = {"x": 4, "y": 2}, (16, 16, 16)
    [step] = mw.plan_reshard(shape, on(sizes, "y, _, x"), on(sizes, "_, x*y, _")).steps
    assert step.dst.local_shape(shape, 0) == (16, 2, 16)


def test_between_meshes_only_the_lacking_regions_move():
    def received(ranks):
        return mw.plan_reshard((8,), on({"x": 4}, "x"), on({"x": 2}, "x", ranks), torch.int8).bytes_received

    assert received([2, 3]) == {0: 0, 1: 0, 2: 4, 3: 2}
    assert received([4, 5]) == {0: 0, 1: 0, 2: 0, 3: 0, 4: 4, 5: 4}


def test_replicas_share_the_load():
    def program():
        mw.distribute(torch.zeros(4), on({"x": 2}, "_")).reshard(on({"y": 4}, "_", [2, 3, 4, 5]))
        return mw.counters().messages_sent

    assert mw.simulate(program, 6) == [2, 2, 0, 0, 0, 0]


@pytest.mark.slow
def test_plans_do_not_depend_on_the_hash_seed():
    code = (
        "import meshwright as mw; m = mw.Mesh({'a': 2, 'b': 2, 'c': 3})\n"
        "for d in ('_', 'c, a', 'b | sum(c)'):\n"
        "  for shape, hosts in [((12, 12), None), ((5, 7), None), ((60, 60), mw.Topology(5))]:\n"
        "    src, dst = mw.Layout(m, '| sum(a*b)'), mw.Layout(m, d)\n"
        "    print(mw.plan_reshard(shape, src, dst, topology=hosts, memory_limit=9000).svg())"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second
    assert b"reduce-scatter" in first


def test_every_cache_is_bounded():
    for size in range(plan_for.cache_info().maxsize + 10):
        mw.plan_reshard((size,), on(GRID, "x"), on(GRID, "x"))
    assert plan_for.cache_info().currsize == plan_for.cache_info().maxsize
    modules = [m for name, m in sys.modules.items() if name.startswith(("meshwright.placement", "meshwright.reshard"))]
    caches = {value for module in modules for value in vars(module).values() if type(value) is type(plan_for)}
    assert len(caches) > 10
    assert all(cache.cache_info().maxsize for cache in caches)


def test_a_mesh_of_4096_ranks_is_planned_at_the_lower_bound():
    sizes = {"a": 8, "b": 8, "c": 8, "d": 8}
    plan = mw.plan_reshard((4096, 4096), on(sizes, "| sum(a*b*c*d)"), on(sizes, "_"), torch.int8, mw.Topology(8))
    assert set(plan.bytes_received.values()) == {2 * 4095 * 4096} == {plan.lower_bound}
    assert plan.bytes_between_hosts == 2 * 511 * 4096**2


def test_bad_requests_are_named():
    layout = on(GRID, "x")
    with pytest.raises(mw.LayoutError, match="memory_limit, in bytes, must be an integer"):
        mw.plan_reshard((4,), layout, layout, memory_limit="1 GiB")
    with pytest.raises(mw.LayoutError, match="topology must be a Topology"):
        mw.plan_reshard((4,), layout, layout, topology=8)
    with pytest.raises(mw.UnsupportedError, match="too large to plan"):
        mw.plan_reshard((2**31, 2**31), layout, layout)
    with pytest.raises(mw.LayoutError, match="dst must be a Layout"):
        mw.plan_reshard((4,), layout, "x")
    with pytest.raises(mw.LayoutError, match="at least 0, not -1"):
        mw.plan_reshard((-1,), layout, layout)
    with pytest.raises(mw.LayoutError, match=r"int64 tensor cannot hold the partial reduction avg\(x\)"):
        mw.plan_reshard((4,), on(GRID, "| avg(x)"), layout, torch.int64)
