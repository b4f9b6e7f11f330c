"""The checkpoint that commit 735d672 saved on two ranks, after one step of AdamW, opens on any mesh."""

import json
import random
from collections import Counter
from math import prod

import numpy as np
import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright import cli
from tests.checkpoint.runs import seed_all, snapshot
from tests.released.test_pickles import RELEASE, WEIGHT

CHECKPOINT = RELEASE / "checkpoint"
PLAIN = [None, True, 2**70, 0.5, float("inf"), "é", b"\1", (1, 2), {3}, {4: "four"}, Counter("aab")]
ROWS = torch.arange(14.0).view(7, 2)


def after_one_step(name, before):
    """The step had lr=0.25, betas=(0.5, 0.75), weight_decay=0.01, and the gradient `before + 0.5`."""
    gradient = before + 0.5
    return {
        name: before * (1 - 0.25 * 0.01) - 0.25 * gradient.sign(),
        f"{name}:step": torch.tensor(1.0),
        f"{name}:exp_avg": 0.5 * gradient,
        f"{name}:exp_avg_sq": 0.25 * gradient**2,
    }


def loaded(sizes, wrapper=mw.parallelize):
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    model.register_buffer("count", torch.tensor(0))
    model = wrapper(model, mw.Mesh(sizes)) if sizes else model
    optimizer = torch.optim.AdamW(model.parameters())
    rows = mw.zeros(7, 2, layout=mw.Layout(mw.Mesh(sizes), "zigzag(fsdp)")) if sizes else torch.zeros(7, 2)
    targets = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 9), "zigzag": rows}
    return model, optimizer, mw.load(CHECKPOINT, model, optimizer, extra=targets)


@pytest.mark.parametrize(
    ("sizes", "wrapper"),
    [
        ({"fsdp": 2}, mw.parallelize),
        ({"fsdp": 3}, mw.fully_shard),
        ({"dp": 2, "fsdp": 2}, mw.parallelize),
        ({}, None),
    ],
)
def test_all_of_its_state_comes_back(sizes, wrapper):
    expected = after_one_step("0.weight", WEIGHT) | after_one_step("0.bias", -torch.arange(5.0))
    expected |= {"1.weight": expected["0.weight"], "count": torch.tensor(9)}

    def run():
        model, optimizer, extra = loaded(sizes, wrapper)
        drawn = torch.rand(()).item(), random.random(), np.random.rand()
        seed_all(11)
        assert drawn == (torch.rand(()).item(), random.random(), np.random.rand())
        torch.testing.assert_close(snapshot(model, optimizer), expected)
        [group], scheduler = optimizer.param_groups, extra.pop("scheduler")
        assert (group["lr"], group["initial_lr"], group["betas"]) == (0.125, 0.25, (0.5, 0.75))
        assert (scheduler.step_size, scheduler.gamma, scheduler.last_epoch) == (1, 0.5, 1)
        assert torch.equal(extra.pop("zigzag").full() if sizes else extra.pop("zigzag"), ROWS)
        assert extra.pop("array").tolist() == [0, 1, 2]
        assert repr(extra) == repr({"plain": PLAIN})

    mw.simulate(run, prod(sizes.values()))


def test_saving_it_again_writes_the_same_index(tmp_path):
    """So no field on disk has changed its name, and the release can still read what is saved now."""

    def run():
        model, optimizer, extra = loaded({"fsdp": 2})
        mw.save(tmp_path, model, optimizer, extra=extra)

    def without_torchs_own_options(path):
        index = json.loads(next(path.glob("*/index.json")).read_text())
        values = index["ranks"][0]["values"]
        values["optimizer/0"] = dict(values["optimizer/0"]["dict"]) | {"groups": None}
        del values["extra/scheduler"]
        return list(json.loads((path / "meshwright.json").read_text())), index

    mw.simulate(run, 2)
    assert without_torchs_own_options(tmp_path) == without_torchs_own_options(CHECKPOINT)


def test_inspect_verifies_it(capsys):
    assert cli.main(["inspect", str(CHECKPOINT)]) == 0
    assert "Format 1, saved by 2 ranks" in capsys.readouterr().out
