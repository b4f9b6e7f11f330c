"""Dropout of attention weights as a function of their global (batch, head, query, key), so no layout changes it.

Each query and each key gets 32 random bits, and a weight's own bits are a hash of the two. That takes 32-bit
arithmetic only, which every kernel can repeat.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from meshwright.placement.layout import Shape
from meshwright.placement.region import Region, Span, extent
from meshwright.tensor.random import fill

FIRST, SECOND = 0x21F0AAAD, 0x735A2D97
"""Odd multipliers that mix 32 bits well in two rounds."""


@dataclass(frozen=True, slots=True)
class Dropout:
    probability: float
    seed: int
    query_bits: Tensor
    """It is int32 (batch, heads, queries)."""
    key_bits: Tensor
    """It is int32 (keys,), and empty until `of_keys` has chosen a block's keys."""

    @staticmethod
    def of(probability: float, seed: int, queries: Region, shape: Shape, device: torch.device) -> "Dropout":
        """Draw the bits for a rank's region of the queries, whose global `shape` is (batch, heads, seq)."""
        return Dropout(probability, seed, _bits(queries, shape, seed, device), _bits(((),), (0,), seed, device))

    def of_keys(self, keys: Span) -> "Dropout":
        return replace(self, key_bits=_bits((keys,), (0,), ~self.seed, self.query_bits.device))

    @property
    def threshold(self) -> int:
        """A weight is kept if its bits, as an int32, are at least this."""
        return min(round(self.probability * 2**32), 2**32 - 1) - 2**31

    @property
    def gain(self) -> float:
        """Return the factor by which the weights that are kept are scaled up."""
        return 1 / (1 - self.probability) if self.probability < 1 else 0.0

    def dropped(self, batch: slice, queries: slice, keys: slice) -> Tensor:
        bits = (self.query_bits[batch, :, queries, None] ^ self.key_bits[keys]).mul_(FIRST)
        # torch's shift keeps the sign, so the bits that it brings in are cleared.
        return (bits >> 15).bitwise_and_(2**17 - 1).bitwise_xor_(bits).mul_(SECOND) < self.threshold


def _bits(region: Region, shape: Shape, seed: int, device: torch.device) -> Tensor:
    found = torch.empty(extent(region), dtype=torch.int32, device=device)
    fill(found, region, shape, seed, lambda bits: bits >> 32)
    return found
