"""`Candidate`: one way to parallelize a model, with its predicted time, memory and traffic."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from meshwright.placement.mesh import Mesh


class Memory(NamedTuple):
    """What a rank's memory holds at its peak, in bytes."""

    parameters: int
    gradients: int
    optimizer: int
    activations: int
    """It includes all else that comes and goes in a step: unsharded parameters, buffers, optimizer temporaries."""


@dataclass(frozen=True, repr=False)
class Candidate:
    """`mw.parallelize(model, candidate)` runs it. Figures are for one step with AdamW, on the mesh's first rank."""

    mesh: Mesh
    recompute: bool
    sequence_parallel: bool
    compute_dtype: torch.dtype | None
    attention: str
    """The strategy that attention picks: "ring", "ulysses" or "hybrid", or "local" if no sequence is split."""
    memory: Memory
    bytes_inside_host: int
    """The bytes that the rank receives from ranks of its own host."""
    bytes_between_hosts: int
    """The bytes that it receives from other hosts."""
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
