"""`load`. It plans, then checks, and changes something only once every rank has found all in order."""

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
from meshwright.checkpoint.format import MANIFEST, Checkpoint, read_checkpoint
from meshwright.checkpoint.group import Team
from meshwright.checkpoint.load_plan import Reads
from meshwright.checkpoint.progress import showing
from meshwright.checkpoint.save import finish_background
from meshwright.checkpoint.storage import Reader
from meshwright.checkpoint.stored_tensor import Stored
from meshwright.checkpoint.values import decode, tensor_keys
from meshwright.integrations.transformers import weight_files, weight_names

Entries = dict[str, tuple[Any, dict[str, Stored]]]
"""By name, an encoded value and the tensors that it may refer to."""


@dataclass
class _Plan:
    identity: dict[str, str]
    """Equal on ranks that read the same thing."""
    reads: Reads
    before: list[Callable[[], Any]] = field(default_factory=list)
    """The user's objects take their state first, so that a refusal finds the model unchanged."""
    after: list[Callable[[], Any]] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)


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

    `path` is a checkpoint from any mesh, or Hugging Face weights: a folder, a safetensors file or a hub name.

    extra         what is to take its saved state in place, by name: schedulers, other modules, tensors
    strict        False turns the error for the model's missing and extra keys into a warning
    random_state  whether to restore the random generators; by default, if there is an optimizer
    progress      False keeps a long load quiet
    """
    team = Team.of("mw.load", model := model_state.uncompiled(model))
    finish_background(team)
    with team.together("reading the index"):
        root, given, targets = as_path(path), optimizer_state.as_list(optimizer), checked_extra(extra)
        seeds = bool(given) if random_state is None else random_state
        if (root / MANIFEST).exists():
            plan = _from_checkpoint(read_checkpoint(root), team, model, given, targets, strict, seeds)
        elif given or targets or seeds:
            raise CheckpointError(
                f"{root / MANIFEST} is missing, so there is no checkpoint to take an optimizer or other state from."
            )
        else:
            plan = _from_weights(path, team, model, strict)
    team.require_same(plan.identity, "what to load")
    with showing(f"Loading {path}", plan.reads.work, progress and team.leads) as advance:
        with team.together("checking the files"):
            plan.reads.check(advance)
        with team.together("restoring the extra state"):
            for step in plan.before:
                step()
        with team.together("filling the model"):
            try:
                plan.reads.overwrite(advance)
                for step in plan.after:
                    step()
            except Exception as error:
                raise CheckpointError(f"The model is now loaded only in part: {error}") from error
    return plan.extra


def _from_weights(path: PathLike, team: Team, model: nn.Module, strict: bool) -> _Plan:
    reader, tensors = weight_files.open_weights(path)
    plan = _Plan(weight_files.fingerprints(reader, tensors) if len(team.ranks) > 1 else {}, Reads(reader))
    sources, excused = weight_names.as_in_model(model, tensors, reader), partial(weight_names.excused, model)
    plan.after.append(model_state.prepare(model, sources, plan.reads, str(path), strict, excused))
    return plan


def _from_checkpoint(
    checkpoint: Checkpoint,
    team: Team,
    model: nn.Module,
    given: list[Optimizer],
    targets: Mapping[str, Any],
    strict: bool,
    seeds: bool,
) -> _Plan:
    where, save = str(checkpoint.folder.parent), checkpoint.folder.name
    plan = _Plan({MANIFEST: save}, reads := Reads(Reader(checkpoint.folder, save)))
    entries = _own_entries(checkpoint, team, targets)
    sources = _sources(_section(entries, "model"), reads)
    plan.after.append(model_state.prepare(model, sources, reads, where, strict))

    saved = _section(entries, "optimizer")
    if given and len(given) != len(saved):
        raise CheckpointError(f"{where} has the state of {len(saved)} optimizers, but {len(given)} were passed.")
    parameters = model_state.stored_parameters(model)
    casts = {id(x) for name, x in parameters.items() if getattr(sources.get(name), "dtype", x.dtype) != x.dtype}
    plan.after += [optimizer_state.prepare(model, x, *saved[str(i)], reads, casts) for i, x in enumerate(given)]

    saved = _section(entries, "extra")
    if missing := [name for name in targets if name not in saved]:
        raise CheckpointError(f"{where} lacks the extra state {listed(missing)}.")
    for name, (value, tensors) in saved.items():
        # What was sharded and is not asked for would come back whole on every rank.
        if name in targets or len(team.ranks) == 1 or not any(tensors[key].layout for key in tensor_keys(value)):
            plan.extra[name] = _extra(plan, f'extra["{name}"]', value, tensors, targets.get(name))

    if seeds:
        saved = _section(entries, "random")
        state = {name: decode(value, partial(reads.new, tensors)) for name, (value, tensors) in saved.items()}
        plan.before.insert(0, partial(_try_random_state, model, state))
        plan.after.append(partial(random_states.set_random_state, model, state))
    return plan


def _own_entries(checkpoint: Checkpoint, team: Team, targets: Mapping[str, Any]) -> Entries:
    """What differed by rank goes back to its rank if the ranks are as they were. Otherwise the first rank's counts."""
    first, *others = records = checkpoint.records
    entries = {name: (value, first.tensors) for name, value in first.values.items()}
    varying = sorted({name for record in others for name in record.values})
    if (len(records), checkpoint.own_batches) == (len(team.ranks), team.own_batches):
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
        own = streams if team.own_batches and checkpoint.own_batches else []
    if team.position >= len(records):
        return {name: entry for name, entry in entries.items() if name not in own}
    record = records[team.position]
    tensors = first.tensors | record.tensors
    return entries | {name: (record.values[name], tensors) for name in own if name in record.values}


