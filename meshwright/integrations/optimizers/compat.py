"""Holds every use of a private name of torchao, each with its reason. It never imports the library."""

import inspect
import sys
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def _adam_base() -> Any:
    """Return the class that has the step of all its low-bit Adams. They have no public base."""
    return getattr(sys.modules.get("torchao.optim.adam"), "_AdamBase", ())


def is_torchao_adam(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, _adam_base())


def has_own_step(optimizer: Optimizer) -> bool:
    """Return whether a subclass has replaced the library's step."""
    return inspect.unwrap(type(optimizer).step) is not inspect.unwrap(_adam_base().step)


def moment_on_meta(optimizer: Any, parameter: Tensor) -> Any:
    """Return the moment that one device would make. Only this method knows which parameters are quantized."""
    return optimizer._new_buffer(torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"), True)


@lru_cache(maxsize=64)
def _example(kind: Any, signed: bool, dtype: torch.dtype, device: torch.device) -> Any:
    """Return a small moment. Each class of optimizer picks its tensor subclass and its table of values here."""
    return kind._subclass_zeros(torch.empty(2, dtype=dtype, device=device), signed, 2)


def quantized(optimizer: Any, signed: bool, dtype: torch.dtype, codes: Tensor, scales: Tensor) -> Any:
    """Return the library's moment around these bytes, and one scale for each block of them. Nothing is copied."""
    example = _example(optimizer.__class__, signed, dtype, codes.device)
    names, attributes = example.__tensor_flatten__()
    parts = {name: getattr(example, name) for name in names}
    parts |= {"codes": codes.view(example.codes.dtype), "scale": scales}
    return type(example).__tensor_unflatten__(parts, attributes, None, None)


def code_of_zero(optimizer: Any, signed: bool) -> int:
    return _code_of_zero(optimizer.__class__, signed)


@lru_cache(maxsize=64)
def _code_of_zero(kind: Any, signed: bool) -> int:
    table = getattr(_example(kind, signed, torch.float32, torch.device("cpu")), "qmap", None)
    return 0 if table is None else int(table.abs().argmin())
