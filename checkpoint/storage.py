"""Reads and writes safetensors files. Those of a checkpoint carry their own names and their tensors' checksums.

A save goes on if the file system refuses to flush a folder or to set a file's mode.
"""

import errno
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from meshwright.checkpoint.errors import CheckpointError
from meshwright.checkpoint.stored_tensor import StoredChunk, StoredTensor
from meshwright.placement.region import Region, extent, locate
from meshwright.reshard.planner.local_slice import LocalSlice
from meshwright.reshard.slices import get_slice, write_slice

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
"""These dtypes can be stored, under their names in safetensors."""

BLOCK = 2**20
"""One checksum covers this many bytes. The number is part of the format."""

_MAPPED_BYTES = 64 * 2**20
"""Files are closed after this much has been read, because their mapped pages count as the process's memory."""

_SAMPLE = 256
"""`StorageReader.sample` reads this many elements."""

_REFUSALS = {errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM}
"""File systems say by these errors that they lack an operation. A failing or full disk raises others."""


def write_tensors(path: Path, tensors: Mapping[str, Tensor], save_id: str | None = None) -> None:
    """Write a file through to the disk. It gets its name only once it is whole. `save_id` is a checkpoint's id."""
    dense, storages = {}, set()
    for key, tensor in tensors.items():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        # safetensors refuses tensors that share memory.
        dense[key] = tensor.clone() if (address := tensor.untyped_storage().data_ptr()) in storages else tensor
        storages.add(address)
    metadata = {"format": "pt"}
    if save_id:
        metadata["file"] = f"{save_id}/{path.name}"
        for key, tensor in dense.items():
            data = _bytes(tensor)
            metadata[f"adler32/{key}"] = "".join(_checksum(data, block) for block in range(-(-len(data) // BLOCK)))
    partial = path.with_suffix(".partial")
    try:
        save_file(dense, partial, metadata)
        with _unless_refused():
            partial.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask.
        flush(partial)
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot write {path}: {error}") from error


def flush(path: Path) -> None:
    """Make a file's bytes, or a folder's names, outlast a power cut."""
    with _unless_refused() if path.is_dir() else nullcontext():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _unless_refused() -> Iterator[None]:
    """Ignore an operation that the file system lacks. Shares and buckets often have no modes, and flush no folders."""
    try:
        yield
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise


class StorageReader:
    """Reads regions from a folder's files. `save_id` is the id of the checkpoint that they must belong to, if any."""

    def __init__(self, folder: Path, save_id: str | None = None) -> None:
        self.folder, self.save_id = folder, save_id
        self._open: dict[str, tuple[Any, dict[str, str]]] = {}
        self._mapped = 0

    def contents(self, file: str) -> dict[str, StoredTensor]:
        """Describe each tensor of a file, from its header alone."""
        handle, found = self._opened(file)[0], {}
        for key in handle.keys():  # noqa: SIM118
            entry = handle.get_slice(key)
            if entry.get_dtype() not in DTYPES:
                raise CheckpointError(f'"{key}" in {self.folder / file} has the unsupported dtype {entry.get_dtype()}.')
            found[key] = StoredTensor.whole(DTYPES[entry.get_dtype()], tuple(entry.get_shape()), StoredChunk(file, key))
        return found

    def verify(self, stored: StoredTensor, region: Region) -> None:
        """Check the blocks that hold the rows of `region`. Only a checkpoint has checksums."""
        for chunk, chunk_region, part in stored.overlaps(region) if self.save_id else ():
            self.verify_chunk(stored.dtype, chunk, chunk_region, part)

    def verify_chunk(self, dtype: torch.dtype, chunk: StoredChunk, chunk_region: Region, part: Region) -> None:
        """Check a chunk's dtype, its shape and the checksums of `part`. `chunk_region` is the chunk's whole region."""
        tensor, where = self._tensor(chunk), f'{self.folder / chunk.file} is damaged: "{chunk.key}"'
        if (tensor.dtype, tensor.shape) != (dtype, extent(chunk_region)):
            raise CheckpointError(
                f"{where} is {tensor.dtype} {tuple(tensor.shape)}, and should be {dtype} {extent(chunk_region)}."
            )
        data, sums = _bytes(tensor), self._opened(chunk.file)[1].get(f"adler32/{chunk.key}", "")
        rows, width = (
            (locate(chunk_region[0], part[0]), len(data) // len(tensor)) if chunk_region else ((range(1),), len(data))
        )
        blocks = {b for run in rows for b in range(run.start * width // BLOCK, -(-run.stop * width // BLOCK))}
        for block in sorted(blocks):
            if _checksum(data, block) != sums[8 * block : 8 * block + 8]:
                raise CheckpointError(f"{where} does not match its checksum.")

    def read(self, stored: StoredTensor, region: Region, into: Tensor) -> None:
        """Fill the plain tensor that holds `region`."""
        for chunk, chunk_region, part in stored.overlaps(region):
            source = self._tensor(chunk).view(extent(chunk_region))
            write_slice(LocalSlice(region, part), into, get_slice(LocalSlice(chunk_region, part), source))

    def sample(self, chunk: StoredChunk) -> Tensor:
        """Return a few elements from the middle of a chunk. The file is mapped, so only their page is read."""
        flat = self._mapped_tensor(chunk).flatten()
        start = max(len(flat) - _SAMPLE, 0) // 2
        return flat[start : start + _SAMPLE]

    def _tensor(self, chunk: StoredChunk) -> Tensor:
        if self._mapped > _MAPPED_BYTES:
            self._open, self._mapped = {}, 0
        tensor = self._mapped_tensor(chunk)
        self._mapped += tensor.nbytes
        return tensor

    def _mapped_tensor(self, chunk: StoredChunk) -> Tensor:
        try:
            return self._opened(chunk.file)[0].get_tensor(chunk.key)
        except SafetensorError as error:
            raise CheckpointError(
                f'{self.folder / chunk.file} is damaged: it gives no "{chunk.key}" ({error}).'
            ) from error

    def _opened(self, file: str) -> tuple[Any, dict[str, str]]:
        if file not in self._open:
            path = self.folder / file
            if not os.path.isfile(path):
                raise CheckpointError(f"{path} is missing.")
            try:
                handle = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise CheckpointError(f"{path} is cut short, damaged or unreadable: {error}") from error
            metadata = handle.metadata() or {}
            if self.save_id and metadata.get("file") != f"{self.save_id}/{file}":
                raise CheckpointError(f"{path} is damaged, or is another file: it calls itself {metadata.get('file')}.")
            self._open[file] = handle, metadata
        return self._open[file]


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def _checksum(data: memoryview, block: int) -> str:
    return f"{zlib.adler32(data[block * BLOCK : (block + 1) * BLOCK]):08x}"
