import pytest
import torch

import meshwright as mw
from tests.layouts import bytes_moved, numbered, on

PAIR = {"x": 2}


def test_from_local_keeps_the_ranks_true_sizes_in_one_round():
    shards = numbered((2, 14)).split([2, 3, 4, 5], 1)

    def program():
        x = mw.from_local(shards[mw.rank()], on({"x": 4}, "_, x"))
        assert mw.counters().messages_received == 3
        assert x.layout.placements == (mw.Shard(1, sizes=[2, 3, 4, 5]),)
        assert torch.equal(x.full(), numbered((2, 14)))

    mw.simulate(program, 4)


def test_from_local_keeps_true_sizes_over_two_axes():
    shards = numbered((9,)).split([1, 0, 6, 2])
    results = mw.simulate(lambda: mw.from_local(shards[mw.rank()], on({"x": 2, "y": 2}, "x*y")).tolist(), 4)
    assert results == [list(range(9))] * 4


@pytest.mark.parametrize("shapes", [[(2, 3), (2, 4)], [(2, 3), (2,)]])
def test_shards_that_do_not_fit_are_refused_on_every_rank(shapes):
    def program():
        with pytest.raises(mw.LayoutError, match=r"rank 0 has \(2, 3\).*rank 1 has"):
            mw.from_local(torch.ones(shapes[mw.rank()]), on(PAIR, "x"))
        with pytest.raises(mw.LayoutError, match=r"holds \(3, 3\)"):
            mw.from_local(torch.ones(2, 3), on(PAIR, "x"), (6, 3))

    mw.simulate(program, 2)


@pytest.mark.parametrize("placeholder", [None, torch.zeros(5, 2, dtype=torch.float64)])
def test_distribute_from_one_rank(placeholder):
    def program():
        whole = numbered((5, 2)).requires_grad_() if mw.rank() == 2 else placeholder
        x = mw.distribute(whole, on(PAIR, "x"), src=2)
        x.square().sum().backward()
        return whole.grad if mw.rank() == 2 else x.to_local()

    *shards, grad = mw.simulate(program, 3)
    assert torch.equal(torch.cat(shards), numbered((5, 2)))
    assert torch.equal(grad, 2 * numbered((5, 2)))


@pytest.mark.parametrize(("op", "share"), [("sum", 1), ("avg", 0.5)])
@pytest.mark.parametrize("target", ["_", "x"])
@pytest.mark.parametrize("round_trip", [False, True])
def test_the_gradient_of_a_partial_tensor_is_counted_once(op, share, target, round_trip):
    def program():
        local = torch.ones(4, requires_grad=True)
        x = mw.from_local(local, on(PAIR, f"| {op}(x)"))
        if round_trip:
            x = mw.from_local(x.to_local(), x.layout)
        (x.reshard(on(PAIR, target)) * torch.arange(4.0)).sum().backward()
        return local.grad.tolist()

    assert mw.simulate(program, 2) == [[i * share for i in range(4)]] * 2


def test_grad_layout_sums_the_gradients_of_replicas_that_did_different_work():
    def program():
        x = mw.distribute(torch.ones(4), on(PAIR, "x")).requires_grad_()
        (x.full(grad_layout=on(PAIR, "| sum(x)")) * (mw.rank() + 1)).sum().backward()
        with pytest.raises(mw.LayoutError, match="must split the dims as"):
            x.to_local(grad_layout=on(PAIR, "_"))
        return x.grad.tolist()

    assert mw.simulate(program, 2) == [[3.0] * 4] * 2


def test_second_derivatives_pass_through_conversions():
    def program():
        whole = numbered((3, 2)).requires_grad_()
        y = mw.distribute(whole, on(PAIR, "x")).reshard(on(PAIR, "_, x")).pow(3).full()
        [grad] = torch.autograd.grad(y.sum(), whole, create_graph=True)
        grad.sum().backward()
        assert torch.equal(whole.grad, 6 * whole.detach())

    mw.simulate(program, 2)


@pytest.mark.parametrize("notation", ["_", "x"])
def test_distribute_and_full_copy_whatever_the_layout(notation):
    def program():
        whole = torch.zeros(4)
        x = mw.distribute(whole, on(PAIR, notation))
        whole.add_(1)
        x.full().add_(1)
        return x.tolist()

    assert mw.simulate(program, 2) == [[0] * 4] * 2


def test_a_relabel_neither_sends_nor_copies():
    def program():
        x = mw.distribute(numbered((8,)), on({"x": 4}, "x"))
        y, received = bytes_moved(lambda: x.reshard(on({"a": 2, "b": 2}, "a*b")))
        return received, y.to_local().data_ptr() == x.to_local().data_ptr()

    assert mw.simulate(program, 4) == [(0, True)] * 4


@pytest.mark.parametrize(
    ("make", "convert"),
    [
        (lambda x: x, lambda x: x),
        (lambda x: x, lambda x: mw.distribute(x, on(PAIR, "_"))),
        (lambda x: x, lambda x: mw.from_local(x, on(PAIR, "_"))),
        (lambda x: mw.distribute(x, on(PAIR, "_")), lambda x: x.to_local()),
        (lambda x: mw.distribute(x, on(PAIR, "_")), lambda x: x.full()),
        (lambda x: mw.distribute(x, on({"y": 2}, "_")), lambda x: x.reshard(on(PAIR, "_"))),
    ],
)
def test_leaves_that_get_the_same_gradient_do_not_share_its_memory(make, convert):
    def program():
        a, b = (make(torch.ones(2)).requires_grad_() for _ in range(2))
        for _ in range(2):
            first, second = convert(a), convert(b)
            start = mw.distribute(torch.ones(2), on(PAIR, "_")) if first is a else 0
            ((start + first + second) * 3).sum().backward()
        return a.grad.tolist(), b.grad.tolist()

    assert mw.simulate(program, 2) == [([6, 6], [6, 6])] * 2
