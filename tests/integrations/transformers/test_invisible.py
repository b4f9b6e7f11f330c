"""A wrapped model sees the config that it was loaded with, and takes the branches that it takes on one device."""

import copy
import pickle
from functools import cache
from math import prod

import pytest
import torch
import transformers as hf

import meshwright as mw
from tests.parallel.families import assert_same_step, batch_for, build, step
from tests.parallel.training import gradients, whole

SMALL = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 14, "num_hidden_layers": 2, "pad_token_id": 0}
SMALL |= {"bos_token_id": 1, "eos_token_id": 2, "num_attention_heads": 4, "experts_implementation": "eager"}
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 8}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 6, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
LATENT = SMALL | ROUTED | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 6}
# With few heads, the indexer's ReLU would make many scores 0, and the choice among those is arbitrary.
LATENT |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "index_topk": 4, "index_head_dim": 8, "index_n_heads": 32}
QWEN = GROUPED | {"layer_types": ["indexed_attention"] * 2, "hc_count": 2, "hc_lowrank": 4, "indexer_n_heads": 32}
QWEN |= {"indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 4, "indexer_compress_ratio": 2}
QWEN_MOE = QWEN | {"moe_intermediate_size": 6, "shared_expert_intermediate_size": 6, "num_experts": 4}
QWEN_MOE |= {"num_experts_per_tok": 2}
MINIMAX = GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2, "dense_intermediate_size": 6, "rotary_dim": 4}
MINIMAX |= {"shared_intermediate_size": 6, "index_n_heads": 2, "index_head_dim": 8, "index_block_size": 2}
MINIMAX |= {"index_topk_blocks": 2, "layer_types": ["full_attention", "indexed_attention"]}
KOLIBRI = GROUPED | {"moe_intermediate_size": 6, "num_experts_per_tok": 2, "num_local_experts": 4, "sliding_window": 4}
KOLIBRI |= {"shared_expert_intermediate_size": 6, "layer_types": ["sliding_attention", "indexed_attention"]}
KOLIBRI |= {"index_layers": [1], "kv_source_layers": [0, 1], "index_topk": 4, "index_pool_size": 8}
KOLIBRI |= {"index_compression": 2, "index_num_heads": 8, "index_num_local_tokens": 1, "index_num_sink_tokens": 1}
KOLIBRI |= {"mlp_only_layers": [0], "mlp_only_intermediate_size": 6, "head_dim": 16, "num_attention_heads": 16}
GEMMA4 = GROUPED | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 4, "global_head_dim": 8}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"vocab_size_per_layer_input": 37, "hidden_size_per_layer_input": 4}
UPCAST = {"vocab_size": 37, "n_embd": 16, "n_layer": 2, "n_head": 4, "reorder_and_upcast_attn": True}
UPCAST |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 1, "eos_token_id": 2}

BRANCHING = {
    "deepseek_v32": LATENT,
    "minimax_m3_vl_text": MINIMAX,
    "gpt2": UPCAST,
    "gemma4_text": GEMMA4,
    "glm_moe_dsa": LATENT,
    "axk2": LATENT | {"gated_norm_rank": 4},
    "hy_v4": LATENT,
    "hy_v4_vl_text": LATENT | {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 0]}},
    "dots3_note_text": LATENT | {"shared_experts_intermediate_size": 6},
    "glm5_next_text": LATENT | {"qk_rope_head_dim": 0, "layer_types": ["indexed_attention"] * 2, "index_kpool": 2},
    "mistral_large4_text": LATENT,
    "kolibri1_1": KOLIBRI,
    "qwen4_text": QWEN,
    "qwen4_moe_text": QWEN_MOE,
    "qwen4_exp_text": QWEN_MOE,
}
"""These model types compare the name of their attention with "sdpa" or "eager" while they run."""


@cache
def _built(kind, attention):
    if kind not in hf.CONFIG_MAPPING:
        pytest.skip(f"This version of transformers has no {kind}.")
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, **BRANCHING[kind])
    model_class = getattr(hf, type(config).__name__.replace("Config", "Model"))
    if attention == "sdpa" and not model_class._supports_sdpa:
        pytest.skip(f"{kind} has no sdpa.")
    model = model_class._from_config(config, attn_implementation=attention)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def left_padded():
    mask = (torch.arange(12) >= torch.tensor([[0], [3], [5]])).long()
    return {"input_ids": batch_for("Llama", 3, 12)["input_ids"], "attention_mask": mask}


