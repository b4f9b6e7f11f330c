"""Attention that is written out as matrix products keeps its queries and scores sharded, and never holds all keys."""

from math import prod

import pytest
import torch

import meshwright as mw


def by_matmul(q, k, v, bias):
    return (q @ k.mT + bias).masked_fill(torch.ones(bias.shape[-2:]).triu(1).bool(), -1e9).softmax(-1) @ v


def by_einsum(q, k, v, bias):
    return torch.einsum("bhqk,bhkd->bhqd", (torch.einsum("bhqd,bhkd->bhqk", q, k) + bias).softmax(-1), v)


def values_first(q, k, v, bias):
    return (v.mT @ (q @ k.mT + bias).softmax(-1).mT).mT


def by_baddbmm(q, k, v, bias):
    merged = bias.expand(len(q), -1, -1, -1).flatten(0, 1)
    scores = torch.baddbmm(merged, q.flatten(0, 1), k.flatten(0, 1).mT, beta=0.5, alpha=0.3)
    weights = scores.view(*q.shape[:3], -1).softmax(-1).flatten(0, 1)
    return torch.bmm(weights, v.flatten(0, 1)).view(*q.shape[:3], -1)


def with_relative_positions(q, k, v, bias):
    distance = (torch.arange(k.shape[2])[:, None] - torch.arange(q.shape[2])).clamp(0, 2)
    scores = q @ k.mT
    scores += k[..., :3].gather(-1, distance.expand(*k.shape[:3], -1)).mT
    return (scores + bias).softmax(-1) @ v


def made_whole(trace, least=0):
    def gathers(event):
        return event.shape and prod(event.shape) > least and {*event.src.split_axes} & {*event.dst.replicated_axes}

    return [event for event in trace.events if gathers(event) and not event.operator.startswith("gathering")]


def attend(function, sizes, notation, tensors, weights):
    layout = mw.Layout(mw.Mesh(sizes), notation)
    q, k, v = (mw.distribute(x, layout).requires_grad_() for x in tensors[:3])
    bias = mw.distribute(tensors[3], mw.Layout(layout.mesh, "_")).requires_grad_()
    with mw.strict(), mw.trace() as trace:
        out = function(q, k, v, bias)
        grads = torch.autograd.grad(out, [q, k, v, bias], mw.distribute(weights, layout))
    return [x.full() for x in (out, *grads)], made_whole(trace), out.layout == q.layout, grads[1].layout == k.layout


def problem(function, queries, keys, dim=4):
    shapes = (3, 3, queries, dim), (3, 3, keys, dim), (3, 3, keys, dim + 2), (1, 3, queries, keys)
    tensors, weights = [torch.randn(s).double() for s in shapes], torch.randn(3, 3, queries, dim + 2).double()
    leaves = [x.clone().requires_grad_() for x in tensors]
    out = function(*leaves)
    return tensors, weights, [out, *torch.autograd.grad(out, leaves, weights)]


@pytest.mark.parametrize("function", [by_matmul, by_einsum, values_first, by_baddbmm])
@pytest.mark.parametrize(
    ("sizes", "notation", "queries", "keys", "dim"),
    [
        ({"cp": 3}, "_, _, zigzag(cp)", 13, 13, 4),
        ({"cp": 3}, "_, _, cp", 2, 2, 32),
        ({"dp": 2, "tp": 2}, "dp, tp", 5, 5, 4),
        pytest.param({"cp": 2}, "_, _, zigzag(cp)", 512, 512, 64, marks=pytest.mark.long),
        pytest.param({"dp": 2, "tp": 2, "cp": 2}, "dp, tp, zigzag(cp)", 7, 7, 4, marks=pytest.mark.long),
        pytest.param({"a": 2, "b": 2}, "_, _, a*b", 9, 9, 4, marks=pytest.mark.long),
    ],
)
def test_nothing_is_gathered(function, sizes, notation, queries, keys, dim):
    tensors, weights, expected = problem(function, queries, keys, dim)
    for found, gathered, *in_place in mw.simulate(
        attend, prod(sizes.values()), function, sizes, notation, tensors, weights
    ):
        torch.testing.assert_close(found, expected)
        assert not gathered
        assert in_place == [True, True]


@pytest.mark.parametrize(("function", "keys"), [(by_matmul, 40), (by_baddbmm, 3), (with_relative_positions, 7)])
def test_queries_stay_beside_other_keys(function, keys):
    tensors, weights, expected = problem(function, 7, keys)
    found, gathered, stays, _ = mw.simulate(attend, 2, function, {"cp": 2}, "_, _, zigzag(cp)", tensors, weights)[0]
    torch.testing.assert_close(found, expected)
    assert stays
    assert not gathered


@pytest.mark.long
def test_compiled():
    tensors, weights, expected = problem(by_matmul, 7, 7)

    def program():
        compiled = mw.compile(by_matmul, backend="aot_eager")
        return [attend(compiled, {"cp": 3}, "_, _, zigzag(cp)", tensors, weights)[0] for _ in range(2)]

    torch.testing.assert_close(mw.simulate(program, 3)[0], [expected] * 2)


@pytest.mark.slow
def test_in_real_processes(four_processes):
    tensors, weights, expected = problem(by_baddbmm, 11, 11)
    found = four_processes(attend, by_baddbmm, {"cp": 4}, "_, _, zigzag(cp)", tensors, weights)
    torch.testing.assert_close(found[0][0], expected)
