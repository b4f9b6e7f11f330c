"""Maps between a transformers model's parameters and the tensors that it stores, by transformers' own tables."""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.checkpoint.errors import CheckpointError, listed
from meshwright.checkpoint.group import CheckpointGroup
from meshwright.checkpoint.load_plan import ConvertedTensor, TensorSource
from meshwright.checkpoint.storage import StorageReader
from meshwright.checkpoint.stored_tensor import StoredTensor, concatenated, full_region, stacked
from meshwright.integrations.transformers import compat
from meshwright.integrations.weights.format import ModelFormat

ConverterInputs = dict[str, dict[str, StoredTensor]]
"""This holds a converter's stored tensors, by the pattern that they match and then by name."""


class TransformersFormat(ModelFormat):
    """`ModelFormat` describes each method."""

    @staticmethod
    def fits(model: nn.Module) -> bool:
        modeling = sys.modules.get("transformers.modeling_utils")
        return modeling is not None and isinstance(model, modeling.PreTrainedModel)

    def exported(self, group: CheckpointGroup) -> dict[str, Any]:
        """Leave out what `from_pretrained` ties again, and what the model asks to leave out."""
        state = super().exported(group)
        ties: dict[str, str] = getattr(self.model, "all_tied_weights_keys", {})
        omitted = {name for name, source in ties.items() if source in state and state.get(name) is state[source]}
        omitted |= compat.unsaved_keys(self.model)
        return {name: value for name, value in state.items() if name not in omitted}

    def stored_together(self, names: Iterable[str]) -> list[list[str]]:
        from transformers import core_model_loading as loading

        converters = [converter.reverse_transform() for converter in reversed(_transforms(self.model)[1])]
        groups = defaultdict(list)
        for name in names:
            groups[loading.apply_converters(name, converters)[0]].append(name)
        return list(groups.values())

    def as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        return revert_weight_conversion(self.model, tensors)

    def write_configs(self, folder: Path, target: Path, dtype: torch.dtype | None) -> None:
        model = self.model
        copies: dict[int, Any] = {}
        config = copy.deepcopy(model.config, copies)
        for part in filter(self.fits, model.modules()):
            if (own := copies.get(id(part.config))) is not None:
                own.dtype = dtype or part.dtype
        if _is_untied(model):
            config.tie_word_embeddings = False
        config.architectures = [type(model).__name__]
        if model.is_remote_code():
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)

    def sources(
        self, tensors: dict[str, StoredTensor], reader: StorageReader, state: dict[str, Any]
    ) -> dict[str, TensorSource]:
        from transformers import core_model_loading as loading

        model, prefix = self.model, self.model.base_model_prefix
        renamings, converters = _transforms(model)
        found: dict[str, TensorSource] = {}
        groups: dict[str, ConverterInputs] = defaultdict(lambda: defaultdict(dict))
        for key in sorted(tensors, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)
            if name not in state:
                name, pattern = key, None
            if pattern is not None:
                groups[name][pattern][key] = tensors[key]
            elif found.setdefault(name, tensors[key]) is not tensors[key]:
                raise CheckpointError(f'Two stored tensors stand for "{name}"; one of them is "{key}".')
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for name, inputs in groups.items():
            converter = by_pattern[next(iter(inputs))]
            try:
                found |= _as_grid(name, converter, inputs) or _computed(model, name, converter, inputs, reader)
            except (IndexError, KeyError, RuntimeError, ValueError) as error:
                keys = listed(key for group in inputs.values() for key in group)
                raise CheckpointError(f'"{name}" cannot be made from {keys}: {error}.') from error
        return found

    def reported_keys(self, missing: list[str], unexpected: list[str]) -> tuple[Collection[str], Collection[str]]:
        return compat.reported_keys(self.model, missing, unexpected)


def _is_untied(model: Any) -> bool:
    """Return whether embeddings that the config ties are apart. peft's merging cannot tell that of DistTensors."""
    if not getattr(model.config, "tie_word_embeddings", False) or (head := model.get_output_embeddings()) is None:
        return False
    with suppress(NotImplementedError, AttributeError):
        return head.weight is not model.get_input_embeddings().weight
    return False


def _transforms(model: Any) -> tuple[list[Any], list[Any]]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming

    found = get_model_conversion_mapping(model)
    return [x for x in found if isinstance(x, WeightRenaming)], [x for x in found if isinstance(x, WeightConverter)]


def _as_grid(name: str, converter: Any, inputs: ConverterInputs) -> dict[str, TensorSource]:
    """Describe a tensor that only joins stored ones, as experts do, so that a rank reads just its own chunks.

    The result is empty if the converter does anything else.
    """
    from transformers.core_model_loading import Concatenate, MergeModulelist

    if len(converter.target_patterns) > 1 or not {*map(type, converter.operations)} <= {Concatenate, MergeModulelist}:
        return {}
    groups = [list(inputs[pattern].values()) for pattern in converter.source_patterns if pattern in inputs]
    for operation in converter.operations:
        if isinstance(operation, MergeModulelist):
            groups = [[stacked(group, operation.dim)] for group in groups]
        else:
            groups = [[concatenated([part for group in groups for part in group], operation.dim)]]
    [[joined]] = groups
    return {name: joined}


def _computed(
    model: Any, name: str, converter: Any, inputs: ConverterInputs, reader: StorageReader
) -> dict[str, TensorSource]:
    """Describe the results of any converter. Each is computed whole when a rank reads it."""

    def convert(get: Callable[[StoredTensor], Tensor]) -> dict[str, Tensor]:
        own = copy.deepcopy(converter)
        for pattern, group in inputs.items():
            for key, stored in group.items():
                own.add_tensor(name, key, pattern, partial(get, stored))
        results = own.convert(name, model=model, config=model.config)
        return {target: x[0] if isinstance(x, list) else x for target, x in results.items()}

    def read(stored: StoredTensor) -> Tensor:
        whole = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        reader.read(stored, full_region(stored.shape), whole)
        return whole

    def make(target: str) -> Tensor:
        return convert(read)[target]

    outlines = convert(lambda stored: torch.empty(stored.shape, dtype=stored.dtype, device="meta"))
    return {target: ConvertedTensor(x.dtype, tuple(x.shape), partial(make, target)) for target, x in outlines.items()}
