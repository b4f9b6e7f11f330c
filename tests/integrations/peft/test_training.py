"""The oracle is the same model with the same adapters in one process."""

import copy
from collections import Counter
from math import prod

import peft
import pytest
import torch
from torch import nn

import meshwright as mw
from tests.integrations.peft.models import EXPERTS, with_lora
from tests.parallel.families import assert_same_step, batch_for, build, step
from tests.parallel.training import gradients

slow, long = pytest.mark.slow, pytest.mark.long
TABLES = {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}
COPIES = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head", "mlp"]}
TOKENS = {"target_modules": ["q_proj"], "trainable_token_indices": [30, 3, 4, 5, 6, 7, 8]}
SEQUENCE = {"sequence_parallel": True}


def wrapped(base, order, lora, wrap):
    model = copy.deepcopy(base)
    return wrap(with_lora(model, **lora)) if order == "before" else with_lora(wrap(model), **lora)


def parallel_step(base, order, lora, sizes, options, batch):
    model = wrapped(base, order, lora, lambda model: mw.parallelize(model, mw.Mesh(sizes), **options))
    with mw.strict():
        return step(model, batch)


def check_step(run, family, order, lora, sizes, options):
    base, batch = build(family), batch_for(family)
    found = run(parallel_step, base, order, lora, sizes, options, batch)
    assert_same_step([found[0], found[-1]], [step(with_lora(base, **lora), batch)] * 2)


def simulated(sizes):
    return lambda function, *args: mw.simulate(function, prod(sizes.values()), *args)


CASES = [
    ("Llama", {}, {"fsdp": 2, "tp": 2}, SEQUENCE),
    ("Llama", {"bias": "all"}, {"dp": 2, "cp": 2}, {"recompute": True}),
    ("Qwen3-MoE", EXPERTS, {"ep": 2, "fsdp": 2}, {}),
    ("Llama", {"use_dora": True}, {"tp": 3}, {}),
    ("Llama", TOKENS, {"tp": 2, "fsdp": 2}, {}),
    ("Qwen3", COPIES, {"tp": 2, "fsdp": 2}, {}),
    ("Qwen3", TABLES, {"tp": 2, "cp": 2}, SEQUENCE),
    ("GPT-2", {"lora_bias": True}, {"tp": 2, "fsdp": 2}, {"recompute": True}),
    ("GptOss", EXPERTS, {"ep": 3, "tp": 2}, {"recompute": True}),
    ("Qwen3-MoE", EXPERTS, {"fsdp": 2, "tp": 2}, {"expert_mesh": mw.Mesh({"ep": 4})}),
    ("Qwen3-MoE", {"target_modules": [], "target_parameters": ["gate.weight", "o_proj.weight"]}, {"tp": 2}, {}),
    ("Phi3", {"use_dora": True}, {"tp": 2, "cp": 2, "fsdp": 2}, SEQUENCE),
    ("Llama", COPIES | {"ensure_weight_tying": True}, {"tp": 2, "fsdp": 2}, {}),
    ("Llama", TABLES | {"ensure_weight_tying": True}, {"tp": 2, "fsdp": 2}, {}),
    ("BERT", {}, {"tp": 2, "dp": 2}, {}),
    ("ViT", {"target_modules": ["projection"], "modules_to_save": ["classifier"]}, {"fsdp": 3}, {}),
    ("Llama", {}, {"tp": 2, "fsdp": 2}, {"compile": {"backend": "eager"}}),
    ("Qwen3-MoE", EXPERTS, {"ep": 2}, {"compile": {"backend": "eager"}}),
    ("Llama", {}, {"tp": 2, "cp": 2}, SEQUENCE | {"recompute": {"*": "selective", "model.layers.1": True}}),
]


@pytest.mark.parametrize(
    ("order", "family", "lora", "sizes", "options"),
    [
        pytest.param(order, *case, id=f"{order}-{i}-{case[0]}", marks=() if i < 6 and i % 2 == j else long)
        for i, case in enumerate(CASES)
        for j, order in enumerate(["before", "after"])
    ],
)
def test_a_step_is_that_of_one_process(order, family, lora, sizes, options):
    check_step(simulated(sizes), family, order, lora, sizes, options)


@long
def test_so_it_is_on_real_processes(four_processes):
    check_step(four_processes, "Qwen3-MoE", "after", EXPERTS | {"target_modules": "all-linear"}, {"tp": 2, "ep": 2}, {})