def states_and_gradients(model, batch, sizes=None, options=None):
    model = mw.parallelize(model, mw.Mesh(sizes), **options or {}) if sizes else model
    states = model(**batch).last_hidden_state
    (states * torch.linspace(-1, 1, states.numel()).view(states.shape).mul(50).sin()).mean().backward()
    return {"states": whole(states), **gradients(model)}


def compare(kind, attention, sizes, **options):
    model = copy.deepcopy(_built(kind, attention))
    found = mw.simulate(states_and_gradients, prod(sizes.values()), model, left_padded(), sizes, options)
    torch.testing.assert_close(found[-1], states_and_gradients(model, left_padded()), rtol=1e-3, atol=2e-5)


QUICK = [("deepseek_v32", "sdpa", {"cp": 2}), ("minimax_m3_vl_text", "sdpa", {"dp": 1}), ("gpt2", "eager", {"tp": 2})]
SLOW = [(kind, "sdpa" if kind != "hy_v4" else "eager", {"dp": 1}) for kind in BRANCHING if kind != "gpt2"]
ALL = [
    (kind, attention, sizes)
    for kind in BRANCHING
    for attention in ("sdpa", "eager")
    for sizes in ({"dp": 1}, {"cp": 2}, {"tp": 2}, {"fsdp": 2})
]


@pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning")
@pytest.mark.parametrize(
    ("kind", "attention", "sizes"),
    [pytest.param(*x, marks=[] if x in QUICK else pytest.mark.slow if x in SLOW else pytest.mark.long) for x in ALL],
    ids=str,
)
def test_models_that_branch_on_the_name_of_their_attention(kind, attention, sizes):
    compare(kind, attention, sizes)


@pytest.mark.parametrize(
    "sizes",
    [{"fsdp": 2}, *(pytest.param(x, marks=pytest.mark.slow) for x in ({"dp": 1}, {"cp": 2}, {"tp": 2}))],
    ids=str,
)
def test_recompute_where_layers_share_keys_and_values(sizes):
    compare("gemma4_text", "sdpa", sizes, recompute=True)


def masks_seen(model, batch):
    seen = []
    with model.model.layers[0].register_forward_pre_hook(
        lambda *call: seen.append(call[2]["attention_mask"]), with_kwargs=True
    ):
        return step(model, batch), [type(mask).__name__ for mask in seen]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_config_stays_and_a_plain_model_that_shares_it_is_unaffected(attention):
    def program(model, batch):
        plain = type(model)(model.config)
        before, expected = copy.deepcopy(vars(model.config)), masks_seen(plain, batch)
        plain.zero_grad()
        mw.parallelize(model, mw.Mesh({"cp": 2}), recompute=True)
        assert masks_seen(model, batch)[1] == masks_seen(pickle.loads(pickle.dumps(model)), batch)[1] == ["CompactMask"]
        assert vars(model.config) == before and type(model.config._attn_implementation) is str
        found = masks_seen(plain, batch)
        torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0)
        assert found[1] == expected[1] == ["Tensor"]

    batch = left_padded() | {"labels": left_padded()["input_ids"]}
    mw.simulate(program, 2, build("Llama", attn_implementation=attention).float(), batch)


@pytest.mark.slow
def test_a_plain_model_still_compiles_to_one_graph():
    batch, model = left_padded(), build("Llama", use_cache=False)
    mw.simulate(lambda model: mw.parallelize(model, mw.Mesh({"dp": 1}))(**batch), 1, model)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(**batch).logits, model(**batch).logits)


