"""Implements `load`, which plans and checks first, and changes state only once no rank has found a fault.

These faults are found by then:

- A file is missing, truncated or swapped, or fails its checksum.
- The index is malformed, too new or past the limits, or points outside the folder.
- A key is missing or extra, has another shape or kind of dtype, or has integers that the model's dtype cannot hold.
- Tied weights are stored with different values.

If files vanish after that check, the error says that the model is partly loaded.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from meshwright.checkpoint import model_state, optimizer_state, random_states
from meshwright.checkpoint.arguments import PathLike, as_path, checked_extra
from meshwright.checkpoint.errors import CheckpointError, listed
from meshwright.checkpoint.format import MANIFEST, CheckpointIndex, read_checkpoint
from meshwright.checkpoint.group import CheckpointGroup
from meshwright.checkpoint.load_plan import LoadPlan
from meshwright.checkpoint.progress import show_progress
from meshwright.checkpoint.save import finish_background
from meshwright.checkpoint.storage import StorageReader
from meshwright.checkpoint.stored_tensor import StoredTensor
from meshwright.checkpoint.values import decode, tensor_keys
from meshwright.checkpoint.weights_reader import open_weights

EncodedEntries = dict[str, tuple[Any, dict[str, StoredTensor]]]
"""This maps each name to an encoded value and the tensors that it may refer to."""


@dataclass
class _PreparedLoad:
    identity: dict[str, str]
    """This is equal on ranks that read the same files."""
    plan: LoadPlan
    before: list[Callable[[], Any]] = field(default_factory=list)
    """The user's objects take their state first, so that a refusal finds the model unchanged."""
    after: list[Callable[[], Any]] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)
    before_filling: Callable[[], Callable[[], None]] = lambda: lambda: None
    """This is `WeightsReader.before_filling`."""


