"""Reads and writes format 1 of docs/checkpoints.md. Users keep these files, so every later release must read it."""

import hashlib
import json
import os
import re
import reprlib
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

from meshwright.base import limits, text_file
from meshwright.checkpoint.errors import CheckpointError
from meshwright.checkpoint.storage import DTYPES
from meshwright.checkpoint.stored_tensor import StoredChunk, StoredTensor
from meshwright.checkpoint.values import check_encoded
from meshwright.placement.region import Span, span_of, union

T = TypeVar("T")

VERSION = 1
MANIFEST, INDEX = "meshwright.json", "index.json"
SAVE_ID = re.compile(r"save-[0-9a-f]{16}")

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class RankRecord:
    """Holds what one rank saved. All ranks but the first list only what differs from the first's."""

    values: dict[str, Any]
    """These encoded values have the keys "model/NAME", "optimizer/NUMBER", "extra/NAME" and "random/NAME"."""
    tensors: dict[str, StoredTensor]

    def as_json(self) -> dict[str, Any]:
        return {"values": self.values, "tensors": {key: _as_json(stored) for key, stored in self.tensors.items()}}


@dataclass(frozen=True)
class CheckpointIndex:
    folder: Path
    """This is the save's own folder, whose name is its id."""
    version: int
    own_batches: bool
    records: list[RankRecord]

    @property
    def files(self) -> set[str]:
        return {chunk.file for record in self.records for stored in record.tensors.values() for chunk in stored.chunks}


def serialized(save_id: str, own_batches: bool, records: list[dict[str, Any]]) -> tuple[bytes, bytes]:
    """Return the bytes of the manifest and of the index."""
    index = json.dumps({"own_batches": own_batches, "ranks": records}, separators=(",", ":"), allow_nan=False).encode()
    limits.INDEX_BYTES.check(len(index), "The size of the checkpoint's index in bytes", CheckpointError)
    manifest = {
        "format": "meshwright",
        "version": VERSION,
        "save": save_id,
        "sha256": hashlib.sha256(index).hexdigest(),
    }
    return json.dumps(manifest, indent=2).encode() + b"\n", index


def read_manifest(path: Path) -> dict[str, Any]:
    file = path / MANIFEST
    manifest = read_object(file, limits.MANIFEST_BYTES)
    if manifest.get("format") != "meshwright" or type(version := manifest.get("version")) is not int or version < 1:
        raise CheckpointError(f"{file} is damaged: it names no format and version of Meshwright's.")
    if version > VERSION:
        raise CheckpointError(
            f"{file} has format {version}, and this release reads up to {VERSION}. Upgrade Meshwright."
        )
    if not SAVE_ID.fullmatch(str(manifest.get("save"))):
        raise CheckpointError(
            f"{file} is damaged: {manifest.get('save')!r} is not the name of a save inside its folder."
        )
    return manifest


def read_checkpoint(path: Path) -> CheckpointIndex:
    manifest = read_manifest(path)
    file = path / manifest["save"] / INDEX
    data = _read(file, limits.INDEX_BYTES)
    if hashlib.sha256(data).hexdigest() != manifest.get("sha256"):
        raise CheckpointError(f"{file} is cut short or damaged: it does not match the checksum in {path / MANIFEST}.")
    index = text_file.parse_json(data, file, CheckpointError)
    try:
        records: list[RankRecord] = []
        for record in _field(index, "ranks", list):
            records.append(_record(record, records[0].tensors if records else {}, file))
        if not records:
            raise ValueError("It lists no ranks.")
        return CheckpointIndex(file.parent, manifest["version"], _field(index, "own_batches", bool), records)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} does not follow format {VERSION}: {error}") from error


def read_object(file: Path, limit: limits.Limit) -> dict[str, Any]:
    return text_file.parse_json(_read(file, limit), file, CheckpointError)


