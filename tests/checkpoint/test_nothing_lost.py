"""Odd folders, wrappers and values: nothing is deleted or comes back different without an error."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import meshwright as mw
from meshwright.checkpoint import storage
from tests.checkpoint.runs import Net, assert_identical, error_of, holding, snapshot, start, train


def test_a_failed_save_keeps_a_checkpoint_that_was_copied_with_its_uncommitted_manifest(tmp_path, monkeypatch):
    def full(*args):
        raise OSError("No space left on device")

    mw.save(tmp_path, model := Net())
    manifest = tmp_path / "meshwright.json"
    shutil.copy(manifest, tmp_path / f"{json.loads(manifest.read_text())['save']}.json")
    monkeypatch.setattr(storage, "save_file", full)
    assert "No space" in error_of(mw.save, tmp_path, Net())
    mw.load(tmp_path, again := Net())
    assert_identical(again.state_dict(), model.state_dict())


def test_a_save_replaces_a_damaged_manifest_but_not_the_users_json(tmp_path):
    (file := tmp_path / "meshwright.json").write_text('{"lr": 3}')
    assert "not a checkpoint's manifest" in error_of(mw.save, tmp_path, Net())
    assert file.read_text() == '{"lr": 3}'
    file.write_text('{"format": "mesh')
    mw.save(tmp_path, Net())
    mw.load(tmp_path, Net())


def test_background_saves_of_two_groups_overlap(tmp_path):
    def run():
        model, _ = start({"fsdp": 2})
        mw.save(tmp_path / "all", model, background=True)
        if mw.rank() == 0:
            mw.save(tmp_path / "own", Net(), background=True)
        mw.load(tmp_path / "all", model)

    mw.simulate(run, 2)
    mw.load(tmp_path / "own", Net())


def test_wrappers_leave_no_trace_in_names(tmp_path):
    model, optimizer = start({})
    model.blocks = checkpoint_wrapper(model.blocks)
    train(model, optimizer)
    compiled = torch.compile(model, backend="eager")
    mw.save(tmp_path, compiled, optimizer, extra={"twin": compiled})
    plain, fresh = start({}, seed=1)
    mw.load(tmp_path, plain, fresh, extra={"twin": Net()})
    assert_identical(list(snapshot(plain, fresh).values()), list(snapshot(model, optimizer).values()))
    mw.load(tmp_path, compiled, optimizer, extra={"twin": compiled})
    mw.export(tmp_path / "out", compiled)
    assert set(load_file(tmp_path / "out/model.safetensors")) == set(plain.state_dict())


def test_an_optimizers_nested_state_strings_and_arrays_come_back(tmp_path):
    model, optimizer = start({}, kind=torch.optim.SGD)
    optimizer.state[model.scale] = {"mode": "warm", "seen": [torch.tensor([2**53 + 1]), ("a", np.arange(2))]}
    mw.save(tmp_path, model, optimizer)
    model, optimizer = start({}, kind=torch.optim.SGD)
    mw.load(tmp_path, model, optimizer)
    state = optimizer.state[model.scale]
    count, (text, array) = state["seen"]
    assert (state["mode"], count.item(), text, array.tolist()) == ("warm", 2**53 + 1, "a", [0, 1])


def test_a_module_sees_its_version_when_it_takes_extra_state(tmp_path):
    class Versioned(nn.Module):
        _version = 2

        def get_extra_state(self):
            return 1

        def _load_from_state_dict(self, state, prefix, metadata, *args):
            self.seen = metadata.get("version")

    mw.save(tmp_path, model := Versioned())
    mw.load(tmp_path, model)
    assert model.seen == 2


@pytest.mark.parametrize("value", [np.ma.array([1, 2], mask=[0, 1]), np.datetime64(5, "ns")])
def test_numpy_values_that_would_lose_their_meaning_are_refused(value, tmp_path):
    assert '"extra/x" is a' in error_of(mw.save, tmp_path, Net(), extra={"x": value})


@pytest.mark.parametrize(("value", "dtype"), [(300, torch.uint8), (-1, torch.uint64), (2, torch.bool)])
def test_integers_are_cast_only_if_they_fit(value, dtype, tmp_path):
    model = holding(x=torch.zeros(1, dtype=dtype))
    mw.save(tmp_path, holding(x=torch.tensor([value])))
    assert '"x" is stored as torch.int64, and does not fit' in error_of(mw.load, tmp_path, model)
    assert model.x.item() == 0
    mw.save(tmp_path, holding(x=torch.tensor([1])))
    mw.load(tmp_path, model)
    assert model.x.item() == 1


def test_of_two_exports_to_one_path_the_later_stays_and_the_other_says_so(tmp_path, monkeypatch):
    def interrupted(tensors, file, metadata):
        if "00002-of" in file.name:
            monkeypatch.undo()
            mw.export(tmp_path, later)
        save_file(tensors, file, metadata)

    later, save_file = Net(), storage.save_file
    monkeypatch.setattr(storage, "save_file", interrupted)
    assert "by another export" in error_of(mw.export, tmp_path, Net(), max_file_size=100)
    mw.load(tmp_path, again := Net())
    assert_identical(again.state_dict(), later.state_dict())


def test_an_export_that_cannot_be_moved_into_place_is_kept(tmp_path):
    mw.export(tmp_path, Net(), max_file_size=100)
    (tmp_path / "model.safetensors").mkdir()
    message = error_of(mw.export, tmp_path, model := Net())
    [kept] = tmp_path.glob(".meshwright-export-*")
    assert str(kept) in message
    mw.load(kept, again := Net())
    assert_identical(again.state_dict(), model.state_dict())


def test_an_export_leaves_no_file_of_the_weights_that_it_replaces(tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    mw.export(tmp_path, Net(), max_file_size=100)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    mw.export(tmp_path, Net())
    assert {file.name for file in tmp_path.iterdir()} == {"model.safetensors", "tokenizer.json"}
