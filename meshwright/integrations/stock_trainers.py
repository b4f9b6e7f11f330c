"""Stops a trainer or an `Accelerator` that knows nothing of meshes from running a model that is sharded.

Refusing DistributedDataParallel is not enough. They go without it to evaluate, for frozen models, and when they have
not noticed the other processes, and still split the data, average results and save shards as if each rank had a whole
model. They offer no hook, and may be imported later or never, so they are recognised on the call stack.
"""

import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from torch import nn

from meshwright.base.errors import UnsupportedError

Arguments = Mapping[str, Any]


def refuse_stock_trainers(model: nn.Module) -> None:
    """Raise if a trainer that has not been put on a mesh is moving or calling `model`, which is sharded."""
    frame: FrameType | None = sys._getframe()
    checks = []
    while frame:
        if check := _CHECKS.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name)):
            checks.append((check, frame.f_locals))
        frame = frame.f_back
    for check, arguments in reversed(checks):  # A trainer has a better remedy than the accelerator inside it.
        check(arguments, model)


def _check_transformers(arguments: Arguments, model: nn.Module) -> None:
    trainer = arguments["self"]
    if _is_ours(trainer) or _is_ours(getattr(trainer, "accelerator", None)):
        return
    # Another model that a trainer's subclass merely calls, such as a teacher, is the user's business.
    if any(_holds(getattr(trainer, name, None), model) for name in ("model", "ref_model")):
        name = type(trainer).__name__
        raise UnsupportedError(
            f"{name} knows nothing of meshes, and was given a model that is sharded. Leave the model unwrapped, and "
            f"write on_mesh({name}, mesh)(...) for {name}(...), with on_mesh from meshwright.integrations.transformers."
        )


def _check_accelerate(arguments: Arguments, model: nn.Module) -> None:
    if not _is_ours(arguments["self"]) and _holds(arguments["model"], model):
        raise UnsupportedError(
            "accelerate knows nothing of meshes, and was asked to prepare a model that is sharded. In a loop of your "
            "own, do not pass the model to `prepare`; docs/lightning.md has the recipe. With a trainer, leave the "
            "model unwrapped, and use on_mesh(Trainer, mesh) from meshwright.integrations.transformers."
        )


def _check_lightning(arguments: Arguments, model: nn.Module) -> None:
    strategy = arguments["self"].strategy
    if not _is_ours(strategy) and _holds(strategy.lightning_module, model):
        raise UnsupportedError(
            f"Lightning's {type(strategy).__name__} knows nothing of meshes, and was given a model that is sharded. "
            "Leave the model unwrapped, and use lightning.Trainer(strategy=MeshStrategy(mesh)), with MeshStrategy "
            "from meshwright.integrations.lightning."
        )


_CHECKS: dict[tuple[str, str], Callable[[Arguments, nn.Module], None]] = {
    **{("transformers.trainer", name): _check_transformers for name in ("__init__", "train", "evaluate", "predict")},
    ("accelerate.accelerator", "prepare_model"): _check_accelerate,
    # `_run` is private, but `fit` and its kin are not on the stack of a process that Lightning has spawned.
    ("lightning.pytorch.trainer.trainer", "_run"): _check_lightning,
    ("pytorch_lightning.trainer.trainer", "_run"): _check_lightning,
}
"""This has a check for each function of those libraries, by the names of its module and of itself."""


def _is_ours(value: object) -> bool:
    return any(base.__module__.startswith("meshwright.") for base in type(value).__mro__)


def _holds(whole: object, part: nn.Module) -> bool:
    return isinstance(whole, nn.Module) and part in whole.modules()
