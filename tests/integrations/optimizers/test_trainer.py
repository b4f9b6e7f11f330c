"""The optimizers that transformers' Trainer makes by name train on a mesh, and resume from any checkpoint."""

import pytest
import torch

from tests.integrations.trainer import runs
from tests.integrations.trainer.runs import Run

pytestmark = pytest.mark.long


def trained(run, optim, checkpoint=None):
    model = runs.llama(intermediate_size=128, num_hidden_layers=1)  # Large enough to be quantized.
    first = runs.weights(model)
    options = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "learning_rate": 0.01, "adam_epsilon": 1e-4}
    with torch.compiler.set_stance("force_eager"):
        trainer = runs.language_trainer(run, model, batch=4 // run.shares, optim=optim, **options)
        trainer.train(resume_from_checkpoint=checkpoint)
    return {name: x - first[name] for name, x in runs.weights(trainer.model).items()}


@pytest.mark.parametrize(("optim", "tolerance"), [("adafactor", 1e-3), ("adamw_torch_8bit", 0.05)])
def test_training_and_resuming(optim, tolerance, four_processes, tmp_path):
    if "8bit" in optim:
        pytest.importorskip("torchao")
    expected = trained(Run(tmp_path / "stock", None, 1), optim)
    for name, axes, shares, checkpoint in [
        ("mesh", {"fsdp": 2, "tp": 2}, 2, None),
        ("next", {"fsdp": 4}, 4, str(tmp_path / "mesh/checkpoint-2")),
        ("last", {"fsdp": 4}, 4, str(tmp_path / "stock/checkpoint-2")),
    ]:
        found = four_processes(trained, Run(tmp_path / name, axes, shares), optim, checkpoint)[0]
        assert all((found[key] - x).norm() <= tolerance * x.norm() for key, x in expected.items()), name
