"""Defines the interface through which `load` reads model weights that another library has stored.

This package knows only its own format. An integration implements `WeightsReader` and registers it, and `load` then
hands it every path that holds no checkpoint.
"""

from collections.abc import Callable, Collection
from typing import Protocol

from torch import nn

from meshwright.checkpoint.arguments import PathLike
from meshwright.checkpoint.errors import CheckpointError
from meshwright.checkpoint.load_plan import TensorSource
from meshwright.checkpoint.storage import StorageReader


class WeightsReader(Protocol):
    """Gives access to one model's stored weights on one rank. Only the last method may communicate."""

    storage: StorageReader
    """It reads the files that the tensors of `sources` lie in."""

    def fingerprints(self) -> dict[str, str]:
        """Describe each stored tensor by a text, which ranks compare to see that they read the same weights."""

    def sources(self) -> dict[str, TensorSource]:
        """Return the stored tensors under the names, and in the shapes, of the model's state dict."""

    def reported_keys(self, missing: list[str], unexpected: list[str]) -> tuple[Collection[str], Collection[str]]:
        """Return the missing and the unexpected keys, without those that are normal for this model."""

    def before_filling(self) -> Callable[[], None]:
        """Return a function that updates what the model derives from its weights. All ranks call both."""


_open: Callable[[PathLike, nn.Module], WeightsReader] | None = None


def register_weights_reader(open_reader: Callable[[PathLike, nn.Module], WeightsReader]) -> None:
    """Set the function that opens weights. It gets the user's path unchanged, and may raise a `CheckpointError`."""
    global _open
    _open = open_reader


def open_weights(path: PathLike, model: nn.Module) -> WeightsReader:
    if _open is None:
        raise CheckpointError(f"{path} holds no checkpoint, and no reader of other weights is registered.")
    return _open(path, model)
