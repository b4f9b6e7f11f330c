"""The oracle is a one-process Trainer that saves and resumes at the same points, with Lightning's own files."""

import os

import pytest
import torch
from lightning.pytorch import callbacks
from safetensors.torch import load_file

import meshwright as mw
from tests.integrations.lightning import programs
from tests.integrations.lightning.programs import Classifier, Gan, LanguageModel, Run, compare, examples, outcome
from tests.parallel.training import tiny_llama

pytestmark = pytest.mark.slow


def place(run, folder):
    return folder / ("mesh" if run.on_mesh else "alone")


def fit(run, model, *hooks, ckpt_path=None, **options):
    trainer = run.trainer(callbacks=list(hooks), enable_checkpointing=bool(hooks), num_sanity_val_steps=0, **options)
    trainer.fit(model, run.loader(examples(13), shuffle=True), run.loader(examples(7, 1)), ckpt_path=ckpt_path)
    return trainer


def keepers(folder):
    return [
        callbacks.ModelCheckpoint(folder, "{epoch}-{val_loss:.2f}", "val_loss", save_top_k=2, save_last=True),
        callbacks.ModelCheckpoint(folder / "weights", save_weights_only=True, save_last="link"),
    ]


def first_part(run, folder):
    model = Classifier()
    trainer = fit(run, model, *keepers(place(run, folder)), max_epochs=3)
    last = outcome(trainer)
    return last, trainer.test(model, run.loader(examples(9, 1)), "best", verbose=False), programs.weights(model)


def second_part(run, folder):
    folder = place(run, folder)
    return outcome(fit(run, Classifier(), *keepers(folder), max_epochs=4, ckpt_path=folder / "last.ckpt"))


def only_weights(run, folder):
    path = place(run, folder) / "weights" / "last.ckpt"
    with pytest.raises(KeyError, match="checkpoint contains only the model"):
        fit(run, Classifier(), ckpt_path=path, max_epochs=9)
    return run.trainer().validate(Classifier(), run.loader(examples(9)), path, verbose=False)


def names(folder):
    return sorted(path.relative_to(folder) for pattern in ("*.ckpt", "weights/*") for path in folder.glob(pattern))


def test_model_checkpoint_keeps_the_same_ones_and_they_resume_on_another_mesh(four_processes, tmp_path):
    compare(four_processes, first_part, {"fsdp": 2, "tp": 2}, tmp_path)
    assert names(tmp_path / "mesh") == names(tmp_path / "alone") and len(names(tmp_path / "mesh")) == 5
    compare(four_processes, only_weights, {"dp": 2, "cp": 2}, tmp_path)
    compare(four_processes, second_part, {"fsdp": 4}, tmp_path)
    assert names(tmp_path / "mesh") == names(tmp_path / "alone")

    mw.load(tmp_path / "mesh" / "last.ckpt", opened := Classifier())
    expected = Classifier.load_from_checkpoint(tmp_path / "alone" / "last.ckpt")
    torch.testing.assert_close(opened.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)


def continue_a_file(run, folder):
    trainer = fit(run, Classifier(width=7), ckpt_path=folder / "start.ckpt")
    trainer.save_checkpoint(place(run, folder) / "end.ckpt")
    return outcome(trainer)


def test_lightnings_own_files_are_read_and_written(four_processes, tmp_path):
    fit(Run({"dp": 1}, on_mesh=False), Classifier(width=7), max_epochs=1).save_checkpoint(tmp_path / "start.ckpt")
    compare(four_processes, continue_a_file, {"fsdp": 2, "tp": 2}, tmp_path, state_dict_type="full")
    found, expected = (torch.load(tmp_path / name / "end.ckpt") for name in ("mesh", "alone"))
    for checkpoint in (found, expected):
        checkpoint["momenta"] = checkpoint["optimizer_states"][0]["state"]
    for key in ("state_dict", "momenta", "global_step", "hyper_parameters"):
        torch.testing.assert_close(found[key], expected[key], rtol=1e-4, atol=1e-5)
    assert Classifier.load_from_checkpoint(tmp_path / "mesh" / "end.ckpt").body[0].out_features == 7


