"""Implements `export`. The first rank gathers one file's worth of tensors at a time, and writes them."""

import json
import shutil
from collections import defaultdict
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor, nn

from meshwright.checkpoint.arguments import PathLike, as_path
from meshwright.checkpoint.errors import CheckpointError
from meshwright.checkpoint.full_state import gathered
from meshwright.checkpoint.group import CheckpointGroup
from meshwright.checkpoint.model_state import uncompiled
from meshwright.checkpoint.progress import show_progress
from meshwright.checkpoint.storage import DTYPES, write_tensors
from meshwright.checkpoint.values import check_source
from meshwright.integrations.weights import commit
from meshwright.integrations.weights.format import ModelFormat, format_of


def export(
    path: PathLike,
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    max_file_size: int = 2 * 10**9,
    progress: bool = True,
) -> None:
    """Write a model to a folder that `from_pretrained` opens. All ranks of the model's mesh call it.

    It writes what the model's own `save_pretrained` would, for transformers, diffusers and peft. Of a model with
    adapters, only those are gathered and stored, in peft's format. Any other model gets its state dict as safetensors,
    and no config.

    Args:
        path: The folder. An export that is there already stays whole until the new one has replaced it. Other files
            are left alone.
        model: The model, sharded or plain.
        dtype: The dtype in which to store float parameters. By default they keep their own.
        max_file_size: The bytes in one file, and so the most that the first rank gathers at a time. A larger tensor has
            a file to itself. An adapter is always one file, since peft reads no others.
        progress: With False, a long export prints nothing.

    >>> from safetensors.torch import load_file
    >>> def finish():
    ...     model = mw.parallelize(nn.Linear(4, 6), mw.Mesh({"fsdp": 2}))
    ...     mw.export("tuned", model, dtype=torch.bfloat16)
    >>> _ = mw.simulate(finish, 2)
    >>> weight = load_file("tuned/model.safetensors")["weight"]
    >>> weight.shape, weight.dtype
    (torch.Size([6, 4]), torch.bfloat16)
    """
    group = CheckpointGroup.of("mw.export", model := uncompiled(model))
    model_format = format_of(model)
    tensors = model_format.exported(group)
    with group.stage("collecting the weights"):
        if dtype is not None and not (dtype in DTYPES.values() and dtype.is_floating_point):
            raise CheckpointError(f"dtype must be a float dtype, as torch.bfloat16, not {dtype!r}.")
        if not isinstance(max_file_size, int | float) or not max_file_size > 0:
            raise CheckpointError(f"max_file_size must be a positive number of bytes, not {max_file_size!r}.")
        root = as_path(path)
        for name, value in tensors.items():
            if not isinstance(value, Tensor):
                raise CheckpointError(f'"{name}" is a {type(value).__name__}, and safetensors hold only tensors.')
            check_source(value, name)
        dtypes = {
            name: dtype if dtype and isinstance(x, nn.Parameter) and x.is_floating_point() else x.dtype
            for name, x in tensors.items()
        }
        sizes = {name: x.numel() * dtypes[name].itemsize for name, x in tensors.items()}
        files = _files(model_format, sizes, max_file_size)
        description = {
            name: f"{dtypes[name]} {tuple(tensors[name].shape)} in {tensors[name].layout!r}, for {file}"
            for file, names in files.items()
            for name in names
        }
    group.require_same(description, "what to export")
    staging, moving = commit.new_staging(root), False
    weight_map: dict[str, str] = {}
    try:
        with group.stage("writing the config"):
            if group.is_coordinator:
                commit.begin(staging)
                model_format.write_configs(staging, root, dtype)
        with show_progress(f"Exporting {root}", sum(sizes.values()), progress and group.is_coordinator) as advance:
            for file, names in files.items():
                wholes = {name: gathered(tensors[name], dtypes[name], group, group.ranks[:1]) for name in names}
                with group.stage(f"writing {file}"):
                    if group.is_coordinator:
                        wholes = model_format.as_stored(wholes)
                        _write(staging / file, wholes)
                        weight_map |= dict.fromkeys(wholes, file)
                wholes.clear()
                advance(sum(sizes[name] for name in names))
        with group.stage("moving the files into place"):
            if group.is_coordinator:
                index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
                if model_format.reads_index and len(files) > 1:
                    (staging / model_format.index_file()).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
                moving = True  # Readers may be pointed at the staged files, so those must outlast any failure.
                try:
                    commit.commit(staging, model_format, index)
                except OSError as error:
                    raise CheckpointError(
                        f"Cannot move the export into {root}: {error}. The files that were not moved are in {staging}."
                    ) from error
                moving = False
    finally:
        if group.is_coordinator and not moving:
            shutil.rmtree(staging, ignore_errors=True)


def _write(file: Path, tensors: dict[str, Tensor]) -> None:
    try:
        write_tensors(file, tensors)
    except CheckpointError as error:
        if file.parent.exists():
            raise
        raise CheckpointError(
            f"{file.parent} was removed while it was being written, as by another export to the same path. "
            "Only one rank may export a model that is not sharded."
        ) from error


def _files(model_format: ModelFormat, sizes: dict[str, int], limit: float) -> dict[str, list[str]]:
    """Return the names of the tensors in each file."""
    if not model_format.reads_index:
        files = defaultdict(list)
        for name in sizes:
            files[str(PurePosixPath(name).with_name(model_format.weights_file()))].append(name)
        return files
    batches = _batches(model_format.stored_together(sizes), sizes, limit)
    if len(batches) == 1:
        return {model_format.weights_file(): batches[0]}
    return {f"{model_format.stem}-{i:05}-of-{len(batches):05}.safetensors": x for i, x in enumerate(batches, 1)}


def _batches(groups: list[list[str]], sizes: dict[str, int], limit: float) -> list[list[str]]:
    batches: list[list[str]] = [[]]
    filled = 0
    for group in groups:
        size = sum(sizes[name] for name in group)
        if batches[-1] and filled + size > limit:
            batches.append([])
            filled = 0
        batches[-1] += group
        filled += size
    return batches
