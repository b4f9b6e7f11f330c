"""Ranks check the order of their models' events against a record, so a steady step sends nothing for that."""

import os
import re
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import meshwright as mw
from meshwright.comm import recorded_order
from meshwright.comm.recorded_order import OrderEvent, RecordedOrder
from tests.comm.calls import calls_made
from tests.parallel.stacks import PAIR, Ordered, Stack, mlp
from tests.parallel.training import gradients

events = st.lists(st.sampled_from("abc").map(OrderEvent), max_size=30)


def misses(order, happening):
    found = 0
    for event in happening:
        found += order.predicted != event
        order.append(event)
    return found


@given(events, events)
def test_any_loop_is_predicted_after_some_rounds(before, loop):
    order = RecordedOrder([0])
    misses(order, before + loop * (3 + len(before)))
    assert misses(order, loop * 3) == 0


@given(events)
def test_from_the_start_two_rounds_are_enough(loop):
    order = RecordedOrder([0])
    misses(order, loop * 2)
    assert misses(order, loop * 3) == 0


def test_the_record_is_bounded_and_goes_on_predicting(monkeypatch):
    monkeypatch.setattr(recorded_order, "_KEPT", 20)
    order, loop = RecordedOrder([0]), [OrderEvent(x) for x in "abacabad"]
    misses(order, loop * 2)
    assert misses(order, loop * 50) == 0 and len(order._history) <= 40


def checks_in_a_steady_step():
    """Two models, one with accumulation, and a batch that is joined from shares."""
    mesh, found = mw.Mesh({"fsdp": 2, "tp": 2}), {}
    policy, reference = (mw.fully_shard(Stack(mlp(), mlp()), mw.Mesh({"fsdp": 4})) for _ in range(2))
    split, replicated = mw.parallelize(mlp(), mesh), mw.parallelize(mlp(), mw.Mesh({"dp": 4}))

    def accumulating(x):
        with mw.defer_reduction(policy):
            for _ in range(3):
                with torch.no_grad():
                    target = reference(x)
                (policy(x) - target).sum().backward()

    steps = {
        "fully_shard": accumulating,
        "dp": lambda x: replicated(x).sum().backward(),
        "fsdp and tp": lambda x: split(x).sum().backward(),
        "join_shares": lambda x: split(mw.join_shares([x, x], mesh)[0]).sum().backward(),
    }
    for name, step in steps.items():
        for _ in range(4):
            with calls_made() as calls:
                step(torch.ones(4, 4))
        found[name] = [call.title for call in calls if call.kind == "check"]
    return found


@pytest.mark.usefixtures("both_ways")
def test_a_steady_step_sends_nothing_to_check_its_order(four_processes):
    once = ["joining the shares of the batch"]
    expected = {"fully_shard": [], "dp": [], "fsdp and tp": [], "join_shares": once}
    assert four_processes(checks_in_a_steady_step) == [expected] * 4


ORDERS = [[0, 1, 2]] * 3 + [[0, 2, 1], [0], [0, 1, 2], [0, 1, 2, 1], [2, 2]]


def in_changing_orders(model, wrap):
    model = wrap(model, mw.Mesh({"dp": 2, "fsdp": 2})) if wrap else model
    for number in range(len(ORDERS)):
        time.sleep(1.2 * (wrap is not None and (mw.rank(), number) == (1, 3)))  # The watchdogs have time to look.
        model(torch.ones(4, 4)).square().mean().backward()
    return gradients(model)


@pytest.mark.usefixtures("both_ways")
def test_all_ranks_may_leave_the_record_together_however_slow_one_is(four_processes):
    model = Ordered(*ORDERS)
    found = four_processes(in_changing_orders, model, mw.fully_shard)
    torch.testing.assert_close(found, [in_changing_orders(model, None)] * 4)


def evaluating_unevenly(model):
    mw.fully_shard(model, mw.Mesh({"fsdp": 4}))
    for epoch in range(4):
        model(torch.ones(1, 4)).sum().backward()
        time.sleep(1.2 * (epoch == 3))  # The watchdogs look again, after a predicted event.
        with torch.no_grad(), mw.uneven_calls(model):
            calls = [model(torch.ones(1, 4)) for _ in range(mw.rank())]
            time.sleep(1.2 * ((mw.rank(), epoch) == (3, 2)))
    return len(calls)


def test_a_rank_that_ends_its_uneven_calls_late_is_no_disagreement(four_processes):
    assert four_processes(evaluating_unevenly, Stack(mlp())) == [0, 1, 2, 3]


def leaving(wrap, axis, other):
    """Rank 0 keeps to the record."""
    model = wrap(Ordered(*[[0, 1, 2]] * 3, other if mw.rank() else [0, 1, 2]), mw.Mesh({axis: 3}))
    for _ in range(5):
        model(torch.ones(3, 4)).sum().backward()


