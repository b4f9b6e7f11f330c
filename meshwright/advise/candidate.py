"""One way to run a model, with what it would cost."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from meshwright.placement.mesh import Mesh


class Memory(NamedTuple):
    """A rank's bytes at its peak."""

    parameters: int
    gradients: int
    optimizer: int
    activations: int
    """With all else that comes and goes in a step: gathered parameters, messages, the optimizer's temporaries."""


@dataclass(frozen=True, repr=False)
class Candidate:
    """`mw.parallelize(model, candidate)` runs it. Figures are for one step with AdamW, on the mesh's first rank."""

    mesh: Mesh
    recompute: bool
    sequence_parallel: bool
    compute_dtype: torch.dtype | None
    attention: str
    """"ring", "ulysses" or "hybrid", as attention's cost model picks them; "local" if no sequence is split."""
    memory: Memory
    bytes_inside_host: int
    """Received."""
    bytes_between_hosts: int
    seconds: float

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory)

    def __repr__(self) -> str:
        return (
            f"Candidate({self.mesh}, recompute={self.recompute}, attention={self.attention!r}, "
            f"peak {in_units(self.peak_bytes)}, about {self.seconds:.3g} s a step)"
        )


def in_units(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 5)
    return f"{nbytes / 1024**power:.1f} {' KMGTP'[power]}iB" if power else f"{nbytes:.0f} B"