def two_optimizers(run, folder):
    (trainer := run.trainer(max_epochs=1)).fit(Gan(), data := run.loader(examples(19)))
    trainer.save_checkpoint(path := place(run, folder) / "gan.ckpt")
    (trainer := run.trainer()).fit(Gan(), data, ckpt_path=path)
    return outcome(trainer)


def test_manual_optimization_with_two_optimizers_trains_and_resumes(four_processes, tmp_path):
    compare(four_processes, two_optimizers, {"fsdp": 2, "tp": 2}, tmp_path)


class Edits(LanguageModel):
    """It leaves its frozen layer out of its checkpoints, renames a weight there, and adds state of its own."""

    def __init__(self):
        super().__init__(tiny_llama())
        self.model.model.layers[0].requires_grad_(False)
        self.strict_loading = False

    def state_dict(self):
        return {name: x for name, x in super().state_dict().items() if ".layers.0." not in name}

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["doubled"] = 2 * checkpoint["state_dict"].pop("model.model.norm.weight")
        checkpoint["own"] = {"path": os.sep, "row": self.model.lm_head.weight.detach()[:, 0]}

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["model.model.norm.weight"] = checkpoint["state_dict"].pop("doubled") / 2
        self.row = checkpoint["own"]["row"]


def with_hooks(run, folder):
    data, path = run.loader(programs.texts(4), 4, collate_fn=programs.padded), place(run, folder) / "edited.ckpt"
    (trainer := run.trainer(max_epochs=1)).fit(Edits(), data)
    trainer.save_checkpoint(path)
    (trainer := run.trainer()).fit(model := Edits(), data, ckpt_path=path)
    return outcome(trainer), model.row


def test_hooks_may_edit_the_checkpoint_and_tied_weights_are_stored_once(four_processes, tmp_path):
    compare(four_processes, with_hooks, {"fsdp": 2, "tp": 2}, tmp_path)
    stored = [name for file in tmp_path.glob("mesh/*/*/rank-0-*") for name in load_file(file)]
    assert len([name for name in stored if name.startswith("model/") and ("embed" in name or "lm_head" in name)]) == 1


def with_callbacks(run, folder):
    def hooks():
        average = callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.5))
        keeper = callbacks.ModelCheckpoint(place(run, folder), save_last=True)
        return average, keeper, callbacks.EarlyStopping("val_loss", 10, patience=2), callbacks.Timer("00:01:00:00")

    fit(run, Classifier(), *hooks())
    trainer = fit(run, Classifier(), *hooks(), ckpt_path="last", max_epochs=9)
    assert trainer.current_epoch == 3
    return outcome(trainer)


@pytest.mark.long
def test_callbacks_resume_with_their_state(four_processes, tmp_path):
    compare(four_processes, with_callbacks, {"fsdp": 4}, tmp_path)


def test_a_folder_that_lightning_has_not_saved_or_that_does_not_fit_is_refused(tmp_path):
    run, model = Run({"fsdp": 1}), Classifier()
    mw.save(tmp_path / "other", model)
    with pytest.raises(mw.CheckpointError, match=r"not saved by Lightning.*mw\.load"):
        fit(run, model, ckpt_path=tmp_path / "other")
    (trainer := fit(run, model, max_epochs=1)).save_checkpoint(tmp_path / "narrow")
    with pytest.raises(RuntimeError, match=r"size mismatch for body\.0\.weight"):
        fit(run, Classifier(width=11), ckpt_path=tmp_path / "narrow")
    with pytest.raises(TypeError, match="storage_options"):
        trainer.save_checkpoint(tmp_path / "narrow", storage_options={})
    with pytest.raises(FileNotFoundError, match="gone"):
        fit(run, model, ckpt_path=tmp_path / "gone")
