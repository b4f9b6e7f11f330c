"""Lets a model of `fully_shard` use a parameter that no unit has gathered, as a hook or another block's code may."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright.comm.fingerprint import digest
from meshwright.comm.order_check import agree_on_event, recorded_order
from meshwright.comm.recorded_order import OrderEvent
from meshwright.parallel.containers import leaf_paths
from meshwright.placement.mesh import Mesh
from meshwright.tensor.dispatch.torch_function import shard_use, whole
from meshwright.tensor.dist_tensor import DistTensor


@dataclass(frozen=True)
class InsideModel:
    """The `ShardUse` for code that runs inside a model's forward or another of its methods."""

    mesh: Mesh
    compute_dtype: torch.dtype | None
    in_forward: bool

    @contextmanager
    def active(self) -> Iterator[None]:
        outer = shard_use.get()
        token = shard_use.set(outer if outer and not self.in_forward else self)
        try:
            yield
        finally:
            shard_use.reset(token)

    def gathered(self, name: str, tensor: DistTensor, plain: Sequence[Tensor]) -> Tensor:
        remedy = "It was computed from a parameter. Call .full() on the parameter first."
        self._agree(
            f"gathering an operand of {name}", {f"the shape of an operand of {name}": str(tensor.shape)}, remedy
        )
        # It may be an offloaded shard, or have been computed from one.
        device = next((x.device for x in plain if not x.is_cpu), None) if tensor.is_cpu else None
        found = whole(name, tensor) if device is None else whole(name, tensor).to(device)
        casts = self.compute_dtype and found.is_floating_point() and any(x.dtype == self.compute_dtype for x in plain)
        return found.to(self.compute_dtype) if casts else found

    def check_write(self, name: str, operands: Sequence[Any]) -> None:
        if self.in_forward:
            values = digest(x for _, x in leaf_paths(operands) if isinstance(x, _VALUES) and type(x) is not DistTensor)
            remedy = "Under fully_shard, a forward writes to a parameter only what is equal on all ranks."
            self._agree(f"calling {name} on a parameter", {f"what {name} writes to a parameter": values}, remedy)

    def _agree(self, text: str, values: dict[str, str], remedy: str) -> None:
        agree_on_event(recorded_order(frozenset(self.mesh.ranks)), OrderEvent(text).with_values(values, remedy))


_VALUES = Tensor, int, float, complex, slice
