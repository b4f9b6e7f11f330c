"""Lets each rank collate its own share of packed sequences.

transformers' and TRL's collators add the documents' boundaries, counted through the whole batch, so shares with those
could not be joined. They follow from `position_ids`, and so are left out and made again after the join.
"""

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright.integrations.loading import JoinedLoader
from meshwright.parallel.data import data_axes
from meshwright.placement.layout import Layout
from meshwright.placement.partition import WHOLE, Partition
from meshwright.tensor.convert import distribute
from meshwright.tensor.dist_tensor import DistTensor

_LEFT_OUT = "left out of the share"
_NAMES = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"


@dataclass(frozen=True)
class WithoutBoundaries:
    """A `collate_fn` that puts a mark in place of each boundary that `position_ids` gives as well."""

    collate_fn: Callable[[Any], Any]

    def __call__(self, examples: Any) -> Any:
        batch = self.collate_fn(examples)
        if (positions := _positions(batch)) is not None and (names := [name for name in _NAMES if name in batch]):
            derived = _boundaries(positions)
            for name in names:
                given = torch.as_tensor(batch[name])
                # TRL repeats the last offset, so that compiled code sees few lengths.
                given = given.unique_consecutive() if name.startswith("cu_") else given
                if torch.equal(given, torch.as_tensor(derived[name])):
                    batch[name] = _LEFT_OUT
        return batch


class PackedLoader(JoinedLoader):
    """A loader that restores those boundaries, and splits a batch that is one long row along that row."""

    def finish(self, batch: Any) -> Any:
        if (positions := _positions(batch)) is None:
            return batch
        if names := [name for name in _NAMES if isinstance(batch.get(name), str) and batch[name] == _LEFT_OUT]:
            derived = _boundaries(positions.full() if isinstance(positions, DistTensor) else positions)
            batch.update({name: derived[name] for name in names})
        tokens, axes = batch.get("input_ids"), data_axes(self.mesh)
        if axes and type(tokens) is Tensor and tokens.ndim == 2 and len(tokens) == 1:
            batch["input_ids"] = distribute(tokens, Layout.of(self.mesh, [WHOLE, Partition.chunks(axes)]))
        return batch


def _positions(batch: Any) -> Tensor | None:
    positions = batch.get("position_ids") if isinstance(batch, MutableMapping) else None
    return positions if isinstance(positions, Tensor) and positions.ndim == 2 and positions.numel() else None


def _boundaries(positions: Tensor) -> dict[str, Any]:
    starts = positions.flatten() == 0
    offsets = torch.cat([starts, starts.new_ones(1)]).nonzero().flatten().int()
    longest = int(offsets.diff().max()) if len(offsets) > 1 else 0
    documents = (starts.cumsum(0) - 1).int().view_as(positions)
    return dict(zip(_NAMES, (offsets, offsets, longest, longest, documents), strict=True))
