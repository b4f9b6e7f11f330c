"""Writes and reads a trainer's checkpoints. Their weights open with `from_pretrained`, as a stock trainer's do."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from transformers.trainer import TRAINING_ARGS_NAME

from meshwright.checkpoint.errors import CheckpointError
from meshwright.checkpoint.group import CheckpointGroup
from meshwright.checkpoint.load import load
from meshwright.checkpoint.model_state import WithState
from meshwright.checkpoint.optimizer_state import shard_plain_state
from meshwright.checkpoint.save import save
from meshwright.integrations.weights.export import export

OPTIMIZER_FOLDER = "optimizer"


@dataclass(frozen=True)
class TrainerCheckpoints:
    """All ranks call each method."""

    trainer: Any

    def save_model(self, folder: str) -> None:
        trainer = self.trainer
        export(folder, trainer.model, progress=not trainer.args.disable_tqdm)
        with CheckpointGroup.of("save_model", trainer.model).stage("writing the tokenizer and the arguments"):
            if trainer.args.should_save:
                if (processor := trainer.processing_class) is None:
                    processor = getattr(trainer.data_collator, "tokenizer", None)
                if processor is not None:
                    processor.save_pretrained(folder)
                torch.save(trainer.args, Path(folder, TRAINING_ARGS_NAME))

    def load_model(self, folder: str) -> None:
        if not Path(folder).is_dir():  # `load` would take it for a name on the hub.
            raise CheckpointError(f"There is no checkpoint at {folder}.")
        self.trainer.accelerator.shard(self.trainer.model)
        load(folder, self.trainer.model, progress=not self.trainer.args.disable_tqdm)

    def load_best_model(self) -> None:
        self.load_model(self.trainer.state.best_model_checkpoint)

    def save_optimizer(self, folder: str) -> None:
        self._transfer(save, folder)

    def load_optimizer(self, folder: str, load_unsharded: Callable[[str], None]) -> None:
        """Restore the optimizer and the scheduler. `load_unsharded` does that for a stock trainer's checkpoint."""
        if Path(folder, OPTIMIZER_FOLDER).exists():
            self._transfer(load, folder, random_state=False)  # The trainer restores that at the right batch.
            return
        load_unsharded(folder)
        shard_plain_state(self._optimizer())

    def _transfer(self, function: Callable[..., object], folder: str, **options: Any) -> None:
        trainer = self.trainer
        # The weights are in the export beside it.
        model, extra = WithState(trainer.model, {}), {"scheduler": trainer.lr_scheduler}
        path, progress = Path(folder, OPTIMIZER_FOLDER), not trainer.args.disable_tqdm
        function(path, model, self._optimizer(), extra=extra, progress=progress, **options)

    def _optimizer(self) -> torch.optim.Optimizer:
        optimizer = self.trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):  # Each call of `train` wraps it once more.
            optimizer = optimizer.optimizer
        return optimizer
