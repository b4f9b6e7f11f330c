"""Maps between a transformers model's parameters and the tensors that it stores, by transformers' own tables."""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.checkpoint.errors import CheckpointError, listed
from meshwright.checkpoint.load_plan import ConvertedTensor, TensorSource
from meshwright.checkpoint.storage import StorageReader
from meshwright.checkpoint.stored_tensor import StoredTensor, concatenated, full_region, stacked
from meshwright.integrations.transformers import compat

ConverterInputs = dict[str, dict[str, StoredTensor]]
"""This holds a converter's stored tensors, by the pattern that they match and then by name."""


def is_pretrained(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def as_in_model(model: Any, tensors: dict[str, StoredTensor], reader: StorageReader) -> dict[str, TensorSource]:
    """Return the stored tensors under the model's names and in its shapes. One that fits no name keeps its own."""
    if not is_pretrained(model):
        return dict(tensors)
    from transformers import core_model_loading as loading

    renamings, converters = _transforms(model)
    state, prefix = model.state_dict(), model.base_model_prefix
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


def reported_keys(model: nn.Module, missing: list[str], extra: list[str]) -> tuple[Collection[str], Collection[str]]:
    """Return the missing and the unexpected names that `from_pretrained` would report."""
    return compat.reported_keys(model, missing, extra) if is_pretrained(model) else (missing, extra)


def stored_together(model: nn.Module, names: Iterable[str]) -> list[list[str]]:
    """Divide the model's names into the groups that `as_stored` needs to see at once."""
    if not is_pretrained(model):
        return [[name] for name in names]
    from transformers import core_model_loading as loading

    converters = [converter.reverse_transform() for converter in reversed(_transforms(model)[1])]
    groups = defaultdict(list)
    for name in names:
        groups[loading.apply_converters(name, converters)[0]].append(name)
    return list(groups.values())


def as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert whole tensors to the names and shapes in which `save_pretrained` would store them."""
    if not is_pretrained(model):
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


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
