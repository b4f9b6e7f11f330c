"""Loads the weights of a base model into it after peft has added adapters, and so has changed their names."""

from collections.abc import Callable, Collection
from typing import Any

from meshwright.checkpoint.load_plan import TensorSource
from meshwright.checkpoint.storage import StorageReader
from meshwright.checkpoint.stored_tensor import StoredTensor
from meshwright.integrations.peft import initial_values, layers
from meshwright.integrations.weights.format import ModelFormat


class BaseWeightsFormat(ModelFormat):
    """Translates between a model with adapters and `base`, which is the format of the model without them."""

    def __init__(self, model: Any, base: ModelFormat) -> None:
        super().__init__(model)
        self._base, self.stem = base, base.stem
        before = {path: name for name, path, _ in layers.base_modules(model)}
        self._names: dict[str, str] = {}
        """This maps the base model's keys to those of the model's state dict."""
        for key in model.state_dict(keep_vars=True):
            path, _, own = key.rpartition(".")
            if path in before:
                self._names[f"{before[path]}.{own}".lstrip(".")] = key

    def sources(
        self, tensors: dict[str, StoredTensor], reader: StorageReader, state: dict[str, Any]
    ) -> dict[str, TensorSource]:
        initial_values.check_base_can_be_loaded(self.model)
        found = self._base.sources(tensors, reader, {name: state[key] for name, key in self._names.items()})
        return {self._names.get(name, name): source for name, source in found.items()}

    def reported_keys(self, missing: list[str], unexpected: list[str]) -> tuple[Collection[str], Collection[str]]:
        lacking = set(missing)
        return self._base.reported_keys([name for name, key in self._names.items() if key in lacking], unexpected)

    def before_filling(self) -> Callable[[], None]:
        return initial_values.follow_base_weights(self.model)
