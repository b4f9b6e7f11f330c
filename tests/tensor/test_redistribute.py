"""Relabels, `reshard_all` and the asynchronous forms."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import meshwright as mw
from meshwright.strategies import reshard_problems
from tests.layouts import Drawn, bytes_moved, numbered, on, rounding

FLAT, GRID, CUBE = {"x": 8}, {"a": 2, "b": 4}, {"p": 2, "q": 2, "r": 2}
ROWS, COLUMNS, WHOLE = (on({"x": 2}, text) for text in ("x", "_, x", "_"))


@pytest.mark.parametrize(
    ("src", "dst"),
    [
        (on(FLAT, "x"), on(GRID, "a*b")),
        (on(FLAT, "striped(x)"), on(GRID, "striped(b)*striped(a)")),
        (on(FLAT, "_"), on(CUBE, "_", range(7, -1, -1))),
        (on(GRID, "a, b"), on({"b": 4, "a": 2}, "a, b", [0, 4, 1, 5, 2, 6, 3, 7])),
        (on(FLAT, "| sum(x)"), on(GRID, "| sum(a*b)")),
        (on(FLAT, "| max(x)"), on(FLAT, "| max(x)", [3, 1, 2, 0, 7, 6, 5, 4])),
        (on(GRID, "_, a | avg(b)"), on(CUBE, "_, p | avg(q*r)")),
        (on(CUBE, "| sum(p), avg(q)"), on(CUBE, "| avg(p), sum(q)")),
        (on({"x": 8, "y": 1}, "x"), on({"x": 8, "y": 1}, "x, _ | sum(y)")),
    ],
)
def test_the_same_regions_and_partial_values_are_a_relabel_with_no_message_and_no_copy(src, dst):
    whole = numbered((16, 8))
    assert [step.kind for step in mw.plan_reshard(whole.shape, src, dst).steps] == ["relabel"]

    def program():
        x = Drawn(src).tensor(whole).requires_grad_()
        y, received = bytes_moved(lambda: x.reshard(dst))
        assert (received, y.to_local().data_ptr()) == (0, x.to_local().data_ptr())
        (y.full() * whole).sum().backward()
        assert torch.equal(y.full(), whole)
        assert torch.equal(x.grad.full(), whole)

    mw.simulate(program, 8)


@pytest.mark.parametrize("dst", [on(GRID, "| sum(a), avg(b)"), on(GRID, "| sum(a)"), on(GRID, "| max(a*b)")])
def test_another_reduction_is_no_relabel(dst):
    whole, src = numbered((4, 4)), Drawn(on(FLAT, "| sum(x)"))
    mw.simulate(lambda: Drawn(dst).check(src.tensor(whole).reshard(dst), whole), 8)


def test_a_reduction_stays_partial_across_a_reshape_of_the_mesh():
    plan = mw.plan_reshard((16,), on(FLAT, "| sum(x)"), on(GRID, "b | sum(a)"), torch.int8)
    assert [step.kind for step in plan.steps] == ["relabel", "reduce-scatter"]
    assert set(plan.bytes_received.values()) == {12}


@pytest.mark.parametrize("view", [lambda x: x.reshard(on({"y": 2}, "y")), lambda x: x.local_reshape((-1,), ROWS)])
def test_a_write_to_shared_memory_is_seen_or_refused(view):
    def program():
        x = mw.distribute(numbered((4, 2)), ROWS)
        view(x).add_(1)
        assert torch.equal(x.full(), numbered((4, 2)) + 1)
        weight = torch.ones(2, dtype=x.dtype, requires_grad=True)
        loss = (x * weight).sum()
        view(x).add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        with pytest.raises(RuntimeError, match=r"view.*modified inplace"):
            view(x * weight).mul_(2)

    mw.simulate(program, 2)


def test_a_relabel_without_gradients_is_detached_and_copy_makes_it_independent():
    def program():
        weight, same = torch.nn.Parameter(mw.distribute(numbered((4, 2)), ROWS)), on({"y": 2}, "y")
        with torch.no_grad():
            shared = weight.reshard(same)
            copies = mw.reshard_all({"a": weight, "b": weight}, {"a": same, "b": ROWS}, copy=True)
            weight.add_(1)
        assert not shared.requires_grad
        assert torch.equal(shared.full(), numbered((4, 2)) + 1)
        assert all(torch.equal(copy.full(), numbered((4, 2))) for copy in copies.values())
        (weight - 4).reshard(same, copy=True).relu_().sum().backward()
        assert weight.grad.flatten().tolist() == [0] * 4 + [1] * 4

    mw.simulate(program, 2)


@pytest.mark.parametrize("limit", [None, 64])
def test_an_inference_tensor_is_sent_as_it_was_at_the_call(limit):
    @torch.inference_mode()
    def program():
        x = mw.distribute(torch.ones(4), ROWS)
        handle = x.reshard(WHOLE, memory_limit=limit, async_op=True)
        x.to_local().add_(1)
        return handle.wait().to_local().tolist()

    assert mw.simulate(program, 2) == [[1] * 4] * 2


def test_keys_of_mixed_types_may_come_in_any_order():
    def program():
        keys = [1, "a", ("a", 1)][:: 1 - 2 * mw.rank()]
        tensors = {key: mw.distribute(torch.full((4,), len(str(key))), ROWS) for key in keys}
        return all(
            x.tolist() == [len(str(k))] * 4 for k, x in mw.reshard_all(tensors, dict.fromkeys(keys, WHOLE)).items()
        )

    assert all(mw.simulate(program, 2))


@pytest.mark.usefixtures("both_ways")
@settings(max_examples=settings().max_examples // 4)
@given(st.lists(reshard_problems(6, ["sum", "avg"]), max_size=4), st.booleans(), st.none() | st.just(mw.Topology(2)))
def test_a_dict_moves_as_its_tensors_do_one_by_one(problems, async_op, topology):
    wholes = [numbered(problem.shape) + i for i, problem in enumerate(problems)]

    def program():
        tensors = {i: Drawn(p.src).tensor(wholes[i]).requires_grad_(i != 1) for i, p in enumerate(problems)}
        # Every other rank lists its keys backwards.
        tensors = dict(list(tensors.items())[:: 1 - 2 * (mw.rank() % 2)])
        moved = mw.reshard_all(tensors, dict(enumerate(p.dst for p in problems)), topology=topology, async_op=async_op)
        moved = moved.wait() if async_op else moved
        plans = [mw.plan_reshard(*problem, torch.float64, topology) for problem in problems]
        assert mw.counters().bytes_received == sum(plan.bytes_received.get(mw.rank(), 0) for plan in plans)
        assert list(moved) == list(tensors)
        for i, problem in enumerate(problems):
            Drawn(problem.dst).check(moved[i].detach(), wholes[i], rounding(problem.src))
            assert moved[i].requires_grad == (i != 1)
        if losses := [(moved[i] * wholes[i]).sum() for i in range(len(problems)) if i != 1]:
            torch.autograd.backward(losses)
        for i in set(range(len(problems))) - {1}:
            reduced = problems[i].src.with_partials()
            Drawn(reduced).check(tensors[i].grad.reshard(reduced), wholes[i])

    mw.simulate(program, 6)


def test_many_tensors_share_one_message_each_way():
    def program():
        dtypes = [torch.bool, torch.bfloat16, torch.float64] * 30
        tensors = {f"w{i}": mw.distribute(numbered((5, 7), dtype), ROWS) for i, dtype in enumerate(dtypes)}
        floats = [x.requires_grad_() for x in tensors.values() if x.is_floating_point()]
        moved = mw.reshard_all(tensors, dict.fromkeys(tensors, COLUMNS))
        forward = mw.counters().messages_received
        outputs = [y for y in moved.values() if y.requires_grad]
        torch.autograd.backward(outputs, [y.detach() for y in outputs])
        assert all(torch.equal(x.grad.to_local(), x.to_local()) for x in floats)
        return forward, mw.counters().messages_received - forward

    assert mw.simulate(program, 2) == [(1, 1)] * 2


def in_any_order():
    mesh, whole = {"x": 4}, numbered((300, 200))
    layouts = [Drawn(on(mesh, text)) for text in ("| sum(x)", "x", "| max(x)", "_, zigzag(x)")]
    handles = [src.tensor(whole + i).reshard(on(mesh, "_"), async_op=True) for i, src in enumerate(layouts)]
    layouts[1].tensor(whole).reshard(on(mesh, "_, x"), async_op=True)  # Nobody waits for this one.
    for turn in range(4):
        assert layouts[1].tensor(whole).sum().item() == whole.sum().item()
        i = (turn + mw.rank()) % 4
        assert torch.equal(handles[i].wait().to_local(), whole + i)
        assert handles[i].wait() is handles[i].wait()
    return True


@pytest.mark.usefixtures("both_ways")
def test_ranks_may_wait_in_any_order_with_other_messages_between(four_processes):
    assert all(mw.simulate(in_any_order, 4) + four_processes(in_any_order))


def test_the_call_returns_before_the_peer_has_sent():
    order = []

    def program():
        order.append(f"{mw.rank()} starts")
        handle = mw.distribute(numbered((4, 4)), ROWS).reshard(COLUMNS, async_op=True)
        order.append(f"{mw.rank()} goes on")
        handle.wait()

    mw.simulate(program, 2)
    assert order == ["0 starts", "0 goes on", "1 starts", "1 goes on"]


def test_the_result_has_the_grad_mode_of_the_call():
    def program():
        x = mw.distribute(numbered((4, 4)), ROWS).requires_grad_()
        tracked = x.reshard(COLUMNS, async_op=True)
        with torch.inference_mode():
            untracked = x.reshard(COLUMNS, async_op=True)
            assert tracked.wait().requires_grad
        assert not untracked.wait().requires_grad
        assert torch.equal(untracked.wait().full(), tracked.wait().full())

    mw.simulate(program, 2)


@pytest.mark.parametrize("write", [lambda x, shard: x[0].zero_(), lambda x, shard: shard.add_(1)])
def test_a_write_before_the_wait_is_refused(write):
    def program():
        shard = numbered((2, 4))
        x = mw.from_local(shard, ROWS, (4, 4))
        handle = mw.reshard_all({"x": x}, {"x": WHOLE}, async_op=True)
        write(x, shard)
        with pytest.raises(mw.UnsupportedError, match=r"Call wait\(\) first"):
            handle.wait()

    mw.simulate(program, 2)


@pytest.mark.parametrize(
    ("tensors", "layouts", "message"),
    [
        ([torch.ones(2)], [ROWS], "two dicts"),
        ({"a": torch.ones(2)}, {"b": ROWS}, r"\['a', 'b'\] have only one"),
        ({"a": torch.ones(2)}, {"a": "x"}, "key 'a': layout must be a Layout"),
        ({"a": 3}, {"a": ROWS}, "key 'a': it needs a tensor, not int"),
        ({"a": torch.ones(2)}, {"a": COLUMNS}, "key 'a'.*splits dim 1"),
    ],
)
def test_bad_dicts_are_named(tensors, layouts, message):
    with pytest.raises(mw.LayoutError, match=message):
        mw.simulate(lambda: mw.reshard_all(tensors, layouts), 2)


def test_ranks_with_different_keys_are_named():
    def program():
        key = "ab"[mw.rank()]
        mw.reshard_all({key: mw.distribute(torch.ones(2, 2), ROWS)}, {key: COLUMNS})

    with pytest.raises(mw.CommunicationError, match=r"(?s)\['.'\].*\['.'\]"):
        mw.simulate(program, 2)
