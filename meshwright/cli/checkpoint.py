"""Implements `meshwright inspect`, which lists a checkpoint's tensors and verifies their checksums."""

import sys
from argparse import ArgumentParser, Namespace
from math import prod
from operator import itemgetter
from pathlib import Path
from typing import Any

from rich.filesize import decimal
from rich.table import Column, Table

from meshwright.base.terminal import Terminal
from meshwright.checkpoint.arguments import as_path
from meshwright.checkpoint.errors import CheckpointError
from meshwright.checkpoint.format import MANIFEST, CheckpointIndex, read_checkpoint
from meshwright.checkpoint.optimizer_state import saved_fields
from meshwright.checkpoint.progress import show_progress
from meshwright.checkpoint.storage import StorageReader
from meshwright.checkpoint.stored_tensor import StoredTensor, full_region
from meshwright.integrations.weights.files import HuggingFaceWeights
from meshwright.placement.region import volume


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a checkpoint, a Hugging Face folder or a safetensors file")
    parser.add_argument("--all", action="store_true", help="list the tensors of optimizers and random states too")
    parser.add_argument("--no-verify", action="store_true", help="list without reading the tensors")
    parser.set_defaults(run=_run)


def _run(options: Namespace) -> int:
    console, path = Terminal(), as_path(options.path)
    if not (path / MANIFEST).exists():
        weights = HuggingFaceWeights(path).tensors
        _show_tensors(console, weights)
        console.print(f"Hugging Face weights: {_summary(list(weights.values()))}.")
        console.print("The files are complete. They have no checksums to verify.")
        return 0
    checkpoint = read_checkpoint(path)
    first = checkpoint.records[0]
    shown = ("",) if options.all else ("model/", "extra/")
    _show_tensors(console, {key: first.tensors[key] for key in sorted(first.tensors) if key.startswith(shown)})
    for name, value in first.values.items():
        if name.startswith(("optimizer/", "extra/")):
            console.print(f"{name}: {_brief(name, value)}")
    tensors = [stored for record in checkpoint.records for stored in record.tensors.values()]
    console.print(
        f"Format {checkpoint.version}, saved by {len(checkpoint.records)} ranks: "
        f"{_summary(tensors)}, in {len(checkpoint.files)} files."
    )
    if options.no_verify:
        return 0
    faults = _faults(checkpoint, tensors)
    for fault in faults:
        print(f"meshwright: {fault}", file=sys.stderr)
    console.print("The checkpoint is DAMAGED." if faults else "All checksums match.", style="bold")
    return 1 if faults else 0


def _faults(checkpoint: CheckpointIndex, tensors: list[StoredTensor]) -> list[str]:
    reader, faults = StorageReader(checkpoint.folder, checkpoint.folder.name), []
    # File by file, so that each one's header is read only a few times.
    chunks = sorted(
        ((x.dtype, *found) for x in tensors for found in x.overlaps(full_region(x.shape))), key=itemgetter(1)
    )
    with show_progress(f"Verifying {checkpoint.folder.parent}", sum(map(_size, tensors)), True) as advance:
        for dtype, chunk, chunk_region, part in chunks:
            try:
                reader.verify_chunk(dtype, chunk, chunk_region, part)
            except CheckpointError as error:
                faults.append(str(error))
            advance(volume(chunk_region) * dtype.itemsize)
    return list(dict.fromkeys(faults))


def _show_tensors(console: Terminal, tensors: dict[str, StoredTensor]) -> None:
    table = Table(Column("tensor", overflow="fold"), "dtype", "shape", "chunks", box=None)
    for key, stored in tensors.items():
        table.add_row(key, str(stored.dtype).removeprefix("torch."), str(stored.shape), str(len(stored.chunks)))
    console.print(table)


def _brief(name: str, value: Any) -> str:
    if name.startswith("optimizer/"):
        saved = saved_fields(value)
        return f"{saved['class']}, with state for {len(saved['state']['dict'])} parameters"
    if isinstance(value, dict):
        return str(value.get("float", f"({', '.join(value)})"))
    return "(list)" if isinstance(value, list) else repr(value)[:200]


def _size(stored: StoredTensor) -> int:
    return prod(stored.shape) * stored.dtype.itemsize


def _summary(tensors: list[StoredTensor]) -> str:
    return f"{len(tensors)} tensors of {decimal(sum(map(_size, tensors)))}"
