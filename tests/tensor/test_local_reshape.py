"""`local_reshape`, against the same regrouping written with plain tensors."""

import pytest
import torch

import meshwright as mw
from tests.layouts import Drawn, bytes_moved, numbered, on

LINE, GRID = {"x": 4}, {"a": 2, "b": 2}


def by_hand(whole, src, shape, dst):
    """The result, put together from the shards of each first replica."""
    result = torch.zeros(shape, dtype=whole.dtype).flatten()
    for rank in dst.ranks:
        coordinate = dst.coordinate(rank)
        if not any(coordinate[axis] for axis in dst.layout.replicated_axes):
            places = dst.shard(numbered(shape, torch.long), rank).flatten()
            share = 1 / dst.layout.mesh.count(dst.partials) if src.partials or "avg" in dst.partials.values() else 1
            result = result.index_add(0, places, src.shard(whole, rank).flatten() * share)
    return result.view(shape)


CASES = [
    ((8, 6), on(LINE, "x"), (2, 4, 6), on(LINE, "_, x")),
    ((8, 6), on(LINE, "x"), (6, 8), on(GRID, "a, zigzag(b)")),
    ((6, 4), on(LINE, "x"), (24,), on(LINE, "x[8, 8, 8, 0]")),
    ((4, 3), on(LINE, "x[2, 2, 0, 0]"), (6, 2), on({"y": 2}, "_, y", [1, 0])),
    ((4, 6), on(GRID, "a"), (3, 8), on(GRID, "_, a")),
    ((4, 6), on(GRID, "a | sum(b)"), (3, 8), on(GRID, "_, a | sum(b)")),
    ((4, 6), on(LINE, "| avg(x)"), (24,), on(GRID, "| avg(a*b)")),
    ((3, 2), on(LINE, "_"), (24,), on(LINE, "x")),
    ((3, 2), on(LINE, "_"), (2, 6), on(GRID, "b")),
    ((8, 3), on(LINE, "x"), (6,), on(LINE, "| sum(x)")),
    ((3, 2), on(LINE, "_"), (6,), on(GRID, "| avg(a)")),
    ((), on(LINE, "_"), (4, 1), on(LINE, "x")),
]


def regroup(old, src, new, dst, transposed=False):
    src, dst, leaf = Drawn(src), Drawn(dst), numbered(old).requires_grad_()
    expected, weights = by_hand(leaf, src, new, dst), numbered(new) + 1
    (expected * weights).sum().backward()
    shard = src.partial_value(leaf.detach(), mw.rank())
    shard = shard.mT.contiguous().mT if transposed and old else shard.clone()
    x = mw.from_local(shard, src.layout, old).requires_grad_()
    y, received = bytes_moved(lambda: x.local_reshape((-1, *new[1:]), dst.layout))
    assert (received, y.shape) == (0, new)
    assert torch.equal(y.to_local().flatten(), shard.flatten())
    dst.check(y.detach(), expected.detach())
    (y * weights).sum().backward()
    assert torch.equal(x.grad.full(), leaf.grad)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("old", "src", "new", "dst"), CASES)
def test_each_rank_keeps_its_elements_and_the_gradient_follows(old, src, new, dst, transposed):
    mw.simulate(regroup, 4, old, src, new, dst, transposed)


def route_tokens():
    """Each of 4 ranks has 3 tokens for each of 4 experts. An expert's rank gets its 12, and sends them back."""
    for case in CASES:
        regroup(*case)
    tokens = numbered((4, 4, 3, 5))  # rank, expert, token, feature
    x = mw.distribute(tokens.view(48, 5), on(LINE, "x"))
    by_expert = x.local_reshape((4, -1, 5), on(LINE, "_, x")).reshard(on(LINE, "x"))
    assert torch.equal(by_expert.to_local(), tokens[:, mw.rank()].reshape(1, 12, 5))
    return torch.equal(by_expert.reshard(on(LINE, "_, x")).local_reshape((-1, 5), x.layout).full(), x.full())


def test_tokens_reach_their_experts_on_real_processes(four_processes):
    assert all(four_processes(route_tokens))


def test_it_is_no_write_to_what_backward_needs():
    def program():
        x = mw.distribute(numbered((4, 4)) / 9, on({"x": 2}, "x")).requires_grad_()
        saved = x.exp()
        first, second = (saved.local_reshape((2, -1, 4), on({"x": 2}, "_, x")) for _ in range(2))
        (saved.square().sum() + first.sum() + second.local_reshape((-1,), x.layout).sum() + second.sum()).backward()
        torch.testing.assert_close(x.grad.full(), 2 * saved.full() ** 2 + 3 * saved.full())
        with torch.no_grad():
            flat = x.local_reshape((-1,), x.layout)
        assert torch.equal(flat.full(), numbered((16,)) / 9)

    mw.simulate(program, 2)


def test_a_write_goes_through_whatever_each_ranks_strides():
    def program():
        shard = numbered((2, 3)) if mw.rank() else numbered((2, 3)).t().contiguous().t()
        x = mw.from_local(shard, on({"x": 2}, "x"), (4, 3))
        y = x.local_reshape((12,), x.layout)
        y.add_(1)
        x.mul_(2)
        return x.full().flatten().tolist() == y.full().tolist() == [2.0, 4, 6, 8, 10, 12] * 2

    assert all(mw.simulate(program, 2))


@pytest.mark.parametrize(
    ("src", "shape", "dst", "message"),
    [
        ("x", (24,), on(LINE, "x"), "rank 0 holds 8 elements.*would hold 6"),
        ("x", (24,), on(LINE, "x[8, 8, 7, 1]"), "rank 2 holds 8 elements.*would hold 7"),
        ("x", (24,), on({"x": 3}, "x", [0, 1, 3]), "rank 2 holds 8 elements.*would hold 0"),
        ("x", (-1, 5), on(LINE, "x"), "hold 24 elements"),
        ("x", (-1, -1), on(LINE, "x"), "hold 24 elements"),
        ("x", (-1, 0), on(LINE, "x"), "hold 24 elements"),
        ("x", (-2,), on(LINE, "x"), "at least -1"),
        ("_, x", (6,), on(LINE, "_"), "ranks 0 and 1 would be replicas"),
        ("| sum(x)", (96,), on(LINE, "x"), "must keep the Partial axes"),
    ],
)
def test_it_refuses_on_every_rank(src, shape, dst, message):
    def program():
        with pytest.raises(mw.LayoutError, match=message):
            mw.distribute(numbered((6, 4)), on(LINE, src)).local_reshape(shape, dst)

    mw.simulate(program, 4)
