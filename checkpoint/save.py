"""Implements `save`. The ranks agree on the whole index before the first tensor is written."""

import logging
import secrets
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from meshwright.base.printable import printable
from meshwright.checkpoint.arguments import PathLike, as_path, checked_extra
from meshwright.checkpoint.commit import SaveTransaction
from meshwright.checkpoint.errors import CheckpointError
from meshwright.checkpoint.format import RankRecord, serialized
from meshwright.checkpoint.group import CheckpointGroup
from meshwright.checkpoint.model_state import uncompiled
from meshwright.checkpoint.optimizer_state import Optimizers, as_list, named_state
from meshwright.checkpoint.progress import show_progress
from meshwright.checkpoint.random_states import random_state
from meshwright.checkpoint.save_plan import SavePlanner
from meshwright.checkpoint.storage import write_tensors
from meshwright.checkpoint.values import ValueEncoder, tensor_keys
from meshwright.comm.agreement import broadcast_value, gather_values
from meshwright.comm.communicator import Communicator
from meshwright.comm.fingerprint import digest
from meshwright.comm.world import communicator
from meshwright.tensor.dist_tensor import DistTensor

_in_flight: WeakKeyDictionary[Communicator, dict[frozenset[int], "Saving"]] = WeakKeyDictionary()
"""This holds each rank's background saves, by the ranks that must wait for them together."""


def save(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Mapping[str, Any] | None = None,
    background: bool = False,
    progress: bool = True,
) -> "Saving":
    """Store a model, its optimizer and the random state in a folder. All ranks of the model's mesh call it.

    Each rank writes its own shards. A checkpoint that is there already stays whole until the new one has replaced it.

    Args:
        path: The folder, on a file system that all ranks share.
        model: The model, sharded or plain.
        optimizer: An optimizer of the model's parameters, or a list of them.
        extra: More state by name: plain values, tensors, and objects that have a `state_dict`, such as a scheduler.
        background: With True, return as soon as the state is copied to host memory. The result's `wait()` returns when
            the checkpoint is in place, or raises what went wrong.
        progress: With False, a long save prints nothing.

    >>> def train():
    ...     model = mw.parallelize(nn.Linear(4, 6), mw.Mesh({"fsdp": 2}))
    ...     optimizer = torch.optim.AdamW(model.parameters())
    ...     saving = mw.save("run", model, optimizer, extra={"step": 100}, background=True)
    ...     saving.wait()  # Training may go on before this.
    >>> _ = mw.simulate(train, 2)
    >>> mw.load("run", nn.Linear(4, 6))
    {'step': 100}
    """
    group = CheckpointGroup.of("mw.save", model := uncompiled(model))
    finish_background(group)
    with group.stage("collecting the state"):
        root, encoder = as_path(path), ValueEncoder()
        values = {name: encoder.encode(value, name) for name, value in _entries(model, optimizer, extra).items()}
        tensors_of = {name: list(tensor_keys(value)) for name, value in values.items()}
        sharded = {key: x for key, x in encoder.tensors.items() if isinstance(x, DistTensor)}
        plain = {key: x for key, x in encoder.tensors.items() if key not in sharded}
        description = dict.fromkeys((name for name in values if not name.startswith("random/")), "a value")
        description |= _describe_sharded(sharded, group)
        tensor_digests = {key: digest([x]) for key, x in plain.items()} if len(group.ranks) > 1 else {}
        value_digests = {
            name: digest([value, *map(tensor_digests.get, tensors_of[name])]) for name, value in values.items()
        }
    group.require_same(description | {"background": bool(background)}, "what to save")
    save_id, first_digests = broadcast_value(
        [f"save-{secrets.token_hex(8)}", value_digests], group.ranks, group.tag("sharing the first rank's state")
    )

    with group.stage("dividing the state"):
        planner = SavePlanner(group)
        stored = {key: planner.add_sharded(key, sharded[key]) for key in sorted(sharded)}
        if not group.is_coordinator:
            values = {name: value for name, value in values.items() if value_digests[name] != first_digests.get(name)}
            stored = {}
        for key in dict.fromkeys(key for name in values for key in tensors_of[name] if key in plain):
            stored[key] = planner.add_plain(key, plain[key])
        files = planner.files
        if background:
            files = {
                file: {key: x.detach().to("cpu", copy=True) for key, x in xs.items()} for file, xs in files.items()
            }
    parts = gather_values(
        [RankRecord(values, stored).as_json(), list(files)], group.ranks, group.tag("collecting the index")
    )
    all_files = broadcast_value(
        [file for _, names in parts for file in names], group.ranks, group.tag("sharing the files' names")
    )

    saving = Saving(group, SaveTransaction(root, save_id), all_files)
    saving._begin([record for record, _ in parts])
    if background:
        saving._thread = threading.Thread(target=saving._write, args=(files, False), name="mw.save", daemon=False)
        saving._thread.start()
        _in_flight.setdefault(communicator(), {})[frozenset(group.ranks)] = saving
    else:
        saving._write(files, progress and group.is_coordinator)
        saving.wait()
    return saving


