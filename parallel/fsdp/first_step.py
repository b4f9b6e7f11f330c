"""Makes ranks compare every communication call, from when a model is wrapped until its first step is over.

Ranks must start and stop comparing at the same message. So both happen only where all have been seen to be together:
in a call that is itself compared, and at the end of a pass.
"""

from dataclasses import dataclass, field

import torch

from meshwright.comm.order_check import agree_on_event, recorded_order
from meshwright.comm.recorded_order import OrderEvent
from meshwright.comm.world import communicator
from meshwright.placement.mesh import Mesh

_MOST_PASSES = 8
"""A first step may have several forward passes. After so many, there may never be a backward."""


@dataclass(eq=False)
class FirstStepCheck:
    """It counts the passes for which the communicator still compares the calls among one model's ranks."""

    mesh: Mesh
    name: str
    _called: set[bool] = field(default_factory=set)
    """The values that `torch.is_grad_enabled()` has had in the calls so far."""

    def __post_init__(self) -> None:
        self._ranks = frozenset(self.mesh.ranks)
        self._check_for(1)

    def starts_forward(self) -> None:
        if (trains := torch.is_grad_enabled()) not in self._called:
            self._called.add(trains)
            call = f"the first call of {self.name}", f"with gradients {'on' if trains else 'off'}"
            if not communicator().checks(self._ranks):
                agree_on_event(recorded_order(self._ranks), OrderEvent(" ".join(call)))
            self._check_for(_MOST_PASSES if trains else 1)
            communicator().compare(self.mesh.ranks, call)
        elif not trains:
            # Otherwise one rank's evaluation would pass for the others' next forward, and be noticed only after it.
            agree_on_event(recorded_order(self._ranks), OrderEvent(f"evaluating {self.name} with gradients off"))

    def ends_pass(self, *, forward: bool, reduced: bool) -> None:
        """Count a pass. After gradients are reduced, the check lasts one more forward, past the optimizer's step."""
        checked = communicator().checked
        if left := checked.pop(self._ranks, 0):
            left = 1 if reduced else left - forward
            checked |= {self._ranks: left} if left else {}

    def _check_for(self, passes: int) -> None:
        checked = communicator().checked
        checked[self._ranks] = max(passes, checked.get(self._ranks, 0))
