"""Reads the config of a transformers model from a config.json that may have been edited by hand."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten
from types import ModuleType
from typing import Any

from meshwright.base import limits
from meshwright.base.errors import MeshwrightError
from meshwright.base.text_file import read_json

_NAME = "config.json"
_LAYER_COUNT = re.compile(r"(^|_)layers$|^n_layer$|^num_blocks$")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_CHOSEN_EXPERTS = ("num_experts_per_tok", "moe_topk", "moe_top_k", "moe_k", "top_k_experts")
_VALID: list[tuple[str, Callable[[float], bool], str]] = [
    (
        "(vocab|hidden|intermediate)_size|num_(hidden_layers|attention_heads|key_value_heads)|(head|ffn)_dim|d_model"
        "|n_(embd|head|layer|inner|positions)|max_position_embeddings|rope_theta",
        lambda value: value > 0,
        "above 0",
    ),
    (".*_eps(ilon)?|.*_experts|sliding_window|initializer_range", lambda value: value >= 0, "at least 0"),
    (".*(dropout|_pdrop)", lambda value: 0 <= value <= 1, "from 0 to 1"),
]
"""Each entry has a pattern of field names, a test of their numbers, and that test in words."""


def import_transformers(needed_by: str) -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        raise MeshwrightError(f"{needed_by} needs transformers: pip install 'transformers>=5.27'.") from error
    return transformers


def read_config(name: str) -> Any:
    """Read a config from a file, a folder or a hub name. Code that comes with a model is never run."""
    from transformers import AutoConfig
    from transformers.utils import cached_file

    given = Path(name)
    file = given / _NAME if given.is_dir() else given if given.exists() else Path(cached_file(name, _NAME) or name)
    fields = read_json(file, limits.CONFIG_BYTES, MeshwrightError)
    _check_sizes(fields, file)
    _check_values(fields, file)
    if not isinstance(fields.get("model_type"), str):
        raise MeshwrightError(f'{file} has no "model_type", such as "llama".')
    # transformers reads only UTF-8 without a byte order mark, and undoes its own encodings only as it reads a file.
    with TemporaryDirectory() as folder:
        Path(folder, _NAME).write_text(json.dumps(fields), encoding="utf-8")
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise MeshwrightError(str(error).replace(folder, name)) from error
    _check_experts(config.get_text_config(decoder=True), file)
    config.name_or_path = name
    return config


def short_message(error: Exception) -> str:
    """Shorten an error of transformers to one line. Some of them list every model that it knows."""
    if isinstance(error, KeyError):
        return shorten(f"transformers has no {error}.", 600)
    return shorten(str(error) or type(error).__name__, 600)


def _check_sizes(fields: dict[str, Any], file: Path) -> None:
    """Limit the layers and experts. They take time and memory even on meta, and a config makes a list of layers."""
    for key, value in fields.items():
        if isinstance(value, dict):
            _check_sizes(value, file)
        elif isinstance(value, int) and (key in _EXPERTS or _LAYER_COUNT.search(key)):
            limit = limits.CONFIG_EXPERTS if key in _EXPERTS else limits.CONFIG_LAYERS
            limit.check(value, f'"{key}" in {file}', MeshwrightError)
            if value < 0 and key in ("num_hidden_layers", "n_layer"):  # transformers would build none.
                raise MeshwrightError(f'"{key}" in {file} is {value}, which is no number of layers.')


def _check_values(fields: dict[str, Any], file: Path) -> None:
    """Refuse numbers that no language model has. transformers builds many such models without a word."""
    for key, value in fields.items():
        if isinstance(value, dict) and key in ("text_config", "rope_parameters"):
            _check_values(value, file)
        for pattern, valid, words in _VALID if isinstance(value, int | float) else ():
            if re.fullmatch(pattern, key) and not valid(value):
                raise MeshwrightError(f'"{key}" in {file} is {value}, but must be {words}.')


def _check_experts(config: Any, file: Path) -> None:
    """Check that there are as many experts as a token chooses. Either number may be a default that the file omits."""

    def first(*names: str) -> tuple[str, int]:
        # Where a config has a value for each layer, it may raise when asked for one for all.
        found = ((name, vars(config).get(config.attribute_map.get(name, name))) for name in names)
        return next(((name, value) for name, value in found if isinstance(value, int)), ("", 0))

    (experts_name, experts), (chosen_name, chosen) = first(*_EXPERTS), first(*_CHOSEN_EXPERTS)
    if experts > 1 and chosen_name and not 1 <= chosen <= experts:
        raise MeshwrightError(
            f'"{chosen_name}" in {file} is {chosen}, but must be from 1 to "{experts_name}", {experts}.'
        )
