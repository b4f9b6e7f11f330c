"""Regular steps as native collectives, and the groups that they run on."""

import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import meshwright as mw
from meshwright import strategies
from meshwright.comm.collectives import all_gather
from meshwright.comm.communicator import CPU, Group
from meshwright.comm.p2p import post
from tests.comm.calls import calls_made
from tests.layouts import Drawn, numbered, on, rounding

GRID = {"x": 2, "y": 3}


def moved(src, dst, whole):
    with calls_made() as calls:
        result = Drawn(src).tensor(whole).reshard(dst)
    Drawn(dst).check(result, whole, rounding(src))
    return [(call.kind, call.ranks) for call in calls]


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize(
    ("src", "dst", "kind", "ranks"),
    [
        ("y, x", "_, x", "all-gather", (3, 4, 5)),
        ("_, zigzag(x)", "_, _", "all-gather", (1, 4)),
        ("y*x, _", "_, _", "all-gather", (0, 3, 1, 4, 2, 5)),
        ("x, y", "_, _", "all-gather", (0, 1, 2, 3, 4, 5)),
        ("x | sum(y)", "x, y", "reduce-scatter", (3, 4, 5)),
        ("| avg(x*y)", "zigzag(x)*y", "reduce-scatter", (0, 1, 2, 3, 4, 5)),
        ("x | sum(y)", "x", "all-reduce", (3, 4, 5)),
        ("y, _", "_, y", "all-to-all", (3, 4, 5)),
        ("x*y, _", "_, x*y", "all-to-all", (0, 1, 2, 3, 4, 5)),
    ],
)
def test_a_regular_step_is_that_collective_on_its_own_group(src, dst, kind, ranks):
    src, dst = on(GRID, src), on(GRID, dst)
    assert [step.kind for step in mw.plan_reshard((24, 24), src, dst).steps] == [kind]
    assert mw.simulate(moved, 6, src, dst, numbered((24, 24)))[4] == [(kind, ranks)]


@pytest.mark.usefixtures("native")
def test_uneven_and_cross_mesh_steps_are_messages_among_the_fewest_ranks():
    assert mw.simulate(moved, 6, on(GRID, "y, x"), on(GRID, "_, x"), numbered((7, 4)))[4] == [("messages", (3, 4, 5))]
    here, there = on({"x": 2}, "x", [4, 1]), on({"x": 2}, "x", [0, 1])
    assert mw.simulate(moved, 6, here, there, numbered((4,)))[4] == [("messages", (0, 1, 4))]


@pytest.mark.usefixtures("native")
def test_groups_that_differ_in_size_each_run_their_own_collective_or_none():
    found = mw.simulate(moved, 6, on(GRID, "y, x"), on(GRID, "y"), numbered((2, 4)))
    assert found == [[("all-gather", (0, 3))], [("all-gather", (1, 4))], []] * 2


def test_gloo_sends_directly_unless_told_otherwise(monkeypatch):
    def kinds():
        return [kind for kind, _ in mw.simulate(moved, 2, on({"x": 2}, "x"), on({"x": 2}, "_"), numbered((4,)))[0]]

    monkeypatch.delenv("MESHWRIGHT_COLLECTIVES", raising=False)
    assert kinds() == ["messages"]
    for given_way, expected in {"auto": "messages", "direct": "messages", "native": "all-gather"}.items():
        monkeypatch.setenv("MESHWRIGHT_COLLECTIVES", given_way)
        assert kinds() == [expected]
    monkeypatch.setenv("MESHWRIGHT_COLLECTIVES", "nccl")
    with pytest.raises(mw.CommunicationError, match="must be auto, native or direct, not 'nccl'"):
        kinds()


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("size", [(), (7,), (4096, 512)])
def test_on_512_ranks_an_all_reduce_is_one_step_whatever_the_hosts(size):
    summed, whole, nbytes = on({"x": 512}, "| sum(x)"), on({"x": 512}, "_"), 4 * math.prod(size)
    plan = mw.plan_reshard(size, summed, whole, topology=mw.Topology(8))
    assert [step.kind for step in plan.steps] == ["all-reduce"]
    # A ring passes each element over 511 links to reduce it, and again to share it. 63 of those are between hosts.
    assert (sum(plan.bytes_received.values()), plan.bytes_between_hosts) == (2 * 511 * nbytes, 2 * 63 * nbytes)


