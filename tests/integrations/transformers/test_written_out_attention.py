"""Models that write their attention out as matrix products gather nothing."""

import pytest
import torch
import transformers as hf

import meshwright as mw
from tests.parallel.families import assert_same_step, step
from tests.tensor.rules.test_batched_products import made_whole

RELATIVE = {"relative_attention": True, "position_buckets": 4, "pos_att_type": ["c2p", "p2c"]}
MODELS = {
    "BloomForCausalLM": {"n_layer": 1, "n_head": 4},
    "MptForCausalLM": {"n_layers": 1, "n_heads": 4},
    "GPTNeoForCausalLM": {"num_layers": 1, "num_heads": 4, "attention_types": [[["local"], 1]], "window_size": 5},
    "XGLMForCausalLM": {"num_layers": 1, "attention_heads": 4, "ffn_dim": 64},
    "DebertaV2ForMaskedLM": {"num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64, **RELATIVE},
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[] if "Bloom" in x else pytest.mark.long) for x in MODELS])
@pytest.mark.parametrize("axis", ["cp", "fsdp"])
def test_models(name, axis):
    kind = getattr(hf, name)
    model = kind(kind.config_class(vocab_size=37, hidden_size=32, **MODELS[name])).eval()
    ids = torch.randint(3, 37, (2, 14))
    batch = {"input_ids": ids, "labels": ids, "attention_mask": (torch.arange(14) < torch.tensor([[14], [11]])).long()}

    def program(model):
        mw.parallelize(model, mw.Mesh({axis: 2}))
        with mw.trace() as trace:
            model(**batch).loss.backward()
        model.zero_grad()
        return step(model, batch), made_whole(trace, least=2 * ids.numel())

    found, gathered = mw.simulate(program, 2, model)[0]
    assert_same_step(found, step(model, batch))
    assert not gathered
