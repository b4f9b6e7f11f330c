"""Finds Hugging Face weights: one safetensors file, or several with an index, on disk or on the hub."""

import re
import zlib
from collections.abc import Callable, Collection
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
from meshwright.integrations.weights.format import FORMATS, ModelFormat, format_of

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"

CONFIG, WEIGHTS_KEY = "config.json", "transformers_weights"
"""Under this key, a config may name its weights' file or index."""

STAGING = re.compile(r"\.meshwright-export-[0-9a-f]{16}")
"""An export is written in such a subfolder. If it is killed, the config and the index may point into that."""

CURRENT = ".meshwright-export"
"""While some exports are replaced, their files are symbolic links through this link to a staging folder."""

INCOMPLETE = "incomplete"
"""A staging folder has a file of this name while the export beside it may be a mix of old and new files."""

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

_SAMPLED_TENSORS = 1024


class HuggingFaceWeights:
    """Implements `WeightsReader` for a Hugging Face folder, a safetensors file or a hub name."""

    def __init__(self, path: PathLike, model: nn.Module | None = None) -> None:
        self._format = ModelFormat(None) if model is None else format_of(model)
        found = _local_path(path, self._format)
        self._format = self._format.reader_of(found)
        self.storage, self.tensors = _open_files(found, self._format)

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

    def sources(self) -> dict[str, TensorSource]:
        return self._format.sources(self.tensors, self.storage, self._format.model.state_dict(keep_vars=True))

    def reported_keys(self, missing: list[str], unexpected: list[str]) -> tuple[Collection[str], Collection[str]]:
        return self._format.reported_keys(missing, unexpected)

    def before_filling(self) -> Callable[[], None]:
        return self._format.before_filling()


def _local_path(given: PathLike, model_format: ModelFormat) -> Path:
    if (path := as_path(given)).exists():
        return path
    if not isinstance(given, str) or not _HUB_NAME.fullmatch(given):
        raise CheckpointError(f"{path} does not exist.")
    return _download(given, [model_format, model_format.reader_of(path)])


def _open_files(path: Path, model_format: ModelFormat) -> tuple[StorageReader, dict[str, StoredTensor]]:
    """Return a reader, and every tensor by its stored name. Only the files' headers are read."""
    folder = path if path.is_dir() else path.parent
    if _incomplete(folder):
        raise CheckpointError(f"An export was stopped while it moved its files into {folder}. Export again.")
    reader = StorageReader(folder)
    if files := model_format.files_in(path):
        return reader, {prefix + key: x for file, prefix in files.items() for key, x in reader.contents(file).items()}
    if path.is_dir():
        # A folder may have been written for another class, as by an earlier release, so all formats' names count.
        formats = [model_format, *(format_class(None) for format_class in reversed(FORMATS))]
        names = [name for x in formats for name in x.entry_files()]
        if not (found := _staged_index(path) or [path / name for name in names if (path / name).exists()]):
            raise CheckpointError(f"{path} has no {MANIFEST}, {names[0]} or {names[1]}. Pickles are not read.")
        path = found[0]
    if path.name == MANIFEST:
        raise CheckpointError(f"Pass the checkpoint's folder, {path.parent}, and not its {MANIFEST}.")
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
    """Return the staging folders into which a folder's config, index or links point, or that mark it incomplete."""
    found = {index.parent for index in _staged_index(folder)}
    if (folder / CURRENT).is_symlink() and (name := _staging_of(str((folder / CURRENT).readlink()))):
        found.add(folder / name)
    found |= _incomplete(folder)
    with suppress(CheckpointError):
        found |= {folder / name for name in map(_staging_of, _keys_by_file(folder / WEIGHTS_INDEX)) if name}
    return found


def _incomplete(folder: Path) -> set[Path]:
    return {file.parent for file in folder.glob(f".*/{INCOMPLETE}") if STAGING.fullmatch(file.parent.name)}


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


def _download(name: str, formats: list[ModelFormat]) -> Path:
    """Download weights to the hub's cache, and return their file or index. Its locks let a host's ranks share that."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError as error:
        raise CheckpointError(f"{name} does not exist. If it is a hub name, install huggingface_hub.") from error
    try:
        for model_format in dict.fromkeys(formats):
            with suppress(errors.EntryNotFoundError):
                weights = Path(hf_hub_download(name, model_format.weights_file()))
                if not model_format.reads_index:
                    hf_hub_download(name, model_format.config_file, revision=weights.parent.name)
                return weights
        index = Path(hf_hub_download(name, formats[-1].index_file()))
        for file in _keys_by_file(index):
            hf_hub_download(name, file, revision=index.parent.name)  # The cache names a folder after its commit.
        return index
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        raise CheckpointError(
            f"{name} does not exist here, and the hub gives no safetensors for it: {error}"
        ) from error
