"""A sharded model is refused by whatever would take its shards for a whole model, with the right way in the error."""

import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import meshwright as mw
from tests.parallel.training import tiny_llama

WRAPPERS = mw.parallelize, mw.fully_shard


def error_of(action, *args, **kwargs):
    try:
        action(*args, **kwargs)
    except mw.UnsupportedError as error:
        return str(error)
    return "no error"


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def torchs_wrappers():
    mesh, errors = mw.Mesh({"fsdp": 4}), []
    for wrap in WRAPPERS:
        whole, partly = wrap(layers(), mesh), layers()
        wrap(partly[1], mesh)
        before = mw.full_state_dict(whole)
        errors += [error_of(cls, x) for cls in (DistributedDataParallel, nn.DataParallel) for x in (whole, partly)]
        torch.testing.assert_close(mw.full_state_dict(whole), before, rtol=0, atol=0)
        errors.append(error_of(wrap, DistributedDataParallel(layers()), mesh))
        outer = DistributedDataParallel(layers())
        errors.append(error_of(lambda: (wrap(outer.module, mesh), outer(torch.ones(4, 4)))))  # noqa: B023
    errors.append(error_of(DistributedDataParallel, mw.fully_shard(layers(), mw.Mesh({"fsdp": 1}, [mw.rank()]))))
    return errors


def test_torchs_data_parallelism_is_refused(four_processes):
    for errors in four_processes(torchs_wrappers):
        assert len(errors) == 13
        assert all("DataParallel" in x and "on_mesh" in x and "MeshStrategy" in x for x in errors), errors


def ddp_beside_a_sharded_part(model, x):
    mw.fully_shard(model[0].requires_grad_(False), mw.Mesh({"fsdp": 4}))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["0.weight", "0.bias"])
    outer = DistributedDataParallel(model)
    outer(x[mw.rank()]).square().mean().backward()
    return model[1].weight.grad


def test_ddp_may_hold_a_sharded_part_that_it_is_told_to_ignore(four_processes):
    model, x = layers(), torch.randn(4, 3, 4)
    found = four_processes(ddp_beside_a_sharded_part, model, x)
    model(x).square().mean().backward()
    torch.testing.assert_close(found, [model[1].weight.grad] * 4)


def test_data_parallel_works_in_a_lone_process_until_it_would_copy_the_model():
    model, x = layers(), torch.randn(3, 4)
    expected = model(x)
    torch.testing.assert_close(nn.DataParallel(mw.fully_shard(model, mw.Mesh({"fsdp": 1})))(x), expected)
    with pytest.raises(mw.UnsupportedError, match="DataParallel cannot copy"):
        model._replicate_for_data_parallel()


ROWS = [{"input_ids": torch.arange(5) + i, "labels": torch.arange(5) + i} for i in range(4)]


def arguments(folder, cls=None, **options):
    from transformers import TrainingArguments

    return (cls or TrainingArguments)(folder, max_steps=1, report_to=[], save_strategy="no", bf16=False, **options)


def hugging_faces_trainers(folder, use_cpu):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState
    from transformers import Trainer

    mesh, errors = mw.Mesh({"fsdp": 4}), {}
    with mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1"):
        for wrap in WRAPPERS:
            name, model = wrap.__name__, wrap(tiny_llama(), mesh)
            errors[name, "constructor"] = error_of(Trainer, model, arguments(folder, use_cpu=use_cpu))
            trainer = Trainer(tiny_llama(), arguments(folder, use_cpu=use_cpu), train_dataset=ROWS)
            wrap(trainer.model.model.layers[0], mesh)
            errors[name, "train"] = error_of(trainer.train)
            errors[name, "evaluate"] = error_of(trainer.evaluate, ROWS)
            errors[name, "predict"] = error_of(trainer.predict, ROWS)
            frozen = wrap(layers().requires_grad_(False), mesh)
            errors[name, "reference"] = error_of(trainer.accelerator.prepare_model, frozen, evaluation_mode=True)
            errors[name, "prepare"] = error_of(Accelerator(cpu=use_cpu).prepare, model)
            errors[name, "prepare frozen"] = error_of(Accelerator(cpu=use_cpu).prepare, frozen)
        processes = trainer.accelerator.num_processes
        AcceleratorState._reset_state(reset_partial_state=True)
    return processes, errors


@pytest.mark.slow
@pytest.mark.parametrize("use_cpu", [True, False], ids=["several processes", "it has not noticed the others"])
def test_transformers_and_accelerate_are_refused_with_or_without_ddp(use_cpu, four_processes, tmp_path):
    for processes, errors in four_processes(hugging_faces_trainers, tmp_path, use_cpu):
        assert processes == (4 if use_cpu else 1)
        for (_, case), error in errors.items():
            assert "on_mesh(Trainer, mesh)" in error, (case, error)
            assert ("docs/lightning.md" in error) == case.startswith(("prepare", "reference")), (case, error)


def train_beside(folder, student, teacher):
    """A stock trainer trains a plain model, whose loss calls another one."""
    from accelerate.state import AcceleratorState
    from transformers import Trainer

    class Distiller(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return (model(**inputs).logits - teacher(**inputs).logits.detach()).square().mean()

    with mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1"):
        options = {"per_device_train_batch_size": 4 // mw.world_size(), "use_cpu": True, "disable_tqdm": True}
        loss = Distiller(student, arguments(folder, **options), train_dataset=ROWS).train().training_loss
        AcceleratorState._reset_state(reset_partial_state=True)
    return loss


def train_beside_a_sharded_teacher(folder, student, teacher):
    return train_beside(folder, student, mw.fully_shard(teacher, mw.Mesh({"fsdp": 4})))


@pytest.mark.slow
def test_what_gives_right_results_is_not_refused(four_processes, tmp_path):
    student, teacher = tiny_llama(), tiny_llama().requires_grad_(False)
    found = four_processes(train_beside_a_sharded_teacher, tmp_path, student, teacher)
    alone = mw.fully_shard(tiny_llama(), mw.Mesh({"fsdp": 1}))
    alone.load_state_dict(student.state_dict())
    found = [sum(found) / 4, train_beside(tmp_path, alone, teacher)]  # Each rank reports the loss of its own rows.
    assert found == pytest.approx([train_beside(tmp_path, student, teacher)] * 2, rel=1e-5)


def lightnings_strategies():
    import lightning

    from tests.integrations.lightning.programs import QUIET, Classifier, examples

    class WrapsItself(Classifier):
        def configure_model(self):
            mw.fully_shard(self.body, mesh)

    mesh, errors, loader = mw.Mesh({"fsdp": 4}), [], DataLoader(examples(8), 2)
    with mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1"):
        for options in ({"strategy": "ddp", "devices": 4}, {"devices": 1}):
            for stage in ("fit", "validate", "predict"):
                for model in (mw.parallelize(Classifier(), mesh), WrapsItself()):
                    trainer = lightning.Trainer(**QUIET, **options, max_steps=1, logger=False)
                    errors.append(error_of(getattr(trainer, stage), model, loader))
    return errors


@pytest.mark.slow
def test_lightnings_own_strategies_are_refused(four_processes):
    for errors in four_processes(lightnings_strategies):
        assert len(errors) == 12 and all("Trainer(strategy=MeshStrategy(mesh))" in x for x in errors), errors
