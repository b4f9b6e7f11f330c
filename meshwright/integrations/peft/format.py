"""The folder in which peft stores adapters. The one named "default" is at the top, and each other in a subfolder."""

import copy
import shutil
import warnings
from collections.abc import Collection
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.base import limits
from meshwright.checkpoint.errors import CheckpointError
from meshwright.checkpoint.format import read_object
from meshwright.checkpoint.group import CheckpointGroup
from meshwright.checkpoint.load_plan import TensorSource
from meshwright.checkpoint.storage import StorageReader
from meshwright.checkpoint.stored_tensor import StoredTensor
from meshwright.comm.agreement import distinct_values
from meshwright.integrations.extras import require_extra
from meshwright.integrations.peft import layers
from meshwright.integrations.peft.base_weights import BaseWeightsFormat
from meshwright.integrations.weights.format import FORMATS, ModelFormat, format_of

_DEFAULT, _MODEL_CARD, _PROMPT = "default", "README.md", "prompt_embeddings"

_SCALING_OPTIONS = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora")
"""These change what an adapter computes, but not the names or the shapes of its tensors."""


class PeftFormat(ModelFormat):
    """`ModelFormat` describes each method."""

    stem = "adapter_model"
    config_file = "adapter_config.json"
    reads_index = follows_paths = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._read: list[str] = []
        """These are the adapters that a load has found files for."""

    @staticmethod
    def fits(model: nn.Module) -> bool:
        return layers.has_adapters(model)

    def exported(self, group: CheckpointGroup) -> dict[str, Any]:
        if layers.is_unloaded(self.model):
            raise CheckpointError("The adapters have been unloaded. Export the model that merge_and_unload returned.")
        state, tensors = super().exported(group), dict[str, Any]()
        for adapter, config in self.model.peft_config.items():
            found, with_embeddings = self._stored(adapter, state, False), self._stored(adapter, state, True)
            # To learn whether the embeddings were resized, peft may ask the hub. So only one rank lets it, unless peft
            # also runs a prompt's encoder, which takes all ranks.
            with nullcontext() if config.is_prompt_learning else group.stage("asking peft what to store"):
                asks = group.is_coordinator or config.is_prompt_learning
                grows = asks and len(self._stored(adapter, state, "auto")) > len(found)
            if any(value for value, _ in distinct_values(grows, group.ranks, group.tag("storing the embeddings"))):
                found = with_embeddings
            tensors |= {_prefix(adapter) + key: x for key, x in found.items()}
        return tensors

    def as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name.rpartition("/")[2]: x for name, x in tensors.items()}

    def write_configs(self, folder: Path, target: Path, dtype: torch.dtype | None) -> None:
        base = layers.base_model(self.model)
        for adapter, own in self.model.peft_config.items():
            config = copy.copy(own)
            config.inference_mode = True
            config.base_model_name_or_path = own.base_model_name_or_path or vars(base).get("name_or_path") or None
            origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
            config.save_pretrained(str(folder / _prefix(adapter)), auto_mapping_dict=None if own.task_type else origin)
        if layers.is_peft_model(self.model):
            if (target / _MODEL_CARD).is_file():
                shutil.copyfile(target / _MODEL_CARD, folder / _MODEL_CARD)
            self.model.create_or_update_model_card(str(folder))

    def reader_of(self, path: Path) -> ModelFormat:
        base = format_of(layers.base_model(self.model), (x for x in FORMATS if x is not PeftFormat))
        if path.name != self.weights_file() and not self._paths(path):
            return BaseWeightsFormat(self.model, base)
        if any((path / name).exists() for name in base.entry_files()):
            warnings.warn(
                f"{path} has a whole model beside the adapter, and only the adapter is loaded. For the model, pass "
                "the path of its safetensors file or index.",
                stacklevel=2,
            )
        return self

    def files_in(self, path: Path) -> dict[str, str]:
        folder, files = (path, self._paths(path)) if path.is_dir() else (path.parent, {self._top_adapter(): path.name})
        for adapter, file in files.items():
            self._check_config(adapter, (folder / file).with_name(self.config_file))
        self._read = list(files)
        return {file: _prefix(adapter) for adapter, file in files.items()}

    def sources(
        self, tensors: dict[str, StoredTensor], reader: StorageReader, state: dict[str, Any]
    ) -> dict[str, TensorSource]:
        names = {id(x): name for name, x in reversed(state.items())}
        found: dict[str, TensorSource] = {}
        targets = {_prefix(x) + key: t for x in self._read for key, t in self._targets(x, state, True).items()}
        for key, stored in tensors.items():
            name = names.get(id(targets.get(key)), key)
            # Each adapter's file has its own copy of resized embeddings.
            found.setdefault(name, stored)
        return found

    def reported_keys(self, missing: list[str], unexpected: list[str]) -> tuple[Collection[str], Collection[str]]:
        state = self.model.state_dict(keep_vars=True)
        needed = {id(x) for name in self._read for x in self._targets(name, state, False).values()}
        return [name for name in missing if id(state[name]) in needed], unexpected

    def _stored(self, adapter: str, state: dict[str, Any], embeddings: bool | str) -> dict[str, Any]:
        """Return those of the model's tensors that belong in an adapter's file, under their names there."""
        require_extra("peft", "peft")
        from peft import get_peft_model_state_dict

        embeddings = embeddings if hasattr(self.model, "get_input_embeddings") else False
        found = get_peft_model_state_dict(self.model, state, adapter, save_embedding_layers=embeddings)  # type: ignore[arg-type]
        prefix = "" if layers.is_peft_model(self.model) else "base_model.model."
        return {prefix + key: x for key, x in found.items()}

    def _targets(self, adapter: str, state: dict[str, Any], embeddings: bool) -> dict[str, Any]:
        """Return the tensors that an adapter's file is read into. Of a prompt, peft stores its encoder's output."""
        found = self._stored(adapter, state, embeddings)
        if _PROMPT in found:
            encoder = dict(self.model.prompt_encoder[adapter].named_parameters())
            if list(encoder) != ["embedding.weight"]:
                raise CheckpointError(
                    f'peft stores only the output of the prompt encoder of "{adapter}", from which its weights cannot '
                    "be loaded. Use PeftModel.from_pretrained for inference, or mw.save to resume."
                )
            found[_PROMPT] = encoder["embedding.weight"]
        return found

    def _top_adapter(self) -> str:
        """Return the adapter that takes the files at the top of a folder."""
        return _DEFAULT if _DEFAULT in self.model.peft_config else next(iter(self.model.peft_config))

    def _paths(self, folder: Path) -> dict[str, str]:
        """Return the file of each of the model's adapters that has one. Other subfolders may be earlier checkpoints."""
        file = self.weights_file()
        pairs = [(self._top_adapter(), file), *((name, _prefix(name) + file) for name in self.model.peft_config)]
        return {adapter: path for adapter, path in pairs if (folder / path).is_file()}

    def _check_config(self, adapter: str, file: Path) -> None:
        stored, own = read_object(file, limits.CONFIG_BYTES) if file.exists() else {}, self.model.peft_config[adapter]
        for option in _SCALING_OPTIONS:
            if (value := stored.get(option)) is not None and value != getattr(own, option, value):
                raise CheckpointError(
                    f'{file} has {option}={value}, but the adapter "{adapter}" has {getattr(own, option)}. '
                    "Build the model with the stored config, which PeftConfig.from_pretrained reads."
                )


def _prefix(adapter: str) -> str:
    if adapter == _DEFAULT:
        return ""
    if "/" in adapter or adapter.startswith("."):
        raise CheckpointError(f'The adapter "{adapter}" is stored in a folder of its name, so give it a plain one.')
    return f"{adapter}/"
