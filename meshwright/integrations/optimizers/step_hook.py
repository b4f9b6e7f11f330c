"""Lets an optimizer's adapter act before each step, so that the user's optimizer stays as it is."""

from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from meshwright.checkpoint.optimizer_state import optimizer_adapters
from meshwright.integrations.optimizers.adafactor import AdafactorAdapter
from meshwright.integrations.optimizers.quantized_adam import QuantizedAdamAdapter
from meshwright.parallel.forward_wrapper import Args, Kwargs

_ADAPTERS = AdafactorAdapter(), QuantizedAdamAdapter()


def adapt_optimizers() -> None:
    optimizer_adapters.extend(_ADAPTERS)
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> Any:
    for adapter in () if torch.compiler.is_compiling() else _ADAPTERS:
        if adapter.serves(optimizer):
            return adapter.before_step(optimizer, args, kwargs)
    return None
