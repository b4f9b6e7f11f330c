"""Lists the copies that a load will make. All are checked before the first one changes anything."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright.checkpoint.errors import CheckpointError
from meshwright.checkpoint.storage import StorageReader
from meshwright.checkpoint.stored_tensor import StoredTensor, local_region
from meshwright.checkpoint.values import check_target
from meshwright.comm.world import communicator
from meshwright.placement.layout import Layout, Shape
from meshwright.placement.region import volume
from meshwright.reshard.planner.local_slice import LocalSlice
from meshwright.reshard.slices import get_slice
from meshwright.tensor.dist_tensor import DistTensor, local_of, wrap
from meshwright.tensor.spec import spec_for


@dataclass(frozen=True, eq=False)
class ConvertedTensor:
    """Stands for a tensor that is computed from stored ones, and so cannot be read in parts."""

    dtype: torch.dtype
    shape: Shape
    make: Callable[[], Tensor]


TensorSource = StoredTensor | ConvertedTensor


class LoadPlan:
    def __init__(self, reader: StorageReader) -> None:
        self._reader = reader
        self._new: list[tuple[TensorSource, Tensor]] = []
        self._in_place: dict[int, tuple[TensorSource, Tensor, str]] = {}
        self._ties: list[tuple[TensorSource, str, int]] = []

    def add_in_place(self, target: Tensor, source: TensorSource, name: str) -> Tensor:
        """Plan to overwrite one of the user's tensors."""
        check_target(target, name)
        if target.shape != source.shape:
            raise CheckpointError(f'"{name}" is stored with shape {source.shape}, but needs {tuple(target.shape)}.')
        if _dtype_kind(source.dtype) != _dtype_kind(target.dtype):
            raise CheckpointError(f'"{name}" is stored as {source.dtype}, which is no kind of {target.dtype}.')
        if self._in_place.setdefault(id(target), (source, target, name))[0] is not source:
            self._ties.append((source, name, id(target)))
        return target

    def add_like(self, tensors: Mapping[str, StoredTensor], key: str, like: Any) -> Tensor:
        """Plan a new tensor. It is laid out as `like` if that has its shape, and is otherwise whole, on the CPU."""
        stored = tensors[key]
        if not isinstance(like, Tensor) or like.shape != stored.shape:
            return self.add_new(stored, key, stored.dtype, None, None)
        layout = like.layout.with_partials() if isinstance(like, DistTensor) else None
        return self.add_new(stored, key, stored.dtype, layout, like)

    def add_new(
        self, source: TensorSource, name: str, dtype: torch.dtype, layout: Layout | None, near: Tensor | None
    ) -> Tensor:
        """Plan a new tensor on the device of `near`."""
        shape = source.shape if layout is None else layout.local_shape(source.shape, communicator().rank)
        if near is not None and local_of(near).shape == shape:
            tensor = torch.empty_like(local_of(near), dtype=dtype)  # Fused optimizers need the parameter's strides.
        else:
            tensor = torch.empty(shape, dtype=dtype, device="cpu" if near is None else near.device)
        if layout is not None:
            tensor = wrap(
                tensor, spec_for(source.shape, None, layout, isinstance(near, DistTensor) and near._spec.own_batches)
            )
        check_target(tensor, name)
        self._new.append((source, tensor))
        return tensor

    @property
    def total_bytes(self) -> int:
        """Count this rank's bytes. Checking them is one half of the work, and copying them is the other."""
        return sum(local_of(target).nbytes for _, target in self._all())

    def check(self, advance: Callable[[int], None]) -> None:
        """Verify what this rank needs, and fill the new tensors."""
        for source, target in self._all():
            self._verify(source, target)
            advance(local_of(target).nbytes // 2)
        for source, target, name in self._in_place.values():
            if source.dtype != target.dtype and not any(_dtype_kind(source.dtype)):
                exact = self._read(source, target, torch.zeros_like(local_of(target), dtype=source.dtype))
                cast = exact.to(target.dtype)
                if not (torch.equal(cast.to(source.dtype), exact) and torch.equal(cast.double(), exact.double())):
                    raise CheckpointError(f'"{name}" is stored as {source.dtype}, and does not fit in {target.dtype}.')
        for source, name, target_id in self._ties:
            first, target, first_name = self._in_place[target_id]
            self._verify(source, target)
            one, other = (self._read(x, target, torch.empty_like(local_of(target))) for x in (first, source))
            if not torch.allclose(one, other, rtol=0, atol=0, equal_nan=True):
                raise CheckpointError(
                    f'"{first_name}" and "{name}" are tied in the model, but stored with other values.'
                )
        for source, target in self._new:
            self._fill(source, target, advance)

    def overwrite(self, advance: Callable[[int], None]) -> None:
        for source, target, _ in self._in_place.values():
            self._fill(source, target, advance)
            # Also on a rank whose shard is empty, so that all agree on whether the tensor has values.
            if isinstance(target, DistTensor):
                target._aliases.after_write()
            if not target.is_inference():
                torch.autograd.graph.increment_version(target)

    def _all(self) -> list[tuple[TensorSource, Tensor]]:
        return self._new + [(source, target) for source, target, _ in self._in_place.values()]

    def _verify(self, source: TensorSource, target: Tensor) -> None:
        if isinstance(source, StoredTensor) and (region := local_region(target)) is not None:
            self._reader.verify(source, region)

    def _fill(self, source: TensorSource, target: Tensor, advance: Callable[[int], None]) -> None:
        local = self._read(source, target, local_of(target))
        advance(local.nbytes - local.nbytes // 2)

    def _read(self, source: TensorSource, target: Tensor, local: Tensor) -> Tensor:
        region = local_region(target)
        if region is not None and volume(region):
            # Inference mode may write to both kinds of tensor.
            with torch.inference_mode():
                if isinstance(source, StoredTensor):
                    self._reader.read(source, region, local.detach())
                else:
                    whole = source.make()
                    local.detach().copy_(get_slice(LocalSlice(local_region(whole) or (), region), whole))
        return local


def _dtype_kind(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype.is_floating_point, dtype.is_complex
