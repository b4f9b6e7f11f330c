"""Reshards through the public interface, against slicing the whole tensor."""

import itertools
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import meshwright as mw
from meshwright.strategies import reshard_problems
from tests.layouts import Drawn, bytes_moved, messages_to, numbered, on, rounding

fewer = settings(max_examples=settings().max_examples // 3)


def keeps_the_values_and_moves_the_planned_bytes(problem):
    src, dst, whole = Drawn(problem.src), Drawn(problem.dst), numbered(problem.shape)
    plan = mw.plan_reshard(*problem, whole.dtype)

    def program():
        x = src.tensor(whole)
        y = x.reshard(dst.layout)
        counts = mw.counters()
        dst.check(y, whole, rounding(src.layout))
        return counts

    counts = mw.simulate(program, problem.world_size)
    assert [c.bytes_received for c in counts] == [plan.bytes_received.get(rank, 0) for rank in range(len(counts))]
    assert sum(c.messages_received for c in counts) == sum(step.cost.messages for step in plan.steps)
    assert max(plan.bytes_received.values()) >= plan.lower_bound


@pytest.mark.usefixtures("both_ways")
@given(reshard_problems(max_ranks=12))
def test_a_reshard_keeps_the_values_and_moves_the_planned_bytes(problem):
    keeps_the_values_and_moves_the_planned_bytes(problem)


@pytest.mark.usefixtures("both_ways")
@fewer
@given(reshard_problems(max_ranks=64))
def test_the_same_on_up_to_64_ranks(problem):
    keeps_the_values_and_moves_the_planned_bytes(problem)


@pytest.mark.usefixtures("both_ways")
@given(reshard_problems(max_ranks=8))
def test_backward_is_the_adjoint(problem):
    src, whole = Drawn(problem.src), numbered(problem.shape)
    weights = whole * 3 + 1

    def program():
        rank = mw.rank()
        local = src.partial_value(whole, rank).clone().requires_grad_()
        y = mw.from_local(local, src.layout, problem.shape).reshard(problem.dst)
        (y * weights).sum().backward()
        share = 1 / src.layout.mesh.count(axis for axis, op in src.partials.items() if op == "avg")
        # The oracle's first partial value is the largest, or the smallest.
        if rank in src.ranks and any(src.coordinate(rank)[a] for a, op in src.partials.items() if op in ("max", "min")):
            share = 0
        torch.testing.assert_close(local.grad, src.shard(weights, rank) * share, rtol=1e-15, atol=0)

    mw.simulate(program, problem.world_size)


@pytest.mark.parametrize("op", ["max", "min"])
def test_partial_values_that_tie_share_the_gradient_as_in_torch(op):
    partial_values = torch.tensor([[1.0, 5, 2], [1, 3, 2], [1, 5, 7]], requires_grad=True)
    (getattr(partial_values, f"a{op}")(0) * torch.tensor([3.0, 4, 5])).sum().backward()

    def program():
        partial = partial_values[mw.rank()].detach().requires_grad_()
        (mw.from_local(partial, on({"x": 3}, f"| {op}(x)"), (3,)).full() * torch.tensor([3.0, 4, 5])).sum().backward()
        return partial.grad

    assert torch.equal(torch.stack(mw.simulate(program, 3)), partial_values.grad)


@given(reshard_problems(reductions=()))
def test_each_rank_receives_exactly_what_it_lacks(problem):
    src, dst, plan = Drawn(problem.src), Drawn(problem.dst), mw.plan_reshard(*problem, torch.int16)
    lacking = {rank: 2 * len(dst.elements(plan.shape, rank) - src.elements(plan.shape, rank)) for rank in dst.ranks}
    assert plan.bytes_received == dict.fromkeys(src.ranks, 0) | lacking
    assert plan.lower_bound == max(lacking.values())


@pytest.mark.parametrize("axes", ["x", "y", "z", "x*z", "z*y*x"])
@given(st.permutations(range(3)))
def test_an_all_to_all_is_one_step_inside_its_group(axes, dims):
    mesh, whole = mw.Mesh({"x": 2, "y": 3, "z": 2}), numbered((12, 12, 12))
    others = "*".join(axis for axis in mesh.axes if axis not in axes) or "_"
    src, dst = (mw.Layout(mesh, ", ".join({d: axes, dims[2]: others}.get(i, "_") for i in range(3))) for d in dims[:2])
    assert [step.kind for step in mw.plan_reshard(whole.shape, src, dst).steps] == ["all-to-all"]

    def program():
        y, messages = messages_to(lambda: mw.distribute(whole, src).reshard(dst))
        Drawn(dst).check(y, whole)
        group = [r for r in mesh.ranks if all(mesh.coordinate(r)[a] == i for a, i in mine().items() if a not in axes)]
        assert sorted([mw.rank(), *(peer for peer, _ in messages)]) == group

    def mine():
        return mesh.coordinate(mw.rank())

    mw.simulate(program, 12)


DTYPES = sorted(
    {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
    # Quantized dtypes are not those of plain tensors, and the sub-byte integers are placeholders without kernels.
    - {dtype for name, dtype in vars(torch).items() if re.fullmatch(r"qu?int.*|bits.*|u?int[1-7]", name)},
    key=str,
)


@pytest.mark.usefixtures("both_ways")
@pytest.mark.filterwarnings("ignore:.*support is experimental")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_dtype_and_strides_move_bit_for_bit(dtype):
    bits = torch.randint(2 if dtype == torch.bool else 256, (9, 7 * dtype.itemsize), dtype=torch.uint8)

    def program():
        x = mw.distribute(bits.view(dtype).t(), on({"x": 2, "y": 2}, "striped(x), zigzag(y)"))
        return x.reshard(on({"x": 2, "y": 2}, "_, y*x")).t().full()

    assert all(torch.equal(result.view(torch.uint8), bits) for result in mw.simulate(program, 4))


@pytest.mark.usefixtures("both_ways")
@pytest.mark.filterwarnings("ignore:.*support is experimental")
@pytest.mark.parametrize("op", ["sum", "avg", "max", "min"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_dtype_is_reduced_or_refused(dtype, op):
    partials, split = on({"x": 3}, f"| {op}(x)"), on({"x": 3}, "zigzag(x)")
    inexact = dtype.is_floating_point or dtype.is_complex
    no_zero = "e8m0" in str(dtype) or "float4" in str(dtype)
    if no_zero or (op == "avg" and not inexact) or (op in ("max", "min") and dtype.is_complex):
        with pytest.raises(mw.LayoutError, match="cannot hold"):
            mw.plan_reshard((6,), partials, split, dtype)
        return
    partial_values = torch.tensor([[0.0, 1, 4, 0, 2, 1], [0, 2, 1, 3, 0, 1], [0, 0, 1, 0, 1, 1]])
    partial_values = partial_values.bool().float() if dtype == torch.bool else partial_values
    expected = {
        "sum": partial_values.sum(0),
        "avg": partial_values.mean(0),
        "max": partial_values.amax(0),
        "min": partial_values.amin(0),
    }[op].to(dtype)

    def program():
        x = mw.from_local(partial_values[mw.rank()].to(dtype), partials, (6,))
        return x.reshard(split).reshard(partials).full()

    assert all(torch.equal(x.view(torch.uint8), expected.view(torch.uint8)) for x in mw.simulate(program, 3))


@pytest.mark.usefixtures("both_ways")
def test_the_largest_uint64_is_the_maximum():
    partial_values = torch.tensor([1, 2**64 - 1, 2**63], dtype=torch.uint64)
    results = mw.simulate(
        lambda: mw.from_local(partial_values[mw.rank()], on({"x": 3}, "| max(x)"), ()).full().item(), 3
    )
    assert results == [2**64 - 1] * 3


@pytest.mark.usefixtures("both_ways")
@pytest.mark.parametrize("dst", ["_", "_, x", "zigzag(x)", "| sum(x)"])
@pytest.mark.parametrize("src", ["x", "| sum(x)"])
def test_shards_may_have_any_strides(src, dst):
    whole, src, dst = numbered((6, 4)), Drawn(on({"x": 2}, src)), Drawn(on({"x": 2}, dst))

    def program():
        partial = src.partial_value(whole, mw.rank())
        for shard in (partial.t().contiguous().t(), partial.repeat_interleave(2, 1)[:, 1::2]):
            dst.check(mw.from_local(shard, src.layout, (6, 4)).reshard(dst.layout), whole)
        dst.check(mw.distribute(whole[:1], on({"x": 2}, "_, x")).expand(6, 4).reshard(dst.layout), whole[[0] * 6])

    mw.simulate(program, 2)


@pytest.mark.parametrize("op", ["sum", "max", "min"])
def test_shards_become_partial_values_where_they_are(op):
    whole = numbered((6, 4)) - 9

    def program():
        x = mw.distribute(whole, on({"x": 2, "y": 2}, "zigzag(x), y"))
        y, received = bytes_moved(lambda: x.reshard(on({"x": 2, "y": 2}, f"| {op}(x)")))
        assert received == x.to_local().nbytes  # Only what y kept apart.
        assert torch.equal(y.full(), whole)

    mw.simulate(program, 4)


@pytest.mark.usefixtures("both_ways")
def test_low_precision_partial_values_are_added_in_float32():
    def program():
        partial = torch.tensor([256.0 if mw.rank() == 0 else 1.0], dtype=torch.bfloat16)
        return mw.from_local(partial, on({"x": 5}, "| sum(x)"), (1,)).full().item()

    assert mw.simulate(program, 5) == [260] * 5


@pytest.mark.usefixtures("both_ways")
def test_all_replicas_of_a_sum_have_the_same_bits():
    partial_values = torch.randn(6, 1) * 10.0 ** torch.arange(6).view(6, 1)
    results = mw.simulate(
        lambda: mw.from_local(partial_values[mw.rank()], on({"x": 6}, "| sum(x)"), (1,)).full().item(), 6
    )
    assert len(set(results)) == 1


def against_dtensor():
    from torch.distributed import tensor as dtensor

    pairs = [(mw.Replicate(), dtensor.Replicate()), *((mw.Shard(d), dtensor.Shard(d)) for d in (0, 1))]
    partials = [(mw.Partial(op), dtensor.Partial(op)) for op in ("sum", "avg", "max", "min")]
    mesh, device_mesh = mw.Mesh({"x": 2, "y": 2}), dtensor.init_device_mesh("cpu", (2, 2))
    # The larger one is past the size at which shards stop sharing a message.
    for whole in (numbered((1, 5)), numbered((301, 403))):
        leaf = whole.clone().requires_grad_()
        x = mw.distribute(leaf, mw.Layout(mesh, "zigzag(y) | sum(x)"))
        for ours, theirs in (zip(a, b, strict=True) for a in pairs for b in pairs):
            x = x.reshard(mw.Layout(mesh, ours))
            assert torch.equal(x.to_local(), dtensor.distribute_tensor(whole, device_mesh, theirs).to_local())
        (x.reshard(on({"z": 2}, "_, striped(z)", [3, 1])) * whole).sum().backward()
        assert torch.equal(leaf.grad, whole)
    for first, second, *target in itertools.product(partials, pairs, [*pairs, None], pairs):
        src, their_src = zip(first, second, strict=True)
        dst, their_dst = zip(target[0] or first, target[1], strict=True)
        x = Drawn(mw.Layout(mesh, src)).tensor(numbered((5, 7)))
        peer = dtensor.DTensor.from_local(x.to_local().clone(), device_mesh, their_src, shape=x.shape, stride=(7, 1))
        assert torch.equal(x.reshard(mw.Layout(mesh, dst)).to_local(), peer.redistribute(None, their_dst).to_local())
    return mw.counters().bytes_received


@pytest.mark.usefixtures("both_ways")
def test_shards_on_real_processes_equal_dtensors(four_processes):
    assert all(four_processes(against_dtensor))
