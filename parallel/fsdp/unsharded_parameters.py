"""Warns of parameters that are trained beside a model of `fully_shard`, but whose gradients nothing averages."""

from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from meshwright.tensor.debug import warn_at_caller
from meshwright.tensor.dist_tensor import DistTensor

_SEEN = "_meshwright_parameter_count"


@cache
def watch_optimizers() -> None:
    """From now on, look at an optimizer's parameters at its first step, and whenever their number has changed."""
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    if vars(optimizer).get(_SEEN) == count:
        return
    vars(optimizer)[_SEEN] = count
    parameters = [x for group in optimizer.param_groups for x in group["params"]]
    plain = [tuple(x.shape) for x in parameters if not isinstance(x, DistTensor) and x.grad is not None]
    if plain and any(isinstance(x, DistTensor) and x._spec.own_batches and x.layout.mesh.size > 1 for x in parameters):
        warn_at_caller(
            f"This optimizer has parameters of fully_shard, and {len(plain)} that are not sharded, as one of shape "
            f"{plain[0]}. Their gradients are not averaged, so the ranks will drift apart. Call fully_shard on the "
            "outermost module that holds them, or on the new modules."
        )
