"""Decides which parameters and inputs are cast to a model's compute dtype. These functions are pure."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from meshwright.parallel.model_adapter import ModelAdapter

Dtypes = Mapping[Tensor, torch.dtype | None]
"""It has each parameter's compute dtype, or None for one that keeps its own."""

_PRODUCTS = nn.Linear, nn.Bilinear, *(getattr(nn, f"Conv{kind}{n}d") for kind in ("", "Transpose") for n in (1, 2, 3))
"""These layers refuse 16-bit inputs while their weights are float32. Norms take them."""


def compute_dtypes(model: nn.Module, dtype: torch.dtype | None, adapter: ModelAdapter) -> Dtypes:
    """Give `dtype` to each floating-point parameter, except to those that are float32 on purpose."""
    kept = _float32_on_purpose(model, adapter) if dtype and dtype.itemsize < 4 else set()
    kept |= {x for module in model.modules() if _has_statistics(module) for x in module.parameters(recurse=False)}
    return {x: dtype if x.dtype.is_floating_point and x not in kept else None for x in model.parameters()}


def input_dtypes(
    model: nn.Module, blocks: Collection[nn.Module], dtypes: Dtypes, dtype: torch.dtype | None, cast_inputs: bool
) -> tuple[tuple[str, torch.dtype], ...]:
    """Return the modules whose floating-point inputs are cast, by name, each with its dtype.

    With `cast_inputs`, those are the model and its blocks. Wherever float32 tensors may then be about, torch's own
    layers cast their inputs too, since they refuse any other dtype than their weights'.
    """
    if dtype is None:
        return ()

    def keeps(module: nn.Module, *, recurse: bool) -> bool:
        own = [x for x in module.parameters(recurse) if x.dtype.is_floating_point]
        return bool(own) and not any(map(dtypes.get, own)) and not _has_statistics(module)

    mixed = not cast_inputs or any(keeps(module, recurse=False) for module in model.modules())
    found = []
    for name, module in model.named_modules():
        own = list(module.parameters(recurse=False))
        if keeps(module, recurse=True):
            found += [(name, own[0].dtype)] if own and isinstance(module, _PRODUCTS) else []
        elif (cast_inputs and (module is model or module in blocks)) or (
            mixed and _is_torchs(module) and any(map(dtypes.get, own))
        ):
            found.append((name, dtype))
    return tuple(found)


def _float32_on_purpose(model: nn.Module, adapter: ModelAdapter) -> set[Tensor]:
    """Return the float32 parameters that the model's library marks, or that stand out in a model of 16 bits."""
    found = {
        x
        for module in model.modules()
        for pattern in adapter.float32_patterns(module)
        for name, x in module.named_parameters()
        if fnmatchcase(f".{name}.", f"*.{pattern}.*")
    }
    narrow = [x for x in model.parameters() if x.dtype.is_floating_point and x.dtype.itemsize < 4]
    if 2 * sum(x.numel() for x in narrow) > sum(x.numel() for x in model.parameters()):
        # Beside a frozen model, float32 is how adapters are stored for training, and not how they must be computed.
        trains = any(x.requires_grad for x in narrow)
        for module in model.modules():
            own = [x for x in module.parameters(recurse=False) if trains or not x.requires_grad]
            # Nothing would cast the other operand of a float32 matrix that the model's own code multiplies.
            found.update(own if _is_torchs(module) or all(x.ndim < 2 for x in own) else ())
    return {x for x in found if x.dtype == torch.float32}


def _has_statistics(module: nn.Module) -> bool:
    """Return whether a module is like batch norm, whose weights must have the dtype of its statistics."""
    return isinstance(getattr(module, "running_mean", None), Tensor)


def _is_torchs(module: nn.Module) -> bool:
    return next(base for base in type(module).__mro__ if "forward" in vars(base)).__module__.startswith("torch.nn.")
