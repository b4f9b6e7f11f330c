"""The whole path on a real model and real processes."""

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import meshwright as mw
from meshwright.demo.job import read_text
from tests.parallel.training import SMOLLM, assert_same_training, train


def load():
    return AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).train()


def in_float64(logits, labels, **_):
    """torch's float32 softmax over this vocabulary puts some gradients off by 3e-4. That of a split one is closer."""
    return F.cross_entropy(logits[:, :-1].double().flatten(0, 1), labels[:, 1:].flatten())


def on_the_mesh(sizes, steps, ids):
    mesh = mw.Mesh(sizes)
    if mw.rank() not in mesh:
        return None
    with mw.strict():
        model = mw.parallelize(load(), mesh)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        losses, gradients = train(model, steps, lr=2e-5, input_ids=ids, labels=ids)
    if not mw.rank():
        alone = load()
        if "tp" in sizes:
            alone.loss_function = in_float64
        assert_same_training((losses, gradients), train(alone, steps, lr=2e-5, input_ids=ids, labels=ids))
    return losses


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "steps", "length"),
    [({"tp": 2}, 1, 9), pytest.param({"fsdp": 2, "cp": 2}, 3, 61, marks=pytest.mark.long)],
    ids=str,
)
def test_losses_and_gradients_equal_one_process(four_processes, sizes, steps, length):
    ids = torch.tensor(AutoTokenizer.from_pretrained(SMOLLM)(read_text(None))["input_ids"][: 2 * length]).view(2, -1)
    first, *others = four_processes(on_the_mesh, sizes, steps, ids)[: mw.Mesh(sizes).size]
    assert all(losses == first for losses in others)
    assert steps == 1 or first[-1] < first[0]
