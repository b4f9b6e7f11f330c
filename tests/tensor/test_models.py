"""Models of transformers, unchanged and with their dropout, train with no fallback once a few tensors have layouts."""

import re

import pytest
import torch
import transformers as hf

import meshwright as mw
from tests.layouts import on

SIZES = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 4, "intermediate_size": 24}
IDS = torch.arange(3 * 7).view(3, 7) * 5 % 31
TEXT = {"input_ids": IDS, "labels": IDS, "attention_mask": (torch.arange(7) < torch.tensor([[7], [4], [6]])).long()}
IMAGES = {"pixel_values": torch.arange(3 * 3 * 8 * 8).view(3, 3, 8, 8).double().sin(), "labels": IDS[:, 0] % 2}
MODELS = {
    "llama": (hf.LlamaForCausalLM, hf.LlamaConfig(vocab_size=31, num_key_value_heads=2, **SIZES), TEXT),
    "gpt2": (hf.GPT2LMHeadModel, hf.GPT2Config(vocab_size=31, n_layer=1, n_embd=16, n_head=4, n_positions=8), TEXT),
    "bert": (hf.BertForMaskedLM, hf.BertConfig(vocab_size=31, **SIZES), TEXT),
    "vit": (hf.ViTForImageClassification, hf.ViTConfig(image_size=8, patch_size=4, **SIZES), IMAGES),
}
WEIGHTS = [
    (r"c_attn\.weight", "_, sections(tp)[16, 16, 16]"),
    (r"(c_fc|o_proj|down_proj|output\.dense|fc2)\.weight", "_, tp"),
    (
        r"(_proj|query|key|value|intermediate\.dense|fc1|embed_tokens|wte|word_embeddings|lm_head|projection)\.weight",
        "tp",
    ),
]


def train(model, batch, sizes):
    """The losses, and the first gradients. With no `sizes`, on plain tensors."""
    placed = {}
    for name, weight in list(model.named_parameters(remove_duplicate=False)) if sizes else ():
        text = next((text for pattern, text in WEIGHTS if re.search(pattern, name)), "_")
        placed.setdefault(weight, torch.nn.Parameter(mw.distribute(weight.detach(), on(sizes, text))))
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, placed[weight])
    batch = {name: mw.distribute(x, on(sizes, "dp")) if sizes else x for name, x in batch.items()}
    optimizer, losses, grads = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), [], None
    torch.manual_seed(0)
    with mw.strict():
        for _ in range(2):
            loss = model(**batch).loss
            loss.backward()
            grads = grads or [p.grad.full() if sizes else p.grad.clone() for p in model.parameters()]
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses, grads


@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_two_steps_on_dp_by_tp_equal_one_device(name, dropout):
    kind, config, batch = MODELS[name]
    model = kind(config).double().train(dropout)
    # The random stream is the library's, so with dropout one device is a mesh of one rank.
    [expected] = mw.simulate(train, 1, model, batch, {"dp": 1, "tp": 1} if dropout else None)
    found = mw.simulate(train, 4, model, batch, {"dp": 2, "tp": 2})
    # transformers computes its norms and losses in float32.
    torch.testing.assert_close(found, [expected] * 4, rtol=1e-5, atol=1e-6)


def scaled_steps(sharded):
    """In the second step, the gradient overflows in the last row of the weight alone."""
    torch.manual_seed(0)
    model, scaler = torch.nn.Linear(3, 5), torch.amp.GradScaler("cpu", init_scale=8)
    model = mw.fully_shard(model, mw.Mesh({"fsdp": 4})) if sharded else model
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.1), []
    for last in (1, 1e38, 1):
        optimizer.zero_grad()
        scaler.scale((model(torch.ones(2, 3)) * torch.tensor([1, 1, 1, 1, last])).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        found.append((scaler.get_scale(), model.weight.tolist()))
    return found


def test_grad_scaler_skips_a_step_on_all_ranks_or_on_none(four_processes):
    expected = scaled_steps(False)
    assert [scale for scale, _ in expected] == [8, 4, 4]
    torch.testing.assert_close(four_processes(scaled_steps, True), [expected] * 4)


@pytest.mark.parametrize("sizes", [{"fsdp": 2}, {"tp": 2}, {"cp": 2}])
@pytest.mark.parametrize("pin_memory", [False, True])
def test_saved_tensors_may_be_moved_to_the_cpu(sizes, pin_memory):
    """With pinned memory, torch copies each one into a plain tensor."""

    def step(model, sizes):
        model = mw.parallelize(model, mw.Mesh(sizes)) if sizes else model
        with torch.autograd.graph.save_on_cpu(pin_memory=pin_memory):
            loss = model(**TEXT).loss
        loss.backward()
        return [p.grad.full() if sizes else p.grad for p in model.parameters()]

    model = hf.LlamaForCausalLM(MODELS["llama"][1]).double()
    torch.testing.assert_close(mw.simulate(step, 2, model, sizes), [step(model, None)] * 2, rtol=1e-5, atol=1e-6)