def checked_name(name: Any, named_in: Path) -> str:
    """Return `name`, or raise unless it is a bare file name on every operating system."""
    if not isinstance(name, str) or not name.strip(".") or re.search(r"[/\\:\0]", name):
        raise CheckpointError(f"{named_in} names {name!r}, which is not a file in its own folder.")
    return name


def _read(file: Path, limit: limits.Limit) -> bytes:
    if not os.path.isfile(file):  # Opening a pipe of that name would wait without end.
        raise CheckpointError(f"{file} is missing.")
    return text_file.read_bytes(file, limit, CheckpointError)


def _as_json(stored: StoredTensor) -> dict[str, Any]:
    cuts = [[[[run.start, run.stop] for run in span] for span in spans] for spans in stored.cuts]
    files = [chunk.file for chunk in stored.chunks]
    entry = {"dtype": _DTYPE_NAMES[stored.dtype], "shape": stored.shape, "cuts": cuts, "files": files}
    return entry | ({"layout": stored.layout} if stored.layout else {})


def _field(entry: Any, name: str, kind: type[T]) -> T:
    if not isinstance(entry, dict) or not isinstance(value := entry.get(name), kind):
        raise ValueError(f'"{name}" is missing, or is no {kind.__name__}.')
    return value


def _record(entry: Any, shared: dict[str, StoredTensor], file: Path) -> RankRecord:
    """Parse one rank's record. `shared` are the first rank's tensors, to which any rank's values may refer."""
    values, tensors = _field(entry, "values", dict), {}
    for key, fields in _field(entry, "tensors", dict).items():
        with _named(key):
            tensors[key] = _stored(key, fields, file)
    for name, value in values.items():
        with _named(name):
            check_encoded(value, ChainMap(tensors, shared))
    return RankRecord(values, tensors)


@contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f'In "{name}", {error}') from None


def _stored(key: str, entry: Any, file: Path) -> StoredTensor:
    if (dtype := _field(entry, "dtype", str)) not in DTYPES:
        raise ValueError(f"the dtype {dtype!r} is unknown.")
    shape = tuple(map(_index, _field(entry, "shape", list)))
    cuts = tuple(tuple(tuple(map(_run, _items(span))) for span in _items(cut)) for cut in _field(entry, "cuts", list))
    chunks = [StoredChunk(checked_name(name, file), key) for name in _field(entry, "files", list)]
    if len(cuts) != len(shape) or not all(map(_tiles, cuts, shape)) or len(chunks) != _capped_product(map(len, cuts)):
        raise CheckpointError(f'{file} is damaged: the chunks of "{key}" do not make up a tensor of shape {shape}.')
    if _capped_product(shape) > limits.DIM_SIZE.most:
        raise ValueError(f"the shape {reprlib.repr(shape)} has more elements than a tensor can.")
    if (layout := entry.get("layout")) is not None:
        layout = {"mesh": _field(layout, "mesh", list), "dims": _field(layout, "dims", str)}
    return StoredTensor(DTYPES[dtype], shape, cuts, chunks, layout)


def _items(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"{reprlib.repr(value)} stands where a list belongs.")
    return value


def _index(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= limits.DIM_SIZE.most:
        raise ValueError(f"{reprlib.repr(value)} stands where a size or an index belongs.")
    return value


def _run(bounds: Any) -> range:
    if len(_items(bounds)) != 2:
        raise ValueError(f"{reprlib.repr(bounds)} stands where a start and a stop belong.")
    return range(*map(_index, bounds))


def _capped_product(numbers: Iterable[int]) -> int:
    """Return the product, capped just past any valid size. Many large factors would take quadratic time."""
    return reduce(lambda total, number: min(total * number, limits.DIM_SIZE.most + 1), numbers, 1)


def _tiles(spans: tuple[Span, ...], size: int) -> bool:
    return all(span and span == union([span]) for span in spans) and union(spans) == span_of([range(size)])
