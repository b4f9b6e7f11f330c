"""Makes a DataLoader fetch and collate only this rank's share of each batch. Nothing here communicates."""

import copy
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, get_worker_info

from meshwright.comm.fingerprint import digest
from meshwright.parallel.containers import leaf_paths, replaced
from meshwright.parallel.data import batch_share
from meshwright.placement.mesh import Mesh

_KEPT_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator"),
    *("prefetch_factor", "persistent_workers"),
)


def split_loader(loader: DataLoader[Any], mesh: Mesh, merge: int = 1) -> DataLoader[Any]:
    """Return a loader of this rank's `Share` of each of `loader`'s batches, for a `JoinedLoader` to join.

    With `merge`, that many consecutive batches count as one. A loader that makes no batches itself is returned as it
    is, and so is any loader if the mesh has a single share. Every rank then loads the whole batch.
    """
    index, count = batch_share(mesh)
    if loader.batch_sampler is None or count == merge == 1:
        return loader
    options: dict[str, Any] = {name: getattr(loader, name) for name in _KEPT_OPTIONS}
    is_stream = isinstance(loader.dataset, IterableDataset)
    if loader.batch_size:
        options |= {"batch_size": loader.batch_size * merge, "drop_last": loader.drop_last}
        options |= {} if is_stream else {"sampler": loader.sampler}
    elif type(batches := loader.batch_sampler) is BatchSampler:
        options["batch_sampler"] = BatchSampler(batches.sampler, batches.batch_size * merge, batches.drop_last)
    else:
        options["batch_sampler"] = batches if merge == 1 else _MergedBatches(batches, merge)
    collator = ShareCollator(loader.dataset, loader.collate_fn, loader.generator, index, count)
    dataset: Any = loader.dataset if is_stream else _Indices(loader.dataset)
    return DataLoader(dataset, collate_fn=collator, **options)


@dataclass(frozen=True)
class Share:
    """One rank's part of a batch."""

    examples: list[Any]
    batch: Any
    """These are the examples collated, or None if there are none."""
    checksum: str
    """It is equal on ranks that have drawn the same whole batch from their samplers."""
    seed: int
    """Random numbers for the whole batch follow from this, and those of share i from this plus 1 + i."""

    def pin_memory(self) -> "Share":
        """A DataLoader calls this if it pins its batches."""
        return replace(self, batch=replaced(self.batch, Tensor.pin_memory))


@dataclass
class ShareCollator:
    """The `collate_fn` of a split loader. It gets a whole batch's indices, or its examples if the data is a stream."""

    dataset: Any
    collate_fn: Callable[[list[Any]], Any]
    generator: torch.Generator | None
    index: int
    count: int
    _batches_in_worker: int = field(default=0, init=False)
    """A persistent worker is never seeded again, so only this tells its epochs apart."""

    def __call__(self, whole: Sequence[Any]) -> Share:
        is_stream = isinstance(self.dataset, IterableDataset)
        checksum = digest([len(whole), *_comparable([whole[0], whole[-1]] if is_stream else list(whole))])
        # Drawing a seed would shift the random numbers that the one-process program goes on to get.
        states = [torch.get_rng_state(), *([self.generator.get_state()] if self.generator else [])]
        self._batches_in_worker += get_worker_info() is not None
        seed = int(digest([checksum, self._batches_in_worker, *states]), 16)
        own = list(whole[len(whole) * self.index // self.count : len(whole) * (self.index + 1) // self.count])
        if not own:
            return Share([], None, checksum, seed)
        with seeded(seed + 1 + self.index):
            if not is_stream:
                fetch = getattr(self.dataset, "__getitems__", None)
                own = fetch(own) if fetch else [self.dataset[i] for i in own]
            return Share(own, self._collate(own), checksum, seed)

    def collate(self, examples: Sequence[Any], seed: int) -> Any:
        """Run the user's `collate_fn`, with random numbers that follow from `seed`."""
        with seeded(seed):
            return self._collate(examples)

    def _collate(self, examples: Sequence[Any]) -> Any:
        # Collators often pop keys, and an example may be collated again.
        return self.collate_fn([copy.copy(x) if isinstance(x, Mapping) else x for x in examples])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the host's generators for a while. Shares draw different amounts, and all ranks must keep one state."""
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    torch.default_generator.manual_seed(seed % 2**32)
    random.seed(seed)
    np.random.seed([seed % 2**32, seed >> 32, 1])  # Without the last word, it would repeat Python's numbers.
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])


def _comparable(value: Any) -> Iterator[object]:
    """Yield the parts of a value that `digest` hashes alike in every process."""
    for _, leaf in leaf_paths(value):
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            yield leaf.tobytes()
        elif isinstance(leaf, Tensor | Number | str | bytes):
            yield leaf


class _Indices:
    """Stands in for a dataset, and gives a batch's indices in place of its examples."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_dataset"] = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def __getitems__(self, indices: Sequence[Any]) -> Sequence[Any]:
        return indices

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Unpickling asks for such names before there is a dataset.
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


@dataclass(frozen=True)
class _MergedBatches:
    """A batch sampler whose batches are `count` consecutive ones of another."""

    batch_sampler: Any
    count: int

    def __iter__(self) -> Iterator[list[Any]]:
        batches = (batch for batch in self.batch_sampler)  # A sampler may start anew whenever `iter` is called on it.
        while merged := list(chain.from_iterable(islice(batches, self.count))):
            yield merged

    def __len__(self) -> int:
        return -(-len(self.batch_sampler) // self.count)

    @property
    def sampler(self) -> Any:
        """Trainers call `set_epoch` on this."""
        return getattr(self.batch_sampler, "sampler", None)
