"""Gives values to a model that was built on `meta`. No rank ever makes more of a parameter than its shard."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.base import torch_compat
from meshwright.base.errors import LayoutError
from meshwright.comm.world import communicator
from meshwright.integrations.transformers import compat
from meshwright.parallel.forward_wrapper import ForwardWrapper
from meshwright.placement.layout import Layout
from meshwright.tensor.dist_tensor import DistTensor, wrap
from meshwright.tensor.spec import spec_for


def initialised(model: nn.Module, layouts: Mapping[Tensor, Layout], device: torch.device) -> dict[Tensor, Tensor]:
    """A real tensor for each meta parameter and buffer, filled by the model's own methods. Parameters are DistTensors.

    Those methods see each tensor in its first module only. In place of all others they see meta tensors, so that they
    change neither loaded values nor a tied weight.
    """
    slots = [(module, name, x) for module in model.modules() for name, x in _own_tensors(module)]
    made: dict[Tensor, Tensor] = {}
    homes: dict[Tensor, tuple[nn.Module, str]] = {}
    try:
        for module, name, x in slots:
            if x.is_meta and x not in made:
                made[x], homes[x] = _blank(x, layouts.get(x), device), (module, name)
                torch_compat.set_tensor(module, name, made[x])
            else:
                torch_compat.set_tensor(module, name, torch.empty(x.shape, dtype=x.dtype, device="meta"))
        with torch.no_grad():
            _initialise(model, None)
            for x, (module, name) in homes.items():
                if (value := getattr(module, name)) is not made[x] and value is not None and not value.is_meta:
                    made[x].copy_(value)
    finally:
        for module, name, x in slots:
            torch_compat.set_tensor(module, name, x)
    return made


def is_uninitialized(x: Tensor) -> bool:
    """Whether nothing has been written to a tensor since it was made here. All ranks give the same answer."""
    if isinstance(x, DistTensor):
        return (
            x._aliases.uninitialized
            and not x._aliases.writes
            and not torch_compat.version(x._local)
            and bool(x.numel())
        )
    # A write to `.data` is not counted.
    unwritten = hasattr(x, _MARK) and not torch_compat.version(x)
    return unwritten and bool(x.numel()) and (not x.is_floating_point() or bool(x.isnan().all()))


@dataclass(eq=False)
class NeedsValues(ForwardWrapper):
    """Stands in for the forward of a model that its own methods left without some values."""

    model: nn.Module
    names: list[str]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.names:
            tensors = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
            self.names = [name for name in self.names if name in tensors and is_uninitialized(tensors[name])]
        if self.names:
            raise LayoutError(
                f"{', '.join(self.names[:5])}{' and more' * (len(self.names) > 5)} came from meta and got no values. "
                "Load or fill them, or set them in their module's reset_parameters()."
            )
        return self.inner(*args, **kwargs)


_MARK = "_meshwright_blank"


def _blank(x: Tensor, layout: Layout | None, device: torch.device) -> Tensor:
    """NaN and not leftover memory, so that what is filled only in part cannot go unnoticed."""
    shape = tuple(x.shape) if layout is None else layout.local_shape(x.shape, communicator().rank)
    piece = torch.full(shape, torch.nan if x.is_floating_point() else 0, dtype=x.dtype, device=device)
    if layout is None:
        setattr(piece, _MARK, True)
        return piece
    blank = wrap(piece, spec_for(tuple(x.shape), None, layout, False))
    blank._aliases.uninitialized = True
    return blank


def _initialise(module: nn.Module, rule: Callable[[nn.Module], Any] | None) -> None:
    """Children first, as constructors run. `rule` is the nearest model's method that sets up any of its modules."""
    rule = compat.weight_rule(module) or rule
    for child in module.children():
        _initialise(child, rule)
    if rule:
        rule(module)
    reset = torch_compat.reset_method(module)
    if reset and (not rule or any(is_uninitialized(x) for _, x in _own_tensors(module))):
        reset()
        if rule:
            rule(module)


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)