@pytest.mark.usefixtures("native")
def test_a_gather_across_hosts_needs_no_intermediate_layout():
    plan = mw.plan_reshard((1024,), on({"x": 16}, "x"), on({"x": 16}, "_"), topology=mw.Topology(8))
    assert ([step.kind for step in plan.steps], plan.bytes_between_hosts) == (["all-gather"], 4096)
    assert "as a native all-gather" in str(plan)


@st.composite
def even_problems(draw, ranks=None):
    """Sizes that every layout divides, which random ones seldom are."""
    sizes = draw(
        st.sampled_from([{"x": 4}, {"x": 2, "y": 2}] + [{"x": 3}, GRID, {"x": 2, "y": 1, "z": 2}] * (not ranks))
    )
    mesh = mw.Mesh(sizes, draw(st.permutations(range(math.prod(sizes.values())))))
    shape, splits = (2 * mesh.size,) * draw(st.integers(1, 3)), ("chunk", "zigzag", "striped")
    src = draw(strategies.layouts(mesh, shape, ("sum", "avg", "max", "min"), splits))
    return shape, src, draw(strategies.layouts(mesh, shape, (), splits))


@pytest.mark.usefixtures("native")
@given(even_problems(), st.none() | st.integers(1, 3).map(mw.Topology), st.booleans())
def test_even_reshards_are_right_and_move_the_planned_bytes(problem, topology, transposed):
    (shape, src, dst), whole = problem, numbered(problem[0])
    plan = mw.plan_reshard(*problem, whole.dtype, topology)

    def program():
        partial = Drawn(src).partial_value(whole, mw.rank())
        partial = partial.transpose(0, -1).contiguous().transpose(0, -1) if transposed else partial.clone()
        result, counted = mw.from_local(partial, src, shape).reshard(dst, topology=topology), mw.counters()
        assert torch.equal(partial, Drawn(src).partial_value(whole, mw.rank()))
        Drawn(dst).check(result, whole, rounding(src))
        return counted.bytes_received

    assert dict(enumerate(mw.simulate(program, src.mesh.size))) == plan.bytes_received


def one_by_one_and_together(problems):
    for shape, src, dst in problems:
        moved(src, dst, numbered(shape))
    tensors = {i: Drawn(src).tensor(numbered(shape)) for i, (shape, src, _) in enumerate(problems)}
    for i, result in mw.reshard_all(tensors, {i: dst for i, (*_, dst) in enumerate(problems)}).items():
        Drawn(problems[i][2]).check(result, numbered(problems[i][0]), rounding(problems[i][1]))


