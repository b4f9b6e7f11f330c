"""Attention over a split sequence: the choice of a strategy, its schedule, and the ring that runs it."""
