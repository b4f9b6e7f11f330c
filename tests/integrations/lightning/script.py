"""An ordinary script for torchrun: Lightning's defaults, no `devices`, and ranks that start from different seeds."""

import sys

import lightning
import torch

import meshwright as mw
from meshwright.integrations.lightning import MeshStrategy
from tests.integrations.lightning.programs import Classifier, examples


def train(folder, strategy, rows):
    torch.manual_seed(mw.rank())
    trainer = lightning.Trainer(strategy=strategy, max_epochs=2, log_every_n_steps=1, default_root_dir=folder)
    trainer.fit(Classifier(), torch.utils.data.DataLoader(examples(19), rows, shuffle=True))


if __name__ == "__main__":
    train(sys.argv[1], MeshStrategy(mw.Mesh({"fsdp": 2})), 4)
