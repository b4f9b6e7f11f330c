"""Attention over a sequence that is split among ranks: masks, block kernels, schedules, and one ring loop."""

import meshwright.attention.sdpa  # noqa: F401
from meshwright.attention.interface import ring_attention

__all__ = ["ring_attention"]