class Saving:
    """Represents a save that may still be under way."""

    def __init__(self, group: CheckpointGroup, transaction: SaveTransaction, files: list[str]) -> None:
        self._group, self._transaction, self._files = group, transaction, files
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._committed = self._waited = False

    def wait(self) -> None:
        """Return once the checkpoint is in place, or raise what went wrong. All ranks call it, or none."""
        if self._thread:
            self._thread.join()
        if self._waited:
            if self._failure:
                raise self._failure
            return
        self._waited = True
        try:
            with self._group.stage("writing the tensors"):
                if self._failure:
                    raise self._failure
            commits = gather_values(self._committed, self._group.ranks, self._group.tag("asking who has committed"))
            with self._group.stage("committing the checkpoint"):
                # On a network file system, it may be that no rank saw the others' last files in time.
                if (
                    self._group.is_coordinator
                    and not any(commits)
                    and not self._transaction.commit_if_complete(self._files)
                ):
                    raise CheckpointError(
                        f"The save to {self._transaction.path} did not become the checkpoint. Something else has "
                        "saved there or removed files meanwhile. Only one rank may save a model that is not sharded."
                    )
        except Exception as error:
            self._abandon(error)
            raise

    def _begin(self, records: list[dict[str, Any]]) -> None:
        group, transaction = self._group, self._transaction
        try:
            with group.stage("starting the new checkpoint"):
                if group.is_coordinator:
                    transaction.begin(*serialized(transaction.save_id, group.own_batches, records))
            with group.stage("finding the new checkpoint"):
                if not transaction.folder.is_dir():
                    raise CheckpointError(
                        f"{transaction.folder}, which the first rank has made, is not there. All ranks must pass one "
                        "path, on a file system that they share, and nothing else may save there meanwhile."
                    )
        except CheckpointError as error:
            self._abandon(error)
            raise

    def _write(self, files: dict[str, dict[str, Tensor]], shown: bool) -> None:
        """Write this rank's files, and commit if they are the last. This sends nothing, so it can run in a thread."""
        transaction, sizes = (
            self._transaction,
            {file: sum(x.nbytes for x in tensors.values()) for file, tensors in files.items()},
        )
        try:
            with show_progress(f"Saving {transaction.path}", sum(sizes.values()), shown) as advance:
                for file, size in sizes.items():
                    write_tensors(transaction.folder / file, files.pop(file), transaction.save_id)
                    advance(size)
            self._committed = transaction.commit_if_complete(self._files)
        except Exception as error:
            self._failure = error
            if not transaction.folder.exists():
                self._failure = CheckpointError(
                    f"{transaction.folder} was removed while it was being written, as by another save to the same "
                    "path. Only one rank may save a model that is not sharded."
                )
            if self._thread:  # The program may end without asking.
                logging.getLogger("meshwright").error(
                    "The background save to %s failed: %s", printable(str(transaction.path)), error
                )

    def _abandon(self, error: Exception) -> None:
        self._failure = error
        if self._group.is_coordinator:
            with suppress(OSError):
                self._transaction.discard()


def finish_background(group: CheckpointGroup) -> None:
    """Let this rank's background saves end, and raise the error of this group's if nobody has waited for it yet."""
    savings = _in_flight.get(communicator(), {})
    for other in savings.values():
        if other._thread:
            other._thread.join()
    saving = savings.pop(frozenset(group.ranks), None)
    if saving and not saving._waited:
        saving.wait()


def _entries(model: nn.Module, optimizer: Optimizers, extra: Mapping[str, Any] | None) -> dict[str, Any]:
    entries = {f"model/{name}": value for name, value in model.state_dict(keep_vars=True).items()}
    entries |= {f"optimizer/{number}": named_state(model, x) for number, x in enumerate(as_list(optimizer))}
    for name, value in checked_extra(extra).items():
        if isinstance(value, nn.Module):
            value = uncompiled(value).state_dict(keep_vars=True)
        entries[f"extra/{name}"] = value.state_dict() if hasattr(value, "state_dict") else value
    return entries | {f"random/{name}": value for name, value in random_state(model).items()}


def _describe_sharded(sharded: Mapping[str, DistTensor], group: CheckpointGroup) -> dict[str, Any]:
    texts = {}
    for key, x in sharded.items():
        if x.layout not in texts:
            if not set(x.layout.mesh.ranks) <= set(group.ranks):
                raise CheckpointError(f'"{key}" is on {x.layout.mesh}, but the model is on ranks {list(group.ranks)}.')
            texts[x.layout] = repr(x.layout)
    return {key: f"{x.dtype} {x._spec.shape} in {texts[x.layout]}" for key, x in sharded.items()}
