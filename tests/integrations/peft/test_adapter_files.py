"""The oracle is what peft itself writes and reads."""

import copy
import json

import huggingface_hub
import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn

import meshwright as mw
from tests.checkpoint.runs import assert_identical
from tests.integrations.peft.models import EXPERTS, two_adapters, with_lora
from tests.parallel.families import build
from tests.parallel.training import tiny_llama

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
        if file.suffix == ".json":  # peft lists a set in any order.
            return (config := json.loads(file.read_text())) | {
                "target_modules": sorted(config.get("target_modules", []))
            }
        return file.read_text()

    return {str(file.relative_to(folder)): read(file) for file in folder.rglob("*") if not file.is_dir()}


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(x, id=name, marks=pytest.mark.long if name in ("plain", "dora") else ())
        for name, x in OPTIONS.items()
    ],
)
def test_export_writes_and_load_reads_what_save_pretrained_writes(tmp_path, options):
    base = tiny_llama(num_hidden_layers=1)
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


def small(**options):
    return with_lora(nn.Sequential(nn.Linear(40, 60)), **{"target_modules": ["0"]} | options)


def tune_and_export(base_folder, folder, ids):
    """The way of a large model: from meta, with more tokens, and for one step."""
    config = hf.AutoConfig.from_pretrained(base_folder)
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config)
    model = mw.parallelize(with_lora(model, trained=False, task_type="CAUSAL_LM"), MESH)
    mw.load(base_folder, model)
    model.resize_token_embeddings(104, mean_resizing=False)
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    mw.export(folder, model)
    return model(ids).logits.full().detach()


@pytest.mark.slow
def test_peft_opens_what_real_processes_have_tuned_with_resized_embeddings(tmp_path, four_processes):
    tiny_llama().save_pretrained(tmp_path / "base")
    ids = torch.tensor([[1, 103, 5], [102, 7, 8]])
    logits = four_processes(tune_and_export, tmp_path / "base", tmp_path / "adapter", ids)[0]
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(104, mean_resizing=False)
    opened = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(opened(ids).logits, logits)
    with opened.disable_adapter():
        assert not torch.allclose(opened(ids).logits, logits, atol=1e-3)


def test_the_frozen_base_is_not_gathered(tmp_path):
    model = small()

    def program():
        sharded = mw.fully_shard(copy.deepcopy(model), mw.Mesh({"fsdp": 2}))
        with mw.trace() as trace:
            mw.export(tmp_path, sharded, dtype=torch.bfloat16, max_file_size=10)
        return [event.shape for event in trace.events if event.shape]

    assert mw.simulate(program, 2)[0] == [(2, 40), (60, 2)]
    assert [x.dtype for x in load_file(tmp_path / "adapter_model.safetensors").values()] == [torch.bfloat16] * 2


@pytest.mark.long
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, init_lora_weights=False, **EXPERTS),
        peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[], init_ia3_weights=False),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_so_it_does_for_experts_and_for_other_methods(tmp_path, config):
    trained = peft.get_peft_model(build("Qwen3-MoE"), copy.deepcopy(config))
    trained.save_pretrained(tmp_path / "theirs")
    fresh = peft.get_peft_model(build("Qwen3-MoE"), copy.deepcopy(config))
    for x in fresh.parameters():
        x.data += x.requires_grad

    def program():
        mw.load(tmp_path / "theirs", model := mw.parallelize(copy.deepcopy(fresh), MESH))
        mw.export(tmp_path / "ours", model)

    mw.simulate(program, 4)
    assert contents(tmp_path / "ours") == contents(tmp_path / "theirs")


def test_adapters_that_transformers_has_injected_are_stored_as_it_stores_them(tmp_path):
    base, config = tiny_llama(num_hidden_layers=1), peft.LoraConfig(r=2, init_lora_weights=False)
    trained, fresh = copy.deepcopy(base), copy.deepcopy(base)
    for model in (trained, fresh):
        model.add_adapter(copy.deepcopy(config))
    trained.save_pretrained(tmp_path / "theirs")
    mw.load(tmp_path / "theirs", fresh)
    mw.export(tmp_path / "ours", fresh)
    opened = peft.PeftModel.from_pretrained(base, tmp_path / "ours").get_base_model()
    assert_identical(opened.state_dict(), trained.state_dict())


def test_an_adapter_that_the_folder_lacks_is_left_alone_and_a_lone_one_may_have_any_name(tmp_path):
    (trained := small()).save_pretrained(tmp_path)
    both = with_lora(small(trained=False), name="ref", target_modules=["0"])
    named = small(trained=False, name="mine")
    expected = both.state_dict() | {name: x for name, x in trained.state_dict().items() if "lora_" in name}
    expected = copy.deepcopy(expected)
    mw.load(tmp_path, both)
    mw.load(tmp_path / "adapter_model.safetensors", named)
    assert_identical(dict(both.state_dict()), dict(expected))
    assert named.get_base_model()[0].lora_B.mine.weight.equal(trained.get_base_model()[0].lora_B.default.weight)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_alpha": 7}, 'has lora_alpha=6, but the adapter "default" has 7'),
        ({"use_rslora": True}, "has use_rslora=False"),
        ({"r": 3}, r"is stored with shape \(2, 40\), but needs \(3, 40\)"),
        ({"use_dora": True}, "lacks .*lora_magnitude_vector"),
    ],
)
def test_an_adapter_of_another_config_is_refused_and_changes_nothing(tmp_path, options, message):
    small().save_pretrained(tmp_path)
    before = copy.deepcopy((model := small(trained=False, **options)).state_dict())
    with pytest.raises(mw.CheckpointError, match=message):
        mw.load(tmp_path, model)
    assert_identical(model.state_dict(), before)


def test_a_whole_model_beside_the_adapter_is_loaded_only_by_its_own_path(tmp_path):
    mw.export(tmp_path, base := nn.Sequential(nn.Linear(40, 60)))
    mw.export(tmp_path, model := small())
    with pytest.warns(UserWarning, match="only the adapter is loaded"):
        mw.load(tmp_path, model)
    assert not model.get_base_model()[0].weight.equal(base[0].weight)
    mw.load(tmp_path / "model.safetensors", model)
    assert model.get_base_model()[0].weight.equal(base[0].weight)


def test_a_hub_name_gives_base_weights_or_an_adapter(tmp_path, monkeypatch):
    mw.export(tmp_path / "base", base := nn.Sequential(nn.Linear(40, 60)))
    (trained := with_lora(base, target_modules=["0"])).save_pretrained(tmp_path / "adapter")

    def download(name, file, revision=None):
        if not (path := tmp_path / name.removeprefix("someone/") / file).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(file)
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    mw.load("someone/base", model := small(trained=False))
    mw.load("someone/adapter", model)
    assert_identical(model.state_dict(), trained.state_dict())


def test_save_pretrained_names_export_also_if_peft_came_after_wrapping(tmp_path):
    def program():
        model = with_lora(mw.parallelize(nn.Sequential(nn.Linear(4, 6)), mw.Mesh({"fsdp": 2})), target_modules=["0"])
        with pytest.raises(mw.UnsupportedError, match=r"Call mw.export\(path, model\)"):
            model.save_pretrained(tmp_path)

    mw.simulate(program, 2)
    assert not list(tmp_path.iterdir())
