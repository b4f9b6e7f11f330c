"""Files are read as editors save them, and one that cannot be read is named."""

import codecs
import json

import pytest
import torch
from safetensors.torch import save_file

import meshwright as mw
from meshwright import cli
from meshwright.comm.hardware import PRESETS, profile_for
from meshwright.demo.job import DemoTask, read_text
from meshwright.integrations.transformers.config import read_config
from tests.checkpoint.runs import holding

NAME = "größe 世界 डेटा"
FORMS = {
    "utf-8": lambda text: text.encode(),
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "big-endian utf-16": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "old line ends": lambda text: text.replace("\r\n", "\r").encode(),
}


@pytest.fixture(params=FORMS)
def write(request):
    def write(file, content):
        text = content if isinstance(content, str) else json.dumps(content, indent=2, ensure_ascii=False)
        file.write_bytes(FORMS[request.param](text.replace("\n", "\r\n")))
        return file

    return write


def test_the_demos_text(write, tmp_path):
    assert read_text(write(tmp_path / "a.txt", f"{NAME}\n\nend\n")) == f"{NAME}\n\nend\n"


def test_a_profile(write, tmp_path):
    found = profile_for(write(tmp_path / "a.json", json.loads(PRESETS["a100"].to_json()) | {"name": NAME}))
    assert (found.name, found.topology) == (NAME, PRESETS["a100"].topology)


def test_a_config(write, tmp_path):
    fields = {"model_type": "llama", "num_hidden_layers": 3, "note": NAME, "cap": {"__float__": "Infinity"}}
    write(tmp_path / "config.json", fields)
    config = read_config(str(tmp_path))
    assert (config.num_hidden_layers, config.note, config.cap) == (3, NAME, float("inf"))
    assert config.name_or_path == str(tmp_path)


def test_an_index_of_hugging_face_weights(write, tmp_path):
    save_file({NAME: torch.ones(2)}, tmp_path / f"{NAME}.safetensors")
    write(tmp_path / "model.safetensors.index.json", {"weight_map": {NAME: f"{NAME}.safetensors"}})
    mw.load(tmp_path, model := holding(**{NAME: torch.zeros(2)}))
    assert getattr(model, NAME).tolist() == [1, 1]


def test_a_manifest(write, tmp_path):
    mw.save(tmp_path, holding(), extra={NAME: NAME})
    write(tmp_path / "meshwright.json", (tmp_path / "meshwright.json").read_text())
    assert mw.load(tmp_path, holding()) == {NAME: NAME}


@pytest.mark.parametrize("lacking", ["", pytest.param("generation_config.json", marks=pytest.mark.slow)])
def test_the_demo_builds_a_model_whose_config_is_utf_16(lacking, tiny_model_folder, tmp_path):
    for file in tiny_model_folder.iterdir():
        if file.name not in ("config.json", lacking):
            (tmp_path / file.name).symlink_to(file)
    (tmp_path / "config.json").write_text((tiny_model_folder / "config.json").read_text(), "utf-16", newline="\r\n")
    job = DemoTask.of(str(tmp_path), None, 1, 2, 8)
    expected = DemoTask(str(tiny_model_folder), job.tokens, 1, 2, 8).model()
    torch.testing.assert_close(job.model().state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"name": "größe"}'.encode("cp1252"), "is not UTF-8 text (see byte 12). Save it as UTF-8."),
        ('{"name": "世界"}'.encode("utf-16")[:-1], "is not UTF-16-LE text"),
        (b'{"name": 1,}', "is not JSON: Expecting property name enclosed in double quotes: line 1 column 12"),
        (b'{"name": 1, "name": 2}', 'gives "name" twice, with different values'),
        (b"[" * 50_000, "nested too deeply"),
        (b"[]", "holds no JSON object"),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("line", ["demo --model", "advise", "advise none --profile", "inspect"])
def test_json_that_cannot_be_read_is_named(line, content, message, tmp_path, capsys):
    (file := tmp_path / "a.json").write_bytes(content)
    job = ["--ranks=2", "--seq-len=8", "--batch-size=2"] if line.startswith("advise") else []
    assert cli.main([*line.split(), str(file), *job]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert str(file) in error