def _section(entries: Entries, section: str) -> Entries:
    return {name.partition("/")[2]: entry for name, entry in entries.items() if name.startswith(f"{section}/")}


def _sources(entries: Entries, reads: Reads) -> dict[str, Any]:
    return {
        name: tensors[value["tensor"]] if _is(value, "tensor") else partial(decode, value, partial(reads.new, tensors))
        for name, (value, tensors) in entries.items()
    }


def _extra(plan: _Plan, where: str, value: Any, tensors: dict[str, Stored], target: Any) -> Any:
    place = partial(plan.reads.new, tensors)
    if isinstance(target, nn.Module | Tensor) and not _is(value, "tensor" if isinstance(target, Tensor) else "dict"):
        raise CheckpointError(f"{where} was not saved from a {type(target).__name__}.")
    if isinstance(target, Tensor):
        return plan.reads.into(target, tensors[value["tensor"]], where)
    if isinstance(target, nn.Module):
        sources = _sources({name: (item, tensors) for name, item in value["dict"]}, plan.reads)
        plan.after.append(
            model_state.prepare(model_state.uncompiled(target), sources, plan.reads, f"The saved {where}")
        )
    elif hasattr(target, "load_state_dict"):
        plan.before.append(partial(_hand_over, where, target, decode(value, place, target.state_dict())))
    else:
        return decode(value, place, target)
    return target


def _hand_over(where: str, target: Any, state: Any) -> None:
    try:
        target.load_state_dict(state)
    except Exception as error:
        raise CheckpointError(f"{where} refuses its saved state: {error!r}") from error


def _try_random_state(model: nn.Module, state: dict[str, Any]) -> None:
    present = random_states.random_state(model)
    try:
        random_states.set_random_state(model, state)
    except Exception as error:
        raise CheckpointError(f"The saved random state does not fit ({error}). Pass random_state=False.") from error
    finally:
        random_states.set_random_state(model, present)


def _is(value: Any, tag: str) -> bool:
    return isinstance(value, dict) and tag in value
