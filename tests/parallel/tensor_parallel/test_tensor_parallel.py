"""Which parameters tp splits, and what it sends."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import meshwright as mw
from tests.parallel.families import assert_same_step, batch_for, build, compare, step
from tests.parallel.training import tiny_llama


def layouts(model, sizes, **options):
    """The split parameters outside the second block, by the last two parts of their modules' names."""

    def program(model):
        named = mw.parallelize(model, mw.Mesh(sizes), **options).named_parameters()
        return {".".join(n.split(".")[-3:]): str(p.layout) for n, p in named if p.layout.dims and ".1." not in n}

    return mw.simulate(program, mw.Mesh(sizes).size, model)[0]


def test_heads_that_do_not_divide_are_split_by_whole_kv_groups():
    found = layouts(tiny_llama(), {"tp": 2})
    assert [found[f"self_attn.{name}_proj.weight"] for name in "qkvo"] == [
        "tp[24, 12]",
        "tp[8, 4]",
        "tp[8, 4]",
        "_, tp[24, 12]",
    ]
    assert [found[name] for name in ("model.embed_tokens.weight", "mlp.up_proj.weight", "mlp.down_proj.weight")] == [
        "tp",
        "tp",
        "_, tp",
    ]


def test_with_fewer_kv_heads_than_ranks_queries_are_split_and_keys_are_not():
    found = layouts(build("Llama"), {"tp": 3})
    assert (found["self_attn.q_proj.weight"], "self_attn.k_proj.weight" in found) == ("tp", False)


class Flat(nn.Module):
    """As in small GPTs: fused QKV viewed as (3, heads, dim), and a gated MLP with its row in the middle."""

    def __init__(self):
        super().__init__()
        self.n_head, self.qkv, self.proj = 3, nn.Linear(12, 36), nn.Linear(12, 12)
        self.w1, self.w2, self.w3 = nn.Linear(12, 10), nn.Linear(10, 12), nn.Linear(12, 10)

    def forward(self, x):
        q, k, v = self.qkv(x).view(*x.shape[:2], 3, self.n_head, -1).permute(2, 0, 3, 1, 4)
        x = x + self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        x = x.tanh()
        return x + self.w2(self.w1(x).sigmoid() * self.w3(x))


class Encoder(nn.Module):
    def __init__(self, block, num_hidden_layers):
        super().__init__()
        self.embedding, self.head = nn.Embedding(37, 12), nn.Linear(12, 37)
        self.blocks = nn.Sequential(*(block() for _ in range(num_hidden_layers)))

    def forward(self, input_ids, labels):
        logits = self.head(self.blocks(self.embedding(input_ids)))
        return {"logits": logits, "loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def model_of(family, layers):
    blocks = {"flat": Flat, "torch": lambda: nn.TransformerEncoderLayer(12, 3, 10, 0.0, batch_first=True)}
    if family in blocks:
        return Encoder(blocks[family], layers).double()
    return build(family, **{"n_layer" if family == "GPT-2" else "num_hidden_layers": layers})


def events(model, batch, ranks=2, **options):
    def program(model):
        mw.parallelize(model, mw.Mesh({"tp": ranks}), **options)(**batch)
        with mw.trace() as trace, mw.strict():
            model(**batch)["loss"].backward()
        return trace.events

    return mw.simulate(program, ranks, model)[0]


@pytest.mark.parametrize("family", ["Llama", "GPT-2", "BERT", "ViT", "GPT-NeoX", "flat"])
def test_a_layer_takes_four_collectives_a_step(family):
    one, two = (events(model_of(family, layers), batch_for(family)) for layers in (1, 2))
    assert len(two) - len(one) == 4


@pytest.mark.parametrize("family", ["Phi3", "GPT-NeoX", "flat", "torch"])
def test_fused_weights_are_split_and_right(family):
    assert any(
        part in name for name in layouts(model_of(family, 1), {"tp": 2}) for part in ("qkv", "query_key", "in_proj")
    )
    compare(model_of(family, 1), {"fsdp": 2, "tp": 2}, batch_for(family))


def test_a_wrong_guess_at_the_structure_is_still_right():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.num_heads, self.qk, self.v, self.o = 3, nn.Linear(12, 36), nn.Linear(12, 18), nn.Linear(18, 12)

        def forward(self, x):
            return self.o(self.qk(x)[..., 9:27] * self.v(x))

    compare(Encoder(Odd, 1).double(), {"tp": 2}, batch_for("Odd"))


def test_logits_are_never_gathered():
    found = events(build("Llama"), batch_for("Llama"))
    assert found
    assert not any(37 in (event.shape or ()) for event in found)


def test_sequence_parallel_norms_see_a_part_of_the_tokens_and_each_input_is_gathered_once():
    def program(model):
        seen = []
        norm = mw.parallelize(model, mw.Mesh({"tp": 2}), sequence_parallel=True).model.layers[1].input_layernorm
        norm.register_forward_hook(lambda _, args, out: seen.append(out.to_local().shape[1]))
        with mw.trace() as trace:
            model(**batch_for("Llama"))
        return seen, sum("column-parallel" in event.operator for event in trace.events)

    assert mw.simulate(program, 2, build("Llama")) == [([6], 5), ([5], 5)]


def test_a_plan_overrides_the_default_and_biases_follow():
    plan = {"*.mlp.*.weight": "_", "*.0.mlp.c_fc.weight": "_, tp[40, 8]", "*.wte.weight": "_, tp"}
    found = layouts(build("GPT-2"), {"tp": 2}, plan=plan)
    assert (found["mlp.c_fc.bias"], found["transformer.wte.weight"], "mlp.c_proj.weight" in found) == (
        "tp[40, 8]",
        "_, tp",
        False,
    )
    compare(build("GPT-2"), {"tp": 2}, batch_for("GPT-2"), plan=plan)


@pytest.mark.parametrize("family", ["Qwen3", "Qwen3-MoE"])
@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_and_a_step_with_replicated_norms_and_experts_on_their_own_mesh(family, foreach):
    def clipped(model):
        step(model, batch_for(family))
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=foreach).item()
        torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=foreach).step()
        return norm, [torch.tensor(p.tolist()) for p in model.parameters()]

    options = {"expert_mesh": mw.Mesh({"ep": 2}, [1, 0])} if "MoE" in family else {}
    found = mw.simulate(lambda m: clipped(mw.parallelize(m, mw.Mesh({"tp": 2}), **options)), 2, build(family))
    expected = clipped(build(family))
    assert expected[0] > 0.5
    assert_same_step(found[0], expected)


class ChangesTheSharedInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(6, 10), nn.Linear(6, 10), nn.Linear(10, 6)

    def forward(self, x):
        x = x + 1
        gate = self.gate(x)
        return self.down(gate * self.up(x.mul_(3)))


def test_a_column_parallel_layer_sees_a_write_to_an_input_that_another_has_gathered():
    def program(model):
        mw.parallelize(model, mw.Mesh({"tp": 2}), sequence_parallel=True)
        with torch.no_grad():
            return model(x).full(), str(model[1].up.weight.layout)

    model, x = nn.Sequential(ChangesTheSharedInput(), ChangesTheSharedInput()).double(), torch.randn(2, 5, 6).double()
    found, layout = mw.simulate(program, 2, model)[0]
    assert layout == "tp"
    with torch.no_grad():
        torch.testing.assert_close(found, model(x))
