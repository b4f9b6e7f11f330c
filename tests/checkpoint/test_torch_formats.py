"""State dicts, and torch.distributed.checkpoint with FSDP2 at its other end."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh

import meshwright as mw
from tests.checkpoint.runs import assert_identical, seed_all, snapshot, start, train
from tests.layouts import Drawn, numbered, on

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize("wrapper", [mw.parallelize, mw.fully_shard])
def test_state_dicts_work_as_usual(wrapper):
    def run():
        first, second = (start({"fsdp": 2}, wrapper, seed=seed) for seed in (0, 1))
        train(*first)
        for source, target in zip(first, second, strict=True):
            target.load_state_dict(copy.deepcopy(source.state_dict()))
        for pair in (first, second):
            seed_all(0)
            train(*pair)
        assert_identical(snapshot(*second), snapshot(*first))

    mw.simulate(run, 2)


def with_fsdp2(model):
    return fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (4,)))


def from_fsdp2_and_back(path):
    wrappers = [with_fsdp2, lambda model: mw.fully_shard(model, mw.Mesh({"dp": 2, "fsdp": 2})), with_fsdp2]
    for stage, wrap in enumerate(wrappers):
        model, optimizer = mlp(stage, wrap)
        if stage:
            state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            dcp.load(state, checkpoint_id=path / str(stage - 1))
            set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        step(model, optimizer)
        dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=path / str(stage))
    return [x.full_tensor().detach() for x in model.parameters()]


def mlp(seed, wrap):
    torch.manual_seed(seed)
    model = wrap(nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 1)).double())
    return model, torch.optim.AdamW(model.parameters(), lr=0.1)


def step(model, optimizer):
    model(numbered((2, 3))).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def test_a_run_moves_from_fsdp2_and_back(four_processes, tmp_path):
    model, optimizer = mlp(0, lambda model: model)
    for _ in range(3):
        step(model, optimizer)
    torch.testing.assert_close(four_processes(from_fsdp2_and_back, tmp_path)[0], list(model.parameters()))


CASES = [
    ((9, 5), "zigzag(a), striped(b)", "_, b*a"),
    ((3, 4), "a*b", "b, zigzag(a)"),
    ((7,), "a[7, 0]", "_"),
    ((0, 2), "a", "_, b"),
    ((), "", ""),
]


def through_dcp(path):
    def state(side, scale):
        return {
            str(i): Drawn(on({"a": 2, "b": 2}, case[side])).tensor(scale * (numbered(case[0]) + 1))
            for i, case in enumerate(CASES)
        }

    dcp.save(state(1, 1), checkpoint_id=path)
    dcp.load(loaded := state(2, 0), checkpoint_id=path)
    return {key: x.full() for key, x in loaded.items()}


def test_shards_with_gaps_and_empty_ones(four_processes, tmp_path):
    expected = {str(i): numbered(case[0]) + 1 for i, case in enumerate(CASES)}
    assert_identical(four_processes(through_dcp, tmp_path), [expected] * 4)
    dcp.load(plain := {key: x * 0 for key, x in expected.items()}, checkpoint_id=tmp_path)
    assert_identical(plain, expected)


def test_a_meta_model_counts_as_filled_on_every_rank(tmp_path):
    model = nn.Module()
    model.weight = nn.Parameter(numbered((5,)))
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)

    def run(uninitialized):
        uninitialized = mw.parallelize(uninitialized, mw.Mesh({"fsdp": 4}))
        dcp.load(uninitialized.state_dict(), checkpoint_id=tmp_path)
        return uninitialized(torch.ones(4, 5).double()).full()[0]

    class Bare(nn.Module):
        def forward(self, x):
            return x * self.weight

    uninitialized = Bare()
    uninitialized.weight = nn.Parameter(model.weight.to("meta"))
    assert_identical(mw.simulate(run, 4, uninitialized), [numbered((5,))] * 4)


def test_a_partial_sum_is_refused(tmp_path):
    partials = mw.from_local(torch.ones(2), on({"x": 1}, "| sum(x)"))
    with pytest.raises(dcp.CheckpointException, match="Reshard the tensor first"):
        dcp.save({"x": partials}, checkpoint_id=tmp_path)
