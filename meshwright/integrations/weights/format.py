"""`ModelFormat`: how a model's library names its files and its tensors. `export` and `load` ask nothing else of it."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.checkpoint.group import CheckpointGroup
from meshwright.checkpoint.load_plan import TensorSource
from meshwright.checkpoint.storage import StorageReader
from meshwright.checkpoint.stored_tensor import StoredTensor


class ModelFormat:
    """The format of a plain torch model, which is its state dict and no config. Each library has a subclass.

    Where a format has subfolders, a tensor's stored name begins with its subfolder and a slash.
    """

    stem = "model"
    """The weights are in "<stem>.safetensors", or in numbered files with an index."""
    config_file = "config.json"
    reads_index = True
    """Whether the library can read weights that are spread over several files."""
    follows_paths = True
    """Whether the library follows a config or an index that points into a subfolder."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @staticmethod
    def fits(model: nn.Module) -> bool:
        """Return whether a model comes from this library. It never imports the library."""
        return True

    def weights_file(self) -> str:
        return f"{self.stem}.safetensors"

    def index_file(self) -> str:
        return f"{self.stem}.safetensors.index.json"

    def entry_files(self) -> list[str]:
        """Return the files that a reader starts from. Of those that a folder has, the library takes the first."""
        return [self.weights_file(), self.index_file()]

    def is_weights_file(self, name: str) -> bool:
        """Return whether a file is the one that has all weights, one of the numbered files, or their index."""
        return bool(re.fullmatch(rf"{self.stem}(-\d{{5}}-of-\d{{5}}\.safetensors|\.safetensors(\.index\.json)?)", name))

    def exported(self, group: CheckpointGroup) -> dict[str, Any]:
        """Return what an export stores, still sharded. All ranks of the group call it."""
        with group.stage("reading the state dict"):
            return self.model.state_dict(keep_vars=True)

    def stored_together(self, names: Iterable[str]) -> list[list[str]]:
        """Divide the names of `exported` into the groups that `as_stored` needs to see at once."""
        return [[name] for name in names]

    def as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert whole tensors to the names and shapes in which `save_pretrained` would store them."""
        return tensors

    def write_configs(self, folder: Path, target: Path, dtype: torch.dtype | None) -> None:
        """Write all files but the weights into `folder`, from which they will be moved to `target`."""

    def reader_of(self, path: Path) -> "ModelFormat":
        """Return the format in which to read a file or a folder into this model."""
        return self

    def files_in(self, path: Path) -> dict[str, str]:
        """Return a path's files, each with a prefix for its tensors' names, if they are not the usual ones."""
        return {}

    def sources(
        self, tensors: dict[str, StoredTensor], reader: StorageReader, state: dict[str, Any]
    ) -> dict[str, TensorSource]:
        """Return the stored tensors under the names and in the shapes of `state`, which is the model's state dict.

        A tensor that fits no name keeps its own.
        """
        return dict(tensors)

    def reported_keys(self, missing: list[str], unexpected: list[str]) -> tuple[Collection[str], Collection[str]]:
        """Return the missing and the unexpected names that `from_pretrained` would report."""
        return missing, unexpected

    def before_filling(self) -> Callable[[], None]:
        """Return a function to call once a load has filled the model. All ranks call both, so they may communicate."""
        return lambda: None


FORMATS: list[type[ModelFormat]] = [ModelFormat]


def register_format(format_class: type[ModelFormat]) -> None:
    """Add a library's format. It is asked before those that were added earlier."""
    FORMATS.insert(0, format_class)


def format_of(model: nn.Module, among: Iterable[type[ModelFormat]] = FORMATS) -> ModelFormat:
    return next(format_class for format_class in among if format_class.fits(model))(model)
