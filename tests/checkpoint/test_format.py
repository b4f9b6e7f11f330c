"""The folder format-1 was saved once, by two ranks. Never save it again: it stands for those that users keep."""

import hashlib
import json
import random
import zlib
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch import nn

import meshwright as mw
from meshwright import cli
from tests.checkpoint.runs import assert_identical, holding, seed_all, snapshot
from tests.layouts import numbered, on

FIXTURE = Path(__file__).with_name("format-1")

WEIGHT = numbered((5, 3), torch.float32)
PLAIN = {"step": 7, "kinds": [None, True, 0.5, float("-inf"), "é", b"\1", (1, 2), {3}, {4: "four"}]}


def fixture_run(sizes):
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    model.register_buffer("count", torch.tensor(0))
    model = mw.fully_shard(model, mw.Mesh(sizes)) if sizes else model
    return model, torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.1)


def expected_state(count):
    weights = {"0.weight": WEIGHT, "1.weight": WEIGHT, "0.bias": -WEIGHT[:, 0], "count": torch.tensor(count)}
    return weights | {"0.weight:momentum_buffer": WEIGHT / 4, "0.bias:momentum_buffer": WEIGHT[:, 1]}


def test_format_1_opens_on_its_own_mesh():
    def run():
        model, optimizer = fixture_run({"fsdp": 2})
        grid = mw.zeros(4, 5, layout=on({"fsdp": 2}, "fsdp"), dtype=torch.bfloat16)
        extra = mw.load(FIXTURE, model, optimizer, extra={"grid": grid})
        drawn = torch.rand(()).item(), random.random(), np.random.rand()
        seed_all(mw.rank())
        assert drawn == (torch.rand(()).item(), random.random(), np.random.rand())
        assert_identical(snapshot(model, optimizer), expected_state(10 + mw.rank()))
        assert_identical(grid.full(), numbered((4, 5), torch.bfloat16))
        assert {name: extra[name] for name in PLAIN} == PLAIN
        return optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]

    assert mw.simulate(run, 2) == [(0.25, 0.5)] * 2


def test_format_1_opens_in_one_process():
    model, optimizer = fixture_run({})
    with pytest.warns(UserWarning, match='"model/count" differed'):
        extra = mw.load(FIXTURE, model, optimizer)
    assert_identical(snapshot(model, optimizer), expected_state(10))
    assert_identical(extra["grid"], numbered((4, 5), torch.bfloat16))


def test_inspect_lists_and_verifies_format_1(capsys):
    assert cli.main(["inspect", str(FIXTURE)]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    for part in ("model/0.weight float32 (5, 3) 2", "extra/step: 7", "SGD", "Format 1, saved by 2", "checksums match"):
        assert part in shown


def read_as_documented(path, key):
    """Follows docs/checkpoint-format.md, with no code of the library."""
    manifest = json.loads((path / "meshwright.json").read_text())
    data = (path / manifest["save"] / "index.json").read_bytes()
    assert (manifest["format"], manifest["version"]) == ("meshwright", 1)
    assert manifest["sha256"] == hashlib.sha256(data).hexdigest()
    entry = json.loads(data)["ranks"][0]["tensors"][key]
    whole = np.full(entry["shape"], np.nan)
    for spans, name in zip(product(*entry["cuts"]), entry["files"], strict=True):
        with safe_open(path / manifest["save"] / name, "np") as file:
            shard, metadata = file.get_tensor(key), file.metadata()
        whole[np.ix_(*([i for run in span for i in range(*run)] for span in spans))] = shard
        blocks = [shard.tobytes()[start : start + 2**20] for start in range(0, shard.nbytes, 2**20)]
        assert metadata[f"adler32/{key}"] == "".join(f"{zlib.adler32(block):08x}" for block in blocks)
        assert metadata["file"] == f"{manifest['save']}/{name}"
    return torch.from_numpy(whole)


def test_the_manual_is_enough_to_read_a_checkpoint(tmp_path):
    whole, layout = numbered((1001, 700)), on({"a": 2, "b": 2}, "zigzag(b), striped(a, 3)")
    mw.simulate(lambda: mw.save(tmp_path, holding(x=mw.distribute(whole, layout))), 4)
    assert_identical(read_as_documented(tmp_path, "model/x"), whole)
    assert_identical(read_as_documented(FIXTURE, "model/0.weight"), WEIGHT.double())
