"""The whole path on a real model and real processes."""

import warnings

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import meshwright as mw
from meshwright.demo.job import read_text
from tests.parallel.training import SMOLLM, assert_same_training, train


def load():
    return AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).train()


def on_the_mesh(ids):
    warnings.simplefilter("error", mw.FallbackWarning)
    model = mw.parallelize(load(), mw.Mesh({"fsdp": 2, "cp": 2}))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    losses, gradients = train(model, lr=2e-5, input_ids=ids, labels=ids)
    return losses, gradients if mw.rank() == 0 else None


def test_three_steps_on_fsdp_2_by_cp_2_equal_one_process():
    ids = torch.tensor(AutoTokenizer.from_pretrained(SMOLLM)(read_text(None))["input_ids"][: 2 * 61]).view(2, 61)
    results = mw.launch(on_the_mesh, 4, ids)
    expected = train(load(), lr=2e-5, input_ids=ids, labels=ids)
    assert_same_training(results[0], expected)
    assert all(losses == results[0][0] for losses, _ in results)
    assert expected[0][2] < expected[0][0]
