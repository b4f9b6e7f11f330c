"""The files and names in which diffusers stores a model."""

import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from meshwright.checkpoint.load_plan import TensorSource
from meshwright.checkpoint.storage import StorageReader
from meshwright.checkpoint.stored_tensor import StoredTensor
from meshwright.integrations.diffusers import compat
from meshwright.integrations.weights.format import ModelFormat


class DiffusersFormat(ModelFormat):
    """`ModelFormat` describes each method."""

    stem = "diffusion_pytorch_model"
    follows_paths = False

    @staticmethod
    def fits(model: nn.Module) -> bool:
        modeling = sys.modules.get("diffusers.models.modeling_utils")
        return modeling is not None and isinstance(model, modeling.ModelMixin)

    def entry_files(self) -> list[str]:
        return [self.index_file(), self.weights_file()]

    def write_configs(self, folder: Path, target: Path, dtype: torch.dtype | None) -> None:
        self.model.to_json_file(folder / self.config_file)

    def sources(
        self, tensors: dict[str, StoredTensor], reader: StorageReader, state: dict[str, Any]
    ) -> dict[str, TensorSource]:
        return compat.with_current_names(self.model, tensors)

    def reported_keys(self, missing: list[str], unexpected: list[str]) -> tuple[Collection[str], Collection[str]]:
        return missing, [name for name in unexpected if not compat.is_ignored_key(self.model, name)]
