"""Names from files and from the command line reach the terminal, and an SVG, as text."""

import io
import json
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import meshwright as mw
from meshwright import cli
from meshwright.checkpoint import progress
from meshwright.cli import advice
from meshwright.comm.hardware import PRESETS
from meshwright.demo import report
from tests.checkpoint.runs import holding
from tests.layouts import on
from tests.placement.test_picture import texts

ODD = "[red]:smile:<&>\x1b[2J\x07\x9b\r\u202eé世"
SHOWN = r"[red]:smile:<&>\x1b[2J\x07\x9b\r\u202eé世"


@pytest.fixture(params=["utf-8", "ascii"])
def run(request, monkeypatch):
    """Runs a command on a terminal of this encoding, and checks that it shows the odd name so many times."""
    monkeypatch.setenv("COLUMNS", "400")

    def run(*arguments, code=0, times=1):
        terminal = io.TextIOWrapper(io.BytesIO(), request.param, write_through=True)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", terminal)
            patch.setattr(sys, "stderr", terminal)
            try:
                assert cli.main(list(map(str, arguments))) == code
            except SystemExit as stop:
                assert stop.code == code
        shown = terminal.buffer.getvalue()
        assert shown.decode().replace("\n", "").isprintable()
        assert shown.count(SHOWN.encode(request.param, "backslashreplace")) >= times
        return shown.decode()

    return run


def test_names_in_a_checkpoint_and_its_path(run, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    model = holding(**{ODD: torch.ones(2), "two\nlines": torch.ones(1)})
    mw.save(tmp_path / ODD, model, extra={ODD: 1}, progress=False)
    assert r"two\nlines" in run("inspect", tmp_path / ODD, times=3)
    next(tmp_path.rglob("*.safetensors")).unlink()
    run("inspect", tmp_path / ODD, code=1, times=4)


def test_names_in_hugging_face_weights(run, tmp_path):
    save_file({ODD: torch.ones(1)}, tmp_path / "a.safetensors")
    run("inspect", tmp_path / "a.safetensors")
    (tmp_path / "a.json").write_text(json.dumps({"weight_map": {ODD + "\ud800": "a.safetensors"}}))
    run("inspect", tmp_path / "a.json", code=2)


def test_a_profiles_name(run, tmp_path, monkeypatch):
    (tmp_path / "a.json").write_text(replace(PRESETS["h100"], name=ODD).to_json())
    monkeypatch.setattr(advice, "_on_meta", str)
    monkeypatch.setattr(advice, "advise", lambda *_, **__: [])
    run("advise", "model", "--ranks=2", "--seq-len=8", "--batch-size=2", "--profile", tmp_path / "a.json")


def test_names_in_errors(run, tmp_path):
    run("show", "--mesh=x=2", ODD, code=2)
    run("show", "--mesh=x=2", "x", ODD, code=2)
    run("show", "--mesh=x=2", "x", "--svg", tmp_path / ODD / "a.svg", code=2)
    run("demo", "--text", tmp_path / ODD, code=2)
    run("inspect", tmp_path / (ODD * 50), code=2)


def test_axes_in_other_scripts(run, tmp_path):
    shown = run("plan", "--mesh=世=2", "--shape=4", "世", "_", "--svg", tmp_path / "a.svg", times=0)
    assert '"世"' in shown or r'"\u4e16"' in shown
    assert '"世"' in texts((tmp_path / "a.svg").read_bytes())


@pytest.mark.slow
def test_the_demos_folders(run, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "launch", mw.simulate)
    monkeypatch.setattr(report, "track", lambda steps, *_, **__: steps)
    for option in ("--save", "--resume"):
        run("demo", "--mesh=dp=1", "--steps=1", "--seq-len=2", option, tmp_path / ODD)


def test_errors_and_warnings_of_the_library(tmp_path):
    mw.save(tmp_path / ODD, holding(**{ODD: torch.ones(1)}))
    with pytest.raises(mw.CheckpointError) as error:
        mw.load(tmp_path / ODD, holding())
    with pytest.warns(UserWarning) as warnings:
        mw.load(tmp_path / ODD, holding(), strict=False)
    assert [str(message).count(SHOWN) for message in (error.value, warnings[0].message)] == [2, 2]


def test_a_picture_with_any_title():
    picture = replace(on({"x": 2}, "x").picture(), title=ODD + "\0\ufffe\ud800")
    assert texts(picture.svg().encode())[0] == str(picture).splitlines()[0] == SHOWN + r"\x00\ufffe\ud800"
