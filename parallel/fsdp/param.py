"""A sharded parameter, and the groups in which parameters travel."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from meshwright.base import torch_compat
from meshwright.base.errors import LayoutError
from meshwright.placement.layout import Layout
from meshwright.tensor.dist_tensor import DistTensor


@dataclass(eq=False)
class Sharded:
    """One parameter, by the modules and attributes that hold it. A tied parameter has several."""

    name: str
    slots: list[tuple[nn.Module, str]]
    layout: Layout
    """In use. Over tensor and expert parallel axes it stays split."""
    compute_dtype: torch.dtype | None = None
    _set_aside: DistTensor | None = None

    @property
    def in_use(self) -> bool:
        return self._set_aside is not None

    def at_rest(self) -> DistTensor:
        if self._set_aside is not None:
            return self._set_aside
        shard, *ties = [torch_compat.get_parameter(module, attribute) for module, attribute in self.slots]
        if not isinstance(shard, DistTensor) or (ties and any(tie is not shard for tie in ties)):
            raise LayoutError(
                f'The parameter "{self.name}" was replaced after the model was wrapped. Replace it before, '
                "or copy values into it, as load_state_dict does without assign=True."
            )
        return shard

    def install(self, tensor: Tensor, in_place_of: DistTensor | None = None) -> None:
        self._set_aside = in_place_of
        for module, attribute in self.slots:
            torch_compat.set_tensor(module, attribute, tensor)


@dataclass(frozen=True, eq=False)
class ParamGroup:
    """The parameters that one call of a unit gathers."""

    name: str
    parameters: tuple[Sharded, ...]
    fingerprint: str
    """Tells it from the other groups on its ranks, and is the same on all of them."""