@pytest.mark.parametrize(
    ("order", "family", "lora"),
    [
        ("after", "Qwen3-MoE", EXPERTS | {"modules_to_save": ["lm_head"]}),
        ("after", "Llama", TOKENS | {"use_dora": True}),
        pytest.param("before", "GptOss", EXPERTS, marks=long),
        pytest.param("before", "Llama", TOKENS | {"use_dora": True}, marks=long),
    ],
)
def test_under_fully_shard_the_gradients_are_those_of_all_batches(order, family, lora):
    base, ids = build(family), batch_for(family, rows=2)["input_ids"]

    def program():
        model = wrapped(base, order, lora, lambda model: mw.fully_shard(model, mw.Mesh({"fsdp": 2})))
        held = list(model.parameters())  # As by an optimizer that is made before the first call.
        for _ in range(2):
            model(own := ids[mw.rank(), None], labels=own).loss.div(2).backward()
        assert list(map(id, model.parameters())) == list(map(id, held))
        return gradients(model)

    found, model = mw.simulate(program, 2)[1], with_lora(base, **lora)
    model(ids, labels=ids).loss.backward()
    assert_same_step(found, gradients(model))


def is_large(event):
    """The smallest that counts is the embedding. Routed tokens have no shape."""
    return event.bytes_received > 1000 if event.shape is None else prod(event.shape) >= 37 * 12


def large_collectives(model, batch):
    """Count all but the collectives of a few numbers for each token, and those of the adapters' gradients."""
    model.get_input_embeddings().register_forward_hook(lambda module, args, out: out.requires_grad_())
    with torch.no_grad():
        model(**batch)
    with mw.trace() as trace:
        model(**batch).loss.backward()
    return Counter((x.shape, str(x.src), str(x.dst)) for x in trace.events if is_large(x))


@pytest.mark.parametrize(
    ("order", "family", "lora", "options"),
    [
        ("before", "Llama", {"lora_dropout": 0.3}, SEQUENCE),
        ("after", "GPT-2", {"lora_dropout": 0.3}, {}),
        ("after", "Qwen3", TABLES | {"modules_to_save": ["mlp"]}, SEQUENCE),
        pytest.param("before", "Llama", TOKENS | {"use_dora": True}, {}, marks=slow),
        pytest.param("before", "Qwen3", COPIES, {}, marks=slow),
        pytest.param("after", "Qwen3-MoE", EXPERTS, {}, marks=slow),
    ],
)
def test_adapters_add_no_large_collective(order, family, lora, options):
    base, batch = build(family, num_hidden_layers=1), batch_for(family, rows=4, length=16)

    def wrap(model):
        return mw.parallelize(model, mw.Mesh({"tp": 2}), **options)

    def program():
        counts = [large_collectives(wrap(copy.deepcopy(base).requires_grad_(False)), batch)]
        counts.append(large_collectives(model := wrapped(base, order, lora, wrap), batch))
        with model.disable_adapter():
            counts.append(large_collectives(model, batch))
        if "modules_to_save" not in lora and "trainable_token_indices" not in lora:
            with_lora(model, name="second", **lora).base_model.set_adapter(["default", "second"])
            counts.append(large_collectives(model, batch))
        return counts

    plain, *adapted = mw.simulate(program, 2)[0]
    assert plain.total() >= 6 and adapted == [plain] * len(adapted)


def test_an_adapter_is_split_as_its_base_layer():
    base = build("Qwen3-MoE")

    def program(order):
        plan = {"model.layers.1.self_attn.q_proj.weight": "_, _"}
        lora = EXPERTS | {"target_modules": ["q_proj", "o_proj"]}
        model = wrapped(base, order, lora, lambda model: mw.parallelize(model, mw.Mesh({"tp": 2}), plan=plan))
        mw.full_state_dict(model)
        return [tuple(x.to_local().shape) for name, x in model.named_parameters() if "lora_" in name]

    # A rank has 3 of 6 heads of size 4, and 3 of 5 experts.
    o_proj, experts = [(2, 12), (12, 2)], [(6, 12), (12, 6), (6, 6), (12, 6)]
    expected = [(2, 12), (12, 2), *o_proj, *experts, (2, 12), (24, 2), *o_proj, *experts]
    assert [mw.simulate(program, 2, order)[0] for order in ("before", "after")] == [expected] * 2


