"""Moves a tensor from one layout to another. `planner` finds the steps, and `executor` runs them."""
