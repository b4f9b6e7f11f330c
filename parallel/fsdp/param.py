"""A sharded parameter, and the groups in which parameters travel."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from meshwright.base import torch_compat
from meshwright.base.errors import LayoutError
from meshwright.placement.layout import Layout
from meshwright.tensor.dist_tensor import DistTensor


@dataclass(eq=False)
class ShardedParam:
    """One parameter of a wrapped model. Its modules hold either its shard or, during a call, its unsharded form."""

    name: str
    slots: list[tuple[nn.Module, str]]
    """The modules and attributes that hold it. A tied parameter has several."""
    unsharded_layout: Layout
    compute_dtype: torch.dtype | None = None
    _sharded: DistTensor | None = None
    """The shard, while the modules hold the unsharded parameter."""

    @property
    def is_unsharded(self) -> bool:
        return self._sharded is not None

    def shard(self) -> DistTensor:
        """Return the sharded parameter, which the optimizer updates."""
        if self._sharded is not None:
            return self._sharded
        shard, *ties = [torch_compat.get_parameter(module, attribute) for module, attribute in self.slots]
        if not isinstance(shard, DistTensor) or (ties and any(tie is not shard for tie in ties)):
            raise LayoutError(
                f'The parameter "{self.name}" was replaced after the model was wrapped. Replace it before, '
                "or copy values into it, as load_state_dict does without assign=True."
            )
        return shard

    def install(self, tensor: Tensor, in_place_of: DistTensor | None = None) -> None:
        """Put a tensor in the modules: the shard itself, or the unsharded parameter `in_place_of` it."""
        self._sharded = in_place_of
        for module, attribute in self.slots:
            torch_compat.set_tensor(module, attribute, tensor)


@dataclass(frozen=True, eq=False)
class ParamGroup:
    """The parameters that one call of a unit gathers."""

    name: str
    parameters: tuple[ShardedParam, ...]
    fingerprint: str
    """A text that tells it from the other groups on its ranks, and is the same on all of them."""
