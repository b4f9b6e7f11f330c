"""Moves a tensor from one layout to another. `planner` finds the steps, and `executor` runs them.

If only the old layout is Partial, each step reduces in float32 or wider and rounds to the tensor's dtype. If both are,
on one mesh, each partial value moves separately. If only the new one is, the partial values are made without messages
where possible: shards are padded with the reduction's neutral value, and in a sum only the first replica keeps its
values.
"""
