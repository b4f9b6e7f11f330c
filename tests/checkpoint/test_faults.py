"""Whatever is wrong, every rank gets an error that names it, and nothing is changed or lost."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import meshwright as mw
from meshwright import cli
from meshwright.checkpoint import storage
from tests.checkpoint.runs import Net, assert_identical, error_of, holding, snapshot, start, train
from tests.layouts import on

LAST = "rank-3-0.safetensors"


def save_run(path, size=4):
    model, optimizer = start({"fsdp": size})
    train(model, optimizer)
    mw.save(path, model, optimizer, extra={"step": 1})
    return snapshot(model, optimizer)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    mw.simulate(save_run, 4, path := tmp_path_factory.mktemp("original"))
    return path


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def refusal(path, change=None, **options):
    model, optimizer = start({"fsdp": 4}, seed=1, **options)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    if change:
        change(model, optimizer)
    before = snapshot(model, optimizer), torch.get_rng_state()
    message = error_of(mw.load, path, model, optimizer)
    assert_identical((snapshot(model, optimizer), torch.get_rng_state()), before)
    return message


def find(path, name):
    return next(path.rglob(name))


def edit(path, name, change):
    find(path, name).write_bytes(change(find(path, name).read_bytes()))


def edit_manifest(path, **fields):
    edit(path, "meshwright.json", lambda data: json.dumps(json.loads(data) | fields).encode())


def edit_tensor(path, **fields):
    index = json.loads(find(path, "index.json").read_text())
    index["ranks"][0]["tensors"]["model/embedding.weight"] |= fields
    edit(path, "index.json", lambda _: json.dumps(index).encode())
    edit_manifest(path, sha256=hashlib.sha256(find(path, "index.json").read_bytes()).hexdigest())


def flip_last_bit(path):
    edit(path, LAST, lambda data: data[:-1] + bytes([data[-1] ^ 1]))


DAMAGE = {
    f"{LAST} is missing": lambda path: find(path, LAST).unlink(),
    f"{LAST} is cut short": lambda path: edit(path, LAST, lambda data: data[:-1]),
    f"{LAST} is cut short, damaged": lambda path: edit(path, LAST, lambda _: b""),
    f'{LAST} is damaged: "optimizer/0': flip_last_bit,
    "is torch.int64": lambda path: edit(path, LAST, lambda data: data.replace(b'"F64"', b'"I64"')),
    "is another file": lambda path: shutil.copy(find(path, "rank-2-0.safetensors"), find(path, LAST)),
    "index.json is missing": lambda path: find(path, "index.json").unlink(),
    "index.json is cut short or damaged": lambda path: edit(path, "index.json", lambda x: x.replace(b"0.05", b"0.06")),
    "meshwright.json is missing": lambda path: find(path, "meshwright.json").unlink(),
    "meshwright.json is cut short": lambda path: edit(path, "meshwright.json", lambda data: data[:30]),
    "meshwright.json has format 2": lambda path: edit_manifest(path, version=2),
    "'../run' is not the name of a save": lambda path: edit_manifest(path, save="../run"),
    "'../x', which is not a file in its own folder": lambda path: edit_tensor(path, files=["../x"] * 4),
    "which is not a file in its own folder": lambda path: edit_tensor(path, files=[str(find(path, LAST))] * 4),
    '"model/embedding.weight" do not make up': lambda path: edit_tensor(path, cuts=[[[[0, 3]]] * 4, [[[0, 6]]]]),
    "does not follow format 1": lambda path: edit_tensor(path, dtype="F7"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_on_every_rank_and_by_inspect(message, path, capsys):
    DAMAGE[message](path)
    for found in mw.simulate(refusal, 4, path):
        assert message in found
    assert cli.main(["inspect", str(path)]) in (1, 2)
    assert message.removesuffix(" is missing") in capsys.readouterr().err


def test_real_processes_hear_of_damage_that_one_finds(path, four_processes):
    rows = load_file(find(path, LAST))["model/embedding.weight"].numpy().tobytes()
    edit(path, LAST, lambda data: data.replace(rows, bytes(len(rows))))
    for found in four_processes(refusal, path):
        assert LAST in found
        assert "Found by rank 3" in found


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ('lacks "more"', {"change": lambda model, _: model.register_buffer("more", torch.ones(1))}),
        ('has "scale", which the model lacks', {"change": lambda model, _: delattr(model, "scale")}),
        ('"embedding.weight" is stored with shape (11, 6), but needs (11, 5)', {"width": 5}),
        ("optimizer is AdamW, not Adagrad", {"kind": torch.optim.Adagrad}),
        (
            'differ in "blocks.3.bias"',
            {"change": lambda _, optimizer: optimizer.state.pop(optimizer.param_groups[0]["params"].pop())},
        ),
    ],
)
def test_a_model_or_optimizer_that_does_not_fit_is_named(message, options, original):
    for found in mw.simulate(lambda: refusal(original, **options), 4):
        assert message in found


def test_other_misfits_are_named(original, tmp_path):
    model, optimizer = start({})
    before = snapshot(model)
    assert 'lacks the extra state "epoch"' in error_of(mw.load, original, model, extra={"epoch": 0})
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert 'extra["step"] refuses' in error_of(mw.load, original, model, extra={"step": scheduler})
    assert "of 1 optimizers, but 2" in error_of(mw.load, original, model, [optimizer] * 2)
    assert "does not exist" in error_of(mw.load, tmp_path / "none", model)
    assert "is on meta" in error_of(mw.load, original, Net().to("meta"))
    untied = Net()
    untied.head.weight = nn.Parameter(torch.zeros(11, 6))
    mw.save(tmp_path, untied)
    assert '"embedding.weight" and "head.weight" are tied' in error_of(mw.load, tmp_path, model)
    assert_identical(snapshot(model), before)
    mw.save(tmp_path, holding(x=torch.ones(2, dtype=torch.int8)))
    assert '"x" is stored as torch.int8' in error_of(mw.load, tmp_path, holding(x=torch.ones(2)))


def test_a_load_that_is_not_strict_warns_and_takes_the_rest(tmp_path):
    mw.save(tmp_path, holding(a=torch.ones(1), b=torch.ones(1)))
    with pytest.warns(UserWarning, match='lacks "c", and has "b"'):
        mw.load(tmp_path, model := holding(a=torch.zeros(1), c=torch.zeros(1)), strict=False)
    assert (model.a, model.c) == (1, 0)


def contents(path):
    return {file: file.is_file() and file.read_bytes() for file in path.rglob("*")}


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ('"extra/x/0" is a range', lambda: {"extra": {"x": [range(2) if mw.rank() else 0]}}),
        ('for "extra/x", the first has nothing', lambda: {"extra": {"x": 1} if mw.rank() else {}}),
        ("is Partial", lambda: {"extra": {"x": mw.from_local(torch.ones(1), on({"x": 2}, "| sum(x)"), [1])}}),
        ("torch.complex128", lambda: {"extra": {"x": torch.ones(1, dtype=torch.complex128)}}),
        ("that the model lacks", lambda: {"optimizer": torch.optim.SGD(Net().parameters())}),
        ("Other state goes in extra=", lambda: {"optimizer": {"step": 1}}),
        ('for "background"', lambda: {"background": bool(mw.rank())}),
    ],
)
def test_a_save_that_is_refused_keeps_the_checkpoint(message, arguments, path):
    before = contents(path)
    for found in mw.simulate(lambda: error_of(mw.save, path, start({"fsdp": 2})[0], **arguments()), 2):
        assert message in found
    assert contents(path) == before


def test_ranks_must_share_the_folder(path, tmp_path):
    before = contents(path)
    for found in mw.simulate(lambda: error_of(save_run, [path, tmp_path / "other"][mw.rank()], 2), 2):
        assert "All ranks must pass one path" in found
    assert contents(path) == before
    mw.simulate(save_run, 2, tmp_path / "other", 2)
    for found in mw.simulate(lambda: refusal([path, tmp_path / "other"][mw.rank() % 2]), 4):
        assert "disagree on what to load" in found


def test_a_save_deletes_only_saves_and_its_files_are_as_readable_as_others(path):
    (path / "notes.txt").write_text("mine")
    (path / "save-best").mkdir()
    mw.simulate(save_run, 2, path, 2)
    save = json.loads((path / "meshwright.json").read_text())["save"]
    assert set(os.listdir(path)) == {"meshwright.json", "notes.txt", "save-best", save}
    assert {file.stat().st_mode for file in (path / save).iterdir()} == {(path / "notes.txt").stat().st_mode}
    assert "notes.txt" in error_of(mw.save, path / "notes.txt", Net())
    assert (path / "notes.txt").read_text() == "mine"


def test_a_background_failure_is_logged_and_raised_by_the_next_save(path, monkeypatch, caplog):
    def full_on_one_rank(tensors, file, metadata):
        if file.name.startswith("rank-1"):
            raise OSError("No space left on device")
        save_file(tensors, file, metadata)

    def run():
        model, _ = start({"fsdp": 2})
        saving = mw.save(path, model, background=True)
        return error_of(mw.save, path, model), error_of(saving.wait)

    before, save_file = contents(path), storage.save_file
    monkeypatch.setattr(storage, "save_file", full_on_one_rank)
    for found in mw.simulate(run, 2):
        assert all("rank-1-0.safetensors: No space left" in message for message in found)
    assert "No space left" in caplog.text
    assert contents(path) == before


def test_of_two_saves_to_one_path_the_later_stays_and_the_other_says_so(tmp_path, monkeypatch):
    def interrupted(*args):
        monkeypatch.undo()
        storage.save_file(*args)
        mw.save(tmp_path, holding(x=torch.tensor(2)))

    monkeypatch.setattr(storage, "save_file", interrupted)
    assert "by another save to the same path" in error_of(mw.save, tmp_path, holding(x=torch.tensor(1)))
    mw.load(tmp_path, model := holding(x=torch.tensor(0)))
    assert model.x == 2


@pytest.mark.parametrize(
    ("points", "least"), [pytest.param(6, 8, marks=pytest.mark.slow), pytest.param(1000, 100, marks=pytest.mark.long)]
)
def test_kills_and_full_disks_leave_a_whole_checkpoint(points, least, tmp_path):
    """A save has fewer than 1000 lines, so the long run kills a rank at every one."""
    command = [sys.executable, "-m", "tests.checkpoint.kills", tmp_path, str(points)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert outcomes["killed, old"] >= least
    assert outcomes["killed, new"] >= 4
    assert (outcomes["killed in a write, old"], outcomes["full, old"]) == (4, 4)


@pytest.mark.parametrize("scale", [1, 2], ids=["a copy", "other values"])
def test_ranks_must_load_the_same_hugging_face_weights(scale, tmp_path):
    for name, factor in (("0", 1), ("1", scale)):
        mw.export(tmp_path / name, holding(a=torch.ones(4), b=torch.arange(1000.0) * factor))

    def run():
        model = holding(a=torch.zeros(4), b=mw.zeros(1000, layout=on({"x": 2}, "x")))
        return error_of(mw.load, tmp_path / str(mw.rank()), model), model.a.sum().item()

    for message, total in mw.simulate(run, 2):
        assert ('disagree on what to load: for "b"' if scale > 1 else "no error") in message
        assert total == (0 if scale > 1 else 4)