@pytest.mark.usefixtures("both_ways")
@settings(max_examples=settings().max_examples // 8, phases=[Phase.generate])
@given(st.lists(even_problems(ranks=4) | strategies.reshard_problems(max_ranks=4), min_size=6, max_size=6))
def test_random_reshards_on_real_processes(four_processes, problems):
    four_processes(one_by_one_and_together, problems)


def reductions_that_back_ends_get_wrong():
    def reduced(partial, op, dst):
        x = mw.from_local(partial.expand(4).clone(), on({"x": 4}, f"| {op}(x)"), (4,))
        return x.reshard(on({"x": 4}, dst)).full()[0].item()

    rank, found = mw.rank(), []
    for dst in ("x", "_"):
        found.append(reduced(torch.tensor(1.0 if rank else 256.0).bfloat16(), "sum", dst))
        found.append(reduced(torch.tensor(60000.0).half(), "avg", dst))
        found.append(reduced(torch.tensor(rank < 3), "sum", dst))
        found.append(reduced(torch.tensor(1000, dtype=torch.int16), "sum", dst))
        found += [math.isnan(reduced(torch.tensor(math.nan if rank == odd else 1.0), "max", dst)) for odd in (0, 3)]
    return found


@pytest.mark.usefixtures("native")
def test_reductions_stay_exact_where_the_back_ends_own_are_not(four_processes):
    assert four_processes(reductions_that_back_ends_get_wrong) == [[260, 60000, True, 4000, True, True] * 2] * 4


@pytest.mark.usefixtures("native")
def test_many_small_tensors_share_a_collective():
    def program():
        wholes = {i: numbered((4, i + 1)) for i in range(30)}
        tensors = {i: mw.distribute(whole, on({"x": 2}, "x")) for i, whole in wholes.items()}
        with calls_made() as calls:
            found = mw.reshard_all(tensors, dict.fromkeys(wholes, on({"x": 2}, "_")))
        assert all(torch.equal(found[i].to_local(), whole) for i, whole in wholes.items())
        return [call.kind for call in calls]

    assert mw.simulate(program, 2) == [["all-gather"]] * 2


def groups_among_some():
    """Rank 3 takes no part, and the others make different numbers of groups, which `new_group` could not serve."""
    for ranks in ([1, 0], [0, 2, 1], [2, 0]):
        if mw.rank() in ranks:
            assert moved(*(on({"x": len(ranks)}, x, ranks) for x in "x_"), numbered((6,)))[-1][1] == tuple(ranks)
    dist.all_reduce(total := torch.ones(()), group=dist.new_group(range(4)))
    return total.item()


@pytest.mark.usefixtures("native")
def test_only_a_groups_members_make_it(four_processes):
    assert four_processes(groups_among_some) == [4] * 4


@pytest.mark.usefixtures("both_ways")
def test_simulate_reports_a_cycle_between_groups():
    def program():
        pairs = [(mw.rank(), (mw.rank() + 1) % 3), ((mw.rank() - 1) % 3, mw.rank())]
        for pair in pairs:
            mw.ones(4, on({"x": 2}, "x", pair)).full()

    waits = "".join(rf"\n  rank {rank} waits for ranks \[{(rank + 1) % 3}\] in: reshard.*" for rank in range(3))
    with pytest.raises(mw.CommunicationError, match=f"^Deadlock.*{waits}"):
        mw.simulate(program, 3)


@pytest.mark.parametrize("channel", ["gathers", "activations"])
def test_a_call_waits_only_behind_those_on_its_own_channel(channel):
    """Rank 2 receives late, and only after rank 1 has heard from rank 0."""

    def program():
        rank, x, ranks = mw.rank(), torch.ones(1), (0, 1, 2)
        late, now = Group(ranks, CPU, channel), Group(ranks, CPU, "activations")
        if rank == 0:
            waits = post([(2, x)], [], ("prefetch",), late), post([(1, x)], [], ("reduction",), now)
            return [wait() for wait in waits]
        if rank == 1:
            post([], [(0, x)], ("reduction",), now)()
        all_gather(x, (1, 2), ("go on",))()
        return post([], [(0, x)], ("prefetch",), late)() if rank == 2 else None

    if channel == "gathers":
        mw.simulate(program, 3)
    else:
        with pytest.raises(mw.CommunicationError, match=r"(?s)Deadlock.*rank 0 waits for ranks \[2\] in: prefetch"):
            mw.simulate(program, 3)


@pytest.mark.usefixtures("native")
def test_a_small_maximum_is_one_collective_whatever_its_size():
    plan = mw.plan_reshard((291,), on({"x": 512}, "| max(x)"), on({"x": 512}, "_"))
    assert "1. all-reduce" in str(plan) and "as a native all-gather" in str(plan) and len(plan.steps) == 1
