"""Reads the config of a transformers model from a config.json that may have been edited by hand."""

import json
import re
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
    _check_layers(fields, file)
    if not isinstance(fields.get("model_type"), str):
        raise MeshwrightError(f'{file} has no "model_type", such as "llama".')
    # transformers reads only UTF-8 without a byte order mark, and undoes its own encodings only as it reads a file.
    with TemporaryDirectory() as folder:
        Path(folder, _NAME).write_text(json.dumps(fields), encoding="utf-8")
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise MeshwrightError(str(error).replace(folder, name)) from error
    config.name_or_path = name
    return config


def short_message(error: Exception) -> str:
    """Shorten an error of transformers to one line. Some of them list every model that it knows."""
    return shorten(str(error) or type(error).__name__, 600)


def _check_layers(fields: dict[str, Any], file: Path) -> None:
    """Limit the number of layers. They take time and memory even on meta, and even a config makes a list of them."""
    for key, value in fields.items():
        if isinstance(value, dict):
            _check_layers(value, file)
        elif isinstance(value, int) and _LAYER_COUNT.search(key):
            limits.CONFIG_LAYERS.check(value, f'"{key}" in {file}', MeshwrightError)
            if value < 0 and key in ("num_hidden_layers", "n_layer"):  # transformers would build none.
                raise MeshwrightError(f'"{key}" in {file} is {value}, which is no number of layers.')