def two_alike_models():
    first, second = (mw.fully_shard(Stack(mlp()), mw.Mesh({"fsdp": 3})) for _ in range(2))
    for number in range(5):
        for model in (second, first) if number == 3 and mw.rank() else (first, second):
            model(torch.ones(3, 4)).sum().backward()


def freezing():
    model = mw.fully_shard(Stack(mlp()), mw.Mesh({"fsdp": 3}))
    for number in range(5):
        model.blocks[0][0].bias.requires_grad_(not (number == 3 and mw.rank()))
        model(torch.ones(3, 4)).sum().backward()


def alone(call, wrap=mw.parallelize):
    model = wrap(mlp(), mw.Mesh({"tp": 3}))
    for number in range(5):
        model(torch.ones(3, 4)).sum().backward()
        if number == 3 and mw.rank():
            call(model)


def evaluate(model):
    with torch.no_grad():
        model(torch.ones(3, 4))


def before_a_collective_of_the_programs_own():
    model = mw.parallelize(Ordered(*[[0, 1, 2]] * 3, [0, 1] if mw.rank() else [0, 1, 2]), mw.Mesh({"dp": 3}))
    for _ in range(5):
        with torch.no_grad():
            model(torch.ones(3, 4))
        dist.all_reduce(torch.ones(1))


ALONE = {
    "an evaluation": (
        lambda: alone(evaluate),
        "calling Sequential",
        "calling Sequential with gradients off",
    ),
    "the program's own collective": (
        before_a_collective_of_the_programs_own,
        'gathering Sequential "blocks.2"',
        "ending a pass of Ordered",
    ),
    "a log": (lambda: alone(lambda x: x[0].bias.grad.full()), "calling Sequential", "communicating for reshard"),
    "a first evaluation": (
        lambda: alone(evaluate, mw.fully_shard),
        "gathering Sequential",
        "the first call of Sequential with gradients off",
    ),
}
"""Under `simulate` these have other words, or cannot run."""

BLOCK_1, BLOCK_2 = (f'gathering Sequential "blocks.{number}"' for number in (1, 2))
LEAVING = {
    "another block": (lambda: leaving(mw.fully_shard, "fsdp", [0, 2, 1]), BLOCK_1, BLOCK_2),
    "one more block": (lambda: leaving(mw.parallelize, "fsdp", [0, 1, 2, 2]), "ending a pass of Ordered", BLOCK_2),
    "without gathers": (lambda: leaving(mw.parallelize, "dp", [0, 1]), BLOCK_2, "ending a pass of Ordered"),
    "another model": (two_alike_models, "gathering Stack", "gathering Stack"),
    "frozen": (freezing, *['reducing the gradients of Sequential "blocks.0"'] * 2),
}


def naming(case):
    _, first, others = (LEAVING | ALONE)[case]
    return re.escape(f"disagree on what comes next: ranks [0] have '{first}'; ranks [1, 2] have '{others}'")


@pytest.mark.parametrize("case", LEAVING)
def test_under_simulate_ranks_that_leave_the_record_are_named(case):
    with pytest.raises(mw.CommunicationError, match=naming(case)):
        mw.simulate(LEAVING[case][0], 3)


def each_in_a_new_group(folder):
    found, rank = {}, int(os.environ["RANK"])
    dist.barrier()  # A slower rank may still be connecting to the group that is about to be destroyed.
    for number, (case, (program, *_)) in enumerate((LEAVING | ALONE).items()):
        os.environ["MESHWRIGHT_COLLECTIVES"] = ("native", "direct")[number % 2]
        dist.destroy_process_group()
        dist.init_process_group(
            "gloo", f"file://{folder}/{number}", rank=rank, world_size=3, timeout=timedelta(seconds=60)
        )
        try:
            program()
        except mw.CommunicationError as error:
            found[case] = str(error)
    return found


def test_on_real_processes_all_ranks_get_that_error_and_not_at_the_timeout(tmp_path):
    for found in mw.launch(each_in_a_new_group, 3, tmp_path, timeout=120):
        assert {
            case: found.get(case) for case in LEAVING | ALONE if not re.search(naming(case), found.get(case, ""))
        } == {}


def test_a_shard_that_changes_on_one_rank_after_its_prefetch_is_named():
    def program(model):
        mw.fully_shard(model, PAIR)(torch.ones(1, 4))
        with torch.no_grad():
            shard = model.blocks[1].weight.to_local().detach()

        def write(*_):
            if mw.rank():
                shard.zero_()

        model.blocks[0].register_forward_hook(write)
        model(torch.ones(1, 4))

    with pytest.raises(mw.CommunicationError, match=r"ranks \[1\] have 'gathering again Linear"):
        mw.simulate(program, 2, Stack(nn.Linear(4, 4), nn.Linear(4, 4)))
