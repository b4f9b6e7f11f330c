"""The oracle is peft's merge of the same model in one process."""

import copy

import peft
import pytest
import torch
import transformers as hf

import meshwright as mw
from tests.integrations.peft.models import EXPERTS, with_lora
from tests.integrations.peft.test_training import wrapped
from tests.parallel.families import assert_same_step, batch_for, build, step
from tests.parallel.training import gradients, whole

long = pytest.mark.long


def parallelize(model):
    return mw.parallelize(model, mw.Mesh({"fsdp": 2, "tp": 2}))


def fully_shard(model):
    return mw.fully_shard(model, mw.Mesh({"fsdp": 4}))


def logits(model, batch):
    with torch.no_grad():
        return whole(model(batch["input_ids"]).logits)


@pytest.mark.parametrize(
    ("order", "wrap", "family", "lora"),
    [
        ("before", parallelize, "Llama", {"use_dora": True, "modules_to_save": ["lm_head"]}),
        ("after", parallelize, "Qwen3-MoE", EXPERTS | {"trainable_token_indices": [4, 30]}),
        pytest.param("after", fully_shard, "GPT-2", {}, marks=long),
        pytest.param("after", parallelize, "Llama", {"use_dora": True, "modules_to_save": ["lm_head"]}, marks=long),
        pytest.param("before", parallelize, "Qwen3", {"target_modules": ["embed_tokens", "lm_head"]}, marks=long),
        pytest.param("before", fully_shard, "GptOss", EXPERTS, marks=long),
        pytest.param("before", fully_shard, "Llama", {"use_dora": True, "trainable_token_indices": [4]}, marks=long),
    ],
)
def test_merging_unmerging_and_exporting(tmp_path, order, wrap, family, lora):
    base, batch = build(family, num_hidden_layers=1), batch_for(family)

    def program(wrap, folder):
        model = wrapped(base, order, lora, wrap)
        found = [logits(model, batch)]
        for change in (model.merge_adapter, model.unmerge_adapter):
            change()
            found += [logits(model, batch), mw.full_state_dict(model)]
        merged = model.merge_and_unload(safe_merge=True)
        with pytest.raises(mw.CheckpointError, match="Export the model that merge_and_unload returned"):
            mw.export(folder, model)
        mw.export(folder, merged)
        return found, logits(merged, batch), step(merged.requires_grad_(), batch)

    found, expected = mw.simulate(program, 4, wrap, tmp_path / "ours")[0], program(lambda x: x, tmp_path / "alone")
    assert_same_step(found, expected)
    opened = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "ours", experts_implementation="eager")
    assert_same_step(logits(opened, batch), expected[1])
    assert (tmp_path / "ours" / "config.json").read_text() == (tmp_path / "alone" / "config.json").read_text()


@pytest.mark.parametrize("wrap", [pytest.param(parallelize, marks=long), fully_shard])
def test_a_stored_adapter_is_opened_on_a_wrapped_model_merged_and_followed_by_another(tmp_path, wrap):
    base, batch = build("Llama", num_hidden_layers=1), batch_for("Llama")
    with_lora(copy.deepcopy(base), modules_to_save=["norm"], use_dora=True).save_pretrained(tmp_path)

    def program(wrap):
        merged = peft.PeftModel.from_pretrained(wrap(copy.deepcopy(base)), tmp_path).merge_and_unload()
        return step(with_lora(merged), batch)

    assert_same_step(mw.simulate(program, 4, wrap)[0], program(lambda x: x))


def test_base_weights_are_not_loaded_under_a_merged_adapter(tmp_path):
    (base := build("Llama")).save_pretrained(tmp_path)
    (model := with_lora(base)).merge_adapter()
    with pytest.raises(mw.CheckpointError, match="unmerge_adapter"):
        mw.load(tmp_path, model)


@pytest.mark.parametrize(
    ("order", "wrap"),
    [
        ("after", parallelize),
        pytest.param("before", fully_shard, marks=long),
        pytest.param("before", parallelize, marks=long),
    ],
)
def test_multihead_attention_trains_and_merges(order, wrap):
    """The oracle is plain torch. peft's own gradient is off, since it changes a weight that backward needs."""
    base = torch.nn.Sequential(torch.nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True)).double()
    x, weights = torch.randn(2, 3, 5, 8).double()

    lora = {"target_modules": ["self_attn"]}

    def program():
        model = wrapped(base, order, lora, wrap)
        (model(x) * weights).sum().backward()
        grads, outputs = gradients(model), []
        for change in (model.merge_adapter, model.unmerge_adapter):
            change()
            outputs.append(whole(model(x)))
        return [grad for name, grad in grads.items() if "lora_" in name], [*outputs, whole(model.merge_and_unload()(x))]

    factors = [p for name, p in with_lora(copy.deepcopy(base), **lora).named_parameters() if "lora_" in name]
    (out_a, out_b, in_a, in_b), attention = factors, base[0].self_attn
    adapted = {
        "0.self_attn.in_proj_weight": attention.in_proj_weight + 3 * in_b @ in_a,
        "0.self_attn.out_proj.weight": attention.out_proj.weight + 3 * out_b @ out_a,
    }
    out = torch.func.functional_call(base, adapted, x)
    expected = list(torch.autograd.grad((out * weights).sum(), factors)), [out] * 3
    assert_same_step(mw.simulate(program, 4)[0], expected)