def test_the_attention_may_be_changed_after_wrapping():
    def program(model, batch):
        mw.parallelize(model, mw.Mesh({"cp": 2})).set_attn_implementation("eager")
        found = masks_seen(model, batch)
        model.set_attn_implementation("paged|eager")
        with pytest.raises(mw.UnsupportedError, match='eager" cannot take DistTensors'):
            model(**batch)
        return found

    model, batch = build("Llama").float(), left_padded() | {"labels": left_padded()["input_ids"]}
    found, masks = mw.simulate(program, 2, model, batch)[0]
    model.set_attn_implementation("eager")
    assert_same_step(found, step(model, batch))
    assert masks == ["CompactMask"]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_function_that_the_user_has_put_in_the_librarys_place_still_runs(attention, monkeypatch):
    modeling = hf.models.llama.modeling_llama
    own = modeling.eager_attention_forward if attention == "eager" else hf.AttentionInterface()["sdpa"]

    def sharper(module, query, *args, **kwargs):
        return own(module, 3 * query, *args, **kwargs)

    monkeypatch.setattr(modeling, "eager_attention_forward", sharper)
    monkeypatch.setitem(hf.AttentionInterface._global_mapping, "sdpa", sharper)
    model, batch = build("Llama", attn_implementation=attention), batch_for("Llama")
    found = mw.simulate(lambda model: step(mw.parallelize(model, mw.Mesh({"tp": 2})), batch), 2, model)
    assert_same_step(found[0], step(model, batch))


def continuing(model):
    ids = batch_for("Llama")["input_ids"]
    return {
        "input_ids": ids[:, 4:],
        "labels": ids[:, 4:],
        "past_key_values": model(ids[:, :4], use_cache=True).past_key_values,
    }


def packed_with_the_default_cache(model):
    return batch_for("Llama") | {"position_ids": (torch.arange(11) % 4).expand(3, -1)}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("batch", [continuing, packed_with_the_default_cache])
def test_recompute_gives_way_to_a_call_whose_result_depends_on_the_cache(batch):
    def program(model):
        mw.parallelize(model, mw.Mesh({"fsdp": 2}), recompute=True)
        found = step(model, batch(model))
        assert model.model.layers[0].gradient_checkpointing
        return found

    with pytest.warns(UserWarning, match="recompute=True saves no memory in this call"):
        found = mw.simulate(program, 2, model := build("Llama"))
    assert_same_step(found[0], step(model, batch(model)))


class WithHead(torch.nn.Module):
    def __init__(self, as_block):
        super().__init__()
        self.body = torch.nn.Sequential(build("Llama")) if as_block else build("Llama")
        width = next(x for x in self.modules() if hasattr(x, "config")).config.vocab_size
        self.head = torch.nn.Sequential(torch.nn.Linear(width, 5), torch.nn.Linear(5, 3)).double()

    def forward(self, input_ids, labels):
        logits = self.head(self.body(input_ids).logits)
        return {"loss": logits.square().mean(), "logits": logits}


@pytest.mark.parametrize("as_block", [False, True])
def test_recompute_of_a_module_that_holds_a_transformers_model_and_other_blocks(as_block):
    def program(model):
        calls, last = [], model.head[1]
        last.forward = lambda x: calls.append("head") or torch.nn.Linear.forward(last, x)
        norm = next(x for name, x in model.named_modules() if name.endswith("layers.0.input_layernorm"))
        norm.register_forward_hook(lambda *_: calls.append("layer"))
        return step(mw.parallelize(model, mw.Mesh({"fsdp": 2}), recompute=True), batch_for("Llama")), calls

    found, calls = mw.simulate(program, 2, model := WithHead(as_block).train())[0]
    assert calls == ["layer", "head", "head", "layer"]
    assert_same_step(found, step(model, batch_for("Llama")))


def read(mask):
    mask.sum()


def write_through_a_view(mask):
    mask[:, :, 5:, 5].fill_(False)


def write_to_an_alias(mask):
    mask.detach().logical_or_(torch.arange(12) == 11)


@pytest.mark.parametrize(
    ("use", "recompute"), [(read, True), (write_through_a_view, False), (write_to_an_alias, False)]
)
def test_a_later_layer_may_compute_with_the_mask(use, recompute):
    model, batch = build("Llama", use_cache=False), left_padded() | {"labels": left_padded()["input_ids"]}
    model.model.layers[1].register_forward_pre_hook(lambda *call: use(call[2]["attention_mask"]), with_kwargs=True)
    found = mw.simulate(lambda x: step(mw.parallelize(x, mw.Mesh({"cp": 2}), recompute=recompute), batch), 2, model)
    assert_same_step(found[0], step(model, batch))
