"""Plans for hosts, checked on the messages that really pass between them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import meshwright as mw
from meshwright.strategies import reshard_problems
from tests.layouts import Drawn, messages_to, numbered, on, rounding

hosts = st.integers(1, 5).map(mw.Topology)


def inter_node_elements(shape, src, dst, topology, world_size):
    """The elements that reach each host from the others. It checks the result and the plan's counts on the way."""
    src, dst, whole, per_host = Drawn(src), Drawn(dst), numbered(shape), topology.ranks_per_host
    plan = mw.plan_reshard(shape, src.layout, dst.layout, whole.dtype, topology)

    def program():
        y, messages = messages_to(lambda: src.tensor(whole).reshard(dst.layout, topology=topology))
        assert sum(size for _, size in messages) == plan.bytes_received.get(mw.rank(), 0)
        dst.check(y, whole, rounding(src.layout))
        return sum(size for peer, size in messages if peer // per_host != mw.rank() // per_host) // 8

    by_rank = mw.simulate(program, world_size)
    assert 8 * sum(by_rank) == plan.bytes_between_hosts
    return [sum(by_rank[first : first + per_host]) for first in range(0, world_size, per_host)]


@given(reshard_problems(max_ranks=16, reductions=()).filter(lambda problem: problem.shape), hosts)
def test_what_a_host_lacks_crosses_to_it_once(problem, topology):
    def on_host(layout, host):
        ranks = range(host * topology.ranks_per_host, (host + 1) * topology.ranks_per_host)
        return frozenset().union(*(Drawn(layout).elements(problem.shape, rank) for rank in ranks))

    found = inter_node_elements(*problem, topology, problem.world_size)
    assert found == [len(on_host(problem.dst, host) - on_host(problem.src, host)) for host in range(len(found))]


@given(reshard_problems(max_ranks=16), hosts)
def test_any_reduction_is_right_on_any_hosts(problem, topology):
    inter_node_elements(*problem, topology, problem.world_size)


@pytest.mark.parametrize("op", ["sum", "avg", "max"])
@pytest.mark.parametrize(
    ("sizes", "per_host", "ranks"),
    [
        ({"x": 8}, 4, None),
        ({"x": 12}, 4, None),
        ({"x": 7}, 3, None),
        ({"x": 2, "y": 3}, 4, None),
        ({"x": 8}, 2, [0, 2, 4, 6, 1, 3, 5, 7]),
    ],
)
def test_reductions_run_inside_hosts_first(sizes, per_host, ranks, op):
    size, axes = mw.Mesh(sizes).size, "*".join(sizes)
    src, others = on(sizes, f"| {op}({axes})", ranks), -(-size // per_host) - 1
    # One partial value of each element comes from each other host, and for replicas one result goes back.
    assert sum(inter_node_elements((24, 7), src, on(sizes, axes, ranks), mw.Topology(per_host), size)) == 168 * others
    assert (
        sum(inter_node_elements((24, 7), src, on(sizes, "_", ranks), mw.Topology(per_host), size)) == 2 * 168 * others
    )


@pytest.mark.parametrize("sizes", [{"x": 2, "y": 5}, {"y": 5, "x": 2}, {"x": 1, "y": 10}])
def test_replicas_have_the_same_bits_however_hosts_cut_their_groups(sizes):
    src, partial_values = on(sizes, "| sum(y)"), torch.randn(10, 40) * 10.0 ** torch.randint(6, (10, 40))

    def program():
        mw.set_topology(mw.Topology(4))
        return mw.from_local(partial_values[src.mesh.coordinate(mw.rank())["y"]], src, (40,)).full().tolist()

    first, *others = mw.simulate(program, 10)
    assert all(other == first for other in others)


def test_a_half_precision_average_does_not_overflow_inside_a_host():
    def program():
        x = mw.from_local(torch.full((8,), 60000.0).half(), on({"x": 8}, "| avg(x)"), (8,))
        return x.reshard(on({"x": 8}, "_"), topology=mw.Topology(4)).to_local().tolist()

    assert mw.simulate(program, 8) == [[60000.0] * 8] * 8


def test_the_time_is_that_of_the_links():
    topology = mw.Topology(4, intra_bandwidth=1000, inter_bandwidth=10, intra_latency=1, inter_latency=5)
    plan = mw.plan_reshard((800,), on({"x": 8}, "x"), on({"x": 8}, "_"), torch.int8, topology)
    # 100 bytes cross to each rank, and then it gets the 600 that its three neighbours have.
    assert plan.seconds == pytest.approx((5 + 100 / 10) + (1 + 600 / 1000))


def test_latency_makes_a_small_tensor_take_fewer_rounds():
    def rounds(size, src, topology):
        return len(mw.plan_reshard((size,), on({"x": 8}, src), on({"x": 8}, "_"), topology=topology).steps)

    hosts, one_host = (mw.Topology(n, intra_latency=5e-6, inter_latency=2e-5) for n in (4, 8))
    assert [rounds(size, "x", hosts) for size in (64, 2**24)] == [1, 2]
    assert [rounds(size, "| sum(x)", one_host) for size in (64, 2**24)] == [1, 2]


def test_a_topology_that_is_set_holds_for_operators_and_backward():
    def program(topology):
        mw.set_topology(topology)
        x = mw.distribute(numbered((4, 8)), on({"x": 4}, "x")).requires_grad_()
        _, messages = messages_to(lambda: (x @ x.T).sum(0).full().square().sum().backward())
        return sum(size for peer, size in messages if peer // 2 != mw.rank() // 2), x.grad.full()

    (flat, expected), (sparing, found) = (mw.simulate(program, 4, t)[0] for t in (None, mw.Topology(2)))
    assert sparing < flat
    assert torch.equal(found, expected)


@pytest.mark.parametrize(("ranks", "nodes", "per_host"), [(16, 2, 8), (8, 1, None), (7, 2, None), (8, "", None)])
def test_hosts_are_read_from_torchrun(monkeypatch, ranks, nodes, per_host):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    monkeypatch.setenv("GROUP_WORLD_SIZE", str(nodes))
    assert getattr(mw.Topology.detect(), "ranks_per_host", None) == per_host


@pytest.mark.parametrize(
    "given", [{"ranks_per_host": 0}, {"intra_bandwidth": 0}, {"inter_bandwidth": "50G"}, {"inter_latency": -1}]
)
def test_a_bad_topology_is_named(given):
    with pytest.raises(mw.LayoutError, match=next(iter(given))):
        mw.Topology(**{"ranks_per_host": 8} | given)


def test_a_large_mesh_that_hosts_cut_unevenly_is_planned_without_intra_node_shards():
    mesh, shape = {"x": 128, "y": 8}, (1024, 1024)
    plan = mw.plan_reshard(shape, on(mesh, "x | sum(y)"), on(mesh, "x"), topology=mw.Topology(6))
    assert not any(step.after.intra_node for step in plan.steps)
    assert sum(plan.bytes_received.values()) == 2 * 7 * 1024 * 1024 * 4
