"""The oracle is what peft itself writes and reads."""

import copy
import json

import pytest
from safetensors.torch import load_file

import meshwright as mw
from tests.checkpoint.runs import assert_identical
from tests.integrations.peft.models import two_adapters, with_lora
from tests.parallel.training import tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")

MESH = mw.Mesh({"fsdp": 2, "tp": 2})
OPTIONS = {
    "plain": {"task_type": "CAUSAL_LM"},
    "modules_to_save": {"modules_to_save": ["lm_head", "norm"]},
    "embeddings": {"target_modules": ["embed_tokens", "v_proj"]},
    "trainable tokens": {"trainable_token_indices": [1, 7]},
    "dora": {"use_dora": True},
}


def contents(folder):
    def read(file):
        if file.suffix == ".safetensors":
            return {key: (x.dtype, x.tolist()) for key, x in load_file(file).items()}
        return json.loads(file.read_text()) if file.suffix == ".json" else file.read_text()

    return {str(file.relative_to(folder)): read(file) for file in folder.rglob("*") if not file.is_dir()}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_export_writes_and_load_reads_what_save_pretrained_writes(tmp_path, options):
    base = tiny_llama()
    trained, fresh = two_adapters(base, **options), two_adapters(base, trained=False, **options)
    trained.save_pretrained(tmp_path / "theirs")
    expected = contents(tmp_path / "theirs")
    with_lora(tiny_llama(), r=5).save_pretrained(tmp_path / "theirs" / "checkpoint-3")

    def program():
        model = mw.parallelize(copy.deepcopy(fresh), MESH)
        mw.load(tmp_path / "theirs", model)
        mw.export(tmp_path / "ours", model)
        return mw.full_state_dict(model)

    assert_identical(mw.simulate(program, 4)[0], trained.state_dict())
    assert contents(tmp_path / "ours") == expected