def load(
    path: PathLike,
    model: nn.Module,
    optimizer: optimizer_state.Optimizers = None,
    *,
    extra: Mapping[str, Any] | None = None,
    strict: bool = True,
    random_state: bool | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Fill a model and its optimizer in place, and return the saved `extra`. All ranks of the model's mesh call it.

    Args:
        path: A checkpoint that was saved on any mesh, or Hugging Face weights: a folder, a safetensors file or a hub
            name. A model with adapters from peft takes either its base weights or a folder of adapters.
        model: The model to fill, sharded or plain.
        optimizer: An optimizer of the model's parameters, or a list of them in the order of the save.
        extra: Objects that take their saved state in place, by name, such as schedulers, other modules and tensors.
        strict: With False, the model's missing and unexpected keys give a warning and not an error.
        random_state: Whether to restore the random generators. By default they are restored if there is an optimizer.
        progress: With False, a long load prints nothing.

    A checkpoint of one process opens on two ranks, each of which reads only its own rows:

    >>> saved = nn.Linear(4, 6)
    >>> _ = mw.save("run", saved, extra={"step": 7})
    >>> def resume():
    ...     model = mw.parallelize(nn.Linear(4, 6), mw.Mesh({"fsdp": 2}))
    ...     extra = mw.load("run", model)
    ...     return extra, torch.equal(model.weight.full(), saved.weight)
    >>> mw.simulate(resume, 2)[0]
    ({'step': 7}, True)
    """
    group = CheckpointGroup.of("mw.load", model := model_state.uncompiled(model))
    finish_background(group)
    with group.stage("reading the index"):
        root, optimizers, targets = as_path(path), optimizer_state.as_list(optimizer), checked_extra(extra)
        restore_random = bool(optimizers) if random_state is None else random_state
        if (root / MANIFEST).exists():
            prepared = _from_checkpoint(
                read_checkpoint(root), group, model, optimizers, targets, strict, restore_random
            )
        elif optimizers or targets or restore_random:
            raise CheckpointError(
                f"{root / MANIFEST} is missing, so there is no checkpoint to take an optimizer or other state from."
            )
        else:
            prepared = _from_weights(path, group, model, strict)
    group.require_same(prepared.identity, "what to load")
    with show_progress(f"Loading {path}", prepared.plan.total_bytes, progress and group.is_coordinator) as advance:
        with group.stage("checking the files"):
            prepared.plan.check(advance)
        with group.stage("restoring the extra state"):
            for step in prepared.before:
                step()
        finish = prepared.before_filling()
        with group.stage("filling the model"):
            try:
                prepared.plan.overwrite(advance)
                for step in prepared.after:
                    step()
            except Exception as error:
                raise CheckpointError(f"The model is now loaded only in part: {error}") from error
    finish()
    return prepared.extra


def _from_weights(path: PathLike, group: CheckpointGroup, model: nn.Module, strict: bool) -> _PreparedLoad:
    weights = open_weights(path, model)
    prepared = _PreparedLoad(weights.fingerprints() if len(group.ranks) > 1 else {}, LoadPlan(weights.storage))
    prepared.before_filling, sources = weights.before_filling, weights.sources()
    prepared.after.append(model_state.prepare(model, sources, prepared.plan, str(path), strict, weights.reported_keys))
    return prepared


def _from_checkpoint(
    checkpoint: CheckpointIndex,
    group: CheckpointGroup,
    model: nn.Module,
    optimizers: list[Optimizer],
    targets: Mapping[str, Any],
    strict: bool,
    restore_random: bool,
) -> _PreparedLoad:
    where, save_id = str(checkpoint.folder.parent), checkpoint.folder.name
    prepared = _PreparedLoad({MANIFEST: save_id}, plan := LoadPlan(StorageReader(checkpoint.folder, save_id)))
    entries = _own_entries(checkpoint, group, targets)
    sources = _sources(_section(entries, "model"), plan)
    prepared.after.append(model_state.prepare(model, sources, plan, where, strict))

    saved = _section(entries, "optimizer")
    if optimizers and len(optimizers) != len(saved):
        raise CheckpointError(f"{where} has the state of {len(saved)} optimizers, but {len(optimizers)} were passed.")
    parameters = model_state.stored_parameters(model)
    casts = {id(x) for name, x in parameters.items() if getattr(sources.get(name), "dtype", x.dtype) != x.dtype}
    prepared.after += [optimizer_state.prepare(model, x, *saved[str(i)], plan, casts) for i, x in enumerate(optimizers)]

    saved = _section(entries, "extra")
    if missing := [name for name in targets if name not in saved]:
        raise CheckpointError(f"{where} lacks the extra state {listed(missing)}.")
    for name, (value, tensors) in saved.items():
        # What was sharded and is not asked for would come back whole on every rank.
        if name in targets or len(group.ranks) == 1 or not any(tensors[key].layout for key in tensor_keys(value)):
            prepared.extra[name] = _plan_extra(prepared, f'extra["{name}"]', value, tensors, targets.get(name))

    if restore_random:
        saved = _section(entries, "random")
        state = {name: decode(value, partial(plan.add_like, tensors)) for name, (value, tensors) in saved.items()}
        prepared.before.insert(0, partial(_try_random_state, model, state))
        prepared.after.append(partial(random_states.set_random_state, model, state))
    return prepared


def _own_entries(checkpoint: CheckpointIndex, group: CheckpointGroup, targets: Mapping[str, Any]) -> EncodedEntries:
    """Return this rank's entries. State that differed by rank returns to its rank only if the ranks are as they were.

    Otherwise every rank gets the first rank's.
    """
    first, *others = records = checkpoint.records
    entries = {name: (value, first.tensors) for name, value in first.values.items()}
    varying = sorted({name for record in others for name in record.values})
    if (len(records), checkpoint.own_batches) == (len(group.ranks), group.own_batches):
        own = varying
    else:
        streams = [name for name in varying if name.startswith("random/")]
        lost = [name for name in varying if name not in streams]
        if wanted := [name for name in targets if f"extra/{name}" in lost]:
            raise CheckpointError(
                f"The extra state {listed(wanted)} differs between the {len(records)} ranks that saved it, so it "
                "can only be restored on as many ranks, under the same wrapper. Leave it out of extra=."
            )
        if lost:
            warnings.warn(f"{listed(lost)} differed between the ranks that saved. All get the first's.", stacklevel=4)
        # Ranks that draw for batches of their own keep separate streams.
        own = streams if group.own_batches and checkpoint.own_batches else []
    if group.group_rank >= len(records):
        return {name: entry for name, entry in entries.items() if name not in own}
    record = records[group.group_rank]
    tensors = first.tensors | record.tensors
    return entries | {name: (record.values[name], tensors) for name in own if name in record.values}


def _section(entries: EncodedEntries, section: str) -> EncodedEntries:
    return {name.partition("/")[2]: entry for name, entry in entries.items() if name.startswith(f"{section}/")}


def _sources(entries: EncodedEntries, plan: LoadPlan) -> dict[str, Any]:
    return {
        name: tensors[value["tensor"]]
        if _is(value, "tensor")
        else partial(decode, value, partial(plan.add_like, tensors))
        for name, (value, tensors) in entries.items()
    }


def _plan_extra(prepared: _PreparedLoad, where: str, value: Any, tensors: dict[str, StoredTensor], target: Any) -> Any:
    allocate = partial(prepared.plan.add_like, tensors)
    if isinstance(target, nn.Module | Tensor) and not _is(value, "tensor" if isinstance(target, Tensor) else "dict"):
        raise CheckpointError(f"{where} was not saved from a {type(target).__name__}.")
    if isinstance(target, Tensor):
        return prepared.plan.add_in_place(target, tensors[value["tensor"]], where)
    if isinstance(target, nn.Module):
        sources = _sources({name: (item, tensors) for name, item in value["dict"]}, prepared.plan)
        prepared.after.append(
            model_state.prepare(model_state.uncompiled(target), sources, prepared.plan, f"The saved {where}")
        )
    elif hasattr(target, "load_state_dict"):
        prepared.before.append(partial(_load_state_dict, where, target, decode(value, allocate, target.state_dict())))
    else:
        return decode(value, allocate, target)
    return target


def _load_state_dict(where: str, target: Any, state: Any) -> None:
    try:
        target.load_state_dict(state)
    except Exception as error:
        raise CheckpointError(f"{where} refuses its saved state: {error!r}") from error


def _try_random_state(model: nn.Module, state: dict[str, Any]) -> None:
    """Check that the generators accept the saved state, and leave them as they are."""
    present = random_states.random_state(model)
    try:
        random_states.set_random_state(model, state)
    except Exception as error:
        raise CheckpointError(f"The saved random state does not fit ({error}). Pass random_state=False.") from error
    finally:
        random_states.set_random_state(model, present)


def _is(value: Any, tag: str) -> bool:
    return isinstance(value, dict) and tag in value
