"""Finds Hugging Face weights: one safetensors file, or several with an index, on disk or on the hub."""

import re
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from torch import nn

from meshwright.base import limits
from meshwright.checkpoint.arguments import PathLike, as_path
from meshwright.checkpoint.errors import CheckpointError, listed
from meshwright.checkpoint.format import MANIFEST, checked_name, read_object
from meshwright.checkpoint.load_plan import TensorSource
from meshwright.checkpoint.storage import StorageReader
from meshwright.checkpoint.stored_tensor import StoredTensor
from meshwright.comm.fingerprint import digest
from meshwright.integrations.transformers import weight_names

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"

NUMBERED = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")

CONFIG, WEIGHTS_KEY = "config.json", "transformers_weights"
"""Under this key, a config may name its weights' file or index."""

STAGING = re.compile(r"\.meshwright-export-[0-9a-f]{16}")
"""An export is written in such a subfolder. If it is killed, the config and the index may point into that."""

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

_SAMPLED_TENSORS = 1024


class HuggingFaceWeights:
    """Implements `WeightsReader` for a Hugging Face folder, a safetensors file or a hub name."""

    def __init__(self, path: PathLike) -> None:
        self.storage, self.tensors = _open_files(path)

    def fingerprints(self) -> dict[str, str]:
        """Describe each tensor by its dtype, its shape and a digest of a few of its values.

        These files have no checksums, and copies of them may have any path. A fine-tuned model differs from its base
        only in values, so some of those must count too.
        """
        # Every n-th name could always miss one kind of tensor. Sorting by a hash follows no pattern.
        sampled = set(sorted(self.tensors, key=lambda key: zlib.crc32(key.encode()))[:_SAMPLED_TENSORS])
        found = {}
        for key, stored in self.tensors.items():
            found[key] = f"{stored.dtype} {stored.shape}"
            if key in sampled and stored.chunks:
                found[key] += f" with the fingerprint {digest([self.storage.sample(stored.chunks[0])])}"
        return found

    def sources_for(self, model: nn.Module) -> dict[str, TensorSource]:
        return weight_names.as_in_model(model, self.tensors, self.storage)

    def reported_keys(
        self, model: nn.Module, missing: list[str], unexpected: list[str]
    ) -> tuple[Collection[str], Collection[str]]:
        return weight_names.reported_keys(model, missing, unexpected)


def _open_files(given: PathLike) -> tuple[StorageReader, dict[str, StoredTensor]]:
    """Return a reader, and every tensor by its stored name. Only the files' headers are read."""
    path = as_path(given)
    if not path.exists():
        if not isinstance(given, str) or not _HUB_NAME.fullmatch(given):
            raise CheckpointError(f"{path} does not exist.")
        path = _download(given)
    folder = path if path.is_dir() else path.parent
    if path.is_dir():
        found = _staged_index(path) or [path / name for name in (WEIGHTS, WEIGHTS_INDEX) if (path / name).exists()]
        if not found:
            raise CheckpointError(f"{path} has no {MANIFEST}, {WEIGHTS} or {WEIGHTS_INDEX}. Pickles are not read.")
        path = found[0]
    if path.name == MANIFEST:
        raise CheckpointError(f"Pass the checkpoint's folder, {path.parent}, and not its {MANIFEST}.")
    reader = StorageReader(folder)
    if path.suffix != ".json":
        return reader, reader.contents(path.name)
    tensors: dict[str, StoredTensor] = {}
    for file, keys in _keys_by_file(path).items():
        contents = reader.contents(file)
        if missing := [key for key in keys if key not in contents]:
            raise CheckpointError(f"{folder / file} lacks {listed(missing)}, which {path.name} places there.")
        tensors |= {key: contents[key] for key in keys}
    return reader, tensors


def _keys_by_file(index: Path) -> dict[str, list[str]]:
    weight_map = read_object(index, limits.CONFIG_BYTES).get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f'{index} is damaged: it has no "weight_map".')
    found: dict[str, list[str]] = {}
    for key, file in weight_map.items():
        checked_name(file.partition("/")[2] if _staging_of(file) else file, index)
        found.setdefault(file, []).append(key)
    return found


def staging_in_use(folder: Path) -> set[Path]:
    """Return the staging folders into which a folder's config or index points."""
    found = {index.parent for index in _staged_index(folder)}
    with suppress(CheckpointError):
        found |= {folder / name for name in map(_staging_of, _keys_by_file(folder / WEIGHTS_INDEX)) if name}
    return found


def _staged_index(folder: Path) -> list[Path]:
    """Return the index in a staging folder that the config names, if there is one."""
    with suppress(CheckpointError):
        name = read_object(folder / CONFIG, limits.CONFIG_BYTES).get(WEIGHTS_KEY, "")
        if _staging_of(name) and checked_name(name.partition("/")[2], folder) and (folder / name).is_file():
            return [folder / name]
    return []


def _staging_of(name: object) -> str | None:
    first = name.partition("/")[0] if isinstance(name, str) else ""
    return first if STAGING.fullmatch(first) else None


def _download(name: str) -> Path:
    """Download weights to the hub's cache, and return their file or index. Its locks let a host's ranks share that."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError as error:
        raise CheckpointError(f"{name} does not exist. If it is a hub name, install huggingface_hub.") from error
    try:
        try:
            return Path(hf_hub_download(name, WEIGHTS))
        except errors.EntryNotFoundError:
            index = Path(hf_hub_download(name, WEIGHTS_INDEX))
        for file in _keys_by_file(index):
            hf_hub_download(name, file, revision=index.parent.name)  # The cache names a folder after its commit.
        return index
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        raise CheckpointError(
            f"{name} does not exist here, and the hub gives no safetensors for it: {error}"
        ) from error
