"""Reshards through the public interface, against slicing the whole tensor."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import meshwright as mw
from tests.layouts import bytes_moved, layouts, meshes, numbered, on, shapes

WORLD = 8


@st.composite
def problems(draw, reductions=()):
    shape, mesh = draw(shapes), draw(meshes(WORLD))
    other = draw(st.just(mesh) | st.just(mesh) | meshes(WORLD))
    return shape, draw(layouts(mesh, shape, reductions)), draw(layouts(other, shape, reductions))


@given(problems(["sum avg", "sum", "max", "min"]))
def test_a_reshard_keeps_the_values_and_moves_the_planned_bytes(problem):
    shape, src, dst = problem
    whole = numbered(shape)
    planned = mw.plan_reshard(shape, src.layout, dst.layout, whole.dtype).bytes_received

    def program():
        rank = mw.rank()
        y, received = bytes_moved(lambda: src.tensor(whole).reshard(dst.layout))
        assert received == planned.get(rank, 0)
        assert y.layout == dst.layout
        settled = y.reshard(dst.layout.with_pending()).to_local()
        assert torch.equal(settled, dst.piece(whole, rank)) if rank in dst.ranks else settled.numel() == 0

    mw.simulate(program, WORLD)


@given(problems(["sum avg"]))
def test_backward_is_the_adjoint(problem):
    shape, src, dst = problem
    whole, weights = numbered(shape), numbered(shape) * 3 + 1

    def program():
        rank = mw.rank()
        local = src.term(whole, rank).clone().requires_grad_()
        y = mw.from_local(local, src.layout, shape).reshard(dst.layout)
        (y * weights).sum().backward()
        averaged = src.layout.mesh.count(axis for axis, op in src.pending.items() if op == "avg")
        assert torch.equal(local.grad, src.piece(weights, rank) / averaged)

    mw.simulate(program, WORLD)


@given(problems())
def test_each_rank_receives_exactly_what_it_lacks(problem):
    shape, src, dst = problem
    whole, plan = numbered(shape), mw.plan_reshard(shape, src.layout, dst.layout, torch.int16)
    for rank in dst.ranks:
        lacking = set(dst.piece(whole, rank).flatten().tolist()) - set(src.piece(whole, rank).flatten().tolist())
        assert plan.bytes_received[rank] == 2 * len(lacking)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int16, torch.uint32, torch.bfloat16, torch.float8_e4m3fn, torch.complex128]
)
def test_any_dtype_and_strides_move_bit_for_bit(dtype):
    whole = (numbered((9, 7)) % 5).to(dtype).t()

    def program():
        x = mw.distribute(whole, on({"x": 2, "y": 2}, "zigzag(x), zigzag(y)"))
        return x.reshard(on({"x": 2, "y": 2}, "_, y*x")).t().full()

    for result in mw.simulate(program, 4):
        assert torch.equal(result.view(torch.uint8), whole.t().contiguous().view(torch.uint8))


def test_low_precision_terms_are_added_in_float32():
    def program():
        term = torch.tensor([256.0 if mw.rank() == 0 else 1.0], dtype=torch.bfloat16)
        return mw.from_local(term, on({"x": 5}, "| sum(x)"), (1,)).full().item()

    assert mw.simulate(program, 5) == [260] * 5


def test_all_replicas_of_a_sum_have_the_same_bits():
    terms = torch.randn(6, 1) * 10.0 ** torch.arange(6).view(6, 1)
    results = mw.simulate(lambda: mw.from_local(terms[mw.rank()], on({"x": 6}, "| sum(x)"), (1,)).full().item(), 6)
    assert len(set(results)) == 1


def against_dtensor():
    from torch.distributed import tensor as dtensor

    pairs = [(mw.Replicate(), dtensor.Replicate()), *((mw.Shard(d), dtensor.Shard(d)) for d in (0, 1))]
    mesh, device_mesh = mw.Mesh({"x": 2, "y": 2}), dtensor.init_device_mesh("cpu", (2, 2))
    # The larger one is past the size at which pieces stop sharing a message.
    for whole in (numbered((1, 5)), numbered((301, 403))):
        leaf = whole.clone().requires_grad_()
        x = mw.distribute(leaf, mw.Layout(mesh, "zigzag(y) | sum(x)"))
        for ours, theirs in (zip(a, b, strict=True) for a in pairs for b in pairs):
            x = x.reshard(mw.Layout(mesh, ours))
            assert torch.equal(x.to_local(), dtensor.distribute_tensor(whole, device_mesh, theirs).to_local())
        (x.reshard(on({"z": 2}, "_, z", [3, 1])) * whole).sum().backward()
        assert torch.equal(leaf.grad, whole)
    return mw.counters().bytes_received


def test_pieces_on_real_processes_equal_dtensors():
    assert all(mw.launch(against_dtensor, 4))
