"""Stores an optimizer's state under its parameters' names, which mean the same on every mesh."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from meshwright.base.errors import LayoutError
from meshwright.checkpoint.errors import CheckpointError, listed
from meshwright.checkpoint.load_plan import LoadPlan
from meshwright.checkpoint.model_state import stored_parameters
from meshwright.checkpoint.stored_tensor import StoredTensor
from meshwright.checkpoint.values import decode
from meshwright.placement.layout import Layout
from meshwright.tensor.convert import distribute
from meshwright.tensor.dist_tensor import DistTensor

Optimizers = Optimizer | Sequence[Optimizer] | None

_COUNTERS = ("step", "mu_product", "eta", "mu")
"""torch's optimizers keep these as plain 0-d tensors. For a 0-d parameter, only the name tells them from moments."""


class OptimizerAdapter(Protocol):
    """Knows the state of some optimizers, where that is more than tensors like their parameters."""

    def serves(self, optimizer: Optimizer) -> bool: ...

    def storable(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return one parameter's state as values that a checkpoint can hold."""

    def lay_out(self, optimizer: Optimizer) -> None:
        """Fit the state, which may come from another mesh, to the parameters' layouts. All ranks call it."""


optimizer_adapters: list[OptimizerAdapter] = []
"""Integrations add theirs here."""


def _adapters(optimizer: Optimizer) -> list[OptimizerAdapter]:
    return [adapter for adapter in optimizer_adapters if adapter.serves(optimizer)]


def as_list(given: Optimizers) -> list[Optimizer]:
    found = [] if given is None else list(given) if isinstance(given, Sequence) else [given]
    if not all(isinstance(optimizer, Optimizer) for optimizer in found):
        raise CheckpointError(
            f"optimizer must be an Optimizer or a list of them, not {type(given).__name__}. Other state goes in extra=."
        )
    return found


def named_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    packed = optimizer.state_dict()
    names = {number: name for name, (number, _) in _parameters(model, optimizer, packed).items()}
    groups = [
        {key: value for key, value in group.items() if key != "param_names"}
        | {"params": [names[number] for number in group["params"]]}
        for group in packed["param_groups"]
    ]
    state = {name: packed["state"][number] for number, name in names.items() if number in packed["state"]}
    for adapter in _adapters(optimizer):
        state = {name: adapter.storable(value) for name, value in state.items()}
    other = {key: value for key, value in packed["state"].items() if key not in names}
    return {"class": type(optimizer).__name__, "groups": groups, "state": state, "other": other}


def shard_plain_state(optimizer: Optimizer) -> None:
    """Give each whole tensor of a one-process optimizer's state, once that is loaded, its parameter's layout."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, DistTensor) and parameter.ndim:
            whole = {key: x for key, x in state.items() if type(x) is Tensor and x.shape == parameter.shape}
            state.update({key: distribute(x, parameter.layout) for key, x in whole.items()})
    for adapter in _adapters(optimizer):
        adapter.lay_out(optimizer)


def saved_fields(encoded: Any) -> dict[str, Any]:
    """Return the fields that `named_state` made, each still encoded, or raise if they are damaged."""
    match fields := _by_name(encoded):
        case {"class": str(), "groups": list(groups), "state": {"dict": state}, "other": {"dict": _}}:
            members: list[Any] = [_by_name(group).get("params") for group in groups]
            if all(isinstance(names, list) for names in members):
                names = chain(*members, (name for name, _ in state))
                if all(isinstance(name, str) for name in names):
                    return fields
    raise CheckpointError("The checkpoint's optimizer is damaged: it lacks its class, its groups or its state by name.")


def _by_name(encoded: Any) -> dict[str, Any]:
    pairs = encoded.get("dict", ()) if isinstance(encoded, dict) else ()
    return {name: value for name, value in pairs if isinstance(name, str)}


def prepare(
    model: nn.Module,
    optimizer: Optimizer,
    encoded: Any,
    tensors: dict[str, StoredTensor],
    plan: LoadPlan,
    casts: set[int],
) -> Callable[[], None]:
    """Check a saved optimizer against this one, and add its tensors to `plan`. The result installs it, after those.

    `casts` has the ids of the parameters that were saved in another dtype. Their state follows them.
    """
    packed, saved = optimizer.state_dict(), saved_fields(encoded)
    if saved["class"] != type(optimizer).__name__:
        raise CheckpointError(f"The checkpoint's optimizer is {saved['class']}, not {type(optimizer).__name__}.")
    parameters = _parameters(model, optimizer, packed)
    groups = decode(saved["groups"], partial(plan.add_like, tensors), packed["param_groups"])
    if len(groups) != len(packed["param_groups"]):
        raise CheckpointError(f"The saved optimizer has {len(groups)} groups, not {len(packed['param_groups'])}.")
    names = {number: name for name, (number, _) in parameters.items()}
    for index, (group, own) in enumerate(zip(groups, packed["param_groups"], strict=True)):
        if differing := set(group["params"]) ^ {names[number] for number in own["params"]}:
            raise CheckpointError(
                f"Group {index} of the optimizer and that of the saved one differ in {listed(sorted(differing))}."
            )
        group["params"] = own["params"]

    def allocate(parameter: Tensor, key: str, old: Any) -> Tensor:
        stored = tensors[key]
        if isinstance(old, np.ndarray):
            return plan.add_like(tensors, key, old)
        per_element = bool(stored.shape) or stored.layout is not None
        per_element |= not parameter.ndim and key.rpartition("/")[2] not in _COUNTERS
        cast = id(parameter) in casts and per_element and stored.dtype.is_floating_point
        dtype, layout = parameter.dtype if cast else stored.dtype, _layout(stored, parameter) if per_element else None
        if isinstance(old, Tensor) and (old.shape, old.dtype) == (stored.shape, dtype) and _layout_of(old) == layout:
            return plan.add_in_place(old, stored, key)
        return plan.add_new(stored, key, dtype, layout, parameter if per_element else None)

    if ungrouped := [name for name, _ in saved["state"]["dict"] if name not in parameters]:
        raise CheckpointError(f"The saved optimizer has state for {listed(ungrouped)}, which none of its groups holds.")
    state = decode(saved["other"], partial(plan.add_like, tensors))
    for name, value in saved["state"]["dict"]:
        number, parameter = parameters[name]
        state[number] = decode(value, partial(allocate, parameter), packed["state"].get(number))

    def install() -> None:
        numbered = dict(parameters.values())
        offered = {key: _offered(value) if key in numbered else value for key, value in state.items()}
        optimizer.load_state_dict({"state": offered, "param_groups": groups})
        for number, parameter in numbered.items():
            if number in state and parameter in optimizer.state:
                optimizer.state[parameter] = _as_saved(optimizer.state[parameter], state[number])
        for adapter in _adapters(optimizer):
            adapter.lay_out(optimizer)

    return install


def _offered(value: Any) -> Any:
    """Replace by None what torch's `load_state_dict` must not see. `_as_saved` puts it back.

    It fails on numpy arrays, and would cast all quantized state to floats at once.
    """
    if isinstance(value, dict):
        return {key: _offered(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_offered, value))
    return None if _is_held_back(value) else value


def _is_held_back(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.dtype == torch.uint8)


def _as_saved(found: Any, saved: Any) -> Any:
    """Undo what torch's `load_state_dict` does to state: it casts it to its parameter's dtype, and garbles strings."""
    if isinstance(found, Tensor) and isinstance(saved, Tensor):
        return found if found.dtype == saved.dtype else saved.to(found.device)
    if isinstance(found, dict) and isinstance(saved, dict):
        found.update({key: _as_saved(found[key], saved[key]) for key in found if key in saved and key != "step"})
    elif type(found) in (list, tuple) and type(found) is type(saved) and len(found) == len(saved):
        return type(found)(map(_as_saved, found, saved))
    return saved if isinstance(saved, str | set) or _is_held_back(saved) else found


def _parameters(model: nn.Module, optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, tuple[int, Tensor]]:
    """Return the optimizer's parameters by name, each with the number that it has in the optimizer's state dict."""
    names, found = {id(x): name for name, x in stored_parameters(model).items()}, {}
    for group, numbered in zip(optimizer.param_groups, packed["param_groups"], strict=True):
        for parameter, number in zip(group["params"], numbered["params"], strict=True):
            if id(parameter) not in names:
                raise CheckpointError(
                    f"The optimizer has a parameter of shape {tuple(parameter.shape)} that the model lacks. "
                    "Pass a module that holds them all, such as a ModuleDict."
                )
            found[names[id(parameter)]] = number, parameter
    return found


def _layout_of(tensor: torch.Tensor) -> Layout | None:
    return tensor.layout if isinstance(tensor, DistTensor) else None


def _layout(stored: StoredTensor, parameter: Tensor) -> Layout | None:
    """Choose a state tensor's layout: the parameter's if the shapes match, else the saved one, else replicated."""
    layout = _layout_of(parameter)
    if layout is None or stored.shape == parameter.shape:
        return layout
    mesh = layout.mesh
    if stored.layout and stored.layout["mesh"] == [list(pair) for pair in zip(mesh.axes, mesh.shape, strict=True)]:
        with suppress(LayoutError):
            return Layout(mesh, stored.layout["dims"]).bind(stored.shape)
    return Layout.of(mesh)
