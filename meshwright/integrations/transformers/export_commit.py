"""Puts an export that lies complete in a staging folder in the place of the old one, so that one of them always opens.

The files of an export have fixed names, so no single rename can replace them all. But a config may say where its
weights are, and so may an index. One rename therefore points readers into the staging folder. The files then get their
usual names as hard links, and last renames point readers back at those.
"""

import json
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from meshwright.checkpoint.storage import flush
from meshwright.integrations.transformers.weight_files import (
    CONFIG,
    NUMBERED,
    STAGING,
    WEIGHTS,
    WEIGHTS_INDEX,
    WEIGHTS_KEY,
    staging_in_use,
)

_INTERIM_INDEX = "interim.safetensors.index.json"


def new_staging(root: Path) -> Path:
    return root / f".meshwright-export-{secrets.token_hex(8)}"


def begin(staging: Path) -> None:
    """Make the staging folder. Those of other exports are removed, unless a kill has left readers pointing into one."""
    root = staging.parent
    root.mkdir(parents=True, exist_ok=True)
    in_use = staging_in_use(root)
    for other in [file for file in root.iterdir() if STAGING.fullmatch(file.name) and file not in in_use]:
        _remove(other)
    staging.mkdir()


def commit(staging: Path, index: dict[str, Any]) -> None:
    """Make the staged files the export. `index` is their index, whether or not they are so many as to have one."""
    root, names = staging.parent, sorted(os.listdir(staging))
    entry, earlier = WEIGHTS if WEIGHTS in names else WEIGHTS_INDEX, staging_in_use(root)
    for path in (*(staging / name for name in names), staging, root):
        flush(path)
    replaces = any((root / name).exists() for name in (CONFIG, WEIGHTS, WEIGHTS_INDEX))
    one_rename = entry == WEIGHTS and (CONFIG not in names or _same(staging / CONFIG, root / CONFIG))
    redirects = replaces and not one_rename
    place = _link if redirects else Path.replace
    # A new config may name code that the old export did not have.
    code = [name for name in names if name.endswith(".py") and not (root / name).exists()]
    for name in code:
        place(staging / name, root / name)
    if redirects:
        _redirect(staging, index)
    for name in names:
        if name not in (entry, CONFIG, *code):
            place(staging / name, root / name)
    for name in [entry, CONFIG] if CONFIG in names else [entry]:
        flush(root)
        place(staging / name, root / name)
    flush(root)
    for file in list(root.iterdir()):
        if file.name not in names and (file.name == WEIGHTS_INDEX or NUMBERED.fullmatch(file.name)):
            file.unlink()
    for folder in earlier:
        _remove(folder)
    flush(root)


def _redirect(staging: Path, index: dict[str, Any]) -> None:
    """Point all readers into the staging folder. `from_pretrained` asks the config, then one file, then the index."""
    root = staging.parent
    interim = index | {"weight_map": {key: f"{staging.name}/{file}" for key, file in index["weight_map"].items()}}
    if (staging / CONFIG).exists():
        _write(interim, staging, staging / _INTERIM_INDEX)
        config = json.loads((staging / CONFIG).read_bytes())
        _write(config | {WEIGHTS_KEY: f"{staging.name}/{_INTERIM_INDEX}"}, staging, root / CONFIG)
    _write(interim, staging, root / WEIGHTS_INDEX)
    (root / WEIGHTS).unlink(missing_ok=True)
    flush(root)


def _write(value: dict[str, Any], staging: Path, target: Path) -> None:
    (partial := staging / "written.partial").write_text(json.dumps(value))
    flush(partial)
    partial.replace(target)
    flush(target.parent)


def _link(source: Path, target: Path) -> None:
    """Replace `target` by `source`, which stays where it is too. A file system without hard links gets a copy."""
    partial = source.with_name("linked.partial")
    try:
        os.link(source, partial)
    except OSError:
        shutil.copyfile(source, partial)
        flush(partial)
    partial.replace(target)


def _same(first: Path, second: Path) -> bool:
    return second.is_file() and first.read_bytes() == second.read_bytes()


def _remove(staging: Path) -> None:
    """Remove a staging folder. It goes in one rename, so an export that still writes there fails, and moves nothing."""
    with suppress(OSError):
        shutil.rmtree(staging.rename(new_staging(staging.parent)), ignore_errors=True)
