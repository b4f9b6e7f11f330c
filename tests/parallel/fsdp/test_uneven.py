"""Inside `uneven_calls`, ranks may run different blocks and different numbers of passes, backward included."""

from contextlib import ExitStack
from math import prod

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from tests.parallel.stacks import PAIR, Stack, mlp
from tests.parallel.training import gradients, whole


class Routed(Stack):
    def __init__(self):
        super().__init__(mlp(), mlp(), mlp())
        self.gain = torch.nn.Parameter(torch.ones(4))

    def forward(self, x, route, recomputes=False):
        for block in map(self.blocks.__getitem__, route):
            x = checkpoint(block, x, use_reentrant=False) if recomputes else block(x)
        return x * self.gain


def batch(rank):
    return torch.arange(8.0).view(2, 4).add(rank).sin().double()


def steps(model, routes, sizes, contexts=(mw.uneven_calls,), recomputes=False):
    """Two steps. Each rank has a route for each of its micro-batches. Without `sizes`, one process has all."""
    model = mw.fully_shard(model, mw.Mesh(sizes)) if sizes else model
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        with ExitStack() as stack:
            for context in contexts if sizes else ():
                stack.enter_context(context(model))
            for rank in [mw.rank()] if sizes else range(len(routes)):
                for route in routes[rank]:
                    (model(batch(rank), route, recomputes).square().mean() / (1 if sizes else len(routes))).backward()
        optimizer.step()
    return gradients(model)


CONTEXTS = [(mw.uneven_calls,), (mw.uneven_calls, mw.defer_reduction), (mw.defer_reduction, mw.uneven_calls)]


@settings(max_examples=settings().max_examples // 2)
@given(
    st.data(),
    st.sampled_from([{"fsdp": 2}, {"fsdp": 3}, {"dp": 2, "fsdp": 2}]),
    st.sampled_from(CONTEXTS),
    st.booleans(),
)
def test_any_routes_give_the_average_gradient(data, sizes, contexts, recomputes):
    ranks, own = prod(sizes.values()), st.lists(st.lists(st.integers(0, 2), max_size=3), max_size=2)
    model, routes = Routed().double(), data.draw(st.lists(own, min_size=ranks, max_size=ranks))
    found = mw.simulate(steps, ranks, model, routes, sizes, contexts, recomputes)
    torch.testing.assert_close(found, [steps(model, routes, None)] * ranks)


@pytest.mark.usefixtures("both_ways")
def test_on_real_processes_one_rank_alone_runs_the_vision_block(four_processes):
    model, routes = Routed().double(), [[[1, 2]], [[0, 1, 2]], [[1, 2], [2]], []]
    found = four_processes(steps, model, routes, {"dp": 2, "fsdp": 2})
    torch.testing.assert_close(found, [steps(model, routes, None)] * 4)


def test_gradient_hooks_see_whole_sums_and_may_communicate():
    def program(model, sizes):
        for parameter in model.parameters():
            parameter.register_hook(lambda grad: grad / grad.norm())
        if sizes:
            return steps(model, [[route] for route in routes], sizes)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            sum(model(batch(rank), route).square().mean() for rank, route in enumerate(routes)).backward()
            optimizer.step()
        return gradients(model)

    model, routes = Routed().double(), [[0, 1, 1], [1]]
    torch.testing.assert_close(mw.simulate(program, 2, model, {"fsdp": 2}), [program(model, None)] * 2)


def test_ranks_meet_again_after_a_block_that_only_one_runs():
    def received(model, routes):
        before = mw.counters()
        steps(model, routes, {"fsdp": 2})
        return (mw.counters() - before).bytes_received

    alone, both = (mw.simulate(received, 2, Routed().double(), [[[0, 1, 2]], [other]]) for other in ([1, 2], [0, 1, 2]))
    assert alone == both


def stepping_inside(model, counts):
    optimizer = torch.optim.SGD(mw.fully_shard(model, PAIR).parameters(), 0.1)
    with mw.uneven_calls(model):
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(counts[mw.rank()]):
                model(batch(mw.rank()), [[0, 1], [1]][mw.rank()]).square().mean().backward()
            optimizer.step()
    return [whole(p) for p in model.parameters()]


def test_ranks_may_step_the_optimizer_inside_but_only_together():
    model = Routed().double()
    with pytest.raises(mw.CommunicationError, match=r"have been updated: ranks \[0\] have 0; ranks \[1\] have 1"):
        mw.simulate(stepping_inside, 2, model, [2, 1])
    found = mw.simulate(stepping_inside, 2, model, [1, 1])
    steps(model, [[[0, 1]], [[1]]], None)
    torch.testing.assert_close(found, [list(model.parameters())] * 2)


def test_a_rank_cannot_take_part_in_anothers_autograd_grad():
    def program(model):
        with mw.uneven_calls(mw.fully_shard(model, PAIR)):
            for _ in range(mw.rank()):
                torch.autograd.grad(model(batch(0), [0]).sum(), [model.gain])

    with pytest.raises(mw.CommunicationError, match=r"cannot take part.*autograd\.grad"):
        mw.simulate(program, 2, Routed().double())
