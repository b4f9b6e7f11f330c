"""A trainer's checkpoints on a mesh do what those of the stock trainer do."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import meshwright as mw
from tests.integrations.trainer import runs
from tests.integrations.trainer.runs import Run, assert_same, compare, language_trainer, trained

pytestmark = pytest.mark.slow

# A large epsilon keeps Adam from blowing up the rounding of small gradients.
ADAM = {"optim": "adamw_torch", "learning_rate": 0.05, "adam_epsilon": 1e-3, "gradient_accumulation_steps": 2}
SAVING = {"save_strategy": "steps", "save_steps": 1, "num_train_epochs": 2, "count": 15, **ADAM}


def folders(run):
    return sorted(path.name for path in run.folder.glob("checkpoint-*"))


def resumed(run, checkpoint, batch, model_seed=5):
    trainer = language_trainer(run, runs.llama(model_seed), batch=batch, **SAVING | {"save_strategy": "no"})
    trainer.train(resume_from_checkpoint=checkpoint)
    state = trainer.optimizer.state[trainer.model.lm_head.weight]["exp_avg"]
    assert isinstance(state, mw.DistTensor) == bool(run.axes)
    return {"logs": runs.logs_of(trainer)[:-1], "weights": runs.weights(trainer.model)}


def whole_run(run):
    trainer = language_trainer(run, **SAVING)
    trainer.train()
    return {"logs": runs.logs_of(trainer)[:-1], "weights": runs.weights(trainer.model)}


def test_resuming_on_another_mesh_and_from_the_stock_trainer(four_processes, tmp_path):
    expected = whole_run(Run(tmp_path / "stock", None, 2))
    assert_same(four_processes(whole_run, Run(tmp_path / "mesh", {"fsdp": 2, "tp": 2}, 2))[0], expected)
    for axes, checkpoint in ({"fsdp": 4}, "mesh/checkpoint-1"), ({"dp": 2, "cp": 2}, "stock/checkpoint-3"):
        shares = runs.shares_of(axes)
        for found in four_processes(
            resumed, Run(tmp_path / "next", axes, shares), str(tmp_path / checkpoint), 4 // shares
        ):
            assert_same(found, expected)


def with_dropout(run, resume):
    trainer = language_trainer(run, runs.llama(attention_dropout=0.3), **SAVING | {"max_steps": 2, "save_steps": 1})
    trainer.train(resume_from_checkpoint=resume)
    return runs.weights(trainer.model)


def test_a_resumed_run_draws_the_same_dropout(four_processes, tmp_path):
    run = Run(tmp_path, {"fsdp": 2, "tp": 2}, 2)
    expected = four_processes(with_dropout, run, None)
    found = four_processes(with_dropout, run, str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def best_of_several(run):
    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "save_total_limit": 2}
    worst_first = {"metric_for_best_model": "epoch", "greater_is_better": False}
    given = {"processing_class": runs.tokenizer(), "compute_metrics": lambda _: {"epoch": trainer.state.epoch}}
    trainer = language_trainer(run, given=given, **SAVING | best | worst_first)
    result = trained(trainer)
    assert folders(run) == ["checkpoint-1", "checkpoint-4"]
    trainer.save_model(str(run.folder / "final"))
    assert len(AutoTokenizer.from_pretrained(run.folder / "final")) == len(runs.WORDS)
    opened = [runs.weights(AutoModelForCausalLM.from_pretrained(run.folder / x)) for x in ("final", "checkpoint-1")]
    torch.testing.assert_close(opened, [runs.weights(trainer.model)] * 2, rtol=0, atol=0)
    with pytest.raises((mw.CheckpointError, OSError, ValueError), match="absent"):
        trainer.train(resume_from_checkpoint="absent")
    return result


def test_the_best_model_the_limit_and_save_model(four_processes, tmp_path):
    compare(four_processes, tmp_path, {"fsdp": 2, "cp": 2}, best_of_several)