def test_adapters_are_switched_combined_disabled_and_deleted():
    base, batch = build("Llama", num_hidden_layers=1), batch_for("Llama")

    def program(wrap):
        model, steps = with_lora(wrap(copy.deepcopy(base)), modules_to_save=["norm"]), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for active in (["default"], ["ref"], ["default", "ref"]):
            if "ref" in active and "ref" not in model.peft_config:
                with_lora(model, name="ref", target_modules=["v_proj", "down_proj"])
            model.base_model.set_adapter(active)
            steps.append(step(model, batch))
            optimizer.step()
            model.zero_grad()
        with model.disable_adapter(), torch.no_grad():
            steps.append(model(**batch).loss.item())
        model.delete_adapter("ref")
        return steps, step(model, batch), model.generate(batch["input_ids"], max_new_tokens=2, do_sample=False)

    found = mw.simulate(program, 4, lambda model: mw.parallelize(model, mw.Mesh({"fsdp": 2, "tp": 2})))[0]
    assert_same_step(found, program(lambda model: model))


def test_dropout_in_an_adapter_does_not_depend_on_the_mesh():
    base, batch = build("Llama", num_hidden_layers=1), batch_for("Llama")
    meshes = [({"dp": 1}, {}), ({"tp": 2, "cp": 2}, SEQUENCE)]
    alone, split = (simulated(x)(parallel_step, base, "before", {"lora_dropout": 0.5}, x, y, batch) for x, y in meshes)
    assert_same_step(split[0], alone[0])
    assert abs(alone[0]["loss"] - step(with_lora(base), batch)["loss"]) > 1e-4


@pytest.mark.parametrize("wrap", [mw.parallelize, mw.fully_shard])
@pytest.mark.parametrize("order", ["before", "after"])
def test_frozen_weights_get_no_gradients_or_master_copies_until_they_are_unfrozen(wrap, order):
    base, x = nn.Sequential(nn.Sequential(nn.Linear(64, 64))).bfloat16(), torch.ones(2, 64)

    def reduced_bytes(model):
        loss = model(x).sum()
        with mw.trace() as trace:
            loss.backward()
        return sum(event.bytes_received for event in trace.events if "reducing" in event.operator)

    def program():
        mesh, lora = mw.Mesh({"fsdp": 2}), {"target_modules": ["0.0"]}
        model = wrapped(base, order, lora, lambda model: wrap(model, mesh, compute_dtype=torch.bfloat16))
        layer, frozen = model.get_base_model()[0][0], reduced_bytes(model)
        assert (layer.weight.dtype, layer.weight.grad) == (torch.bfloat16, None)
        assert layer.weight.to_local().untyped_storage().nbytes() == 32 * 64 * 2
        assert layer.lora_A.default.weight.grad.dtype == torch.float32
        layer.weight.requires_grad_()
        unfrozen = reduced_bytes(model)
        assert layer.weight.dtype == layer.weight.grad.dtype == torch.float32
        return frozen, unfrozen

    frozen, unfrozen = mw.simulate(program, 2)[0]
    # A rank gets half of each float32 gradient, and under fully_shard a flag for each that says if it was used.
    assert 2 * 64 * 4 <= frozen <= 2 * 64 * 4 + 8
    assert 32 * 64 * 4 <= unfrozen - frozen <= 32 * 64 * 4 + 4


def test_a_master_copy_that_holds_an_update_is_kept():
    base = nn.Sequential(nn.Sequential(nn.Linear(4, 4))).bfloat16()

    def program():
        model = mw.fully_shard(copy.deepcopy(base), mw.Mesh({"fsdp": 2}), compute_dtype=torch.bfloat16)
        (layer := model[0][0]).weight.detach().to_local().add_(1e-5 * mw.rank())
        with_lora(model, target_modules=["0.0"])(torch.ones(1, 4))
        return layer.weight.dtype, layer.bias.dtype

    assert mw.simulate(program, 2) == [(torch.float32, torch.bfloat16)] * 2


@long
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(init_ia3_weights=False),
        peft.LoHaConfig(r=2, target_modules=["q_proj", "down_proj"], init_weights=False),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_other_methods_give_the_result_of_one_process(order, config):
    base, batch = build("Llama"), batch_for("Llama")
    reference = peft.get_peft_model(copy.deepcopy(base), copy.deepcopy(config)).double()

    def program():
        mesh = mw.Mesh({"fsdp": 2, "tp": 2})
        if order == "before":
            return step(mw.parallelize(copy.deepcopy(reference), mesh), batch)
        model = peft.get_peft_model(mw.parallelize(copy.deepcopy(base), mesh), copy.deepcopy(config)).double()
        model.load_state_dict(reference.state_dict())
        return step(model, batch)

    assert_same_step(mw.simulate(program, 4)[0], step(reference, batch))
