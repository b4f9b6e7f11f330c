"""A kill leaves the folder as it was at that moment. So each state that an export passes is copied, and opened."""

import errno
import os
import shutil
import sys

import peft
import pytest
import torch
import transformers as hf

import meshwright as mw
from meshwright.integrations.weights import commit
from tests.checkpoint.runs import Net, assert_identical
from tests.integrations.diffusers.test_format import Denoiser
from tests.integrations.peft.models import with_lora
from tests.parallel.training import tiny_llama

ONE_FILE, SEVERAL = 10**9, 20_000


def states_during(folder, model, size):
    """Export, and return a copy of each state of the folder, whichever line of Meshwright's has just run."""
    seen, copies = None, []

    def trace(frame, event, _):
        nonlocal seen
        if frame.f_code.co_filename != commit.__file__:
            return None
        state = {(path, path.lstat().st_ino) for path in folder.rglob("*") if path.suffix != ".partial"}
        if state != seen:
            seen = state
            copies.append(shutil.copytree(folder, folder.with_name(f"{folder.name}-{len(copies)}"), symlinks=True))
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


def adapters(rank):
    """Two adapters, whose configs fit no other rank's weights."""
    model = with_lora(torch.nn.Sequential(torch.nn.Linear(4, 4)), target_modules=["0"], r=rank)
    return with_lora(model, name="ref", target_modules=["0"], r=rank + 1)


def open_adapters(folder):
    model = peft.PeftModel.from_pretrained(torch.nn.Sequential(torch.nn.Linear(4, 4)), folder)
    model.load_adapter(folder / "ref", "ref")
    return model


LINKED = {
    "peft": (adapters, open_adapters, "lora_"),
    "diffusers": (lambda n: Denoiser(3 + n), lambda folder: Denoiser.from_pretrained(folder), ""),
}


def which_linked(library, folder, models):
    """Like `which`, for the libraries whose files are replaced through a symbolic link."""
    _, open_folder, word = LINKED[library]

    def values(model):
        return {name: x.tolist() for name, x in model.state_dict().items() if word in name}

    assert (folder / "notes" / "mine.txt").read_text() == "mine"
    place = [*map(values, models)].index(values(found := open_folder(folder)))
    for x in found.parameters():
        x.data = torch.zeros_like(x)
    mw.load(folder, found)
    assert values(found) == values(models[place])
    return place


def assert_as_fresh(folder, model, size):
    mw.export(fresh := folder.with_name(f"{folder.name}-fresh"), model, max_file_size=size)
    found, expected = ({path.relative_to(x): path for path in x.rglob("*")} for x in (folder, fresh))
    assert {str(name) for name in found.keys() ^ expected.keys()} == {"notes", "notes/mine.txt"}
    for name, path in expected.items():
        assert not found[name].is_symlink() and (path.is_dir() or path.read_bytes() == found[name].read_bytes())


@pytest.mark.parametrize(
    ("library", "sizes"),
    [("peft", (ONE_FILE,) * 2), *(("diffusers", x) for x in [(ONE_FILE, 100), (100, ONE_FILE), (100, 150)])],
    ids=str,
)
def test_so_it_is_for_libraries_that_follow_no_paths(folder, library, sizes):
    models = [LINKED[library][0](n) for n in (1, 2, 3)]
    mw.export(folder, models[0], max_file_size=sizes[0])
    states = states_during(folder, models[1], sizes[1])
    places = [which_linked(library, state, models) for state in states]
    assert places == sorted(places) and (places[0], places[-1]) == (0, 1)
    assert_as_fresh(folder, models[1], sizes[1])
    for killed in states[places.index(1) - 1 : places.index(1) + 1]:
        mw.export(killed, models[2], max_file_size=sizes[0])
        assert_as_fresh(killed, models[2], sizes[0])


@pytest.mark.long
@pytest.mark.parametrize("library", LINKED)
def test_their_export_after_a_killed_one_may_be_killed_too(folder, library):
    models = [LINKED[library][0](n) for n in (1, 2, 3)]
    mw.export(folder, models[0], max_file_size=100)
    for killed in states_during(folder, models[1], ONE_FILE):
        first = which_linked(library, killed, models)
        again = shutil.copytree(killed, killed.with_name(f"{killed.name}-again"), symlinks=True)
        assert {which_linked(library, x, models) for x in states_during(again, models[2], 100)} == {first, 2}
        assert_as_fresh(again, models[2], 100)


def test_without_symbolic_links_a_folder_that_would_mix_two_exports_does_not_open(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "symlink", refuse)
    models = [Denoiser(), Denoiser()]
    mw.export(folder, models[0], max_file_size=100)
    places = []
    for state in states_during(folder, models[1], 100):
        if not list(state.glob(".*/incomplete")):
            places.append(which_linked("diffusers", state, models))
            continue
        with pytest.raises(mw.CheckpointError, match="An export was stopped"):
            mw.load(state, Denoiser())
        if (state / "config.json").exists():
            assert any(
                all(map(torch.equal, x.parameters(), Denoiser.from_pretrained(state).parameters())) for x in models
            )
        mw.export(state, models[0])
        assert_as_fresh(state, models[0], ONE_FILE)
    assert places == sorted(places) and (places[0], places[-1]) == (0, 1)
    assert_as_fresh(folder, models[1], 100)
