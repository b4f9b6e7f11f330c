"""A kill leaves the folder as it was at that moment. So each state that an export passes is copied, and opened."""

import errno
import os
import shutil
import sys

import pytest
import torch
import transformers as hf

import meshwright as mw
from meshwright.integrations.weights import commit
from tests.checkpoint.runs import Net, assert_identical
from tests.parallel.training import tiny_llama

ONE_FILE, SEVERAL = 10**9, 20_000


def states_during(folder, model, size):
    """Export, and return a copy of each state of the folder, whichever line of Meshwright's has just run."""
    seen, copies = None, []

    def trace(frame, event, _):
        nonlocal seen
        if frame.f_code.co_filename != commit.__file__:
            return None
        state = {(path, path.stat().st_ino) for path in folder.rglob("*") if path.suffix != ".partial"}
        if state != seen:
            seen = state
            copies.append(shutil.copytree(folder, folder.with_name(f"{folder.name}-{len(copies)}")))
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        mw.export(folder, model, max_file_size=size)
    finally:
        sys.settrace(before)
    return [*copies, folder]


def which(folder, *models):
    """Return the place of the model that the folder holds, for `from_pretrained` and for `mw.load` alike."""
    assert (folder / "notes" / "mine.txt").read_text() == "mine"
    if isinstance(models[0], Net):
        mw.load(folder, found := Net())
    else:
        found = hf.AutoModelForCausalLM.from_pretrained(folder)
        mw.load(folder, loaded := type(found)(found.config))
        assert_identical(loaded.state_dict(), found.state_dict())
    [place] = [i for i, model in enumerate(models) if [*model.parameters()][1].equal([*found.parameters()][1])]
    assert_identical(found.state_dict(), models[place].state_dict())
    if not isinstance(found, Net):
        assert found.config.rms_norm_eps == models[place].config.rms_norm_eps
    return place


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out" / "notes").mkdir(parents=True)
    (tmp_path / "out" / "notes" / "mine.txt").write_text("mine")
    return tmp_path / "out"


def check_replacing(folder, old, new, sizes):
    mw.export(folder, old, max_file_size=sizes[0])
    places = [which(state, old, new) for state in states_during(folder, new, sizes[1])]
    assert places == sorted(places) and (places[0], places[-1]) == (0, 1)
    mw.export(fresh := folder.with_name("fresh"), new, max_file_size=sizes[1])
    files = [{file.name: file.read_bytes() for file in x.iterdir() if file.name != "notes"} for x in (folder, fresh)]
    assert files[0] == files[1]


@pytest.mark.parametrize("sizes", [(a, b) for a in (ONE_FILE, SEVERAL) for b in (ONE_FILE, SEVERAL)], ids=str)
@pytest.mark.parametrize(
    "changes", [{"rms_norm_eps": 0.1, "intermediate_size": 40}, pytest.param({}, marks=pytest.mark.slow)], ids=str
)
def test_the_old_config_and_weights_open_or_the_new_ones(folder, sizes, changes):
    check_replacing(folder, tiny_llama(), tiny_llama(**changes), sizes)


@pytest.mark.parametrize("sizes", [(ONE_FILE, 100), (100, 100), (100, ONE_FILE)], ids=str)
def test_so_do_weights_without_a_config_and_without_hard_links(folder, sizes, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", refuse)
    check_replacing(folder, Net(), Net(), sizes)


@pytest.mark.parametrize("make", [Net, pytest.param(tiny_llama, marks=pytest.mark.long)])
def test_the_export_after_a_killed_one_may_be_killed_too(folder, make):
    models, size = [make() for _ in range(3)], 300 if make is Net else SEVERAL
    mw.export(folder, models[0], max_file_size=size)
    for killed in states_during(folder, models[1], size):
        first = which(killed, *models)
        again = shutil.copytree(killed, killed.with_name(f"{killed.name}-again"))
        assert {which(state, *models) for state in states_during(again, models[2], size)} == {first, 2}
        assert not list(again.glob(".meshwright-export-*"))


@pytest.mark.parametrize("name", ["../x", "x/../../y"])
def test_an_index_cannot_leave_the_folder_through_a_staging_folder(folder, name):
    path = f"{commit.new_staging(folder).name}/{name}"
    (folder / "model.safetensors.index.json").write_text(f'{{"weight_map": {{"weight": "{path}"}}}}')
    with pytest.raises(mw.CheckpointError, match="not a file in its own folder"):
        mw.load(folder, torch.nn.Linear(1, 1))
