"""A model that is built on `meta` with adapters, and then loads its base weights."""

import copy

import peft
import pytest
import torch
from torch import nn

import meshwright as mw
from tests.integrations.peft.models import EXPERTS, with_lora
from tests.parallel.families import batch_for, build
from tests.parallel.training import whole

MESH = mw.Mesh({"fsdp": 2, "tp": 2})
RANDOM = ("lora_A.", "lora_embedding_B.")
CASES = [
    ("Llama", {"use_dora": True, "modules_to_save": ["lm_head", "input_layernorm"]}),
    ("Qwen3-MoE", EXPERTS | {"trainable_token_indices": [1, 30]}),
    pytest.param("Qwen3", {"target_modules": ["embed_tokens", "o_proj"], "use_dora": True}, marks=pytest.mark.long),
    pytest.param("GPT-2", {"use_dora": True}, marks=pytest.mark.long),
    pytest.param("Llama", {"trainable_token_indices": [1, 30]}, marks=pytest.mark.long),
]


def on_meta(base):
    with torch.device("meta"):
        return type(base)(base.config)


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(("family", "lora"), CASES)
def test_it_equals_what_peft_makes_of_the_loaded_model(tmp_path, family, lora, order):
    (base := build(family, num_hidden_layers=1).float().eval()).save_pretrained(tmp_path)
    empty, batch = on_meta(base).eval(), batch_for(family)

    def program():
        model = copy.deepcopy(empty)
        if order == "before":
            model = mw.parallelize(with_lora(model, trained=False, **lora), MESH)
        else:
            model = with_lora(mw.parallelize(model, MESH), trained=False, **lora)
        mw.load(tmp_path, model)
        return mw.full_state_dict(model), model(**batch).logits.full()

    (state, logits), expected = mw.simulate(program, 4)[0], with_lora(base, trained=False, **lora)
    torch.testing.assert_close(logits, expected(**batch).logits, rtol=1e-4, atol=1e-5)
    assert state.keys() == expected.state_dict().keys()
    for name, x in expected.state_dict().items():
        if any(word in name for word in RANDOM):
            assert 0.4 < state[name].std() / x.std() < 2.5, name
        else:
            torch.testing.assert_close(state[name], x, msg=name)


def two_layers():
    return nn.Sequential(nn.Embedding(300, 400), nn.Linear(400, 500))


@pytest.mark.parametrize("init", [True, False, "gaussian", "orthogonal"])
def test_the_matrices_start_with_the_distribution_that_peft_gives_them(init):
    lora = {"r": 8, "init_lora_weights": init, "target_modules": ["1"] if init == "orthogonal" else ["0", "1"]}
    with torch.device("meta"):
        empty = with_lora(two_layers(), trained=False, **lora)
    state = mw.simulate(lambda: mw.full_state_dict(mw.fully_shard(copy.deepcopy(empty), mw.Mesh({"fsdp": 2}))), 2)[0]
    for name, x in with_lora(two_layers(), trained=False, **lora).state_dict().items():
        if "lora_" in name:
            torch.testing.assert_close(state[name].std(), x.std(), rtol=0.1, atol=0)
            assert state[name].abs().max() <= 1.6 * x.abs().max()
    if init == "orthogonal":
        first, second = (state[f"base_model.model.1.lora_{side}.default.weight"] for side in "AB")
        assert (second @ first).abs().max() < 1e-6


def test_no_rank_holds_or_receives_a_whole_weight(tmp_path):
    mw.export(tmp_path, two_layers())
    with torch.device("meta"):
        empty = with_lora(two_layers(), trained=False, target_modules=["1"], modules_to_save=["0"])

    def program():
        with mw.trace() as trace:
            mw.load(tmp_path, model := mw.fully_shard(copy.deepcopy(empty), mw.Mesh({"fsdp": 4})))
        assert all(x.to_local().untyped_storage().nbytes() == x.numel() for x in model.parameters())
        return max(event.bytes_received for event in trace.events)

    assert max(mw.simulate(program, 4)) < 10_000  # The random state is the largest.


@pytest.mark.parametrize("paths", [("base", "adapter"), ("adapter", "base")], ids="-".join)
def test_the_base_weights_leave_a_trained_adapter_alone(tmp_path, paths):
    lora = {"target_modules": ["1"], "modules_to_save": ["0"], "use_dora": True}
    mw.export(tmp_path / "base", base := two_layers())
    (trained := with_lora(base, **lora)).save_pretrained(tmp_path / "adapter")
    with torch.device("meta"):
        empty = with_lora(two_layers(), trained=False, **lora)

    def program():
        model = mw.fully_shard(copy.deepcopy(empty), mw.Mesh({"fsdp": 2}))
        for path in paths:
            mw.load(tmp_path / path, model)
        return mw.full_state_dict(model)

    torch.testing.assert_close(mw.simulate(program, 2)[0], trained.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [mw.parallelize, mw.fully_shard])
@pytest.mark.parametrize("init", ["pissa", pytest.param("olora", marks=pytest.mark.long)])
@pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning")  # Each rank decomposes the whole weight.
def test_an_initialization_from_the_base_weights_needs_them_first(tmp_path, init, wrap):
    mw.export(tmp_path, base := two_layers())
    lora = {"trained": False, "target_modules": ["1"], "init_lora_weights": init}
    with torch.device("meta"):
        empty = with_lora(two_layers(), **lora)
    ids, mesh = torch.tensor([[1, 2]]), mw.Mesh({"fsdp": 2})

    def program():
        model = wrap(copy.deepcopy(empty), mesh)
        with pytest.raises(mw.CheckpointError, match=f"init_lora_weights='{init}', which needs the base weights"):
            mw.load(tmp_path, model)
        with pytest.raises(mw.LayoutError, match=r"lora_A.default.weight.*came from meta and got no values"):
            model(ids)
        model = with_lora(wrap(copy.deepcopy(base), mesh), **lora)
        return whole(model(ids)), mw.full_state_dict(model)

    out, state = mw.simulate(program, 2)[0]
    torch.testing.assert_close(out, base(ids))
    torch.testing.assert_close(state, with_lora(base, **lora).state_dict())


def test_another_method_gets_no_values_that_peft_would_not_give():
    with torch.device("meta"):
        empty = peft.get_peft_model(two_layers(), peft.IA3Config(target_modules=["1"], feedforward_modules=[]))
    with pytest.raises(mw.LayoutError, match=r"ia3_l.default came from meta and got no values"):
        mw.simulate(lambda: mw.parallelize(copy.deepcopy(empty), mw.Mesh({"fsdp": 2}))(torch.tensor([[1]])), 2)
